"""A mask that lists the legal actions, and finding that list in a mask of flags."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import FaultyIndices, first_true, name_row
from actiondist._stored import Stored
from actiondist._tensors import as_tensor, broadcast, can_check, is_plain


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
        given = as_tensor(self.indices, device)
        if given.shape[:-1] != batch and (given.dim() > len(batch) + 1 or broadcast(given.shape[:-1], batch) is None):
            raise ValueError(
                f"LegalIndices of shape {tuple(given.shape)} do not fit a batch of {tuple(batch)}: they must be shaped "
                "(..., k). Number tuples with np.ravel_multi_index, and expand logits that have no batch."
            )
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
        outside = (whole < (-1 if given.dtype.is_signed else 0)) | (whole >= n)
        outside = outside | (whole != given) if given.is_floating_point() else outside
        twice = (slots[..., 1:] == slots[..., :-1]) & (slots[..., 1:] >= 0)
        if outside.any() | twice.any():
            _refuse(given if given.is_floating_point() else whole, outside, f"is not from 0 to {n - 1}")
            _refuse(slots, twice, "comes twice")
        return slots, False


def _refuse(values: Tensor, faults: Tensor, cause: str) -> None:
    if faults.any():
        *row, _ = where = first_true(faults)
        raise FaultyIndices(
            f"The legal index {values[tuple(where)].item()} in {name_row(row)} {cause}. Pad with -1, and keep the "
            "indices out of any observation filter."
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
