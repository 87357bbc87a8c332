"""Masks given as lists of legal actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actiondist._tensors import as_sizes, as_tensor
from actiondist.masks._flags import shape_of


def mask_from_indices(indices: Any, n: int | Sequence[int]) -> Tensor:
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
    tuples = len(shape_of(n)) > 0
    sizes = as_sizes(n if tuples else [n], "n")
    if isinstance(indices, (set, frozenset, range)):
        indices = list(indices)
    if not shape_of(indices):
        raise ValueError(f"indices must be a list of legal actions, not {indices!r}.")
    if any(_is_list_of_actions(row, tuples) for row in indices[: 1 if hasattr(indices, "shape") else None]):
        return torch.stack([mask_from_indices(row, n) for row in indices])
    legal = as_tensor(indices)
    mask = torch.zeros(sizes, dtype=torch.bool, device=legal.device)
    if len(legal):
        legal = legal if tuples else legal.unsqueeze(-1)
        if legal.dtype == torch.bool or legal.is_floating_point() or legal.shape[-1] != len(sizes):
            raise ValueError(f"Each legal action must be {len(sizes)} integer(s), unlike {indices[0]!r}.")
        outside = ((legal < 0) | (legal >= legal.new_tensor(sizes, dtype=torch.long))).any(-1)
        if outside.any():
            raise ValueError(f"The legal index {legal[outside][0].tolist()} is out of range for n={n}.")
        mask[legal.long().unbind(-1)] = True
    return mask


def _is_list_of_actions(value: Any, tuples: bool) -> bool:
    shape = shape_of(list(value) if isinstance(value, (set, frozenset, range)) else value)
    return len(shape) > tuples or shape == (0,)
