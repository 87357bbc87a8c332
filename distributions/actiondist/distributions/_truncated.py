"""A Gaussian truncated to a box.

Differences of the normal CDF lose every digit far out in a tail, or across a narrow interval. So all integrals here are
by Gauss-Legendre quadrature over where the mass is, measured from the mode. That is exact to float64 in every regime,
and so are its derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from actiondist._tensors import Action, as_tensor, can_check, constant, widest_float
from actiondist.distributions._distribution import ActionDistribution

_points, _weights = np.polynomial.legendre.leggauss(40)
_POINTS, _LOG_WEIGHTS = tuple(((_points + 1) / 2).tolist()), tuple(np.log(_weights / 2).tolist())  # from 0 to 1
_REACH = 40.0  # where the log-density has fallen by this much, no mass that float64 could show is left
_FAR, _NARROW = 25.0, 1e-5  # in standard deviations; past these, the normal CDF gives no first guess at a quantile


class TruncatedGaussian(ActionDistribution):
    """An axis whose limits are equal is forced, and adds 0 to everything.

    Attributes:
        logits: The final logits that it was built from: the means, log standard deviations and limits.
        low: The lower limits, shaped like an action.
        high: The upper limits.
    """

    has_rsample = True

    # These have a last dimension for the points of a quadrature, and measure from the mode.
    _peak: Tensor
    _gap: Tensor
    _std: Tensor
    _start: Tensor
    _end: Tensor
    _offsets: Tensor
    _chances: Tensor
    _log_total: Tensor
    _is_free: Tensor

    def __init__(self, logits: Tensor, shape: tuple[int, ...]) -> None:
        self.logits, self._batch_shape, self._event_shape = logits, logits.shape[:-1], torch.Size(shape)
        mean, log_std, low, high = torch.unflatten(logits, -1, (4, -1)).unbind(-2)
        self.low, self.high = (self._shaped(limit.detach().clone()) for limit in (low, high))
        self._is_free = low < high
        mean, log_std, low, high = (
            each.to(widest_float(logits), copy=True).unsqueeze(-1) for each in (mean, log_std, low, high)
        )
        low, high, self._std = low.detach(), high.detach(), log_std.exp()
        self._peak = torch.minimum(torch.maximum(mean.detach(), low), high)
        self._gap = self._peak - mean
        std, gap = self._std.detach(), self._gap.detach().abs()
        reach = 2 * _REACH * std.square() / ((gap.square() + 2 * _REACH * std.square()).sqrt() + gap)
        self._start = torch.maximum(low - self._peak, -reach)
        self._end = torch.where(
            low < high, torch.minimum(high - self._peak, reach), reach
        )  # a forced axis needs some width
        self._offsets, log_masses = self._quadrature(self._end)
        self._chances, self._log_total = log_masses.softmax(-1), log_masses.logsumexp(-1, keepdim=True)

    def _arguments(self) -> dict[str, Any]:
        return {"logits": self.logits, "shape": tuple(self._event_shape)}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), len(self._event_shape))

    @property
    def mode(self) -> Tensor:
        return self._action(torch.where(self._gap == 0, -self._gap, 0.0))  # with the mean's gradient, if it is inside

    @property
    def mean(self) -> Tensor:
        return self._action(self._expected(self._offsets))

    @property
    def variance(self) -> Tensor:
        spread = self._expected((self._offsets - self._expected(self._offsets)).square()).squeeze(-1)
        return self._shaped(torch.where(self._is_free, spread, 0.0).to(self.logits.dtype))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self._action(self._draw(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The gradient is the implicit one: a sample moves so as to keep its quantile."""
        with torch.no_grad():
            offset = self._draw(sample_shape)
        below = self._below(offset)
        return self._action(offset - (below - below.detach()) / self._log_density(offset).detach().exp())

    def log_prob(self, value: Action) -> Tensor:
        """Exactly -inf outside the limits."""
        action, event = as_tensor(value, self.logits.device), self._event_shape
        if action.shape[max(action.dim() - len(event), 0) :] != event:
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in the shape {tuple(event)}.")
        if can_check(action) and action.isnan().any():
            raise ValueError("An action is NaN.")
        rounded = action.to(self.logits.dtype)  # as the limits were
        inside = self._flat((rounded >= self.low) & (rounded <= self.high))
        offset = torch.where(inside, self._flat(action).to(self._peak) - self._peak.squeeze(-1), 0.0)
        return torch.where(inside.all(-1), self._total(self._log_density(offset.unsqueeze(-1))), -math.inf)

    def entropy(self) -> Tensor:
        return -self._total(self._expected(self._log_density(self._offsets)))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> TruncatedGaussian:
        return TruncatedGaussian(self.logits.expand(*batch_shape, -1), tuple(self._event_shape))

    def log_count(self) -> Tensor:
        return torch.where(self._is_free.any(-1), math.inf, 0.0)

    def _log_height(self, offset: Tensor) -> Tensor:
        """The log-density, less that at the mode."""
        return -offset * (self._gap + offset / 2) / self._std.square()

    def _log_density(self, offset: Tensor) -> Tensor:
        return self._log_height(offset) - self._log_total

    def _quadrature(self, end: Tensor) -> tuple[Tensor, Tensor]:
        """The points from the start to `end`, and the logarithm of the mass that each stands for."""
        points, log_weights = (constant(each, end, end.dtype) for each in (_POINTS, _LOG_WEIGHTS))
        width = (end - self._start).clamp_min(torch.finfo(end.dtype).tiny)
        offsets = self._start + width * points
        return offsets, self._log_height(offsets) + log_weights + width.log()

    def _expected(self, values: Tensor) -> Tensor:
        return (self._chances * values).sum(-1, keepdim=True)

    def _below(self, offset: Tensor) -> Tensor:
        return (self._quadrature(offset)[1] - self._log_total).exp().sum(-1, keepdim=True)

    def _draw(self, sample_shape: Sequence[int]) -> Tensor:
        """A first guess at a random quantile, and then Newton's method."""
        start, std = self._start, self._std
        share = torch.rand((*sample_shape, *start.shape), dtype=start.dtype, device=start.device).clamp(
            1e-10, 1 - 1e-10
        )
        # Mirrored so that the interval is left of the mean, where the CDF keeps its digits.
        side, width, distance = torch.where(self._gap > 0, -1.0, 1.0), (self._end - start) / std, self._gap.abs() / std
        first, last = (torch.erfc(-side * (self._gap + end) / (std * 2**0.5)) / 2 for end in (start, self._end))
        normal = side * std * torch.special.ndtri(torch.lerp(first, last, share)) - self._gap
        slope = distance.clamp_min(1e-12)  # far out, or across a narrow interval, the density is near exponential
        depth = -std * torch.log1p(torch.where(side < 0, share, 1 - share) * torch.expm1(-slope * width)) / slope
        exponential = torch.where(side < 0, start + depth, self._end - depth)
        offset = torch.where((distance > _FAR) | (width < _NARROW), exponential, normal)
        for _ in range(2):
            offset = offset.clamp(start, self._end)
            offset = offset - (self._below(offset) - share) / self._log_density(offset).exp()
        return offset.clamp(start, self._end)

    def _action(self, offset: Tensor) -> Tensor:
        values = self._peak.squeeze(-1) + torch.where(self._is_free, offset.squeeze(-1), 0.0)
        return torch.clamp(self._shaped(values.to(self.logits.dtype)), self.low, self.high)

    def _total(self, values: Tensor) -> Tensor:
        return torch.where(self._is_free, values.squeeze(-1), 0.0).sum(-1).to(self.logits.dtype)

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat.reshape(flat.shape[:-1] + self._event_shape)

    def _flat(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-1).flatten(-1 - len(self._event_shape))


def _kl(p: TruncatedGaussian, q: TruncatedGaussian) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"KL needs actions of one shape, not {tuple(p.event_shape)} and {tuple(q.event_shape)}.")
    gaps = p._log_density(p._offsets) - q._log_density(p._offsets + (p._peak - q._peak))
    within = p._flat((p.low >= q.low) & (p.high <= q.high)) & (p._is_free == q._is_free)
    return torch.where(within.all(-1), p._total(p._expected(gaps)), math.inf)


register_kl(TruncatedGaussian, TruncatedGaussian)(_kl)
