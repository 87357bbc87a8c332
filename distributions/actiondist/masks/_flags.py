"""Turning what people write into tensors of flags."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from actiondist import _tuning
from actiondist._tensors import as_tensor, is_plain
from actiondist._types import Mask, Shape, Sizes
from actiondist._waits import has_difference, should_check
from actiondist.masks._legal_indices import LegalIndices


def as_values(mask: Mask, device: torch.device | None = None, name: str = "mask") -> Tensor:
    """The mask as one tensor of any shape and dtype. Errors call it `name`."""
    if isinstance(mask, LegalIndices):
        raise ValueError(
            "LegalIndices list one choice's actions in each row. For a `given` table, or for this head, pass a "
            "boolean mask instead."
        )
    try:
        return as_tensor(mask, device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The {name} must be a tensor, array or rectangular list of 0 and 1, but this "
            f"{type(mask).__name__} is not ({error})."
        ) from error


def as_flags(mask: Mask, device: torch.device | None = None, check: bool = True, name: str = "mask") -> Tensor:
    """The mask as a bool tensor of the same shape. With `check`, a value other than 0 and 1 is an error."""
    values = as_values(mask, device, name)
    if values.dtype == torch.bool:
        return values
    if _holds_bool_bytes(values):
        return values.view(torch.bool)
    if _tuning.numpy_flag_check(values):
        array = values.detach().numpy()
        is_one = array == 1
        if np.count_nonzero(is_one) + np.count_nonzero(array == 0) == array.size:
            return torch.from_numpy(is_one)
    flags = values.bool()
    if check and should_check(values) and has_difference(flags.to(values.dtype), values):
        stray = values[flags != values][0].item()
        raise ValueError(
            f"The {name} may hold only 0 and 1, but it holds {stray}. The usual "
            "cause is an observation filter or normalisation that also changed the mask: exclude the mask "
            "from it. For a list of legal indices, use LegalIndices or mask_from_indices(). For limits, pass a dict "
            "such as {'high': caps}."
        )
    return flags


def _holds_bool_bytes(values: Tensor) -> bool:
    """Whether these are bytes of 0 and 1, as most environments give. Such a mask needs no copy."""
    if values.dtype not in (torch.int8, torch.uint8) or not is_plain(values):
        return False
    unsigned = values.numpy().view("u1")  # so that a negative value is a large one
    return bool(unsigned.max(initial=0) <= 1)


def shape_of(value: object) -> Shape:
    """The shape that nested sequences would have as an array, going by their first items."""
    if not isinstance(value, (list, tuple)):
        return tuple(getattr(value, "shape", ()))
    if not value:
        return (0,)
    return (len(value), *shape_of(value[0]))


def join(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates along the last dimension, broadcasting the others."""
    batch = torch.broadcast_shapes(*[part.shape[:-1] for part in parts])
    return torch.cat([part.expand(*batch, -1) for part in parts], -1)


def over_tuples(per_axis: Tensor, sizes: Sizes, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From a value per slot, `(..., sum(sizes))`, to one per tuple, `(..., prod(sizes))` in row-major order.

    Each step at least doubles the table, so the loop is short and costs less than twice its last step.
    """
    table, *others = torch.split(per_axis, list(sizes), -1)
    for axis in others:
        table = combine(table.unsqueeze(-1), axis.unsqueeze(-2)).flatten(-2)
    return table
