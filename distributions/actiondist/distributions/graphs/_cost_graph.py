"""The graph of a subset or a budget, in which a state is the amount that has been spent of each resource."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import is_eager
from actiondist.distributions.graphs._graph import DenseEdges, Graph, blocks_of_values


class Resource(NamedTuple):
    """The limit `low <= total cost <= high`, in each row.

    Attributes:
        costs: The cost of each value, as integers `(rows, axes, values)`. None exceeds `max_total + 1`.
        low: The lower limit of each row, `(rows,)`.
        high: The upper limit of each row, `(rows,)`.
        max_total: A number that no upper limit exceeds.
    """

    costs: Tensor
    low: Tensor
    high: Tensor
    max_total: int

    def select(self, rows: slice | Tensor) -> Resource:
        return Resource(self.costs[rows], self.low[rows], self.high[rows], self.max_total)

    def allows(self, totals: Tensor) -> Tensor:
        """Whether totals `(rows, n)` are within the limits."""
        return (totals >= self.low.unsqueeze(1)) & (totals <= self.high.unsqueeze(1))

    def equals(self, other: Resource) -> bool:
        has_same_limits = torch.equal(self.low, other.low) and torch.equal(self.high, other.high)
        return has_same_limits and torch.equal(self.costs, other.costs)


class CostGraph(Graph):
    """Each row has costs of its own, so the transitions are computed and not looked up.

    The amounts spent, each from 0 to its `max_total`, are the digits of a state's number. The first resource has the
    least significant digit. One more state, the last, is the dead one: there, some amount is above its `max_total`.
    """

    def __init__(self, resources: Sequence[Resource]) -> None:
        self.resources = resources
        self._dead_state = math.prod([resource.max_total + 1 for resource in resources])
        self._costs_by_axis: list[tuple[Tensor, ...]] | None = None

    def start(self) -> Tensor:
        return torch.zeros_like(self.resources[0].low)

    def is_final(self) -> Tensor:
        states = self.states().unsqueeze(0)
        is_final = states != self._dead_state
        for resource, amounts in zip(self.resources, self._amounts(states), strict=True):
            is_final = is_final & resource.allows(amounts)
        return is_final

    def num_states(self, axis: int) -> int:
        return self._dead_state + 1

    def successors(self, axis: int, states: Tensor) -> Tensor:
        return self.after_spending(states.unsqueeze(-1), self.costs_of(axis))

    def accepts(self, actions: Tensor) -> Tensor:
        is_within = [resource.allows(resource.costs.gather(-1, actions).sum(1)) for resource in self.resources]
        is_accepted = is_within[0]
        for is_within_next in is_within[1:]:
            is_accepted = is_accepted & is_within_next
        return is_accepted

    def dense_edges(self, axis: int) -> list[DenseEdges]:
        costs = self.resources[0].costs
        blocks = blocks_of_values(costs.shape[-1], self.num_states(axis), costs)
        return [_CostEdges(self, axis, values) for values in blocks]

    def select(self, rows: slice | Tensor) -> CostGraph:
        return CostGraph([resource.select(rows) for resource in self.resources])

    def size(self) -> int:
        num_axes = self.resources[0].costs.shape[1]
        return num_axes * self.num_states(0)

    def num_edges(self) -> int:
        return self.size() * self.resources[0].costs.shape[-1]

    def costs_of(self, axis: int) -> Sequence[Tensor]:
        """For each resource, the costs of an axis's values, `(rows, 1, values)`."""
        if self._costs_by_axis is None:  # one call for all axes is several times faster than one for each
            if not is_eager(self.resources[0].costs):  # a traced tensor must not outlive its trace
                return [resource.costs[:, axis].unsqueeze(1) for resource in self.resources]
            by_resource = [resource.costs.unsqueeze(2).unbind(1) for resource in self.resources]
            self._costs_by_axis = list(zip(*by_resource, strict=True))
        return self._costs_by_axis[axis]

    def states(self) -> Tensor:
        """The numbers of all states of a layer."""
        return torch.arange(self._dead_state + 1, device=self.resources[0].costs.device)

    def after_spending(self, states: Tensor, costs: Sequence[Tensor]) -> Tensor:
        """The states that follow on `states`, given a cost for each resource. All these tensors broadcast."""
        if len(self.resources) == 1:
            return (states + costs[0]).clamp_max(self._dead_state)

        is_dead = states == self._dead_state
        increase = torch.zeros_like(costs[0])
        place_value = 1
        for resource, amounts, cost in zip(self.resources, self._amounts(states), costs, strict=True):
            is_dead = is_dead | (cost > resource.max_total - amounts)
            increase = increase + place_value * cost
            place_value *= resource.max_total + 1
        return (states + increase).masked_fill(is_dead, self._dead_state)

    def _amounts(self, states: Tensor) -> list[Tensor]:
        """The digits of the states' numbers: for each resource, how much has been spent."""
        amounts = []
        for resource in self.resources:
            amounts.append(states % (resource.max_total + 1))
            states = states // (resource.max_total + 1)
        return amounts


class _CostEdges(DenseEdges):
    def __init__(self, graph: CostGraph, axis: int, values: range) -> None:
        super().__init__(values, graph.num_states(axis + 1))
        self._graph = graph
        self._costs = [resource.costs[:, axis, values.start : values.stop] for resource in graph.resources]

    def targets(self) -> Tensor:
        return self._graph.after_spending(self._graph.states(), [costs.unsqueeze(-1) for costs in self._costs])

    def at_target(self, per_state: Tensor) -> Tensor:
        if len(self._costs) > 1 or not is_eager(per_state) or per_state.shape[0] == 0:
            return super().at_target(per_state)
        # With one resource, a value shifts all states by its cost. Copying windows spares an index for every edge.
        (costs,) = self._costs
        beyond_the_limit = per_state[:, -1:].expand(-1, self._num_targets - 1)
        windows = torch.cat([per_state, beyond_the_limit], 1).unfold(1, self._num_targets, 1)
        rows = torch.arange(costs.shape[0], device=costs.device).unsqueeze(1)
        return windows[rows, costs]
