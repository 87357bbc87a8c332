"""A mask that lists the legal actions of each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist import _tuning
from actiondist._errors import InvalidInput, first_true
from actiondist._stored import Stored
from actiondist._tensors import as_tensor, broadcast, is_eager
from actiondist._types import ArrayLike
from actiondist._waits import has_fault, should_check

PADDING = -1


class LegalIndices(Stored):
    """A mask given as the legal actions of each row. Its cost grows with their number alone.

    It replaces a boolean mask for one choice. Actions count from 0, whatever their space's `start`, and a joint head's
    tuples are numbered in row-major order, as by `np.ravel_multi_index`.

    Args:
        indices: Whole numbers shaped `(..., k)`, in any order, padded with -1. One that comes twice in a row, or is out
            of range, is an error. So is a floating-point dtype that cannot hold every action exactly.

    Examples:
        >>> from actiondist import MaskedCategorical
        >>> MaskedCategorical(torch.zeros(2, 4), LegalIndices([[3, 0], [2, -1]])).probs
        tensor([[0.5000, 0.0000, 0.0000, 0.5000],
                [0.0000, 0.0000, 1.0000, 0.0000]])
    """

    def __init__(self, indices: ArrayLike) -> None:
        if isinstance(indices, list) and indices and isinstance(indices[0], tuple):
            raise ValueError(
                "LegalIndices takes no tuples. Number them with np.ravel_multi_index. If each tuple is a row of "
                "indices, make it a list."
            )
        try:
            self.indices = as_tensor(indices)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The indices must be a rectangular array: pad short rows with -1 ({error}).") from error
        if not self.indices.dim() or self.indices.dtype == torch.bool:
            raise ValueError(
                "The indices must be whole numbers shaped (..., k). A boolean mask needs no LegalIndices: pass it "
                "directly."
            )

    def _arguments(self) -> dict[str, Any]:
        return {"indices": self.indices}

    def __repr__(self) -> str:
        return f"LegalIndices(shape={tuple(self.indices.shape)})"


def legal_slots(mask: LegalIndices, n: int, batch: Sequence[int], device: torch.device | None, check: bool) -> Tensor:
    """A sorted copy of the indices, so that each row's padding comes first.

    Args:
        mask: Indices shaped `(..., k)`.
        n: The number of actions.
        batch: The batch shape of the logits.
        device: Where the result goes.
        check: Whether to raise for an index that is out of range or comes twice. If not, indices are clamped.

    Returns:
        Integers `(..., max(k, 1))` from -1 to `n - 1`, whose leading dimensions broadcast with `batch`.
    """
    indices = indices_for(mask, batch, device)
    if indices.is_floating_point():
        _check_precision(indices.dtype, n)
    if indices.shape[-1] == 0:
        return torch.full((*indices.shape[:-1], 1), PADDING, device=indices.device)
    if check and _tuning.numpy_index_check(indices):
        rows = indices.numpy().copy()
        rows.sort()
        if _are_sound(rows, n):
            return torch.from_numpy(rows)

    slots = indices.long().sort(-1).values
    if check and should_check(indices):
        _check_indices(indices, slots, n)
    return slots.clamp(PADDING, n - 1)


def indices_for(mask: LegalIndices, batch: Sequence[int], device: torch.device | None) -> Tensor:
    """The indices `(..., k)` on this device. It checks that their shape fits the batch, and not their values."""
    indices = as_tensor(mask.indices, device)
    if indices.shape[:-1] == batch:
        return indices
    has_extra_dims = indices.dim() > len(batch) + 1
    if has_extra_dims or broadcast(indices.shape[:-1], batch) is None:
        raise ValueError(
            f"LegalIndices of shape {tuple(indices.shape)} do not fit a batch of {tuple(batch)}: they must be shaped "
            "(..., k). Number tuples with np.ravel_multi_index, and expand logits that have no batch."
        )
    return indices


def faulty_rows(indices: Tensor, n: int) -> Tensor:
    """The rows of indices `(..., k)` in which one is out of range for `n` actions, or comes twice."""
    slots = indices.long().sort(-1).values
    return _is_outside(indices, n).any(-1) | _is_repeat(slots).any(-1)


def _check_precision(dtype: torch.dtype, n: int) -> None:
    """Refuses a dtype that rounds some indices. A rounded index is a valid one, so no check of values would notice."""
    max_exact = int(2 / torch.finfo(dtype).eps)
    if n - 1 > max_exact:
        raise ValueError(
            f"The legal indices are {dtype}, which rounds whole numbers above {max_exact}, but there are {n} actions. "
            "Keep the indices as integers, and leave them out when you cast the observation."
        )


def _is_outside(indices: Tensor, n: int) -> Tensor:
    whole = indices.long()
    lowest = PADDING if indices.dtype.is_signed else 0  # the largest uint64 would read as -1
    is_outside = (whole < lowest) | (whole >= n)
    if indices.is_floating_point():
        return is_outside | (whole != indices)
    return is_outside


def _is_repeat(slots: Tensor) -> Tensor:
    """For sorted slots `(..., k)`, whether each is the same action as the next, `(..., k - 1)`."""
    return (slots[..., 1:] == slots[..., :-1]) & (slots[..., 1:] != PADDING)


def _check_indices(indices: Tensor, slots: Tensor, n: int) -> None:
    """Refuses faulty indices. `slots` are the same, sorted."""
    is_outside = _is_outside(indices, n)
    is_repeat = _is_repeat(slots)
    is_faulty = is_outside.any(-1) | is_repeat.any(-1)
    if not has_fault(is_faulty):
        return

    row = tuple(first_true(is_faulty))
    if is_outside[row].any():
        values = indices if indices.is_floating_point() else indices.long()
        index = values[row][is_outside[row]][0]
        cause = f"is not from 0 to {n - 1}"
    else:
        index = slots[row][1:][is_repeat[row]][0]
        cause = "comes twice"
    raise InvalidInput(
        f"The legal index {index.item()} in {{row}} {cause}. Pad with -1, and keep the indices out of any observation "
        "filter.",
        rows=is_faulty,
    )


def _are_sound(slots: NDArray[np.int64], n: int) -> bool:
    """Whether `_check_indices` would pass these sorted slots."""
    flat = slots.ravel()
    k = slots.shape[-1]
    lowest = flat.item(flat.argmin())  # `min` and `max` would go through Python
    highest = flat.item(flat.argmax())
    is_repeat = flat[1:] == flat[:-1]
    is_repeat[k - 1 :: k] = False  # where one row meets the next
    if lowest == PADDING:
        is_repeat &= flat[1:] != PADDING
    return lowest >= PADDING and highest < n and not np.count_nonzero(is_repeat)


def spread(values: Tensor, slots: Tensor, n: int, fill: float) -> Tensor:
    """A row `(..., n)` with `values`, shaped `(..., k)`, in their `slots`, and `fill` in the others."""
    row = values.new_full((*values.shape[:-1], n + 1), fill)  # with an extra first slot, where the padding lands
    index = slots.expand(values.shape) + 1
    if is_eager(values):  # which spares a copy
        return row.scatter_(-1, index, values)[..., 1:]
    return row.scatter(-1, index, values)[..., 1:]
