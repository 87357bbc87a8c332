"""The distribution over the actions whose costs add up to within a limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from actiondist._checks import NoLegalAction, check_actions, first_true, name_row
from actiondist._tensors import (
    Action,
    Sizes,
    as_tensor,
    brief,
    can_check,
    constant,
    is_eager,
    is_plain,
    widest_float,
)
from actiondist._torch_private import has_tangents, may_be_rerun
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._layout import layout_for
from actiondist.distributions._softmax import cut_gradient_at_illegal
from actiondist.distributions._totals import Chain, Few, Limits, Tree, tree_pays

_FEW_AXES, _FEW_UNITS = 64, 200  # beyond these, merging axes in a tree beats a loop in NumPy


class Budget(ActionDistribution):
    """Each legal action has a probability proportional to `exp` of the sum of its scores.

    Attributes:
        logits: The final logits that it was built from: the scores, the costs, and the two limits.
    """

    _scores: Tensor  # (rows, axes, values), with a maximum of 0 on each axis
    _costs: Tensor
    _limits: Limits
    _engine: Chain | Tree | Few
    _kept_marginals: Tensor | None

    def __init__(self, logits: Tensor, nvec: Sizes, limit: int, is_subset: bool = False, check: bool = True) -> None:
        self.logits, self.nvec, self.limit, self.is_subset = logits, nvec, limit, is_subset
        self._batch_shape, self._event_shape = logits.shape[:-1], torch.Size([len(nvec)])
        scores, costs, limits = logits.reshape(-1, logits.shape[-1]).split([sum(nvec), sum(nvec), 2], -1)
        self._costs = by_axis(costs.detach(), nvec).clamp(0, limit + 1).long()
        scores = cut_gradient_at_illegal(by_axis(scores.to(widest_float(scores), copy=True), nvec))
        scores = scores.masked_fill(self._costs > limit, -math.inf)
        self._scores = scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        low, high = limits.long().unbind(-1)
        self._limits, self._kept_marginals = Limits(low, high, limit), None
        self._engine = self._few() or self._quickest()
        if check and isinstance(self._engine, Chain) and can_check(logits) and not self._is_possible().all():
            row = first_true(~self._is_possible())
            raise nothing_fits(row, *logits[tuple(row)][-2:].tolist())

    def _arguments(self) -> dict[str, Any]:
        return {"logits": self.logits, "nvec": self.nvec, "limit": self.limit, "is_subset": self.is_subset}

    def _is_sound(self) -> bool:
        """Whether something fits in every row, and no score is NaN."""
        return not isinstance(self._engine, Chain) or bool(self._engine.is_possible.all() & ~self._scores.isnan().any())

    def _is_possible(self) -> Tensor:
        engine = self._engine
        possible = (
            engine.is_possible if isinstance(engine, Chain) else torch.ones_like(engine.log_total, dtype=torch.bool)
        )
        return possible.view(self._batch_shape)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, constant(self.nvec, self.logits) - 1), 1)

    @property
    def probs(self) -> Tensor:
        """The chance of each value of each axis, flat. For a subset, the chance that each item is in it."""
        marginals = self._marginals()
        flat = marginals[..., 1] if self.is_subset else layout_of(self.logits, self.nvec).join([marginals])
        return flat.to(self.logits.dtype, copy=True).reshape(*self._batch_shape, flat.shape[-1])

    @property
    def mode(self) -> Tensor:
        return self._chain(self._scores.detach(), best=True).draw(1).reshape(self._batch_shape + self._event_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self._batch_shape + self._event_shape
        if isinstance(self._engine, Few) and not sample_shape and is_eager(self._scores):
            return self._engine.draw().view(shape)
        return self._usable_engine().draw(math.prod(sample_shape)).reshape(shape)

    def log_prob(self, value: Action) -> Tensor:
        """Exactly -inf for an action that is masked, or whose total is outside the limits."""
        action = as_tensor(value, self.logits.device)
        if action.shape[-1:] != self._event_shape:
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in {len(self.nvec)} axes.")
        if can_check(action):
            check_actions(action, self.nvec)
        batch = torch.broadcast_shapes(action.shape[:-1], self._batch_shape)
        samples = batch[: len(batch) - len(self._batch_shape)]
        if batch[len(samples) :] != self._batch_shape:
            return self.expand(batch).log_prob(action)
        index = action.to(torch.long, copy=True).expand(*batch, -1).reshape(math.prod(samples), *self._costs.shape[:2])
        index = index.permute(1, 2, 0)
        score, cost = (each.gather(-1, index).sum(1).T for each in (self._scores, self._costs))
        fits = (cost.clamp(self._limits.low, self._limits.high) == cost) & (score > -math.inf)
        return torch.where(fits, score - self._engine.log_total, -math.inf).to(self.logits.dtype).reshape(batch)

    def entropy(self) -> Tensor:
        return self._per_row(self._engine.log_total - self._mean(self._scores))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Budget:
        return Budget(self.logits.expand(*batch_shape, -1), self.nvec, self.limit, self.is_subset)

    def log_count(self) -> Tensor:
        flat, width = self.logits.detach().to(self._scores), sum(self.nvec)
        equal = torch.cat([flat[..., :width].where(flat[..., :width].isneginf(), 0.0), flat[..., width:]], -1)
        return Budget(equal, self.nvec, self.limit)._engine.log_total.reshape(self._batch_shape)

    def _chain(self, scores: Tensor, best: bool = False) -> Chain:
        return Chain(scores, self._costs, self._limits, best)

    def _few(self) -> Few | None:
        rows, axes, _ = (scores := self._scores).shape
        if is_plain(scores) and rows == 1 and axes <= _FEW_AXES and not (scores.requires_grad or has_tangents()):
            engine = Few(scores, self._costs, self._limits) if self.limit <= _FEW_UNITS else None
            return engine if engine and engine.is_sound else None
        return None

    def _quickest(self) -> Chain | Tree:
        scores = self._scores
        if is_eager(scores) and not has_tangents() and scores.dtype == torch.float64 and len(scores):
            dearest = min(int(self._costs.max()), self.limit)
            # With few axes the limit is seldom so unlikely that a tilt is needed.
            tilts = (False, True)[len(self.nvec) > 64 :] if tree_pays(scores.shape, dearest, self.limit) else ()
            for tilt in tilts:
                if (tree := Tree(scores, self._costs, self._limits, dearest, tilt)).is_sound:
                    return tree
        return self._chain(scores)

    def _usable_engine(self) -> Chain | Tree:
        """A distribution that was built eagerly may yet be used under vmap, or in a compiled loss."""
        if isinstance(self._engine, Few):
            return self._quickest()
        return self._engine if isinstance(self._engine, Chain) or is_eager(self._scores) else self._chain(self._scores)

    def _marginals(self) -> Tensor:
        kept, wants_gradient = self._kept_marginals, torch.is_grad_enabled() and self._scores.requires_grad
        if not is_eager(self._scores) or (wants_gradient and may_be_rerun()):
            return self._usable_engine().marginals()
        if kept is None or kept.requires_grad != wants_gradient:
            kept = self._usable_engine().marginals()
            self._kept_marginals = None if kept.is_inference() else kept
        return kept

    def _mean(self, values: Tensor) -> Tensor:
        """Of the sum over the axes of a value for each slot."""
        return (self._marginals() * torch.where(values.isfinite(), values, 0.0)).sum((1, 2))

    def _highest(self, values: Tensor) -> Tensor:
        """Of that sum, over the legal actions."""
        return self._chain(torch.where(self._scores > -math.inf, values.to(self._scores), -math.inf), True).log_total

    def _per_row(self, values: Tensor) -> Tensor:
        return values.to(self.logits.dtype).reshape(self._batch_shape)


def layout_of(like: Tensor, nvec: Sizes) -> Any:
    return layout_for(like, nvec, (tuple(range(len(nvec))),))


def by_axis(flat: Tensor, nvec: Sizes) -> Tensor:
    """From `(..., sum(nvec))` to `(..., axes, max(nvec))`, padded with -inf."""
    block: Tensor = layout_of(flat, nvec).split(flat)[0]
    return block


def nothing_fits(row: list[int], low: float, high: float) -> NoLegalAction:
    limit = f"{low:.0f}" if low == high else f"between {low:.0f} and {high:.0f}"
    return NoLegalAction(
        f"No legal action in {name_row(row)}: no choice of legal values has costs that add up to {limit}. Widen the "
        "limit or the mask, or pass on_empty='uniform' if such rows are padding or final observations."
    )


def _kl(p: Budget, q: Budget) -> Tensor:
    if p.nvec != q.nvec:
        raise ValueError(f"KL needs the same actions, but p has sizes {brief(p.nvec)} and q has {brief(q.nvec)}.")
    if p.batch_shape != q.batch_shape:
        batch = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
        p, q = p.expand(batch), q.expand(batch)
    kl = p._mean(p._scores - q._scores) - p._engine.log_total + q._engine.log_total
    banned, (low, high, _) = q._scores.isneginf() & ~p._scores.isneginf(), q._limits
    if (
        not can_check(kl)
        or banned.any()
        or not all(map(torch.equal, (p._costs, *p._limits[:2]), (q._costs, low, high)))
    ):
        forbidden = (p._highest(banned) > 0) | (p._highest(q._costs) > high) | (-p._highest(-q._costs) < low)
        kl = torch.where(forbidden, math.inf, kl)
    return p._per_row(kl)


register_kl(Budget, Budget)(_kl)
