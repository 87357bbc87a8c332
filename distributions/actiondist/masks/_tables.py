"""Masks whose rows are picked by earlier choices, with the values that lead only to dead ends taken out.

This is variable elimination, from the last part back. It costs the size of the tables, not of the action space.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import is_eager


class Table(NamedTuple):
    """Shaped `(..., *sizes)`, with a dimension for each of `parts`, which are in the order they are chosen."""

    parts: tuple[Hashable, ...]
    flags: Tensor


def pick_rows(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """From `(..., *sizes, width)` and an index into each of `sizes` to `(..., width)`."""
    if not indices:
        return table
    sizes = table.shape[-len(indices) - 1 : -1]
    row = functools.reduce(torch.add, [index * math.prod(sizes[i + 1 :]) for i, index in enumerate(indices)])
    rows = table.flatten(-len(indices) - 1, -2)
    batch = torch.broadcast_shapes(rows.shape[:-2], row.shape)
    index = row.expand(batch)[..., None, None].expand(*batch, 1, rows.shape[-1])
    return rows.expand(*batch, -1, -1).gather(-2, index).squeeze(-2)


def any_flag(flags: Tensor) -> Tensor:
    """`any(-1)`, which on a CPU is not vectorised."""
    return flags.view(torch.uint8).amax(-1) != 0 if is_eager(flags) and flags.numel() else flags.any(-1)


def _spread(table: Table, parts: Sequence[Hashable]) -> Tensor:
    """With a dimension of 1 for each of `parts` that the table lacks."""
    flags = table.flags
    for back, part in enumerate(reversed(parts), 1):
        flags = flags if part in table.parts else flags.unsqueeze(-back)
    return flags


class Pruner:
    """Collects what each part needs of the choices before it. Give it the parts from the last to the first."""

    def __init__(self, order: Sequence[Hashable]) -> None:
        self._order = list(order)
        self.needs: dict[Hashable, list[Table]] = {part: [] for part in order}  # by their last part
        self.possible: list[Tensor] = []  # a flag per row

    def add(self, part: Hashable, own: Table | None, applies: Mapping[Hashable, Tensor]) -> None:
        """`own` says what is legal, and matters only where each earlier part has one of the values in `applies`."""
        later = self.needs[part]
        if own is None and not later:
            return
        result = self._for_some_value(part, later if own is None else [*later, own])
        if own is not None and applies:
            rest = [self._for_some_value(part, later)] if later else []
            skipped = self._all([Table((key,), flags) for key, flags in applies.items()])
            skipped = self._all([Table(skipped.parts, ~skipped.flags), *rest])
            parts = self._union([result, skipped])
            result = Table(parts, _spread(result, parts) | _spread(skipped, parts))
        if result.parts:
            self.needs[result.parts[-1]].append(result)
        else:
            self.possible.append(result.flags)

    def _union(self, tables: Sequence[Table]) -> tuple[Hashable, ...]:
        return tuple([part for part in self._order if any([part in table.parts for table in tables])])

    def _all(self, tables: Sequence[Table]) -> Table:
        parts = self._union(tables)
        return Table(parts, functools.reduce(torch.logical_and, [_spread(table, parts) for table in tables]))

    def _for_some_value(self, part: Hashable, tables: Sequence[Table]) -> Table:
        joint = self._all(tables)
        return Table(joint.parts[:-1], any_flag(joint.flags)) if joint.parts[-1:] == (part,) else joint
