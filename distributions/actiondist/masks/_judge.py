"""Judging one action by one row's mask, with no policy.

An environment wrapper does this on every step, so it is done in NumPy, where a call costs a fraction of one in
torch. Masks are parsed by the readers that the heads use. Only the limits in the mask are checked: the limits of a
head are known to that head alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist._checks import check_actions, check_not_empty
from actiondist._errors import InvalidInput, NoLegalAction
from actiondist._types import ActionLike, Mask, Shape
from actiondist.masks._flags import as_flags, shape_of
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import check_whole_numbers, for_each_value, read_bounds, read_totals
from actiondist.masks._ranges import RANGE_KEYS, flags_within, limits_each_axis, read_ranges
from actiondist.masks._totals import read_resources

_CPU = torch.device("cpu")


class IllegalAction(InvalidInput):
    """The mask is sound, and it forbids the action."""

    @classmethod
    def of(cls, action: ActionLike, reason: str = "") -> IllegalAction:
        return cls(f"The action {np.asarray(action).tolist()} is illegal{reason}.")


class DiscreteJudge:
    """Judges a discrete action by flags, by limits on each axis, or by limits on the totals of its costs.

    Args:
        form: The form of the flags.
        start: The lowest value of each axis, in row-major order.
    """

    def __init__(self, form: MaskForm, start: Sequence[int]) -> None:
        self._form = form
        self._start = np.array(start)
        self._sizes = np.array(form.sizes)
        self._offsets = np.cumsum([0, *form.softmaxes()[:-1]])  # of each softmax within the flat flags

    def check(self, mask: Mask, action: ActionLike = None, allow_empty: bool = False) -> None:
        """Raises `NoLegalAction` if the mask is empty, and `IllegalAction` if it forbids the action.

        Args:
            mask: One row's mask, or None.
            action: The action, or None to check only the mask.
            allow_empty: Whether an axis with no flag set is idle, and so accepts any value.
        """
        if not isinstance(mask, Mapping):
            self._check_flags(self._read_flags(mask), action, allow_empty)
            return
        if any(isinstance(entry, Mapping) for entry in mask.values()):
            self._check_resources(mask, action, allow_empty)
            return
        if limits_each_axis({key: shape_of(value) for key, value in mask.items() if value is not None}, self._form):
            self._check_flags(self._read_flags(self._flags_within(mask)), action, allow_empty)
            return
        limits = read_totals(mask, self._form, _one_row())
        check_whole_numbers(limits)
        self._check_flags(self._read_flags(limits.get("legal")), action, allow_empty)
        self._check_total(limits, action)

    def _check_resources(self, mask: Mapping[str, Mask], action: ActionLike, allow_empty: bool) -> None:
        try:
            given = read_resources(mask, [key for key in mask if key != "legal"], self._form, _one_row())
        except ValueError as error:
            raise ValueError(
                f"If only the policy's head can read a mask with the keys {list(mask)}, pass it as head=. Without it, "
                f"a nested entry is taken for the limits of a resource. {error}"
            ) from None
        self._check_flags(self._read_flags(given.flags), action, allow_empty)
        for name, limits in given.numbers.items():
            check_whole_numbers(limits, of_resource=f" for {name!r}")
            # A subset's items cost 1 by default, but a budget may have been built with costs of its own.
            if "costs" in limits or self._form.bits is not None:
                self._check_total(limits, action, of_resource=f" for {name!r}")

    def _check_total(self, limits: Mapping[str, Tensor], action: ActionLike, of_resource: str = "") -> None:
        low, high = _ordered_limits(limits)
        if action is None:
            return
        total = self._total_cost(limits.get("costs"), action)
        if not _is_within(total, low, high):
            raise IllegalAction.of(action, f": its costs{of_resource} add up to {total}, outside {low} to {high}")

    def _flags_within(self, mask: Mapping[str, Mask]) -> Tensor | None:
        shape = self._form.grid
        limits = read_ranges(mask, self._form, shape, _one_row())
        start = torch.from_numpy(self._start).reshape(shape)
        for key in limits.keys() & RANGE_KEYS:
            limits[key] = (limits[key].double() - start).reshape((-1,) if shape else ())
        return flags_within(limits, self._form)

    def _read_flags(self, mask: Mask) -> NDArray[np.bool_]:
        if mask is None:
            return np.ones(sum(self._form.softmaxes()), bool)
        flags = self._form.read(mask, (), _CPU)
        if flags.dim() != 1:
            raise ValueError(f"A mask of shape {shape_of(mask)} does not fit one action.")
        return flags.numpy()

    def _check_flags(self, flags: NDArray[np.bool_], action: ActionLike, allow_empty: bool) -> None:
        if action is None:
            is_legal = np.zeros(len(self._offsets), bool)
        else:
            is_legal = flags[self._offsets + self._slots(action)]
        if is_legal.all():  # so no softmax is empty
            return

        is_empty = ~np.logical_or.reduceat(flags, self._offsets)
        if not allow_empty:
            check_not_empty(torch.from_numpy(is_empty))
        is_accepted = is_legal | is_empty
        if action is None or is_accepted.all():
            return
        if self._form.kind == "tuples":
            raise IllegalAction.of(action)
        raise IllegalAction.of(action, f" on axis {is_accepted.argmin()}")

    def _total_cost(self, costs: Tensor | None, action: ActionLike) -> NDArray[Any]:
        """The sum over the axes of the chosen slot's cost. By default, slot `k` costs `k`."""
        slots = self._slots(action)
        if costs is None:
            return np.asarray(slots.sum())
        costs = for_each_value(costs, self._form, if_left_out=0)
        return np.asarray(costs.numpy()[self._offsets + slots].sum())

    def _slots(self, action: ActionLike) -> NDArray[np.intp]:
        """The slot that the action takes in each softmax."""
        values = np.asarray(action)
        if values.size != len(self._sizes):
            raise ValueError(f"The action {values.tolist()} does not have the shape {self._form.grid}.")
        axes = values.ravel() - self._start
        is_outside = (axes < 0) | (axes >= self._sizes) | (axes % 1 != 0)
        if is_outside.any():
            check_actions(torch.from_numpy(axes), self._form.sizes)
        slots: NDArray[np.intp] = axes.astype(np.intp)
        if self._form.kind == "tuples":
            return np.array([np.ravel_multi_index(tuple(slots), self._form.sizes)])
        return slots


class ContinuousJudge:
    """Judges a continuous action of this shape by its lower and upper limits."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def check(self, mask: Mask, action: ActionLike = None, allow_empty: bool = False) -> None:
        """As `DiscreteJudge.check`. There are no axes to be idle, so `allow_empty` has no effect."""
        if mask is None:
            return
        if not isinstance(mask, Mapping):
            as_flags(mask)  # a flag switches the part on or off, and forbids no value
            return
        low, high = _ordered_limits(read_bounds(mask, self._shape, _one_row()))
        if action is not None and not _is_within(np.asarray(action), low, high):
            raise IllegalAction.of(action, f": outside {low} to {high}")


def _one_row() -> Tensor:
    """Stands for a network's output, from which the readers take the batch shape and the device."""
    return torch.zeros(1, device=_CPU)


def _ordered_limits(limits: Mapping[str, Tensor]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lower and the upper limit, which are infinite if left out. Raises if nothing lies between them."""
    low: NDArray[Any] = np.asarray(limits.get("low", -np.inf))
    high: NDArray[Any] = np.asarray(limits.get("high", np.inf))
    if not np.all(low <= high):
        raise NoLegalAction(f"No legal action: the lower limit {low} is above the upper, {high}.")
    return low, high


def _is_within(value: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> bool:
    # In float32, because that is how a network gives an action that lies on a float64 limit.
    rounded = value.astype(np.float32)
    return bool(np.all(low.astype(np.float32) <= rounded) and np.all(rounded <= high.astype(np.float32)))
