"""Building flags from lists of legal actions."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist._tensors import as_size, as_sizes, as_tensor
from actiondist._types import Sizes
from actiondist.masks._flags import shape_of

# Actions, which are numbers or tuples of numbers, or nested collections of them.
Indices: TypeAlias = "Tensor | NDArray[Any] | Collection[int | np.integer[Any] | Indices]"


def mask_from_indices(indices: Indices, n: int | Sequence[int]) -> Tensor:
    """Builds a bool mask from lists of legal actions, which may differ in length.

    Args:
        indices: A list of legal actions, or nested lists of those for a batch.
        n: The number of actions. Give `nvec` instead if the actions are tuples: the mask is then
            shaped `(..., *nvec)`.

    Examples:
        >>> mask_from_indices([[0, 2], [1]], 3).int().tolist()
        [[1, 0, 1], [0, 1, 0]]
        >>> mask_from_indices([(0, 1), (1, 2)], (2, 3)).int().tolist()
        [[0, 1, 0], [0, 0, 1]]
    """
    if shape_of(n):
        sizes = as_sizes(n, "n")
        action_dims = 1  # an action is a tuple
    else:
        sizes = (as_size(cast(int, n), "n"),)
        action_dims = 0
    items = _as_sequence(indices)
    if not shape_of(items):
        raise ValueError(f"indices must be a list of legal actions, not {indices!r}.")
    if _is_batch(items, action_dims):
        return torch.stack([mask_from_indices(row, n) for row in items])

    legal = as_tensor(items)
    mask = torch.zeros(sizes, dtype=torch.bool, device=legal.device)
    if len(legal) == 0:
        return mask
    if not action_dims:
        legal = legal.unsqueeze(-1)
    holds_integers = legal.dtype != torch.bool and not legal.is_floating_point()
    if not holds_integers or legal.shape[-1] != len(sizes):
        raise ValueError(f"Each legal action must be {len(sizes)} integer(s), unlike {items[0]!r}.")
    is_outside = _is_outside(legal, sizes)
    if is_outside.any():
        raise ValueError(f"The legal index {legal[is_outside][0].tolist()} is out of range for n={n}.")
    mask[legal.long().unbind(-1)] = True
    return mask


def _as_sequence(indices: Indices) -> Sequence[Indices]:
    """Sets and ranges as lists. Arrays can be indexed already."""
    if isinstance(indices, (Set, range)):
        indices = list(indices)
    return cast(Sequence[Indices], indices)


def _is_batch(indices: Sequence[Indices], action_dims: int) -> bool:
    """Whether the items are lists of actions, and not actions."""
    items = indices
    if hasattr(indices, "shape"):  # all items of an array are alike
        items = indices[:1]
    for item in items:
        shape = shape_of(_as_sequence(item))
        is_empty_list = shape == (0,)
        if len(shape) > action_dims or is_empty_list:
            return True
    return False


def _is_outside(actions: Tensor, sizes: Sizes) -> Tensor:
    """A flag for each of the actions `(count, axes)`."""
    ends = actions.new_tensor(sizes, dtype=torch.long)
    return ((actions < 0) | (actions >= ends)).any(-1)
