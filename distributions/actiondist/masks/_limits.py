"""Masks that give limits in place of flags: a dict with `low` and `high`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._tensors import Mask, as_tensor, broadcast, can_check
from actiondist.masks._flags import tensors_in
from actiondist.masks._forms import MaskForm

KEYS = ("legal", "low", "high", "costs")
Total = int | tuple[int, int]


def _given(mask: Mask, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(mask, Mapping) or not set(mask) <= set(keys):
        got = f"has the keys {list(mask)}" if isinstance(mask, Mapping) else f"is a {type(mask).__name__}"
        raise ValueError(f"The mask must be a dict with any of {list(keys)}, but it {got}.")
    return {key: value for key, value in mask.items() if value is not None}


def _for_each_row(name: str, values: Tensor, batch: torch.Size, row: tuple[int, ...]) -> Tensor:
    shape = broadcast(values.shape, (*batch, *row))
    if shape is None or (row and values.dim() and (values.shape[-len(row) :] != row)):
        raise ValueError(
            f"The mask's {name!r} has the shape {tuple(values.shape)}, which does not fit {(*batch, *row)}."
        )
    return values.expand(shape)


def read_totals(mask: Mask, form: MaskForm, params: Tensor) -> dict[str, Tensor]:
    """`legal` and `costs` with an entry per slot, and `low` and `high` with a last dimension of 1."""
    read, batch, width = _given(mask, KEYS), params.shape[:-1], sum(form.sizes)
    for key, given in read.items():
        values = form.read(given, batch, params.device) if key == "legal" else as_tensor(given, params.device)
        if key != "legal" and can_check(values) and ((values < 0) | (values.double() % 1 != 0)).any():
            raise ValueError(
                f"The mask's {key!r} must hold whole numbers, 0 or more. Round them to the units of the head, and keep "
                "them out of any observation filter."
            )
        if key == "costs" and form.bits and values.shape[-1:] == form.grid:  # an item that is left out costs nothing
            values = torch.stack([torch.zeros_like(values), values], -1).flatten(-2)
        if key in ("low", "high") and not (values.dim() > len(batch) and values.shape[-1] == 1):
            values = values.unsqueeze(-1)
        read[key] = _for_each_row(key, values, batch, (1,) if key in ("low", "high") else (width,))
    return read


def read_bounds(mask: Mask, shape: tuple[int, ...], params: Tensor) -> dict[str, Tensor]:
    """`low` and `high`, each a number or shaped like the action."""
    read = _given(mask, ("low", "high"))
    for key, given in read.items():
        # Python's numbers keep all their digits, so that a limit is rounded only once, and inwards.
        values = np.asarray(given, float) if isinstance(given, (int, float, list, tuple)) else given
        read[key] = _for_each_row(key, as_tensor(values, params.device), params.shape[:-1], shape)
    return read


def flags_in(mask: Mask) -> list[Tensor]:
    """A mask's tensors, without its limits and costs, in which 0 is a number like any other."""
    if isinstance(mask, Mapping):
        return flags_in((mask.get("legal"),) if set(mask) <= set(KEYS) else tuple(mask.values()))
    return [each for part in mask for each in flags_in(part)] if isinstance(mask, tuple) else tensors_in(mask)
