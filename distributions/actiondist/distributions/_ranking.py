"""Distinct items in order: the Plackett-Luce distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl

from actiondist._checks import check_actions
from actiondist._tensors import Action, as_tensor, can_check, widest_float
from actiondist.distributions._categorical import MaskedCategorical
from actiondist.distributions._distribution import ActionDistribution, sum_along_path
from actiondist.distributions._softmax import gumbel


class _Steps(NamedTuple):
    """All `k` draws at once. The items that are never drawn count as one, so `n` is passed over only once."""

    among: MaskedCategorical  # at each step, over the items drawn from then on and, last, all the others
    others: MaskedCategorical  # over those others
    log_probs: Tensor
    is_legal: Tensor


class Ranking(ActionDistribution):
    """Draws `k` items one after another, each by a softmax over those that are left.

    Attributes:
        logits: The final logits that it was built from.
    """

    _steps: _Steps | None

    def __init__(self, logits: Tensor, k: int, path: Tensor | None = None) -> None:
        self.logits, self.k, self.path, self._steps = logits, k, path, None
        self._batch_shape, self._event_shape = logits.shape[:-1], torch.Size([k])
        if path is not None:
            self._steps = self._steps_of(path)
            self._batch_shape = self._steps.is_legal.shape

    def _arguments(self) -> dict[str, Any]:
        return {"logits": self.logits, "k": self.k, "path": self.path}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.logits.shape[-1] - 1), 1)

    @property
    def mode(self) -> Tensor:
        return self.logits.detach().topk(self.k).indices

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        logits = self.logits.detach().to(widest_float(self.logits))
        noise = gumbel((*sample_shape, *logits.shape), logits)
        return (logits - logits.amax(-1, keepdim=True) + noise).topk(self.k).indices

    def along(self, action: Action) -> Ranking:
        """The same policy, with its entropy and KL taken along this ranking instead of a fresh one."""
        return Ranking(self.logits, self.k, as_tensor(action, self.logits.device).clone())

    def log_prob(self, value: Action) -> Tensor:
        """Exactly -inf if an item is illegal, or comes twice."""
        action = as_tensor(value, self.logits.device)
        on_path = self.path is not None and can_check(action) and torch.equal(action, self.path)
        steps = self._steps if on_path and self._steps else self._steps_of(action)
        return torch.where(steps.is_legal, steps.log_probs.sum(-1), -math.inf).to(self.logits.dtype)

    def log_count(self) -> Tensor:
        legal = self.logits.isfinite().sum(-1).to(widest_float(self.logits))
        return (legal + 1).lgamma() - (legal - self.k + 1).lgamma()

    def entropy(self) -> Tensor:
        """An unbiased estimate of its value and gradient, from one ranking."""
        steps = self._steps or self._steps_of(self.sample())
        entropies = steps.among.entropy() + _within_others(steps, steps.others.entropy())
        return sum_along_path(entropies, steps.log_probs).to(self.logits.dtype)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Ranking:
        return Ranking(self.logits.expand(*batch_shape, -1), self.k, self.path)

    def _steps_of(self, action: Tensor) -> _Steps:
        n, k = self.logits.shape[-1], self.k
        if action.shape[-1:] != (k,):
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in the {k} places of a ranking.")
        if can_check(action):
            check_actions(action, (n,) * k)
        batch = torch.broadcast_shapes(self.logits.shape[:-1], action.shape[:-1])
        logits, action = self.logits.expand(*batch, n), action.long().expand(*batch, k)
        drawn, ordered = logits.gather(-1, action), action.sort().values
        is_legal = (drawn > -math.inf).all(-1) & (ordered[..., 1:] != ordered[..., :-1]).all(-1)
        left = logits.scatter(-1, action, -math.inf)
        others = MaskedCategorical(left, on_empty="uniform", validate_args=False)
        best = left.detach().argmax(-1, keepdim=True)
        # Their logsumexp. Far below the drawn items, float32 would round it to their highest score.
        total = left.gather(-1, best).to(widest_float(left)) - others.log_prob(best.squeeze(-1)).unsqueeze(-1)
        scores = torch.cat([torch.where(is_legal.unsqueeze(-1), drawn, 0.0).to(total), total], -1)
        places = torch.arange(k + 1, device=logits.device)
        among = MaskedCategorical(
            scores.unsqueeze(-2).expand(*batch, k, -1), places >= places[:k, None], validate_args=False
        )
        return _Steps(among, others, among.log_prob(places[:k].expand(*batch, k)), is_legal)


def _within_others(steps: _Steps, values: Tensor) -> Tensor:
    """At each step, `values` times the chance of drawing one of the others."""
    return steps.among.probs[..., -1] * values.unsqueeze(-1)


def _kl(p: Ranking, q: Ranking) -> Tensor:
    if (p.k, p.logits.shape[-1]) != (q.k, q.logits.shape[-1]):
        raise ValueError("KL needs rankings of the same length, of the same items.")
    if p.path is not None and q.path is not None and can_check(p.path) and (p.path != q.path).any():
        raise ValueError("KL needs both policies along the same ranking.")
    path = p.sample() if p.path is None else p.path
    ours, theirs = p._steps or p._steps_of(path), (q._steps if p.path is not None else None) or q._steps_of(path)
    within = kl_divergence(ours.others, theirs.others).nan_to_num(posinf=0.0)
    steps = kl_divergence(ours.among, theirs.among).nan_to_num(posinf=0.0) + _within_others(ours, within)
    forbidden = (q.logits.isneginf() & ~p.logits.isneginf()).any(-1)
    return torch.where(forbidden, math.inf, sum_along_path(steps, ours.log_probs)).to(p.logits.dtype)


register_kl(Ranking, Ranking)(_kl)
