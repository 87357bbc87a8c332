"""Parsing the mask of an autoregressive head."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from actiondist._errors import in_part
from actiondist._nested import by_part, map_tensors, parts_in
from actiondist._tensors import brief, broadcast, can_check
from actiondist._types import Action, Mask, ParsedMask, Shape, Sizes
from actiondist.heads._parts import zero_scores
from actiondist.heads._path_parts import Part
from actiondist.masks._flags import as_flags, as_values, shape_of
from actiondist.masks._forms import MaskForm
from actiondist.masks._functions import is_function
from actiondist.masks._legal_indices import LegalIndices

# A parsed mask is a dict by part, with two more keys.
GRID = "<grid>"  # one flag for each whole action, `(*batch, *nvec)`
FORCED = "<forced>"  # a tuple with a `Forced` for each call of `force`


class Forced(TypedDict):
    """The choices of the first parts, and the rows in which they are forced."""

    action: dict[Hashable, Action]
    where: Tensor


def read_path_mask(mask: Mask, parts: dict[Hashable, Part], nvec: Sizes | None, context: Tensor) -> dict[Hashable, Any]:
    """A dict by part, in which each tensor has the batch dimensions. Reading that again changes nothing."""
    batch = context.shape[:-1]
    grid = None
    forced: tuple[Forced, ...] = ()
    if isinstance(mask, Mapping):
        entries: dict[Hashable, Any] = dict(mask)
        grid = entries.pop(GRID, None)
        forced = entries.pop(FORCED, ())
        mask = entries
    elif nvec is not None and not _lists_parts(mask):
        mask, grid = _read_array(as_values(mask, context.device), nvec, batch)

    parsed: dict[Hashable, Any] = {}
    for key, part_mask in by_part(mask, list(parts), "mask").items():
        parsed[key] = in_part(key, _read_part, part_mask, parts[key], parts, context)
    if grid is not None:
        parsed[GRID] = _with_batch(grid, len(parts), batch)
    if forced:
        parsed[FORCED] = tuple([_forced_with_batch(each, parts, batch) for each in forced])
    return parsed


def _lists_parts(mask: Mask) -> bool:
    """A tuple does. So does a list, unless it is rectangular."""
    if not isinstance(mask, list):
        return isinstance(mask, tuple)
    is_all_arrays = all([part is not None and not is_function(part) for part in mask])
    return not is_all_arrays or len({shape_of(part) for part in mask}) > 1


def _read_array(values: Tensor, nvec: Sizes, batch: torch.Size) -> tuple[tuple[Tensor, ...] | None, Tensor | None]:
    """One array for all parts, as either flags for each part or a grid. The other is None."""
    is_grid = tuple(values.shape[-len(nvec) :]) == nvec
    is_flat_grid = values.shape[-1:] == (math.prod(nvec),)
    if is_flat_grid and not is_grid and math.prod(nvec) == sum(nvec):
        raise ValueError(f"With axes {nvec}, a flat mask could be per axis or over tuples. Shape it, or pass a tuple.")
    if is_grid or is_flat_grid:
        flags = MaskForm("tuples", nvec).read(values, batch)
        return None, torch.unflatten(flags, -1, nvec)
    flags = MaskForm("axes", nvec).read(values, batch)
    return tuple(torch.split(flags, list(nvec), -1)), None


def _read_part(mask: Mask, part: Part, parts: dict[Hashable, Part], context: Tensor) -> ParsedMask:
    batch = context.shape[:-1]
    if is_function(mask):
        return mask
    if not part.given:
        return part.head.read_mask(mask, zero_scores(part.head, batch, context.device))

    # A table is the part's mask in its flat form, for a batch that ends in a dimension for each earlier part.
    sizes = tuple([len(parts[key].values) for key in part.given])
    part = part.under(mask)
    tables = _read_tables(mask, part, sizes, context)
    if not part.takes_flags and can_check(context):
        _check_rows_are_flat(tables, part, sizes, context.device)
    return tables


def _check_rows_are_flat(tables: ParsedMask, part: Part, sizes: Sizes, device: torch.device) -> None:
    """Raises unless the last dimension is a whole mask of the part. A grid's others would be taken for the batch."""
    one_row = map_tensors(lambda table: table.new_ones(1, table.shape[-1]), tables)
    try:
        parsed = part.head.read_mask(one_row, zero_scores(part.head, (1,), device))
        _check_limits_are_one_row(parsed, part)
    except ValueError as error:
        raise ValueError(
            f"Its mask is given {list(part.given)}, so it must end in the shape {brief(sizes)} and then one dimension "
            f"that holds the part's whole mask. Flatten a grid. Its last dimension alone gives: {error}"
        ) from error


def _check_limits_are_one_row(parsed: ParsedMask, part: Part) -> None:
    """A head may take the last dimension of a limit that is one number for a further batch dimension."""
    for path, shape in part.spec.limit_shapes.items():
        limit: object = parsed
        for key in path:
            limit = parts_in(limit).get(key)
        if isinstance(limit, Tensor) and math.prod(shape) == 1 and limit.numel() > 1:
            raise ValueError(f"{list(path)} is one number, so its last dimension must be 1.")


def _read_tables(mask: Mask, part: Part, sizes: Sizes, context: Tensor) -> ParsedMask:
    """Each array in a part's mask as `(*batch, *sizes, width)`."""
    if mask is None:
        return None
    if isinstance(mask, Mapping):
        return {key: _read_tables(table, part, sizes, context) for key, table in mask.items()}
    if isinstance(mask, tuple) and _holds_tables(mask, sizes):
        return tuple([_read_tables(table, part, sizes, context) for table in mask])
    if isinstance(mask, LegalIndices):
        return LegalIndices(_checked_table(mask.indices.to(context.device), part, sizes, None, context))
    if part.takes_flags:
        flags = as_flags(mask, context.device).to(part.spec.mask_dtype)
        return _checked_table(flags, part, sizes, len(part.values), context)
    return _checked_table(as_values(mask, context.device), part, sizes, None, context)


def _holds_tables(mask: tuple[Mask, ...], sizes: Sizes) -> bool:
    """Whether a tuple has a table for each of the part's own parts or axes, and not the rows of one table."""
    is_no_array = [each is None or isinstance(each, (Mapping, LegalIndices)) for each in mask]
    return any(is_no_array) or len(shape_of(mask[0])) > len(sizes)


def _checked_table(table: Tensor, part: Part, sizes: Sizes, width: int | None, context: Tensor) -> Tensor:
    """A `width` of None allows any."""
    expected = (*sizes, *table.shape[-1:]) if width is None else (*sizes, width)
    if tuple(table.shape[-len(sizes) - 1 :]) != expected:
        wanted = brief(expected)
        if width is None:
            wanted = f"{brief(sizes)} and then a dimension of its own, which is 1 for a single number"
        raise ValueError(
            f"Its mask is given {list(part.given)}, so it must end in the shape {wanted}, unlike {tuple(table.shape)}."
        )
    if broadcast(table.shape[: -len(expected)], context.shape[:-1]) is None:
        raise ValueError(
            f"Its mask is given {list(part.given)}, so the shape {tuple(table.shape)} is read as a batch of tables "
            f"{brief(expected)}, which does not fit the batch {tuple(context.shape[:-1])}. Flatten a grid."
        )
    return _with_batch(table, len(expected), context.shape[:-1])


def _forced_with_batch(forced: Forced, parts: dict[Hashable, Part], batch: Shape) -> Forced:
    action: dict[Hashable, Action] = {}
    for key, choice in forced["action"].items():
        example = parts[key].spec.example
        action[key] = map_tensors(lambda one, values: _with_batch(values, one.dim(), batch), example, choice)
    return {"action": action, "where": _with_batch(forced["where"], 0, batch)}


def _with_batch(values: Tensor, own_dims: int, batch: Shape) -> Tensor:
    batch_dims = values.dim() - own_dims
    its_batch = values.shape[:batch_dims]
    if its_batch == batch:
        return values
    return values.expand((*torch.broadcast_shapes(its_batch, batch), *values.shape[batch_dims:]))
