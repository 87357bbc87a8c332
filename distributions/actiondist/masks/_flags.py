"""Turning what people write into tensors of flags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actiondist._nested import map_tensors as map_tensors  # TRANSITION
from actiondist._nested import tensors_in as tensors_in  # TRANSITION
from actiondist._tensors import Mask, Sizes, as_tensor, can_check, is_plain
from actiondist.masks._legal_indices import LegalIndices


def as_values(mask: Mask, device: torch.device | None = None, name: str = "mask") -> Tensor:
    if isinstance(mask, LegalIndices):
        raise ValueError("LegalIndices list one choice's actions in each row. For a table or this head, pass flags.")
    try:
        return as_tensor(mask, device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The {name} must be a tensor, array or rectangular list of 0 and 1, but this "
            f"{type(mask).__name__} is not ({error})."
        ) from error


def as_flags(mask: Mask, device: torch.device | None = None, check: bool = True, name: str = "mask") -> Tensor:
    """A bool tensor of any shape."""
    values = as_values(mask, device, name)
    if values.dtype == torch.bool:
        return values
    if values.dtype in (torch.int8, torch.uint8) and is_plain(values) and values.numpy().view("u1").max(initial=0) < 2:
        return values.view(torch.bool)  # as most environments give them
    flags = values.bool()
    if check and can_check(values) and not torch.equal(flags.to(values.dtype), values):
        raise ValueError(
            f"The {name} may hold only 0 and 1, but it holds {values[flags != values][0].item()}. The usual "
            "cause is an observation filter or normalisation that also changed the mask: exclude the mask "
            "from it. For a list of legal indices, use LegalIndices or mask_from_indices()."
        )
    return flags


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape that nested sequences would have as an array, going by their first items."""
    if isinstance(value, (list, tuple)):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def join(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates along the last dimension, broadcasting the others."""
    batch = torch.broadcast_shapes(*[part.shape[:-1] for part in parts])
    return torch.cat([part.expand(*batch, -1) for part in parts], -1)


def over_tuples(per_axis: Tensor, sizes: Sizes, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From a value per slot of each axis to one per tuple, in row-major order.

    Each step at least doubles the table, so the loop is short and costs less than twice its last step.
    """
    table, *others = torch.split(per_axis, list(sizes), -1)
    for axis in others:
        table = combine(table.unsqueeze(-1), axis.unsqueeze(-2)).flatten(-2)
    return table
