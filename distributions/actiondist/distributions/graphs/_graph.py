"""Layered graphs, as dynamic programming sees them.

A graph has a layer of states before each axis, and one after the last. From each state, each value of the axis is an
edge to a state of the next layer. An action is thus a path from the start, and it is legal if it ends in a final state.
Each layer has a dead state, to which illegal edges lead and from which no final state can be reached.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from actiondist._tensors import is_eager

# How many numbers one table of a dynamic programme may hold. A larger batch is worked through in pieces.
MAX_STATES_PER_PIECE = 2**23
# How many edges of a layer are handled at once, over all rows. They should stay in a processor's cache.
MAX_EDGES_PER_BLOCK = 2**18


class Edges(Protocol):
    """A block of one layer's edges, for sums of products.

    A tensor with a number per state is `(rows, states)`, and one with a number per value is `(rows, values)`. Only the
    block knows the layout of a tensor with a number per edge, so use no operations on those but elementwise ones.
    """

    def at_source(self, per_state: Tensor) -> Tensor:
        """For each edge, the number of the state that it leaves."""

    def at_target(self, per_state: Tensor) -> Tensor:
        """For each edge, the number of the state that it enters."""

    def at_value(self, per_value: Tensor) -> Tensor:
        """For each edge, the number of its value."""

    def sum_by_source(self, per_edge: Tensor) -> Tensor:
        """For each state, the sum over the edges that leave it."""

    def sum_by_target(self, per_edge: Tensor) -> Tensor:
        """For each state of the next layer, the sum over the edges that enter it."""

    def sum_by_value(self, per_edge: Tensor) -> Tensor:
        """For each of the block's own values, the sum over its edges."""


class DenseEdges(abc.ABC):
    """The edges of some of an axis's values from every state, as `(rows, values, states)`. It implements `Edges`.

    Args:
        values: Which values.
        num_targets: The number of states in the next layer.
    """

    def __init__(self, values: range, num_targets: int) -> None:
        self._values = values
        self._num_targets = num_targets

    @abc.abstractmethod
    def targets(self) -> Tensor:
        """The state that each edge enters, `(rows, values, states)`. If all rows agree, there may be one row."""

    def at_source(self, per_state: Tensor) -> Tensor:
        return per_state.unsqueeze(1)

    def at_target(self, per_state: Tensor) -> Tensor:
        targets = self.targets().expand(per_state.shape[0], -1, -1)
        return per_state.gather(1, targets.flatten(1)).view(targets.shape)

    def at_value(self, per_value: Tensor) -> Tensor:
        if len(self._values) < per_value.shape[1]:
            per_value = per_value.narrow(1, self._values.start, len(self._values))
        return per_value.unsqueeze(-1)

    def sum_by_source(self, per_edge: Tensor) -> Tensor:
        return per_edge.sum(1)

    def sum_by_target(self, per_edge: Tensor) -> Tensor:
        targets = self.targets().expand(per_edge.shape)
        rows, values, states = per_edge.shape
        terms = per_edge.reshape(rows, values * states)  # a batch of gradients has no `flatten`
        return terms.new_zeros(rows, self._num_targets).scatter_add(1, targets.flatten(1), terms)

    def sum_by_value(self, per_edge: Tensor) -> Tensor:
        return per_edge.sum(2)


class Graph(abc.ABC):
    """A layered graph for each row of a batch."""

    @abc.abstractmethod
    def start(self) -> Tensor:
        """The state in which each row's paths begin, `(rows,)`."""

    @abc.abstractmethod
    def is_final(self) -> Tensor:
        """Whether a legal path may end in each state of the last layer, `(rows, states)`."""

    @abc.abstractmethod
    def num_states(self, axis: int) -> int:
        """The number of states before this axis."""

    @abc.abstractmethod
    def successors(self, axis: int, states: Tensor) -> Tensor:
        """Where each value of the axis leads from `states`, `(rows, n)`. The result is `(rows, n, the axis's size)`."""

    @abc.abstractmethod
    def accepts(self, actions: Tensor) -> Tensor:
        """Whether each path ends in a final state. `actions` is `(rows, axes, n)`, and the result `(rows, n)`."""

    @abc.abstractmethod
    def dense_edges(self, axis: int) -> Sequence[DenseEdges]:
        """The edges of an axis, in blocks that are in the order of their values."""

    def edges(self, axis: int) -> Sequence[Edges]:
        """The same, in the form that is fastest for sums of products."""
        return self.dense_edges(axis)

    @abc.abstractmethod
    def select(self, rows: slice | Tensor) -> Graph:
        """The graphs of some rows."""

    @abc.abstractmethod
    def size(self) -> int:
        """How many numbers a dynamic programme holds for one row: about one for each state of each layer."""

    @abc.abstractmethod
    def num_edges(self) -> int:
        """How many edges `edges` gives for one row, over all axes."""

    def rows_per_piece(self) -> int:
        """How many rows to work on at once."""
        return max(MAX_STATES_PER_PIECE // self.size(), 1)


def blocks_of_values(num_values: int, num_states: int, per_row: Tensor) -> list[range]:
    """Splits an axis's values, so that no block has too many edges. `per_row` is any tensor `(rows, ...)`."""
    if not is_eager(per_row):  # the number of rows may be symbolic
        return [range(num_values)]
    edges_per_value = max(per_row.shape[0] * num_states, 1)
    block_size = max(MAX_EDGES_PER_BLOCK // edges_per_value, 1)
    return [range(first, min(first + block_size, num_values)) for first in range(0, num_values, block_size)]


def pieces_of(scores: Tensor, graph: Graph) -> list[slice]:
    """Splits the rows of a batch, so that the memory of a dynamic programme does not grow with them."""
    if not is_eager(scores) or len(scores) == 0:
        return [slice(None)]
    piece_size = graph.rows_per_piece()
    return [slice(first, first + piece_size) for first in range(0, len(scores), piece_size)]


def map_pieces(function: Callable[[Tensor, Graph], Tensor], scores: Tensor, graph: Graph) -> Tensor:
    """`function(scores, graph)`, whose result is `(rows, ...)`, one piece of the batch at a time."""
    pieces = pieces_of(scores, graph)
    if len(pieces) == 1:
        return function(scores, graph)
    return torch.cat([function(scores[rows], graph.select(rows)) for rows in pieces])


class Total:
    """Folds the results of a layer's blocks as they come, so that only two are held at a time.

    Attributes:
        value: The total so far. There is none before the first `add`.
    """

    value: Tensor

    def __init__(self, operation: Callable[[Tensor, Tensor], Tensor] = torch.add) -> None:
        self._operation = operation
        self._is_empty = True

    def add(self, block: Tensor) -> None:
        if self._is_empty:
            self.value = block
        else:
            self.value = self._operation(self.value, block)
        self._is_empty = False
