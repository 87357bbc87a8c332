"""The resources of a subset or a budget: their own costs and limits, and those that a mask puts in their place."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actiondist._errors import InvalidInput, first_true
from actiondist._tensors import brief, constant
from actiondist._types import ArrayLike, Sizes
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import check_whole_numbers, for_each_value, is_not_whole
from actiondist.masks._parsed import LIMIT_KEYS, Limits

Total = int | tuple[int, int]
Totals = Total | Mapping[Any, Total]
Costs: TypeAlias = "ArrayLike | Mapping[Any, ArrayLike | None] | None"

MAX_TOTAL = 10_000
# For several resources: the number of axes times that of the combinations of amounts. A row needs 16 bytes for each.
MAX_STATES = 50_000_000


class ResourceLimit(NamedTuple):
    """One resource of a head. Its methods take what a mask gives for it, which may be nothing.

    Attributes:
        name: Its key in the mask, or None if the head was given one limit and no names.
        low: The lowest lower limit that a row may have, and the default.
        high: The highest upper limit that a row may have, and the default.
        costs: The default cost of each value of each axis, flat.
    """

    name: Hashable
    low: int
    high: int
    costs: tuple[int, ...]

    def own_numbers(self) -> tuple[int, ...]:
        """Its share of the final logits of a row without a mask."""
        return (*self.costs, self.low, self.high)

    def numbers(self, given: Limits, form: MaskForm, like: Tensor) -> list[Tensor]:
        """Its share of the final logits: the costs, the lower limit and the upper. Their batch shapes broadcast."""
        costs, low, high = constant(self.own_numbers(), like, like.dtype).split([len(self.costs), 1, 1])
        if "costs" in given:
            costs = for_each_value(given["costs"].detach().to(like), form, if_left_out=0.0)
        # Clamping changes no valid row. It keeps the others within the graph, where they cannot raise.
        if "low" in given:
            low = given["low"].detach().to(like).nan_to_num().clamp(self.low, self.high)
        if "high" in given:
            high = given["high"].detach().to(like).nan_to_num().clamp(self.low, self.high)
        return [costs, low, high]

    def reset(self, given: Limits, rows: Tensor) -> Limits:
        """What was given, but with its own costs and limits in these rows."""
        costs = constant(self.costs, rows)
        if "costs" in given and given["costs"].shape[-1] != len(costs):  # one for each item
            costs = costs[1::2]
        own: dict[str, Tensor | int] = {"low": self.low, "high": self.high, "costs": costs}
        replaced = Limits()
        for key, values in given.items():
            replaced[key] = torch.where(rows.unsqueeze(-1), own[key], values)
        return replaced

    def faults(self, given: Limits) -> list[Tensor]:
        """For each way in which a number can be faulty, the rows in which it is."""
        faults = [is_not_whole(given[key]) for key in LIMIT_KEYS if key in given]
        for key in ("low", "high"):
            if key in given:
                limit = given[key].squeeze(-1).float()  # a narrow integer could not hold the head's limits
                faults.append((limit < self.low) | (limit > self.high))
        return faults

    def check(self, given: Limits, is_invalid: Tensor) -> None:
        """Raises if the fault of the first invalid row lies in this resource."""
        row = tuple(first_true(is_invalid))
        if not any([is_faulty[row] for is_faulty in self.faults(given)]):
            return
        of_resource = "" if self.name is None else f" for {self.name!r}"
        check_whole_numbers(given, is_invalid, of_resource)
        low = int(given["low"][row]) if "low" in given else self.low
        high = int(given["high"][row]) if "high" in given else self.high
        raise InvalidInput(
            f"No legal action in {{row}}: its limits{of_resource}, {low} to {high}, are not within the head's, "
            f"{self.low} to {self.high}. Give the head the widest limits that can occur.",
            rows=is_invalid,
        )


def as_resources(total: Totals, costs: Costs, nvec: Sizes) -> tuple[ResourceLimit, ...]:
    """Checks a head's arguments."""
    if not isinstance(total, Mapping):
        if isinstance(costs, Mapping):
            raise ValueError(f"costs names the resources {list(costs)}, so the limit must be a dict of those too.")
        return (ResourceLimit(None, *_as_total(total), _as_costs(costs, nvec)),)

    if not total or any(name in (None, "legal", *LIMIT_KEYS) for name in total):
        raise ValueError(
            "A dict of limits goes from the names of resources to a limit for each, as in {'weight': (0, 40)}. None "
            f"may be called 'legal', 'low', 'high' or 'costs', unlike in {brief(total)}."
        )
    if costs is None:
        costs = {}
    if not isinstance(costs, Mapping) or any(name not in total for name in costs):
        raise ValueError(f"costs must be a dict with any of the resources {list(total)}, not {brief(costs)}.")
    resources = tuple(
        ResourceLimit(name, *_as_total(limit), _as_costs(costs.get(name), nvec)) for name, limit in total.items()
    )
    _check_size(resources, len(nvec))
    return resources


def _check_size(resources: tuple[ResourceLimit, ...], num_axes: int) -> None:
    combinations = math.prod([resource.high + 1 for resource in resources])
    if len(resources) > 1 and num_axes * combinations > MAX_STATES:
        raise ValueError(
            f"The resources have {combinations:,} combinations of amounts, on each of {num_axes:,} axes, and the "
            f"product may be at most {MAX_STATES:,}, as time and memory grow with it. Use coarser units: divide a "
            "resource's costs and limit by the same number, and round the costs up."
        )


def _as_total(total: Total) -> tuple[int, int]:
    refusal = f"The limit must be a whole number, 0 or more, or a pair (low, high) of them, not {total!r}."
    pair = total if isinstance(total, Sequence) else (total, total)
    try:
        low, high = map(operator.index, pair)
    except (TypeError, ValueError):
        raise ValueError(refusal) from None
    if not 0 <= low <= high:
        raise ValueError(refusal)
    if high > MAX_TOTAL:
        raise ValueError(
            f"The limit may be at most {MAX_TOTAL:,}, not {high:,}, as time and memory grow with it. Use coarser "
            "units: divide the costs and the limit by the same number, and round the costs up."
        )
    return low, high


def _as_costs(costs: ArrayLike | None, nvec: Sizes) -> tuple[int, ...]:
    """The cost of each value of each axis, flat. By default a value costs itself."""
    if costs is None:
        return tuple([value for size in nvec for value in range(size)])
    given = np.asarray(costs)
    if given.shape != (sum(nvec),) or (given < 0).any() or (given % 1 != 0).any():
        raise ValueError(f"costs must be {sum(nvec)} whole numbers, 0 or more, one per slot, not {brief(costs)}.")
    return tuple(given.astype(int).tolist())
