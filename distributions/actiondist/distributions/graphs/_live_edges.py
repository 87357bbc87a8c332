"""The live edges of a transition table, so that the work of a dynamic programme is linear in their number.

An arc is all the edges that have the same value and the same target. In a sum of products they have every factor in
common but their source's, so they are handled as one edge whose source's number is the sum of theirs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Up to this many entries in a matrix, one dense product is faster than the calls that a sparse one takes.
MAX_DENSE_SIZE = 1000

_Index = NDArray[np.intp]


class _Incidence(NamedTuple):
    """A sparse matrix of ones, whose product is `result[outputs[k]] += terms[inputs[k]]` for each `k`.

    Attributes:
        outputs: None stands for 0, 1, 2 and so on.
        inputs: Likewise.
        dense: The same matrix in float64, if it is small and on the CPU.
    """

    outputs: Tensor | None
    inputs: Tensor | None
    num_outputs: int
    dense: Tensor | None

    @staticmethod
    def of(outputs: _Index, inputs: _Index, num_outputs: int, num_inputs: int) -> _Incidence:
        dense = None
        if num_outputs * num_inputs <= MAX_DENSE_SIZE:
            matrix = np.zeros((num_outputs, num_inputs))
            matrix[outputs, inputs] = 1.0
            dense = torch.from_numpy(matrix)
        return _Incidence(_as_index(outputs, num_outputs), _as_index(inputs, num_inputs), num_outputs, dense)

    def to(self, device: torch.device) -> _Incidence:
        outputs, inputs = [None if index is None else index.to(device) for index in (self.outputs, self.inputs)]
        return _Incidence(outputs, inputs, self.num_outputs, dense=None)

    def times(self, terms: Tensor) -> Tensor:
        """From finite numbers `(inputs, rows)` to `(outputs, rows)`."""
        if self.dense is not None and terms.dtype == torch.float64:
            return self.dense.mm(terms)
        if self.inputs is not None:
            terms = terms.contiguous().index_select(0, self.inputs)
        if self.outputs is None:
            return terms
        return terms.new_zeros(self.num_outputs, terms.shape[1]).index_add_(0, self.outputs, terms)


class LiveEdges(NamedTuple):
    """Implements `Edges`. A number per edge is `(arcs, rows)`: with the rows last, torch's loops are vectorised.

    The sums give transposed views, so a number per state has the rows last in memory too.
    """

    from_sources: _Incidence
    from_targets: _Incidence
    from_values: _Incidence
    to_sources: _Incidence
    to_targets: _Incidence
    to_values: _Incidence

    @staticmethod
    def of(successors: NDArray[np.int32], num_targets: int, num_values: int) -> LiveEdges:
        """The edges of a table `(states, values)` that do not lead to the dead state 0, on the CPU.

        Args:
            successors: The table.
            num_targets: The number of states in the next layer.
            num_values: The size of the largest axis, to which scores are padded.
        """
        num_sources = len(successors)
        edge_sources, edge_values = np.nonzero(successors)
        edge_targets = successors[edge_sources, edge_values].astype(np.intp)
        codes, edge_arcs = np.unique(edge_targets * num_values + edge_values, return_inverse=True)
        targets, values = np.divmod(codes, num_values)
        num_arcs = len(codes)
        arcs = np.arange(num_arcs)
        return LiveEdges(
            from_sources=_Incidence.of(edge_arcs, edge_sources, num_arcs, num_sources),
            from_targets=_Incidence.of(arcs, targets, num_arcs, num_targets),
            from_values=_Incidence.of(arcs, values, num_arcs, num_values),
            to_sources=_Incidence.of(edge_sources, edge_arcs, num_sources, num_arcs),
            to_targets=_Incidence.of(targets, arcs, num_targets, num_arcs),
            to_values=_Incidence.of(values, arcs, num_values, num_arcs),
        )

    def to(self, device: torch.device) -> LiveEdges:
        return LiveEdges(*[matrix.to(device) for matrix in self])

    def at_source(self, per_state: Tensor) -> Tensor:
        return self.from_sources.times(per_state.T)

    def at_target(self, per_state: Tensor) -> Tensor:
        return self.from_targets.times(per_state.T)

    def at_value(self, per_value: Tensor) -> Tensor:
        return self.from_values.times(per_value.T)

    def sum_by_source(self, per_edge: Tensor) -> Tensor:
        return self.to_sources.times(per_edge).T

    def sum_by_target(self, per_edge: Tensor) -> Tensor:
        return self.to_targets.times(per_edge).T

    def sum_by_value(self, per_edge: Tensor) -> Tensor:
        return self.to_values.times(per_edge).T


def _as_index(positions: _Index, size: int) -> Tensor | None:
    if np.array_equal(positions, np.arange(size)):
        return None
    return torch.from_numpy(np.ascontiguousarray(positions, np.int64))
