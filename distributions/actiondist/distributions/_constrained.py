"""The distribution over the actions that keep to compiled constraints.

Its final logits are `(..., sum(nvec) + 1)`: the score of each value, and then one number for all the starts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl

from actiondist._errors import InvalidInput, NoLegalAction, first_true
from actiondist._tensors import can_check, is_eager
from actiondist._waits import has_fault, should_check
from actiondist.distributions._graph_distribution import GraphDistribution, check_scores, kl_on_graphs, read_scores
from actiondist.distributions.graphs._feasibility import has_path
from actiondist.distributions.graphs._table_graph import DEAD, TableGraph, TransitionTables


class Constrained(GraphDistribution[TableGraph]):
    """Independent axes, conditioned on constraints.

        p(a) = exp(sum over i of scores[i, a[i]]) / Z    if `a` keeps to every constraint, and else 0

    KL is inf where `q` forbids an action that `p` allows. Under vmap, compile or export that cannot be found out for
    rows whose starts or constraints differ between the two, and their KL is NaN.

    Args:
        logits: The final logits.
        tables: The compiled constraints.
        validate: Whether to check values.

    Attributes:
        logits: The final logits that it was built from.
    """

    def __init__(self, logits: Tensor, tables: TransitionTables, validate: bool = True) -> None:
        if validate:
            _check_start(logits, tables)
        scores, graph = _read_logits(logits, tables)
        super().__init__(logits, tables.nvec, scores, graph, validate)

    def _arguments(self) -> dict[str, object]:
        return {"logits": self.logits, "tables": self._graph.tables, "validate": self._validate}

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> Constrained:
        return Constrained(self.logits.expand(*batch_shape, -1), self._graph.tables, self._validate)

    def _check_logits(self) -> None:
        check_constrained(self.logits, self._graph.tables)

    def _leaves_graph(self, graph: TableGraph) -> Tensor:
        differs = self._differs_from(graph)
        leaves = torch.zeros_like(differs)
        if not can_check(self._scores):
            return leaves
        for row in differs.nonzero():
            is_legal = self._scores[row[0]] > -math.inf
            leaves[row] = _has_path_outside(is_legal, self._graph.select(row), graph.select(row))
        return leaves

    def _differs_from(self, graph: TableGraph) -> Tensor:
        """Whether each row has other constraints or another start in that graph, `(rows,)`."""
        has_other_start = self._graph.start() != graph.start()
        if self._graph.tables.fingerprint == graph.tables.fingerprint:
            return has_other_start
        return torch.ones_like(has_other_start)


def _kl(p: Constrained, q: Constrained) -> Tensor:
    if p.batch_shape != q.batch_shape:
        batch_shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
        p = p.expand(batch_shape)
        q = q.expand(batch_shape)
    kl = kl_on_graphs(p, q)
    if can_check(kl):
        return kl
    return torch.where(p._differs_from(q._graph).view(kl.shape), math.nan, kl)


register_kl(Constrained, Constrained)(_kl)


def has_legal_action(logits: Tensor, tables: TransitionTables) -> Tensor:
    """Whether each row of final logits has a legal action. It raises for no value."""
    logits = logits.detach()
    if logits.is_cpu and is_eager(logits) and not logits.isneginf().any():  # the graph has no dead ends
        is_feasible = _graph_of(logits, tables).start() != DEAD
    else:
        is_feasible = has_path(*_read_logits(logits, tables))
    return is_feasible.reshape(logits.shape[:-1])


def check_constrained(logits: Tensor, tables: TransitionTables) -> None:
    """Refuses final logits that have a faulty score, or a row with no legal action."""
    if not should_check(logits):
        return
    check_scores(logits, tables.nvec)
    is_infeasible = ~has_legal_action(logits, tables)
    if has_fault(is_infeasible):
        raise NoLegalAction(
            "No legal action in {row}: from its start, no choice of legal values satisfies the constraints. Widen the "
            "mask, or build the head with on_empty='uniform' if such rows are padding or final observations.",
            rows=is_infeasible,
        )


def _read_logits(logits: Tensor, tables: TransitionTables) -> tuple[Tensor, TableGraph]:
    """The scores and the graph of final logits, with their batch flattened into rows."""
    flat_scores = logits.reshape(-1, logits.shape[-1])[:, :-1]
    return read_scores(flat_scores, tables.nvec), _graph_of(logits, tables)


def _graph_of(logits: Tensor, tables: TransitionTables) -> TableGraph:
    start_index = logits.detach()[..., -1].reshape(-1)
    # It serves as an index, even in an invalid row.
    return tables.graph(start_index.nan_to_num().clamp(0, tables.num_starts - 1).long())


def _check_start(logits: Tensor, tables: TransitionTables) -> None:
    if not should_check(logits):
        return
    start_index = logits.detach()[..., -1]
    is_faulty = start_index != start_index.floor().clamp(0, tables.num_starts - 1)
    if has_fault(is_faulty):
        raise InvalidInput(
            "The last of the final logits is the index of a start, but in {row} it is not one. Change only the scores "
            "before it, or give the head a transform.",
            row=first_true(is_faulty),
        )


def _has_path_outside(is_legal: Tensor, own: TableGraph, other: TableGraph) -> Tensor:
    """Whether one row has a path in `own` that is none in `other`. `is_legal` has its flags, `(axes, values)`."""
    pairs = torch.stack([own.start(), other.start()], -1)  # the states that the same values lead to in the two
    for axis, size in enumerate(own.tables.nvec):
        own_next = own.successors(axis, pairs[None, :, 0])[0]
        other_next = other.successors(axis, pairs[None, :, 1])[0]
        is_edge = is_legal[axis, :size] & (own_next != DEAD)
        pairs = torch.stack([own_next[is_edge], other_next[is_edge]], -1).unique(dim=0)
    return (pairs[:, 1] == DEAD).any()
