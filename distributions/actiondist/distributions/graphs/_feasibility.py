"""Finding any legal action, or that there is none. Only which scores are -inf matters here."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from actiondist.distributions.graphs._forward_backward import backward_step, weigh
from actiondist.distributions.graphs._graph import Graph, map_pieces
from actiondist.distributions.graphs._viterbi import follow_best


def unweighted(scores: Tensor) -> Tensor:
    """The same legal values, all with a score of 0."""
    return torch.zeros_like(scores).masked_fill(scores == -math.inf, -math.inf)


def has_path(scores: Tensor, graph: Graph) -> Tensor:
    """Whether each row has a legal action, `(rows,)`."""
    return map_pieces(_has_path, scores.detach(), graph)


def first_path(scores: Tensor, graph: Graph) -> Tensor:
    """The legal action `(rows, axes)` that comes first in lexicographic order."""
    return map_pieces(_first_path, scores.detach(), graph)


def _has_path(scores: Tensor, graph: Graph) -> Tensor:
    from_first_layer = _can_finish(scores, graph)[0]
    return from_first_layer.gather(1, graph.start().unsqueeze(1)).squeeze(1) > 0


def _first_path(scores: Tensor, graph: Graph) -> Tensor:
    can_finish = _can_finish(scores, graph)

    def to_go(layer: int, states: Tensor) -> Tensor:
        return can_finish[layer].gather(1, states).log()

    return follow_best(unweighted(scores), graph, to_go).squeeze(1)


def _can_finish(scores: Tensor, graph: Graph) -> list[Tensor]:
    """For each layer, 1 for the states from which legal values lead to a final state and else 0, `(rows, states)`."""
    is_legal = (scores != -math.inf).float().unbind(1)
    by_layer = [graph.is_final().float()]
    for axis in reversed(range(len(is_legal))):
        num_ways = backward_step(weigh(graph.edges(axis), is_legal[axis], by_layer[-1]))
        by_layer.append(num_ways.clamp_max(1.0))
    return by_layer[::-1]
