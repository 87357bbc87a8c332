"""The constraints that most problems need, each written as an automaton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from actiondist._tensors import brief
from actiondist._types import ArrayLike, Sizes
from actiondist.constraints._automaton import Automaton, Constraint, as_starts


class Sum(Constraint):
    """`low <= start + sum over i of costs[i, a[i]] <= high`: a count, a total of hours, a weight or a balance.

    Args:
        costs: A whole number of either sign for each value of each axis, flat like the scores.
        low: The lowest legal total, or None for no limit.
        high: The highest legal total, or None for no limit.
        starts: The totals that the action may begin with, such as the hours already worked. A mask picks one for each
            row, and by default it is the first.

    Examples:
        >>> four_or_five_shifts = Sum([0, 1, 1] * 7, 4, 5)  # of seven days, where the value 0 is a day off
    """

    _if_too_large = "Use coarser units for its costs. For limits on totals alone, use BudgetHead or SubsetHead."

    def __init__(
        self, costs: ArrayLike, low: float | None = None, high: float | None = None, *, starts: Iterable[int] = (0,)
    ) -> None:
        self.costs = _whole_numbers(costs, "costs")
        self.low = _as_limit(low, "low", if_none=-math.inf)
        self.high = _as_limit(high, "high", if_none=math.inf)
        self.starts = _whole_numbers(as_starts(starts), "starts")

    def _automaton(self, nvec: Sizes) -> Automaton:
        if len(self.costs) != sum(nvec):
            raise ValueError(
                f"It has {len(self.costs)} costs, but needs one for each value of each axis, which is {sum(nvec)}."
            )
        remaining = iter(self.costs)
        costs = [tuple(itertools.islice(remaining, size)) for size in nvec]
        # Totals from which the limits are out of reach are dropped at once, which keeps the graph small.
        least_after = _sums_after([min(axis_costs) for axis_costs in costs])
        most_after = _sums_after([max(axis_costs) for axis_costs in costs])

        def step(total: int, axis: int, value: int) -> int | None:
            total += costs[axis][value]
            if total + least_after[axis] > self.high or total + most_after[axis] < self.low:
                return None
            return total

        return Automaton(step, starts=self.starts)


class AllDifferent(Constraint):
    """No two of these axes take the same value, as in an assignment or a permutation.

    The graph has a state for each set of values that are taken, so this is for up to 17 values.

    Args:
        axes: The numbers of the axes. By default, all.
        ignore: Values that may repeat, such as one that stands for "idle".

    Examples:
        >>> each_task_once = AllDifferent(ignore=[0])
    """

    _if_too_large = "For many distinct items, use MatchingHead or RankingHead."

    def __init__(self, axes: Iterable[int] | None = None, *, ignore: Iterable[int] = ()) -> None:
        self.axes = None if axes is None else _whole_numbers(axes, "axes")
        self.ignore = _whole_numbers(ignore, "ignore")

    def _automaton(self, nvec: Sizes) -> Automaton:
        axes = tuple(range(len(nvec))) if self.axes is None else self.axes
        _check_axes(axes, nvec)
        for value in self.ignore:
            if not 0 <= value < max(nvec):
                raise ValueError(f"It ignores the value {value}, but values go from 0 to {max(nvec) - 1}.")
        own_axes = set(axes)
        last_axis = max(axes)

        def step(taken: tuple[int, ...], axis: int, value: int) -> tuple[int, ...] | None:
            if axis not in own_axes or value in self.ignore:
                return taken
            if value in taken:
                return None
            if axis == last_axis:  # what was taken no longer matters
                return ()
            return tuple(sorted((*taken, value)))

        return Automaton(step, starts=[()])


class Forbid(Constraint):
    """These combinations of values are illegal on those axes.

    Args:
        axes: The numbers of the axes, in any order. They need not be adjacent.
        tuples: Each has a value for each of `axes`, in that order.

    Examples:
        >>> no_early_after_late = [Forbid((day, day + 1), [(2, 1)]) for day in range(6)]
    """

    _if_too_large = "Put axes that constrain each other close together, or use a JointHead with a mask over tuples."

    def __init__(self, axes: Iterable[int], tuples: Iterable[Iterable[int]]) -> None:
        self.axes = _whole_numbers(axes, "axes")
        self.tuples = tuple(_whole_numbers(values, "Each of the tuples") for values in tuples)
        for values in self.tuples:
            if len(values) != len(self.axes):
                raise ValueError(f"The tuple {values} must have a value for each of the axes {self.axes}.")

    def _automaton(self, nvec: Sizes) -> Automaton:
        _check_axes(self.axes, nvec)
        forbidden = set()
        for values in self.tuples:
            by_axis = sorted(zip(self.axes, values, strict=True))
            for axis, value in by_axis:
                if not 0 <= value < nvec[axis]:
                    raise ValueError(f"It forbids {values}, but axis {axis} has the values 0 to {nvec[axis] - 1}.")
            forbidden.add(tuple(value for _, value in by_axis))
        prefixes = {values[:length] for values in forbidden for length in range(len(values))}

        def step(so_far: tuple[int, ...] | str, axis: int, value: int) -> tuple[int, ...] | str | None:
            """The state is the values so far, while they could still become a forbidden tuple."""
            if axis not in self.axes or isinstance(so_far, str):
                return so_far
            so_far = (*so_far, value)
            if so_far in forbidden:
                return None
            if so_far in prefixes:
                return so_far
            return "safe"

        return Automaton(step, starts=[()])


def _whole_numbers(values: object, name: str) -> tuple[int, ...]:
    """A flat sequence, array or tensor of whole numbers of any dtype, as a tuple."""
    refusal = f"{name} must be a flat sequence of whole numbers, not {brief(values)}."
    if hasattr(values, "tolist"):
        values = values.tolist()
    try:
        given = list(cast(Iterable[float], values))
        numbers = tuple(int(value) for value in given)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(refusal) from None
    if list(numbers) != given:
        raise ValueError(refusal)
    return numbers


def _as_limit(limit: float | None, name: str, if_none: float) -> float:
    if limit is None:
        return if_none
    if np.ndim(limit) != 0 or math.isnan(limit):
        raise ValueError(f"{name} must be one number or None, not {brief(limit)}. For one per row, use starts.")
    if hasattr(limit, "item"):
        return cast(float, limit.item())
    return limit


def _sums_after(values: Sequence[int]) -> list[int]:
    """For each position, the sum of the values that come after it."""
    total = sum(values)
    return [total - so_far for so_far in itertools.accumulate(values)]


def _check_axes(axes: tuple[int, ...], nvec: Sizes) -> None:
    is_in_range = all(0 <= axis < len(nvec) for axis in axes)
    if not axes or not is_in_range or len(set(axes)) < len(axes):
        raise ValueError(f"Its axes must be distinct numbers from 0 to {len(nvec) - 1}, unlike {brief(axes)}.")
