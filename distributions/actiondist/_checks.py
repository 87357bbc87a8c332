"""Errors that say where the fault is. These run only once a cheap test has found one."""

from __future__ import annotations

import bisect
import itertools

import torch
from torch import Tensor

from actiondist._errors import InvalidInput, NoLegalAction, first_true
from actiondist._tensors import constant
from actiondist._types import Sizes


def name_slot(column: int, sizes: Sizes) -> str:
    """How messages call one column of a flat row, whose axes have these sizes."""
    starts = [0, *itertools.accumulate(sizes)]
    axis = bisect.bisect_right(starts, column) - 1
    return f"axis {axis}, slot {column - starts[axis]}"


def check_logits(logits: Tensor, sizes: Sizes) -> None:
    """Refuses NaN and +inf in logits `(..., sum(sizes))`. Illegal slots already hold -inf."""
    broken = logits.isnan() | logits.isposinf()
    if not broken.any():
        return
    *row, column = first_true(broken)
    value = "NaN" if logits[(*row, column)].isnan() else "+inf"
    raise InvalidInput(
        f"The logit of a legal action is {value} in {{row}}, {name_slot(column, sizes)}. The network "
        "has probably diverged: check the observations for NaN, and lower the learning rate.",
        row=row,
    )


def check_not_empty(empty: Tensor) -> None:
    """Refuses an axis with no legal value. `empty` is shaped `(..., axes)`."""
    if not empty.any():
        return
    axis = first_true(empty)[-1]
    raise NoLegalAction(
        f"No legal action in {{row}}, axis {axis}: every slot is masked or -inf. Keep one action legal, or build "
        "the head or distribution with on_empty='uniform' if such rows are padding, final observations or dead agents.",
        rows=empty.any(-1),
    )


def check_actions(actions: Tensor, sizes: Sizes) -> None:
    """Refuses actions `(..., axes)` unless each is a whole number from 0 to its axis's size less 1."""
    if actions.dtype == torch.long and _are_in_range(actions, sizes):
        return
    outside = (actions < 0) | (actions >= constant(sizes, actions))
    if actions.is_floating_point():
        outside |= actions != actions.floor()
    if not outside.any():
        return
    *row, axis = first_true(outside)
    raise InvalidInput(
        f"Action {actions[(*row, axis)].item()} in {{row}}, axis {axis} is out of range: it must be a whole number "
        f"from 0 to {sizes[axis] - 1}.",
        row=row,
    )


def _are_in_range(actions: Tensor, sizes: Sizes) -> bool:
    """The quick test, which waits for the device only once."""
    if min(sizes) == max(sizes):
        return torch.equal(actions.clamp(0, sizes[0] - 1), actions)
    highest = constant(tuple([size - 1 for size in sizes]), actions)
    return torch.equal(actions.clamp(constant(0, actions), highest), actions)
