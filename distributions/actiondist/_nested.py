"""Nested values, such as the actions and masks of a head with parts: dicts and tuples whose leaves are tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from actiondist.masks._legal_indices import LegalIndices
from actiondist.masks._parsed import Limits

_Tree = TypeVar("_Tree")


def map_tensors(function: Callable[..., object], tree: _Tree, *others: object) -> _Tree:
    """Replaces each tensor in `tree` by `function(tensor, *what the others hold in the same place)`.

    `tree` decides the structure. Its lists become tuples, and its leaves that are no tensors are kept.

    Raises:
        ValueError: If one of `others` lacks a part.
    """
    return cast(_Tree, _map(function, tree, others))


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors of a nested value, depth first."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor), tree)
    return found


def parts_in(tree: object) -> dict[Hashable, Any]:
    """The items of a dict, or those of a tuple by position. A leaf has none."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    return {}


def by_part(tree: object, keys: Sequence[Hashable], name: str) -> dict[Hashable, Any]:
    """A user's action or mask as a dict, without the parts that it leaves out. Errors call it `name`."""
    if tree is None:
        return {}
    if isinstance(tree, Mapping):
        tree = dict(tree)  # iterating over a TensorDict would give its rows
        fits = all([key in keys for key in tree])
        found = f"has the keys {list(tree)}"
    else:
        fits = isinstance(tree, (tuple, list)) and list(keys) == list(range(len(tree)))
        found = f"is a {type(tree).__name__}"
    if not fits:
        raise ValueError(f"The {name} must nest as the head does, with the parts {list(keys)}, but it {found}.")
    return {key: part for key, part in parts_in(tree).items() if part is not None}


def _map(function: Callable[..., object], tree: object, others: Sequence[Any]) -> object:
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, LegalIndices):
        indices = function(tree.indices, *[other.indices for other in others])
        return LegalIndices(indices) if isinstance(indices, Tensor) else indices
    if not isinstance(tree, (Mapping, tuple, list)):
        return tree

    parts = parts_in(tree)
    mapped: dict[Any, Any] = {}
    for key, part in parts.items():
        try:
            others_parts = [other[key] for other in others]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"The action needs all the parts {list(parts)}.") from None
        mapped[key] = _map(function, part, others_parts)

    if isinstance(tree, Limits):
        return Limits(mapped)
    if isinstance(tree, Mapping):
        return mapped
    return tuple(mapped.values())
