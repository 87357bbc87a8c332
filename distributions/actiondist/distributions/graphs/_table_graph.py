"""The graph of compiled constraints: all rows share its transition tables, and each has a start of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist._stored import Stored
from actiondist._tensors import is_eager
from actiondist.distributions.graphs._graph import MAX_EDGES_PER_BLOCK, DenseEdges, Edges, Graph, blocks_of_values
from actiondist.distributions.graphs._live_edges import LiveEdges

# In every layer. The last has one other state, which is final.
DEAD = 0
FINAL = 1
# With fewer rows in a piece, torch's loops are too short to gain from staying in the cache.
_MIN_ROWS_FOR_SPEED = 64

Table = NDArray[np.int32]


class _OnDevice(NamedTuple):
    """`starts`, and for each axis its successors as `(values, states)` and as a list of live edges."""

    starts: Tensor
    successors: list[Tensor]
    edges: list[LiveEdges]

    def to(self, device: torch.device) -> _OnDevice:
        successors = [table.to(device) for table in self.successors]
        return _OnDevice(self.starts.to(device), successors, [edges.to(device) for edges in self.edges])


class TransitionTables(Stored):
    """A layered graph without dead ends. It never changes, and it is all that is stored of a head's constraints.

    Args:
        successors: For each axis, the state that each value leads to from each state, `(states, values)`.
        starts: The first state for each combination of the constraints' starts, in row-major order.

    Attributes:
        nvec: The number of values on each axis.
        num_states: The number of states in each layer, including the dead one.
        num_edges: The number of edges that lie on a legal path.
        most_edges: The number of those in the layer that has most.
        fingerprint: Two graphs with the same one are equal.
    """

    _derived = (
        *("successors", "starts", "num_starts", "nvec", "num_states", "num_edges", "most_edges", "fingerprint"),
        *("_cpu", "_copies"),
    )

    def __init__(self, successors: Sequence[Table], starts: Table) -> None:
        self.successors = list(successors)
        self.starts = starts
        self.num_starts = len(starts)
        self.nvec = tuple(table.shape[1] for table in successors)
        self.num_states = (*(len(table) for table in successors), FINAL + 1)
        edges_by_axis = [int(np.count_nonzero(table != DEAD)) for table in successors]
        self.num_edges = sum(edges_by_axis)
        self.most_edges = max(edges_by_axis)

        digest = hashlib.sha256(repr((self.nvec, self.num_states)).encode())
        for table in successors:
            digest.update(table.tobytes())
        self.fingerprint = digest.hexdigest()

        width = max(self.nvec)
        with torch.inference_mode(False):  # autograd could not use a tensor made in inference mode
            tables = [torch.from_numpy(np.ascontiguousarray(table.T, np.int64)) for table in successors]
            edges = [LiveEdges.of(table, self.num_states[axis + 1], width) for axis, table in enumerate(successors)]
            self._cpu = _OnDevice(torch.from_numpy(starts.astype(np.int64)), tables, edges)
        self._copies: dict[torch.device, _OnDevice] = {}

    def _arguments(self) -> dict[str, object]:
        return {"successors": self.successors, "starts": self.starts}

    def __deepcopy__(self, memo: dict[int, object]) -> TransitionTables:
        return self

    def graph(self, start_index: Tensor) -> TableGraph:
        """The graph for rows that begin at these positions, `(rows,)`, in `starts`."""
        tensors = self._on_device_of(start_index)
        return TableGraph(self, tensors, tensors.starts[start_index])

    def _on_device_of(self, like: Tensor) -> _OnDevice:
        if like.is_cpu:
            return self._cpu
        if not is_eager(like):  # a traced tensor must not outlive its trace
            return self._cpu.to(like.device)
        if like.device not in self._copies:
            with torch.inference_mode(False):
                self._copies[like.device] = self._cpu.to(like.device)
        return self._copies[like.device]


class TableGraph(Graph):
    """Build one with `TransitionTables.graph`."""

    def __init__(self, tables: TransitionTables, tensors: _OnDevice, start: Tensor) -> None:
        self.tables = tables
        self._tensors = tensors
        self._start = start

    def start(self) -> Tensor:
        return self._start

    def is_final(self) -> Tensor:
        states = torch.arange(FINAL + 1, device=self._start.device)
        return (states == FINAL).expand(self._start.shape[0], -1)

    def num_states(self, axis: int) -> int:
        return self.tables.num_states[axis]

    def successors(self, axis: int, states: Tensor) -> Tensor:
        return self._tensors.successors[axis].T[states]

    def accepts(self, actions: Tensor) -> Tensor:
        states = self._start.unsqueeze(1)
        for successors, values in zip(self._tensors.successors, actions.unbind(1), strict=True):
            states = successors[values, states]
        return states == FINAL

    def dense_edges(self, axis: int) -> list[DenseEdges]:
        successors = self._tensors.successors[axis]
        blocks = blocks_of_values(self.tables.nvec[axis], self.num_states(axis), self._start)
        return [_TableEdges(successors, values, self.num_states(axis + 1)) for values in blocks]

    def edges(self, axis: int) -> Sequence[Edges]:
        if not is_eager(self._start):  # the dense form needs only operations that every exporter has
            return self.dense_edges(axis)
        return [self._tensors.edges[axis]]

    def select(self, rows: slice | Tensor) -> TableGraph:
        return TableGraph(self.tables, self._tensors, self._start[rows])

    def size(self) -> int:
        return sum(self.tables.num_states) + self.tables.most_edges

    def num_edges(self) -> int:
        return self.tables.num_edges

    def rows_per_piece(self) -> int:
        if not self._start.is_cpu:
            return super().rows_per_piece()
        within_cache = max(MAX_EDGES_PER_BLOCK // self.tables.most_edges, _MIN_ROWS_FOR_SPEED)
        return min(super().rows_per_piece(), within_cache)


class _TableEdges(DenseEdges):
    def __init__(self, successors: Tensor, values: range, num_targets: int) -> None:
        super().__init__(values, num_targets)
        self._successors = successors

    def targets(self) -> Tensor:
        return self._successors[self._values.start : self._values.stop].unsqueeze(0)
