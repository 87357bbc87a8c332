"""From an autoregressive head's parsed mask to the mask of each step, without the values that lead to dead ends."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from actiondist._errors import InvalidInput, first_true, in_part
from actiondist._nested import map_tensors, tensors_in
from actiondist._tensors import constant
from actiondist._types import Action, Mask, MaskFunction, ParsedMask
from actiondist._waits import can_read_now, has_fault, should_check
from actiondist.heads._padding import live_logits
from actiondist.heads._parts import zero_scores
from actiondist.heads._path_masks import FORCED, GRID, Forced
from actiondist.heads._path_parts import Part
from actiondist.masks._flags import as_flags
from actiondist.masks._functions import as_pending, functions_in, is_function, live_rows, with_sample_dims
from actiondist.masks._legal_indices import LegalIndices
from actiondist.masks._parsed import any_flag, for_each_entry, select_flags
from actiondist.masks._tables import Pruner, Table, pick_rows


class LegalPaths:
    """A parsed mask, with its dead ends found.

    Each part's mask becomes a `Table` of what it allows after the choices that it is given. A `Pruner` turns those
    into what the later parts need of each choice. A mask function cannot be looked into, so it allows everything.

    A part with `on_empty="uniform"` is a dead end like any other in a row that has a path round it. Only in a row that
    has none does its empty mask allow all values, and then the dead ends are found again.

    Attributes:
        batch: The batch shape of the context and all masks together.
        live: The rows that count, or None for all. A container that leaves rows out replaces their tensors, but can
            only note them on a mask function, as `PendingMask.live`.
        forced: What `force` has added.
    """

    def __init__(self, mask: Mapping[Hashable, Any] | None, parts: dict[Hashable, Part], context: Tensor) -> None:
        self._masks = dict(mask or {})
        self._parts = {key: part.under(self._masks.get(key)) for key, part in parts.items()}
        self._device = context.device
        self.forced: tuple[Forced, ...] = self._masks.pop(FORCED, ())
        self.live = live_rows(self._masks)
        if GRID in self._masks:
            self._give_grid_to_last_part()

        self._tables: dict[Hashable, Table] = {}
        batches = [context.shape[:-1], *[forced["where"].shape for forced in self.forced]]
        for key, part_mask in self._masks.items():
            if not is_function(part_mask):
                table = in_part(key, self._table_of, self._parts[key], context.shape[:-1])
                batches.append(table.batch)
                self._tables[key] = _without_repeated_rows(table)
        self.batch = torch.Size(torch.broadcast_shapes(*batches))

        self._pruner = self._prune(self._tables)
        if any([self._parts[key].spec.on_empty == "uniform" for key in self._tables]):
            self._tables = self._with_uniform_parts_open(~self.has_action())
            self._pruner = self._prune(self._tables)

    def has_action(self) -> Tensor:
        """The rows in which some path reaches the last part."""
        return self._pruner.has_action(self.batch, self._device)

    def all_parts_are_empty(self) -> Tensor:
        """The rows in which no part's mask allows anything."""
        rows = torch.ones(self.batch, dtype=torch.bool, device=self._device)
        for key, part in self._parts.items():
            if key not in self._tables:
                return ~rows
            table = self._table_of(part, self.batch)
            rows = rows & ~table.flags.unsqueeze(-1).flatten(len(table.batch)).any(-1)
        return rows

    def step_mask(self, key: Hashable, chosen: dict[Hashable, Action], params: Tensor) -> ParsedMask:
        """What is legal after the choices so far, as the part's head reads it. It has not been forced yet."""
        part = self._parts[key]
        mask = self._masks.get(key)
        sample_shape = params.shape[: params.dim() - 1 - len(self.batch)]
        if is_function(mask):
            mask = _call(mask, part, chosen, params, len(sample_shape))
        elif part.given:
            indices = self._indices(part.given, chosen)
            mask = map_tensors(lambda table: pick_rows(table, indices), mask)
        else:
            mask = with_sample_dims(mask, sample_shape)
        parsed = part.head.read_mask(mask, params)

        needs = self._pruner.needs[key]
        if not needs or not part.under(parsed).takes_flags:
            return parsed
        leads_on = None
        for table in needs:
            allowed = pick_rows(table.flags, self._indices(table.parts[:-1], chosen))
            leads_on = allowed if leads_on is None else leads_on & allowed
        assert leads_on is not None
        return _without_dead_ends(parsed, leads_on.expand(*params.shape[:-1], -1), part)

    def validate(self, context: Tensor) -> None:
        """Reports the faults that a path would meet only by chance."""
        if not should_check(context):
            return
        for key, part in self._parts.items():
            if is_function(self._masks.get(key)):
                return  # what comes after it may be out of reach
            if not part.takes_flags and any([has_fault(~table.flags) for table in self._pruner.needs[key]]):
                warnings.warn(
                    f"Some values of the part {key!r} lead only to dead ends. They cannot be pruned, because its mask "
                    "is not a flag for each value. Make them illegal in its own mask.",
                    stacklevel=2,
                )
            may_be_missed = part.condition is not None or len(part.given) > 0
            is_checked = part.takes_flags and isinstance(self._masks.get(key), Tensor)  # when it was parsed
            if may_be_missed and key in self._tables and not is_checked and not part.head.follows_paths:
                in_part(key, self._validate_part, part)

    # Tables

    def _give_grid_to_last_part(self) -> None:
        """A grid is the last part's table, given all the others."""
        if any([part.condition is not None for part in self._parts.values()]):
            raise ValueError(
                "A mask shaped like the action grid cannot express that a part does not apply. With only_if, give "
                "each part its own mask."
            )
        *earlier, last = self._parts
        self._masks[last] = self._masks.pop(GRID)
        self._parts[last] = dataclasses.replace(self._parts[last], given=tuple(earlier))

    def _table_of(self, part: Part, batch: Sequence[int]) -> Table:
        """What the part's mask allows: a flag for each of its values if it takes flags, and else one for them all."""
        mask = self._masks[part.key]
        if part.takes_flags:
            return Table((*part.given, part.key), _flags_of(mask, part))
        return Table(part.given, ~part.head.is_empty(self._scores_for_table(part, batch), mask))

    def _scores_for_table(self, part: Part, batch: Sequence[int]) -> Tensor:
        """`params` for running a part's head on every row of its table at once."""
        if part.given:
            batch = torch.broadcast_shapes(*[table.shape[:-1] for table in tensors_in(self._masks[part.key])])
        return zero_scores(part.head, batch, self._device)

    def _prune(self, tables: dict[Hashable, Table], required: Sequence[Table] = ()) -> Pruner:
        pruner = Pruner(list(self._parts))
        for table in required:
            pruner.require(table)
        for key, part in reversed(self._parts.items()):
            pruner.eliminate(key, tables.get(key), self._values_that_apply(part))
        return pruner

    def _values_that_apply(self, part: Part) -> dict[Hashable, Tensor]:
        """For each part in the chain of conditions, a flag for each value: whether `part` can apply after it."""
        like = torch.empty(0, device=self._device)
        flags = {}
        for key, wanted in part.requires.items():
            flags[key] = constant(tuple([value in wanted for value in self._parts[key].values]), like, torch.bool)
        return flags

    def _with_uniform_parts_open(self, rows: Tensor) -> dict[Hashable, Table]:
        """The tables, in which a part that becomes uniform is no dead end in these rows.

        In the other rows a path avoids its empty mask, and that is better than an action that the mask forbids.
        """
        tables = dict(self._tables)
        for key, table in self._tables.items():
            part = self._parts[key]
            if part.spec.on_empty != "uniform":
                continue
            flags = table.flags.expand((*self.batch, *table.sizes))
            is_empty = ~any_flag(flags).unsqueeze(-1) if part.takes_flags else ~flags
            tables[key] = Table(table.parts, flags | (is_empty & for_each_entry(rows, flags)))
        return tables

    def _indices(self, keys: Sequence[Hashable], chosen: Mapping[Hashable, Any]) -> list[Tensor]:
        return [self._parts[key].index_of(chosen[key]) for key in keys]

    def _validate_part(self, part: Part) -> None:
        """Raises if the part's mask is invalid anywhere that a legal path leads to."""
        params = self._scores_for_table(part, self.batch)
        mask = part.head.read_mask(self._masks[part.key], params)
        unchecked = ~part.head.is_empty(params, mask)
        while not can_read_now(unchecked) or unchecked.any():
            try:
                with torch.no_grad():
                    live_logits(part.head, params, mask, unchecked)
                return
            except InvalidInput as error:
                if error.rows is None or not (error.rows & unchecked).any():
                    return  # the walk will report it
                is_faulty = error.rows & unchecked
                self._raise_if_reached(part, params, mask, is_faulty)
                unchecked = unchecked & ~is_faulty

    def _raise_if_reached(self, part: Part, params: Tensor, mask: ParsedMask, is_faulty: Tensor) -> None:
        applies = [Table((key,), flags) for key, flags in self._values_that_apply(part).items()]
        pruner = self._prune(self._tables, required=[Table(part.given, is_faulty), *applies])
        is_reached = pruner.has_action(self.batch, self._device)
        if not is_reached.any():
            return
        try:
            live_logits(part.head, params, mask, is_faulty & for_each_entry(is_reached, is_faulty))
        except InvalidInput as error:
            error._renumber(first_true(is_reached), is_reached)
            raise


def _without_repeated_rows(table: Table) -> Table:
    """A table that all rows share is pruned once."""
    flags = table.flags
    while flags.dim() > len(table.parts) and flags.stride(0) == 0 and len(flags):
        flags = flags[0]
    return Table(table.parts, flags)


def _flags_of(mask: ParsedMask, part: Part) -> Tensor:
    """The mask of a part that takes flags, as bools. The part's head reports faulty indices."""
    if not isinstance(mask, LegalIndices):
        return as_flags(mask)
    size = len(part.values)
    with_padding = torch.zeros((*mask.indices.shape[:-1], size + 1), dtype=torch.bool, device=mask.indices.device)
    return with_padding.scatter(-1, mask.indices.long().clamp(-1, size - 1) + 1, True)[..., 1:]


def _without_dead_ends(mask: ParsedMask, leads_on: Tensor, part: Part) -> ParsedMask:
    """Narrows the mask of a part that takes flags to the values `leads_on`."""
    if mask is None:
        mask = torch.ones_like(leads_on)
    own = _flags_of(mask, part)
    legal = own & leads_on
    if part.spec.on_empty == "uniform":
        # It may become uniform only if its own mask is empty. Otherwise the later part must report the dead end.
        keeps_own = any_flag(own) | leads_on.all(-1)
        fallback = select_flags(keeps_own.unsqueeze(-1), own, leads_on)
        legal = select_flags(any_flag(legal).unsqueeze(-1), legal, fallback)
    return legal.to(part.spec.mask_dtype)


def _call(function: MaskFunction, part: Part, chosen: dict[Hashable, Action], params: Tensor, sample_dims: int) -> Mask:
    """Calls a mask function. `params` has so many dimensions of samples before the batch.

    The function was written for the batch, and with further dimensions it could broadcast in another way and give a
    wrong mask of the right shape. So it is called for each sample in turn.
    """
    sample_dims += as_pending(function).sample_dims
    has_samples_and_batch = 0 < sample_dims < params.dim() - 1 and params.numel() > 0
    if not has_samples_and_batch:
        return _result_of(function, chosen)

    sample_shape = params.shape[:sample_dims]
    masks: list[ParsedMask] = []
    for sample in itertools.product(*[range(size) for size in sample_shape]):
        mask = _result_of(function, _pick_sample(chosen, sample))
        masks.append(part.head.read_mask(mask, params[sample]))
        if functions_in(masks[0]):  # further functions cannot be stacked
            return _result_of(function, chosen)
    return map_tensors(lambda *each: torch.unflatten(torch.stack(each), 0, sample_shape), *masks)


def _pick_sample(chosen: dict[Hashable, Action], sample: tuple[int, ...]) -> dict[Hashable, Action]:
    return map_tensors(lambda choice: choice[sample], chosen)


def _result_of(function: MaskFunction, chosen: dict[Hashable, Action]) -> Mask:
    mask = function(dict(chosen))
    if mask is None:
        raise ValueError("Its mask function returned None. It must return the mask.")
    return mask
