"""Masks whose rows are picked by earlier choices, and finding the values that lead only to dead ends.

This is variable elimination (Dechter 1999, "Bucket elimination"), from the last part back to the first. It costs the
size of the tables that it joins, and not that of the action space.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist.masks._parsed import any_flag

# A joined table is reported if a row of it is this large, and so many times the tables that went into it.
_LARGE_ROW = 2**20
_LARGE_GROWTH = 16
_MAX_BYTES = 2**32


class Table(NamedTuple):
    """Flags shaped `(*batch, *sizes)`, with a dimension for each of `parts`, in the order in which they are chosen."""

    parts: tuple[Hashable, ...]
    flags: Tensor

    @property
    def batch(self) -> torch.Size:
        return self.flags.shape[: self.flags.dim() - len(self.parts)]

    @property
    def sizes(self) -> torch.Size:
        return self.flags.shape[self.flags.dim() - len(self.parts) :]

    def over(self, parts: Sequence[Hashable]) -> Tensor:
        """The flags, with a dimension of size 1 for each of `parts` that the table lacks."""
        flags = self.flags
        for from_end, part in enumerate(reversed(parts), start=1):
            if part not in self.parts:
                flags = flags.unsqueeze(-from_end)
        return flags


def pick_rows(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """From `(..., *sizes, width)` and an index into each of `sizes` to `(..., width)`."""
    if not indices:
        return table
    sizes = table.shape[-len(indices) - 1 : -1]
    row = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        row = row * size + index
    rows = table.flatten(-len(indices) - 1, -2)
    batch = torch.broadcast_shapes(rows.shape[:-2], row.shape)
    index = row.expand(batch)[..., None, None].expand(*batch, 1, rows.shape[-1])
    return rows.expand(*batch, -1, -1).gather(-2, index).squeeze(-2)


class Pruner:
    """Collects what the later parts need of each part's choice. Give it the parts from the last to the first.

    Attributes:
        needs: For each part, the tables that end in it. A choice leads to a whole action if all of them allow it.
    """

    def __init__(self, order: Sequence[Hashable]) -> None:
        self._order = list(order)
        self.needs: dict[Hashable, list[Table]] = {part: [] for part in order}
        self._feasible: list[Tensor] = []

    def require(self, table: Table) -> None:
        """Adds a table that every action must satisfy. It must not involve a part that has been eliminated."""
        if table.parts:
            self.needs[table.parts[-1]].append(table)
        else:
            self._feasible.append(table.flags)

    def eliminate(self, part: Hashable, legal: Table | None, applies: Mapping[Hashable, Tensor]) -> None:
        """Replaces all tables about `part` by one about the parts before it: whether some value of it will do.

        Args:
            part: The last part that has not been eliminated.
            legal: Its own mask, or None if that allows everything.
            applies: `legal` counts only where each of these earlier parts has a value whose flag is set.
        """
        later = self.needs[part]
        if legal is None:
            if later:
                self.require(self._for_some_value(part, later))
            return

        leads_on = self._for_some_value(part, [*later, legal])
        if applies:
            does_apply = self._join([Table((key,), flags) for key, flags in applies.items()])
            without_part = [Table(does_apply.parts, ~does_apply.flags)]
            if later:
                without_part.append(self._for_some_value(part, later))
            leads_on = self._either(leads_on, self._join(without_part))
        self.require(leads_on)

    def has_action(self, batch: Sequence[int], device: torch.device) -> Tensor:
        """Once all parts are eliminated, the rows in which a whole action is legal."""
        every_row = torch.ones(tuple(batch), dtype=torch.bool, device=device)
        return functools.reduce(torch.logical_and, self._feasible, every_row)

    def _for_some_value(self, part: Hashable, tables: Sequence[Table]) -> Table:
        joint = self._join(tables)
        if joint.parts[-1:] != (part,):
            return joint
        return Table(joint.parts[:-1], any_flag(joint.flags))

    def _join(self, tables: Sequence[Table]) -> Table:
        """What all of the tables allow."""
        if len(tables) == 1:
            return tables[0]
        parts = self._parts_of(tables)
        return Table(parts, functools.reduce(torch.logical_and, [table.over(parts) for table in tables]))

    def _either(self, first: Table, second: Table) -> Table:
        parts = self._parts_of([first, second])
        return Table(parts, first.over(parts) | second.over(parts))

    def _parts_of(self, tables: Sequence[Table]) -> tuple[Hashable, ...]:
        """The parts of the table that combines these, once its size is known to be acceptable."""
        sizes: dict[Hashable, int] = {}
        for table in tables:
            sizes.update(zip(table.parts, table.sizes, strict=True))
        parts = tuple([part for part in self._order if part in sizes])
        _check_size(parts, math.prod(list(sizes.values())), tables)
        return parts


def _check_size(parts: Sequence[Hashable], row_size: int, tables: Sequence[Table]) -> None:
    if row_size <= _LARGE_ROW or row_size <= _LARGE_GROWTH * sum([math.prod(table.sizes) for table in tables]):
        return
    message = (
        f"Finding dead ends needs a table over the parts {list(parts)}, with {row_size:,} entries for each row, "
        f"because the tables in `given` share {parts[-1]!r} and that is chosen last of them. Move that part before "
        "the others."
    )
    rows = math.prod(torch.broadcast_shapes(*[table.batch for table in tables]))
    if rows * row_size > _MAX_BYTES:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)
