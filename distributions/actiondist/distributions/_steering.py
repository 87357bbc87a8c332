"""Edits of a finished policy. Each takes log-probabilities with the choices last, -inf where illegal."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from actiondist._tensors import Sizes, as_tensor, broadcast, can_check, widest_float
from actiondist.distributions._softmax import gumbel

_ROUNDING = 1e-6  # so that 0.5 and 0.3 reach p = 0.8, although they came through a float32 softmax


def top_k(logp: Tensor, k: int) -> Tensor:
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be one whole number, 1 or more, not {k!r}. For a share of the mass, use top_p.")
    best = _ranked(logp)[1][..., : int(k)]
    return torch.full_like(logp, -math.inf).scatter(-1, best, logp.gather(-1, best))


def top_p(logp: Tensor, p: float) -> Tensor:
    if not isinstance(p, numbers.Real) or not 0 < float(p) <= 1:
        raise ValueError(f"p must be one number, above 0 and at most 1, not {p!r}. For a number of actions, use top_k.")
    if p == 1:
        return logp
    ranked, order = _ranked(logp)
    probs = ranked.to(widest_float(ranked)).exp()
    enough = probs.cumsum(-1) - probs >= p * (1 - _ROUNDING)
    return logp.masked_fill(enough.scatter(-1, order, enough), -math.inf)


def _ranked(logp: Tensor) -> tuple[Tensor, Tensor]:
    """Of equals the first comes first, as for `mode`."""
    return logp.detach().sort(dim=-1, descending=True, stable=True)


def read_epsilon(epsilon: Any, batch: torch.Size, like: Tensor) -> Tensor:
    values = epsilon.to(like) if isinstance(epsilon, Tensor) else like.new_tensor(epsilon)
    if broadcast(values.shape, batch) != batch or (can_check(values) and not ((values >= 0) & (values <= 1)).all()):
        raise ValueError(f"epsilon must be from 0 to 1: one number, or one per row of {tuple(batch)}. It is {epsilon}.")
    return as_tensor(values).expand(batch)


def epsilon_greedy(logp: Tensor, epsilon: Tensor) -> Tensor:
    """`epsilon` has the batch's shape."""
    logp, epsilon = logp.detach(), epsilon.reshape((*epsilon.shape, *[1] * (logp.dim() - epsilon.dim())))
    legal, best = logp > -math.inf, logp == logp.amax(-1, keepdim=True)
    return (epsilon * legal / legal.sum(-1, keepdim=True) + (1 - epsilon) * best / best.sum(-1, keepdim=True)).log()


def relaxed_sample(logp: Tensor, temperature: float | Tensor, hard: bool) -> Tensor:
    t = as_tensor(temperature, logp.device)
    if t.dim() or (can_check(t) and not 0 < t < math.inf):
        raise ValueError(f"The temperature must be one positive, finite number, not {temperature}.")
    noisy, legal = logp + gumbel(logp.shape, logp), logp > -math.inf
    highest, choice = noisy.detach().max(-1, keepdim=True)
    soft = torch.where(legal, torch.where(legal, noisy - highest, 0.0) / temperature, -math.inf).softmax(-1).to(logp)
    return torch.zeros_like(soft).scatter(-1, choice, 1.0) + (soft - soft.detach()) if hard else soft


def marginal(logp: Tensor, sizes: Sizes, axis: int) -> Tensor:
    """From a log-probability per tuple to one per value of an axis."""
    table = torch.unflatten(logp, -1, (math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])))
    legal = (table > -math.inf).any(-1, keepdim=True).any(-3, keepdim=True)
    total = torch.where(legal, table, 0.0).logsumexp((-3, -1), keepdim=True)  # all -inf would give a NaN gradient
    return torch.where(legal, total, -math.inf).flatten(-3)
