"""From an autoregressive head's mask to the mask of each step."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from actiondist._checks import in_part
from actiondist._tensors import Action, Mask, brief, constant
from actiondist.distributions._composite import by_part
from actiondist.heads._head import Head, zero_params
from actiondist.heads._part import Part
from actiondist.masks._flags import as_flags, as_values, map_tensors, shape_of, tensors_in
from actiondist.masks._forms import MaskForm
from actiondist.masks._tables import Pruner, Table, pick_rows

# The keys in a read mask that are no part's.
GRID, FORCED = "<grid>", "<forced>"


def read_path_mask(
    mask: Mask, heads: dict[Hashable, Head], parts: dict[Hashable, Part], context: Tensor, nvec: Any
) -> Any:
    """A dict by part, in which each tensor has the batch dimensions. Reading that again changes nothing."""
    batch, extras = context.shape[:-1], {}
    if isinstance(mask, Mapping):
        extras = {key: mask[key] for key in (GRID, FORCED) if key in mask}
        mask = {key: each for key, each in mask.items() if key not in extras}
    elif nvec is not None and not _lists_parts(mask, parts):
        mask, extras = _read_array(as_values(mask, context.device), nvec, batch)
    masks = by_part(mask, list(parts), "mask")
    for key, given in masks.items():
        if not callable(given):
            masks[key] = in_part(key, _read_part, given, heads[key], parts[key], parts, context)
    return {**masks, **extras}


def _lists_parts(mask: Mask, parts: dict[Hashable, Part]) -> bool:
    """A tuple does. So does a list, unless it is rectangular."""
    if not isinstance(mask, list):
        return isinstance(mask, tuple)
    return any([each is None or callable(each) for each in mask]) or len({shape_of(each) for each in mask}) > 1


def _read_array(values: Tensor, nvec: tuple[int, ...], batch: torch.Size) -> tuple[Mask, dict[str, Tensor]]:
    is_grid = values.dim() >= len(nvec) and all([values.shape[-i] == nvec[-i] for i in range(1, len(nvec) + 1)])
    if not is_grid and values.shape[-1:] == (sum(nvec),) == (math.prod(nvec),):
        raise ValueError(f"With axes {nvec}, a flat mask could be per axis or over tuples. Shape it, or pass a tuple.")
    if is_grid or values.shape[-1:] == (math.prod(nvec),):
        flags = MaskForm("tuples", nvec).read(values, batch)
        return None, {GRID: _with_batch(torch.unflatten(flags, -1, nvec), len(nvec), batch)}
    return torch.split(MaskForm("axes", nvec).read(values, batch), list(nvec), -1), {}


def _with_batch(values: Tensor, own_dims: int, batch: torch.Size) -> Tensor:
    return values.expand(*torch.broadcast_shapes(values.shape[:-own_dims], batch), *values.shape[-own_dims:])


def _read_part(mask: Mask, head: Head, part: Part, parts: dict[Hashable, Part], context: Tensor) -> Mask:
    if not part.given:
        params = context.new_zeros(()).expand(*context.shape[:-1], head.param_size)
        return head.read_mask(mask, params)
    sizes = [parts[key].size for key in part.given]

    def read(table: Any) -> Tensor:
        table = as_flags(table, context.device) if part.takes_flags else as_values(table, context.device)
        own = [part.size] if part.takes_flags else list(table.shape[-1:])
        if list(table.shape[-len(sizes) - 1 :]) != [*sizes, *own]:
            raise ValueError(
                f"Its mask is given {list(part.given)}, so it must end in the shape {brief((*sizes, *own))}, unlike "
                f"{tuple(table.shape)}."
            )
        return _with_batch(table, len(sizes) + 1, context.shape[:-1])

    return {key: read(each) for key, each in mask.items()} if isinstance(mask, Mapping) else read(mask)


def _unexpanded(table: Tensor, own_dims: int) -> Tensor:
    """A table that all rows share is pruned once."""
    while table.dim() > own_dims and table.stride(0) == 0 and len(table):
        table = table[0]
    return table


class LegalPaths:
    """A read mask, with its dead ends found."""

    def __init__(self, mask: Any, heads: dict[Hashable, Head], parts: dict[Hashable, Part], context: Tensor) -> None:
        self._masks, self._heads, self._parts = dict(mask or {}), heads, parts
        self._given = {key: part.given for key, part in parts.items()}
        self.forced = self._masks.pop(FORCED, ())
        pruner, keys = Pruner(list(parts)), list(parts)
        if GRID in self._masks:
            if any([part.condition for part in parts.values()]):
                raise ValueError(
                    "A grid cannot say where a part does not apply. With only_if, give each part its own mask."
                )
            self._masks[keys[-1]], self._given[keys[-1]] = self._masks.pop(GRID), tuple(keys[:-1])
        batches = [context.shape[:-1], *[force["where"].shape for force in self.forced]]
        for key in reversed(keys):
            own = in_part(key, self._own_table, key, context)
            if own is not None:
                batches.append(own.flags.shape[: own.flags.dim() - len(own.parts)])
                own = Table(own.parts, _unexpanded(own.flags, len(own.parts)))
            pruner.add(
                key, own, {each: _flags(values, parts[each], context) for each, values in parts[key].requires.items()}
            )
        self.batch, self._needs = torch.broadcast_shapes(*batches), pruner.needs
        self.possible = context.new_ones(self.batch, dtype=torch.bool)
        for flags in pruner.possible:
            self.possible = self.possible & flags

    def _own_table(self, key: Hashable, context: Tensor) -> Table | None:
        mask, given, head = self._masks.get(key), self._given[key], self._heads[key]
        if mask is None or callable(mask):
            return None
        if self._parts[key].takes_flags:
            return Table((*given, key), as_flags(mask))
        rows = tensors_in(mask)[0].shape[:-1] if given else context.shape[:-1]
        return Table(given, ~head.is_empty(zero_params(head).to(context.device).expand(*rows, -1), mask))

    def step_mask(self, key: Hashable, chosen: dict[Hashable, Action], params: Tensor) -> Mask:
        """What is legal after the choices so far, read by the part's head. It has not been forced yet."""
        mask, head, part = self._masks.get(key), self._heads[key], self._parts[key]
        if callable(mask):
            if (mask := mask(dict(chosen))) is None:
                raise ValueError("Its mask function returned None. It must return the mask.")
        elif self._given[key]:
            rows = self._indices(self._given[key], chosen)
            mask = map_tensors(lambda table: pick_rows(table, rows), mask)
        elif params.dim() > len(self.batch) + 1:  # several samples for each row
            mask = map_tensors(lambda each: each.expand(*params.shape[: -len(self.batch) - 1], *each.shape), mask)
        mask = head.read_mask(mask, params)
        for table in self._needs[key] if part.takes_flags else ():
            leads_on = pick_rows(table.flags, self._indices(table.parts[:-1], chosen)).expand(*params.shape[:-1], -1)
            mask = leads_on if mask is None else as_flags(mask) & leads_on
        return mask

    def _indices(self, keys: tuple[Hashable, ...], chosen: dict[Hashable, Action]) -> list[Tensor]:
        return [self._parts[key].index(chosen[key]) for key in keys]


def _flags(values: set[int], part: Part, like: Tensor) -> Tensor:
    return constant(tuple([value in values for value in part.values or ()]), like, torch.bool)
