"""The Viterbi algorithm on a layered graph: the legal action with the highest sum of scores. It gives no gradient."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from actiondist.distributions.graphs._graph import Graph, Total, map_pieces

# From a layer's number and states of it, `(rows, n)`, to what the later axes add to a path from each.
ToGo = Callable[[int, Tensor], Tensor]


def best_score(scores: Tensor, graph: Graph) -> Tensor:
    """The highest sum of scores of a legal action, `(rows,)`, and -inf in a row that has none."""
    return map_pieces(_best_score, scores.detach(), graph)


def best_action(scores: Tensor, graph: Graph) -> Tensor:
    """The action `(rows, axes)` that has that sum. A tie goes to the lower value, axis by axis."""
    return map_pieces(_best_action, scores.detach(), graph)


def follow_best(scores: Tensor, graph: Graph, to_go: ToGo, noise: Tensor | None = None) -> Tensor:
    """Walks from the start, and on each axis takes the value with the highest `score + to_go + noise`.

    Args:
        scores: Shaped `(rows, axes, values)`.
        graph: The graph.
        to_go: The result of a backward recursion.
        noise: Shaped `(axes, rows, n, values)`, for `n` walks in each row. Without it there is one.

    Returns:
        The actions, `(rows, n, axes)`.
    """
    states = graph.start().unsqueeze(1)
    if noise is not None:
        states = states.expand(-1, noise.shape[2])
    choices = []
    for axis, axis_scores in enumerate(scores.unsqueeze(2).unbind(1)):
        successors = graph.successors(axis, states)
        size = successors.shape[-1]
        if size < scores.shape[-1]:  # leave the padding out
            axis_scores = axis_scores[..., :size]
        totals = axis_scores + to_go(axis + 1, successors.flatten(1)).view(successors.shape)
        if noise is not None:
            totals = totals - totals.amax(-1, keepdim=True)  # large scores would round the noise away
            totals = totals + noise[axis, ..., :size]
        choice = totals.argmax(-1, keepdim=True)
        choices.append(choice)
        states = successors.gather(-1, choice).squeeze(-1)
    return torch.cat(choices, -1)


def _best_score(scores: Tensor, graph: Graph) -> Tensor:
    successors = graph.successors(0, graph.start().unsqueeze(1)).squeeze(1)
    first_scores = scores[:, 0, : successors.shape[-1]]
    return (first_scores + _best_to_go(scores, graph)(1, successors)).amax(-1)


def _best_action(scores: Tensor, graph: Graph) -> Tensor:
    return follow_best(scores, graph, _best_to_go(scores, graph)).squeeze(1)


def _best_to_go(scores: Tensor, graph: Graph) -> ToGo:
    """The backward recursion. It leaves out the first layer, of which only the start is ever needed."""
    scores_by_axis = scores.unbind(1)
    num_axes = len(scores_by_axis)
    by_layer = {num_axes: torch.where(graph.is_final(), 0.0, scores.new_full((), -math.inf))}
    for axis in reversed(range(1, num_axes)):
        best = Total(torch.maximum)
        for edges in graph.dense_edges(axis):
            ahead = edges.at_value(scores_by_axis[axis]) + edges.at_target(by_layer[axis + 1])
            best.add(ahead.amax(1))
        by_layer[axis] = best.value
    return lambda layer, states: by_layer[layer].gather(1, states)
