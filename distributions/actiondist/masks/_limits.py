"""Reading masks that give limits in place of flags: a dict with `low` and `high`.

The readers check keys and shapes. They leave the numbers alone, because a row that does not count may hold any.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._errors import InvalidInput, first_true
from actiondist._tensors import as_tensor, broadcast, can_check
from actiondist._types import Mask, Shape
from actiondist.masks._flags import shape_of
from actiondist.masks._forms import MaskForm
from actiondist.masks._parsed import LIMIT_KEYS, Limits


def read_bounds(mask: Mask, shape: Sequence[int], params: Tensor) -> Limits:
    """Reads a dict with any of `low` and `high`, each a number or shaped like an action. It checks only shapes.

    Args:
        mask: The dict. Its entries may lack batch dimensions. If `shape` is `()`, they may also be `(..., 1)`.
        shape: The shape of an action.
        params: The network's output `(..., param_size)`, for its batch shape and device.

    Returns:
        The limits that were given, each shaped `(*batch, *shape)`. They may be views of those in `mask`.

    Raises:
        ValueError: If the mask has another key, or a shape does not fit.
    """
    batch = params.shape[:-1]
    limits = Limits()
    for key, given in entries_of(mask, ("low", "high")).items():
        if isinstance(given, (int, float, list, tuple)) and not torch.compiler.is_dynamo_compiling():
            given = np.asarray(given, float)  # all their digits, so that a limit is rounded only once
        values = as_tensor(given, params.device)
        if shape:
            limits[key] = _for_each_row(key, values, batch, tuple(shape))
        else:
            limits[key] = _one_per_row(key, values, batch)
    return with_one_batch(limits, batch, len(shape))


def read_totals(mask: Mask, form: MaskForm, params: Tensor) -> Limits:
    """Reads the mask of a budget or a subset: a dict with any of `legal`, `low`, `high` and `costs`.

    `low` and `high` come out as `(*batch, 1)`. `legal` and `costs` come out with an entry for each value of each axis,
    or with one for each item of a subset if they were given so. Then a mask of zeros stays one.
    """
    batch = params.shape[:-1]
    limits = Limits()
    for key, given in entries_of(mask, ("legal", *LIMIT_KEYS)).items():
        if key == "legal":
            flags = form.read(given, batch, params.device)
            if _is_per_item(shape_of(given), form):
                flags = flags[..., 1::2]
            limits[key] = flags
            continue
        values = as_tensor(given, params.device)
        if key == "costs":
            limits[key] = _for_each_row(key, values, batch, _row_of_costs(values.shape, form))
        elif isinstance(mask, Limits) and values.shape[-1:] == (1,):  # it was read before, perhaps for fewer samples
            limits[key] = _for_each_row(key, values, batch, (1,))
        else:
            limits[key] = _one_per_row(key, values, batch).unsqueeze(-1)
    return with_one_batch(limits, batch, 1)


def for_each_value(entries: Tensor, form: MaskForm, if_left_out: float) -> Tensor:
    """Gives entries `(..., sum(sizes))`. If there is one for each item, leaving an item out gets `if_left_out`."""
    if not _is_per_item(entries.shape, form):
        return entries
    return torch.stack([torch.full_like(entries, if_left_out), entries], -1).flatten(-2)


def is_not_whole(values: Tensor) -> Tensor:
    """The rows of `values` `(..., width)` that hold anything but whole numbers, 0 or more."""
    is_faulty = values < 0
    if values.is_floating_point():
        is_faulty = is_faulty | (values - values.floor() != 0)  # which is NaN for NaN and for inf
    return is_faulty.any(-1)


def check_whole_numbers(limits: Limits, invalid_rows: Tensor | None = None, of_resource: str = "") -> None:
    """Refuses limits and costs from `read_totals` unless they are whole numbers, 0 or more.

    Args:
        limits: The mask.
        invalid_rows: All rows that have a fault of any kind, if they are known. Only the first is then looked at.
        of_resource: Words for the message that name the resource.
    """
    for key, values in limits.items():
        if key == "legal":
            continue
        is_faulty = is_not_whole(values)
        rows = is_faulty if invalid_rows is None else invalid_rows
        if rows.any() and is_faulty[tuple(first_true(rows))]:
            raise InvalidInput(
                f"The mask's {key!r}{of_resource} must hold whole numbers, 0 or more, but does not in {{row}}. Round "
                "them to the units of the head, and keep them out of any observation filter.",
                rows=rows,
            )


def entries_of(mask: Mask, keys: Sequence[Hashable]) -> dict[Any, Mask]:
    """The entries of the mask that are not None."""
    wanted = f"The mask must be a dict with any of {list(keys)}"
    if not isinstance(mask, Mapping):
        raise ValueError(f"{wanted}, but it is a {type(mask).__name__}.")
    mask = dict(mask)  # iterating over a TensorDict would give its rows
    if any([key not in keys for key in mask]):
        raise ValueError(f"{wanted}, but it has the keys {list(mask)}.")
    return {key: value for key, value in mask.items() if value is not None}


def _is_per_item(shape: Sequence[int], form: MaskForm) -> bool:
    """Whether an array has one entry for each item of a subset. A number, or `LegalIndices`, has no shape."""
    if form.bits is None:
        return False
    return len(shape) == 0 or shape[-1] == len(form.sizes)


def _row_of_costs(shape: Sequence[int], form: MaskForm) -> Shape:
    num_values = sum(form.sizes)
    is_per_value = len(shape) > 0 and shape[-1] == num_values
    if form.bits is None or is_per_value:
        return (num_values,)
    return (len(form.sizes),)


def _for_each_row(key: str, values: Tensor, batch: torch.Size, row: Shape) -> Tensor:
    """Expands a number, or an array that ends in `row`, to the batch."""
    shape = broadcast(values.shape, (*batch, *row))
    ends_in_row = values.dim() == 0 or values.shape[-len(row) :] == row
    if shape is None or not ends_in_row:
        raise ValueError(
            f"The mask's {key!r} has the shape {tuple(values.shape)}, which does not fit {(*batch, *row)}."
        )
    return values.expand(shape)


def _one_per_row(key: str, values: Tensor, batch: torch.Size) -> Tensor:
    """Expands a limit that is one number for each row to the batch. It may be given as a column, `(..., 1)`.

    A last dimension of 1 marks a column, unless it lines up with a batch that itself ends in 1.
    """
    given_shape = tuple(values.shape)
    ends_in_one = values.dim() > 0 and values.shape[-1] == 1
    is_batchs_own = 0 < values.dim() <= len(batch) and batch[-1] == 1
    if ends_in_one and not is_batchs_own:
        if broadcast(values.shape[:-1], batch) is not None or values.dim() > len(batch):
            values = values.squeeze(-1)
        elif can_check(values) and broadcast(values.shape, batch) is not None:
            warnings.warn(
                f"An entry of the mask has the shape {given_shape}, and is broadcast over the last dimension of the "
                f"batch {tuple(batch)}. That is ambiguous, because at other batch sizes this shape is read as one "
                "number for each row. Expand it to the batch's shape.",
                stacklevel=2,
            )
    shape = broadcast(values.shape, batch)
    if shape is None:
        raise ValueError(
            f"The mask's {key!r} has the shape {given_shape}, which does not fit {tuple(batch)} or {(*batch, 1)}."
        )
    return values.expand(shape)


def with_one_batch(limits: Limits, batch: torch.Size, row_dims: int) -> Limits:
    """Expands all entries to one batch shape, which is larger than `batch` if some entry's is."""
    batches = {key: values.shape[: values.dim() - row_dims] for key, values in limits.items()}
    for own_batch in batches.values():
        common = broadcast(own_batch, batch)
        if common is None:
            found = {key: tuple(shape) for key, shape in batches.items()}
            raise ValueError(f"The mask's entries have batch shapes that do not broadcast: {found}.")
        batch = common
    expanded = Limits()
    for key, values in limits.items():
        expanded[key] = values.expand(batch + values.shape[values.dim() - row_dims :])
    return expanded


def round_inwards(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Casts two limits to `dtype`, so that whatever lies between the results lies between the originals.

    If `dtype` has no number between them, both become the nearest one.
    """
    if dtype == low.dtype:
        return low, high
    nearest_low = low.to(dtype)
    nearest_high = high.to(dtype)
    step = torch.finfo(dtype).eps  # one unit in the last place, or two; `nextafter` does not export
    inner_low = torch.where(nearest_low < low, nearest_low + nearest_low.abs() * step, nearest_low)
    inner_high = torch.where(nearest_high > high, nearest_high - nearest_high.abs() * step, nearest_high)
    has_room = inner_low <= inner_high
    middle = ((low + high) / 2).to(dtype)
    return torch.where(has_room, inner_low, middle), torch.where(has_room, inner_high, middle)
