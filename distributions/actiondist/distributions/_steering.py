"""Edits of a finished policy. Each takes log-probabilities `(..., n)` that are -inf where illegal."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor

from actiondist._tensors import as_tensor, broadcast, can_check, widest_float
from actiondist._types import Sizes
from actiondist.distributions._sampling import gumbel

_ROUNDING = 1e-6  # so that 0.5 and 0.3 reach p = 0.8, although they came through a float32 softmax


def top_k(logp: Tensor, k: int) -> Tensor:
    """Keeps the `k` highest of each row, and gives the others -inf."""
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be one whole number, 1 or more, not {k!r}. For a share of the mass, use top_p.")
    _, order = _sort_descending(logp)
    best = order[..., : int(k)]
    return torch.full_like(logp, -math.inf).scatter(-1, best, logp.gather(-1, best))


def top_p(logp: Tensor, p: float) -> Tensor:
    """Keeps the fewest of each row whose probabilities add up to at least `p`, and gives the others -inf."""
    if not isinstance(p, numbers.Real) or not 0 < float(p) <= 1:
        raise ValueError(f"p must be one number, above 0 and at most 1, not {p!r}. For a number of actions, use top_k.")
    if p == 1:
        return logp
    sorted_logp, order = _sort_descending(logp)
    probs = sorted_logp.to(widest_float(logp)).exp()
    mass_before = probs.cumsum(-1) - probs
    is_dropped = mass_before >= p * (1 - _ROUNDING)
    is_dropped_by_slot = is_dropped.scatter(-1, order, is_dropped)
    return logp.masked_fill(is_dropped_by_slot, -math.inf)


def _sort_descending(logp: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted values and their slots. Of equals the first comes first, as for `mode`."""
    return logp.detach().sort(dim=-1, descending=True, stable=True)


def read_epsilon(epsilon: float | Tensor, batch: torch.Size, like: Tensor) -> Tensor:
    """A value for each row, with the dtype and device of `like`."""
    values = epsilon.to(like) if isinstance(epsilon, Tensor) else like.new_tensor(epsilon)
    is_valid = broadcast(values.shape, batch) == batch
    if is_valid and can_check(values):
        is_valid = bool(((values >= 0) & (values <= 1)).all())
    if not is_valid:
        raise ValueError(f"epsilon must be from 0 to 1: one number, or one per row of {tuple(batch)}. It is {epsilon}.")
    return values.expand(batch)


def epsilon_greedy(logp: Tensor, epsilon: Tensor) -> Tensor:
    """The logarithm of `epsilon * uniform(legal) + (1 - epsilon) * uniform(best)`. `epsilon` has the batch's shape."""
    logp = logp.detach()
    epsilon = epsilon.reshape((*epsilon.shape, *[1] * (logp.dim() - epsilon.dim())))
    is_legal = logp > -math.inf
    is_best = logp == logp.amax(-1, keepdim=True)
    exploring = epsilon * is_legal / is_legal.sum(-1, keepdim=True)
    exploiting = (1 - epsilon) * is_best / is_best.sum(-1, keepdim=True)
    probs = exploring + exploiting
    # The logarithm must not see a 0, or the gradient of epsilon would be 0 / 0.
    is_impossible = probs == 0
    return probs.masked_fill(is_impossible, 1.0).log().masked_fill(is_impossible, -math.inf)


def relaxed_sample(logp: Tensor, temperature: float | Tensor, hard: bool) -> Tensor:
    """`softmax((logp + gumbel) / temperature)`. If `hard`, it has that gradient and the value of its one-hot argmax."""
    _check_temperature(temperature, logp.device)
    is_legal = logp > -math.inf
    noisy = logp + gumbel(logp.shape, logp)
    highest, choice = noisy.detach().max(-1, keepdim=True)
    # -inf is kept out of the division, for the gradient of a learned temperature.
    scaled = torch.where(is_legal, noisy - highest, 0.0) / temperature
    soft = torch.where(is_legal, scaled, -math.inf).softmax(-1).to(logp)
    if not hard:
        return soft
    one_hot = torch.zeros_like(soft).scatter(-1, choice, 1.0)
    return one_hot + (soft - soft.detach())


def _check_temperature(temperature: float | Tensor, device: torch.device) -> None:
    value = as_tensor(temperature, device)
    is_valid = value.dim() == 0
    if is_valid and can_check(value):
        is_valid = bool(0 < value < math.inf)
    if not is_valid:
        raise ValueError(f"The temperature must be one positive, finite number, not {temperature}.")


def marginal(logp: Tensor, sizes: Sizes, axis: int) -> Tensor:
    """From a log-probability per tuple, `(..., prod(sizes))`, to one per value of an axis, `(..., sizes[axis])`."""
    before = math.prod(sizes[:axis])
    after = math.prod(sizes[axis + 1 :])
    table = torch.unflatten(logp, -1, (before, sizes[axis], after))
    is_legal = (table > -math.inf).any(-1, keepdim=True).any(-3, keepdim=True)
    total = torch.where(is_legal, table, 0.0).logsumexp((-3, -1), keepdim=True)  # all -inf would give a NaN gradient
    return torch.where(is_legal, total, -math.inf).flatten(-3)
