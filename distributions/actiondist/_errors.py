"""The errors for a row that has no action. They say where the fault is in fields, so that nobody parses a message."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar

from torch import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def first_true(flags: Tensor) -> list[int]:
    """The index of the first flag that is set, with an entry for each dimension."""
    return [int(index) for index in flags.nonzero()[0]]  # in torch 2.6, `tolist` fails under `torch.func`


def name_row(index: Sequence[int]) -> str:
    """How messages call the row with this index. A policy without batch dimensions has just row 0."""
    if len(index) > 1:
        return f"row {tuple(index)}"
    if len(index) == 1:
        return f"row {index[0]}"
    return "row 0"


class RowError(ValueError):
    """What `NoLegalAction` and `InvalidInput` share."""

    def __init__(
        self, message: str | RowError, *, row: Sequence[int] | None = None, rows: Tensor | None = None
    ) -> None:
        super().__init__()
        if row is None and rows is not None:
            row = first_true(rows)
        self.row = None if row is None else tuple(row)
        self.rows = rows
        self.part: tuple[Hashable, ...] = ()
        self.entity: tuple[int, ...] = ()
        self._template = str(message)  # Gymnasium's vector environments raise `type(error)(error)`
        self._render()

    def _add_context(self, before: str = "", after: str = "") -> None:
        self._template = before + self._template + after
        self._render()

    def _add_part(self, key: Hashable) -> None:
        self.part = (key, *self.part)
        self._add_context(before=f"In part {key!r}: ")

    def _renumber(self, row: Sequence[int], rows: Tensor | None, entity: int | None = None) -> None:
        """For a container that gave its part other rows than its own."""
        self.row = tuple(row)
        self.rows = rows
        if entity is not None:
            self.entity = (entity, *self.entity)
        self._render()

    def _render(self) -> None:
        place = [name_row(self.row or ())]
        place += [f"entity {entity}" for entity in self.entity]
        self.args = (self._template.replace("{row}", ", ".join(place)),)


class NoLegalAction(RowError):
    """A row is infeasible: its mask is well formed, and leaves nothing to choose.

    Args:
        message: The cause and the fix. `{row}` in it stands for the row, which a container may renumber.
        row: The index of the row. By default, that of the first of `rows`.
        rows: A bool for each row of the batch, True in all that have this fault.

    Attributes:
        row: The index of the first such row, with an entry for each batch dimension.
        rows: As given, or None.
        part: The keys that lead to the part, outermost first. It is empty for a head without parts.
        entity: The entity's number in each `PerEntityHead` on the way, outermost first.
    """


class InvalidInput(RowError):
    """A row's input is faulty: NaN, a limit outside the head's, or an action out of range.

    It is never pruned or made uniform. It has the arguments and attributes of `NoLegalAction`. Pass `rows` only for a
    fault of the mask, which padding may have too: a row that does not count is then left out and the call repeated.
    """


def in_part(
    key: Hashable, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Calls `function`, so that its errors give the path to the part `key`."""
    try:
        return function(*args, **kwargs)
    except RowError as error:
        error._add_part(key)
        raise
    except ValueError as error:
        if type(error) is not ValueError:  # the user's own class, which they may want to catch
            raise
        located = InvalidInput(str(error))
        located._add_part(key)
        raise located from error
