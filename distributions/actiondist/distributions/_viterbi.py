"""The Viterbi algorithm on a budget's trellis: the legal action with the highest sum of scores.

It keeps one number per state and none per edge, so its memory is `rows * axes * states`. It gives no gradient.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from actiondist._tensors import is_eager
from actiondist.distributions._trellis import Trellis

_EDGES_PER_PIECE = 2**17  # few enough to stay in a processor's cache


def best_score(trellis: Trellis) -> Tensor:
    """The highest sum of scores of a legal action, `(rows,)`, and -inf in a row that has none."""
    scores = trellis.scores.detach()
    after_first_axis = _best_to_go(trellis)[0]
    return (scores[:, 0] + after_first_axis.gather(1, trellis.costs[:, 0])).amax(-1)


def best_action(trellis: Trellis) -> Tensor:
    """The action `(rows, axes)` that has that sum. A tie goes to the lower value, axis by axis."""
    scores = trellis.scores.detach()
    last_state = trellis.max_total + 1
    state = torch.zeros_like(trellis.costs[:, 0, :1])
    choices = []
    for axis, to_go in enumerate(_best_to_go(trellis)):
        next_states = (state + trellis.costs[:, axis]).clamp_max(last_state)
        choice = (scores[:, axis] + to_go.gather(1, next_states)).argmax(-1, keepdim=True)
        choices.append(choice)
        state = next_states.gather(1, choice)
    return torch.cat(choices, -1)


def _best_to_go(trellis: Trellis) -> list[Tensor]:
    """For each axis, the highest sum that the later axes can add from each state, `(rows, states)`."""
    scores = trellis.scores.detach()
    to_go = torch.where(trellis.is_final(), 0.0, scores.new_full((), -math.inf))
    tables = [to_go]
    for axis in reversed(range(1, scores.shape[1])):
        to_go = _step_back(to_go, scores[:, axis], trellis.costs[:, axis], trellis.states())
        tables.insert(0, to_go)
    return tables


def _step_back(to_go: Tensor, scores: Tensor, costs: Tensor, states: Tensor) -> Tensor:
    """`result[s] = max over v of scores[v] + to_go[s + costs[v]]` in each row, for a few values `v` at a time."""
    if not is_eager(scores):  # the number of rows may be symbolic
        next_states = (costs.unsqueeze(-1) + states).clamp_max(states.shape[0] - 1)
        edges = to_go.gather(1, next_states.flatten(1)).view(next_states.shape)
        return (edges + scores.unsqueeze(-1)).amax(1)

    # A view in which shifted[row, cost, s] is to_go[row, s + cost]. It spares an index for every edge.
    shifted = pad(to_go, (0, len(states) - 1), value=-math.inf).unfold(1, len(states), 1)
    rows = torch.arange(len(scores), device=scores.device).unsqueeze(1)
    values_per_piece = max(_EDGES_PER_PIECE // max(to_go.numel(), 1), 1)
    best = torch.full_like(to_go, -math.inf)
    for start in range(0, scores.shape[1], values_per_piece):
        piece = slice(start, start + values_per_piece)
        edges = shifted[rows, costs[:, piece]] + scores[:, piece, None]
        best = torch.maximum(best, edges.amax(1))
    return best
