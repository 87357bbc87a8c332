"""Masks that are functions of the earlier choices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from actiondist._nested import map_tensors
from actiondist.masks._parsed import has_parts

if TYPE_CHECKING:
    from actiondist._types import Action, Mask, MaskFunction, ParsedMask, Shape


class PendingMask:
    """A mask function, with what has been done to the rows of the tensors beside it.

    A container can expand or replace the rows of a tensor at once. For a function, it leaves a note for the head that
    will call it.

    Attributes:
        function: The user's function.
        sample_dims: How many dimensions of samples now come before the batch that the function was written for.
        live: The rows that count, or None for all. In the others the function may return anything.
    """

    def __init__(self, function: MaskFunction, sample_dims: int = 0, live: Tensor | None = None) -> None:
        self.function = function
        self.sample_dims = sample_dims
        self.live = live

    def __call__(self, chosen: dict[Hashable, Action]) -> Mask:
        return self.function(chosen)


def is_function(mask: object) -> TypeGuard[MaskFunction]:
    """`callable(mask)`, which `torch.compile` cannot trace for a dict that was built in the graph."""
    return not isinstance(mask, (Tensor, Mapping, tuple)) and callable(mask)


def as_pending(function: MaskFunction) -> PendingMask:
    if isinstance(function, PendingMask):
        return function
    return PendingMask(function)


def with_sample_dims(mask: ParsedMask, sample_shape: Shape) -> ParsedMask:
    """The mask for a batch that has these dimensions in front."""
    if not sample_shape:
        return mask

    def note(pending: PendingMask) -> PendingMask:
        return PendingMask(pending.function, pending.sample_dims + len(sample_shape), pending.live)

    expanded = map_tensors(lambda values: values.expand(*sample_shape, *values.shape), mask)
    return _map_functions(note, expanded)


def only_in_rows(mask: ParsedMask, live: Tensor) -> ParsedMask:
    """Notes on each function in the mask that only these rows count."""

    def note(pending: PendingMask) -> PendingMask:
        if pending.live is None:
            return PendingMask(pending.function, pending.sample_dims, live)
        return PendingMask(pending.function, pending.sample_dims, live & pending.live)

    return _map_functions(note, mask)


def live_rows(mask: ParsedMask) -> Tensor | None:
    """The rows that `only_in_rows` has noted in the mask, or None."""
    functions = functions_in(mask)
    if not functions:
        return None
    return functions[0].live


def functions_in(mask: ParsedMask) -> list[PendingMask]:
    found: list[PendingMask] = []

    def collect(pending: PendingMask) -> PendingMask:
        found.append(pending)
        return pending

    _map_functions(collect, mask)
    return found


def _map_functions(change: Callable[[PendingMask], PendingMask], mask: ParsedMask) -> ParsedMask:
    if is_function(mask):
        return change(as_pending(mask))
    if isinstance(mask, tuple):
        return tuple([_map_functions(change, part) for part in mask])
    if isinstance(mask, Mapping) and has_parts(mask):
        return {key: _map_functions(change, part) for key, part in mask.items()}
    return mask
