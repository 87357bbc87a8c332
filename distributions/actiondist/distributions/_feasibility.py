"""Finding any legal action of a budget, or that there is none.

In general that is the subset-sum problem, which takes dynamic programming. A greedy guess settles most rows first.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import is_eager
from actiondist.distributions._trellis import Trellis
from actiondist.distributions._viterbi import best_action, best_score


class _Guess(NamedTuple):
    """A guess at a legal action.

    Attributes:
        action: The guess, `(rows, axes)`.
        is_legal: Whether it is legal, `(rows,)`.
        is_undecided: Whether it is not, and yet another action may be, `(rows,)`.
    """

    action: Tensor
    is_legal: Tensor
    is_undecided: Tensor


def is_feasible(trellis: Trellis) -> Tensor:
    """Whether each row has a legal action, `(rows,)`."""
    if not is_eager(trellis.scores):
        return best_score(trellis.unweighted()) > -math.inf
    guess = _greedy_guess(trellis)
    if not guess.is_undecided.any():
        return guess.is_legal
    undecided = trellis.select(guess.is_undecided).unweighted()
    return guess.is_legal.index_put((guess.is_undecided,), best_score(undecided) > -math.inf)


def any_legal_action(trellis: Trellis) -> Tensor:
    """A legal action `(rows, axes)`. It depends on which values are legal, and not on their scores or other rows."""
    guess = _greedy_guess(trellis)
    if not is_eager(trellis.scores):
        return torch.where(guess.is_undecided.unsqueeze(-1), best_action(trellis.unweighted()), guess.action)
    if not guess.is_undecided.any():
        return guess.action
    undecided = trellis.select(guess.is_undecided).unweighted()
    return guess.action.index_put((guess.is_undecided,), best_action(undecided))


def _greedy_guess(trellis: Trellis) -> _Guess:
    """Starts from the cheapest action, and raises one axis after another until the lower limit is met.

    It can overshoot the upper limit only if the costs of an axis's legal values have gaps.
    """
    too_much = trellis.max_total + 1
    is_illegal = trellis.scores == -math.inf
    legal_costs = trellis.costs.masked_fill(is_illegal, too_much)
    min_costs = legal_costs.amin(-1)  # (rows, axes)
    max_costs = trellis.costs.masked_fill(is_illegal, 0).amax(-1)

    room = max_costs - min_costs
    room_before = room.cumsum(-1) - room
    min_total = min_costs.sum(-1)
    shortfall = (trellis.low - min_total).unsqueeze(-1)
    wanted_costs = min_costs + torch.minimum(shortfall - room_before, room)
    is_too_cheap = legal_costs < wanted_costs.unsqueeze(-1)
    chosen_costs, action = legal_costs.masked_fill(is_too_cheap, too_much).min(-1)

    total = chosen_costs.sum(-1)
    overshoots = total > trellis.high
    is_legal = (total >= trellis.low) & ~overshoots
    may_fit = torch.maximum(min_total, trellis.low) <= trellis.high
    return _Guess(action, is_legal, overshoots & may_fit)
