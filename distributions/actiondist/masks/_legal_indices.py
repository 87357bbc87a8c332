"""A mask that lists the legal actions, and finding that list in a mask of flags."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._errors import InvalidInput, first_true
from actiondist._stored import Stored
from actiondist._tensors import as_tensor, broadcast, can_check, is_plain

PADDING = -1


class LegalIndices(Stored):
    """A mask given as the legal actions of each row. It costs their number, and not that of all actions.

    It goes wherever flags for one choice go. Actions count from 0, whatever their space's `start`, and a joint head's
    tuples are numbered in row-major order, as by `np.ravel_multi_index`.

    Args:
        indices: Whole numbers shaped `(..., k)`, in any order, padded with -1. One that comes twice in a row, or is out
            of range, is an error.

    Examples:
        >>> from actiondist import MaskedCategorical
        >>> MaskedCategorical(torch.zeros(2, 4), LegalIndices([[3, 0], [2, -1]])).probs
        tensor([[0.5000, 0.0000, 0.0000, 0.5000],
                [0.0000, 0.0000, 1.0000, 0.0000]])
    """

    def __init__(self, indices: Any) -> None:
        if isinstance(indices, list) and indices and isinstance(indices[0], tuple):
            raise ValueError("LegalIndices takes no tuples. Number them with np.ravel_multi_index, or make rows lists.")
        try:
            self.indices = as_tensor(indices)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The indices must be a rectangular array: pad short rows with -1 ({error}).") from error
        if not self.indices.dim() or self.indices.dtype == torch.bool:
            raise ValueError("The indices must be whole numbers shaped (..., k). Pass flags as they are.")

    def _arguments(self) -> dict[str, Any]:
        return {"indices": self.indices}

    def __repr__(self) -> str:
        return f"LegalIndices(shape={tuple(self.indices.shape)})"

    def _slots(self, n: int, batch: Sequence[int], device: torch.device | None, check: bool) -> tuple[Tensor, bool]:
        """A copy with each row in rising order, so the padding comes first; and whether it surely has none."""
        given = indices_for(self, batch, device)
        if not given.shape[-1]:
            return torch.full((*given.shape[:-1], 1), -1, device=given.device), False
        whole = given if given.dtype == torch.long else given.long()
        if check and whole is given and given.numel() and is_plain(given):  # NumPy's calls cost far less
            rows = given.numpy().copy()
            rows.sort()
            flat, k = rows.ravel(), rows.shape[-1]
            lowest, repeats = flat.item(flat.argmin()), flat[1:] == flat[:-1]  # `min` goes through Python
            repeats[k - 1 :: k] = False  # where one row meets the next
            is_distinct = not np.count_nonzero(repeats if lowest >= 0 else repeats & (flat[1:] >= 0))
            if lowest >= -1 and flat.item(flat.argmax()) < n and is_distinct:
                return torch.from_numpy(rows), lowest >= 0
        slots = whole.sort(-1).values
        if not (check and can_check(given)):
            return slots.clamp(-1, n - 1), False
        _check_indices(given, slots, n)
        return slots, False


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
    if not is_faulty.any():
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


def spread(values: Tensor, slots: Tensor, n: int, fill: float) -> Tensor:
    """A row of `n` with `values` in their slots, and `fill` in the others."""
    row = values.new_full((*values.shape[:-1], n + 1), fill)
    return row.scatter(-1, slots.expand(values.shape) + 1, values)[..., 1:]


def listed(flags: Any, most: int) -> Tensor | None:
    """The slots of a NumPy array of flags, or None if a row has more than `most`."""
    *batch, n = flags.shape
    rows = math.prod(batch)
    if np.count_nonzero(flags) > rows * most // 2:
        return None
    row, column = np.divmod(np.flatnonzero(flags), n)
    counts = np.bincount(row, minlength=rows)
    if not 0 < (k := int(counts.max())) <= most:
        return None
    slots = np.full((rows, k), -1)
    slots[np.arange(k) >= (k - counts)[:, None]] = column
    return torch.from_numpy(slots.reshape(*batch, k))
