"""Errors that say where the fault is. These run only once a cheap test has found one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from actiondist._tensors import Sizes, constant

_T = TypeVar("_T")


class NoLegalAction(ValueError):
    """A row leaves nothing to choose. That is a fault on a live step, and routine in padding."""


class FaultyIndices(NoLegalAction):
    """A list of legal actions has one twice, or out of range. That too is routine in padding, which holds zeros."""


def first_true(flags: Tensor) -> list[int]:
    return [int(index) for index in flags.nonzero()[0]]  # in torch 2.6, `tolist` fails under `torch.func`


def name_row(index: list[int]) -> str:
    return f"row {tuple(index)}" if len(index) > 1 else f"row {index[0] if index else 0}"


def check_logits(logits: Tensor, sizes: Sizes) -> None:
    """Refuse NaN and +inf. Illegal slots already hold -inf."""
    broken = logits.isnan() | logits.isposinf()
    if broken.any():
        *row, column = where = first_true(broken)
        starts = [0, *itertools.accumulate(sizes)]
        axis = bisect.bisect_right(starts, column) - 1
        raise ValueError(
            f"The logit of a legal action is {'NaN' if logits[tuple(where)].isnan() else '+inf'} in "
            f"{name_row(row)}, axis {axis}, slot {column - starts[axis]}. The network has probably "
            "diverged: check the observations for NaN, and lower the learning rate."
        )


def check_not_empty(empty: Tensor) -> None:
    """`empty` has a flag per row and axis."""
    if empty.any():
        *row, axis = first_true(empty)
        raise NoLegalAction(
            f"No legal action in {name_row(row)}, axis {axis}: every slot is masked or -inf. Keep one "
            "action legal, or pass on_empty='uniform' if such rows are padding or final observations."
        )


def check_actions(actions: Tensor, sizes: Sizes) -> None:
    """`actions` has a value per row and axis."""
    if actions.dtype == torch.long:  # the usual case, with one wait
        equal = min(sizes) == max(sizes)
        ends = (0, sizes[0] - 1) if equal else (constant(0, actions), constant(tuple([n - 1 for n in sizes]), actions))
        if torch.equal(actions.clamp(*ends), actions):
            return
    outside = (actions < 0) | (actions >= constant(sizes, actions))
    if actions.is_floating_point():
        outside |= actions != actions.floor()
    if outside.any():
        *row, axis = where = first_true(outside)
        raise ValueError(
            f"Action {actions[tuple(where)].item()} in {name_row(row)}, axis {axis} is out of range: "
            f"it must be a whole number from 0 to {sizes[axis] - 1}."
        )


def in_part(key: Hashable, function: Callable[..., _T], *args: Any) -> _T:
    """Calls `function`, so that its errors give the path to the part."""
    try:
        return function(*args)
    except ValueError as error:
        error.args = (f"In part {key!r}: {error}",)
        raise
