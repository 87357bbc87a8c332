"""The dynamic programme behind a budget: independent axes, conditioned on the total of their costs.

Both engines take `scores` and `costs` shaped `(rows, axes, values)`, and limits `low` and `high` shaped `(rows,)`.
`Chain` goes axis by axis in log space, and always works. `Tree` is the quick one.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_MIN_LOG_CHANCE = -300.0  # above this, what underflowed cannot matter, and no second derivative overflows
_FEW = 1500  # elements; for fewer, a call costs more than its arithmetic


def _never(like: Tensor) -> float:
    """In place of -inf, which would make gradients NaN."""
    return -1e200 if like.dtype == torch.float64 else -1e30


class Chain:
    """For each axis and each amount spent before it, the weight of all the ways to finish."""

    def __init__(
        self, scores: Tensor, costs: Tensor, low: Tensor, high: Tensor, limit: int, best: bool = False
    ) -> None:
        """With `best`, the weight of the best way only."""
        never, spent = _never(scores), torch.arange(limit + 2, device=scores.device)  # the last is any excess
        finish = torch.where((spent >= low[:, None]) & (spent <= high[:, None]), 0.0, scores.new_full((), never))
        self._costs, self._spent, self._terms = costs.unbind(1), spent, list[Tensor]()
        for own, cost in zip(reversed(scores.clamp_min(never).unbind(1)), reversed(self._costs), strict=True):
            after = self._after(cost)
            terms = finish.gather(1, after.flatten(1)).view(after.shape) + own.unsqueeze(1)
            finish = terms.amax(-1) if best else terms.logsumexp(-1)
            self._terms.insert(0, terms)
        self.log_total, self._best = finish[:, 0], best
        self.is_possible = self.log_total > never / 2

    def _after(self, cost: Tensor) -> Tensor:
        """What is spent after an axis, `(rows, spent before, values)`."""
        return (self._spent[:, None] + cost.unsqueeze(1)).clamp_max(len(self._spent) - 1)

    def marginals(self) -> Tensor:
        reached = (self._spent == 0).to(self.log_total).expand(self.log_total.shape[0], -1)
        marginals = []
        for terms, cost in zip(self._terms, self._costs, strict=True):
            flow = reached.unsqueeze(-1) * terms.softmax(-1)
            marginals.append(flow.sum(1))
            reached = torch.zeros_like(reached).scatter_add(1, self._after(cost).flatten(1), flow.flatten(1))
        return torch.stack(marginals, 1)

    def draw(self, count: int) -> Tensor:
        """`(count, rows, axes)`."""
        spent, choices = self._costs[0].new_zeros(self._costs[0].shape[0], count), []
        for terms, cost in zip(self._terms, self._costs, strict=True):
            scores = terms.detach().gather(1, spent.unsqueeze(-1).expand(-1, -1, terms.shape[-1]))
            if not self._best:
                scores = (
                    scores - scores.amax(-1, keepdim=True) - torch.rand_like(scores).clamp_min(1e-37).log().neg().log()
                )
            choices.append(scores.argmax(-1))
            spent = spent + cost.gather(1, choices[-1])
        return torch.stack(choices, -1).transpose(0, 1)


class Tree:
    """Merges the axes pairwise, as products of polynomials in the cost. That takes log(axes) steps, and no `exp`.

    The products are probabilities, which can underflow. So the scores are first tilted by a price per unit of cost,
    until the limit is a likely total. The price cancels in every result. If the limit is still unlikely in some
    row, `is_sound` is False.
    """

    def __init__(self, scores: Tensor, costs: Tensor, low: Tensor, high: Tensor, limit: int) -> None:
        # Rows go last, where the loops are vectorised.
        scores, self._costs = scores.permute(2, 1, 0).contiguous(), costs.permute(2, 1, 0).clamp_max(limit).contiguous()
        price = _price(scores.detach(), self._costs.to(scores), low, high)
        tilted = scores + price * self._costs
        self._chances = tilted.softmax(0)
        _, axes, rows = scores.shape
        level = scores.new_zeros(int(self._costs.max()) + 1, axes, rows).scatter_add(0, self._costs, self._chances)
        nothing = level.new_zeros(len(level), (1 << (axes - 1).bit_length()) - axes, rows)
        nothing[0] = 1.0  # axes that cost nothing, up to a power of two
        level, self._pairs = torch.cat([level, nothing], 1), list[Tensor]()
        while level.shape[1] > 1:
            self._pairs.append(pair := level.unflatten(1, (2, -1)))
            level = _slide(*pair.unbind(1), min(2 * len(level) - 1, limit + 1), 1)
        total, anchor = torch.arange(len(level), device=level.device)[:, None], torch.where(price < 0, high, low)
        self._ends = torch.where((total >= low) & (total <= high), (price * (anchor - total)).exp(), 0.0)
        self._totals = level.squeeze(1) * self._ends
        self._chance = self._totals.sum(0)
        self.is_sound = bool((self._chance > math.exp(_MIN_LOG_CHANCE)).all())
        best = tilted.detach().max(0, keepdim=True).indices  # each axis's logsumexp, from the softmax above
        axis_totals = tilted.gather(0, best) - self._chances.gather(0, best).log()
        self.log_total = self._chance.log() + axis_totals.sum((0, 1)) - price * anchor

    def marginals(self) -> Tensor:
        outside = (self._ends / self._chance).unsqueeze(1)  # by a node's cost, the weight of all the other axes
        for pair in reversed(self._pairs):
            outside = outside.unsqueeze(1).expand(-1, 2, -1, -1)
            outside = _slide(outside, pair.flip(1), len(pair), -1).flatten(1, 2)
        return (self._chances * outside[:, : self._costs.shape[1]].gather(0, self._costs)).permute(2, 1, 0)

    @torch.no_grad()
    def draw(self, count: int) -> Tensor:
        def each_draw(values: Tensor) -> Tensor:
            return values.unsqueeze(-2).expand(*values.shape[:-1], count, -1)

        spent = _choose(each_draw(self._totals)).unsqueeze(0)
        for pair in reversed(self._pairs):  # share each node's cost between its two halves
            first, second = each_draw(pair).unbind(1)
            rest = spent - torch.arange(len(pair), device=pair.device).view(-1, 1, 1, 1)
            within = rest.clamp(0, len(pair) - 1)
            share = _choose(first * second.gather(0, within) * (within == rest))
            spent = torch.cat([share, spent - share])
        fits = each_draw(self._costs) == spent[: self._costs.shape[1]]
        return _choose(each_draw(self._chances) * fits).permute(1, 2, 0)


def _choose(weights: Tensor) -> Tensor:
    """An index along the first dimension, never one of weight 0."""
    if not weights.is_cpu:  # where a parallel running sum may step by a rounding error
        return (weights / torch.empty_like(weights).exponential_().clamp_min(1e-300)).argmax(0)
    running = weights.cumsum(0)
    return running.le_(torch.rand_like(running[-1]).mul_(running[-1])).sum(0).long()


def _price(scores: Tensor, costs: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Newton's method on the logarithm of the mean total. It need only be rough."""
    price = scores.new_zeros(scores.shape[-1])
    for _ in range(12):
        weighted = torch.addcmul(scores, price, costs).softmax(0).mul_(costs)
        means = weighted.sum(0)
        mean, variance = means.sum(0), (weighted.mul_(costs).sum(0) - means.square()).sum(0).clamp_min(0)
        target = torch.where(price == 0, mean.clamp(low, high), torch.where(price < 0, high, low))
        far = (mean - target).square() > 100 * (variance + 0.01)
        if not far.any():
            break
        step = ((target + 0.5) / (mean + 0.5)).log() * (mean + 0.5) / (variance + 1e-3)
        price = price + torch.where(far, step.clamp(-8, 8), 0.0)
    return price


def _slide(values: Tensor, kernel: Tensor, length: int, direction: int) -> Tensor:
    """`result[t]` is the sum over `j` of `kernel[j] * values[t - direction * j]`, along the first dimension."""
    if torch.is_grad_enabled() and (values.requires_grad or kernel.requires_grad):
        result: Tensor = _Slide.apply(values, kernel, length, direction)
        return result
    if length * values[0].numel() < _FEW:
        before = len(kernel) - 1 if direction == 1 else 0
        padded = pad(values.movedim(0, -1), (before, length + len(kernel) - 1 - before - len(values)))
        taps = (kernel.flip(0) if direction == 1 else kernel).movedim(0, -1)
        return (padded.unfold(-1, len(kernel), 1) * taps.unsqueeze(-2)).sum(-1).movedim(-1, 0)
    result = (values[:1] * kernel[:1]).new_zeros(length, *values.shape[1:])  # batched if either is
    for j, tap in enumerate(kernel.unbind()):
        into, start = (j, 0) if direction == 1 else (0, j)
        if (count := min(length - into, len(values) - start)) > 0:
            result.narrow(0, into, count).addcmul_(values.narrow(0, start, count), tap)
    return result


class _Slide(torch.autograd.Function):
    """Autograd would keep every product. The gradients are themselves slides."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, kernel: Tensor, length: int, direction: int) -> Tensor:
        ctx.save_for_backward(values, kernel)
        ctx.direction = direction
        return _slide(values, kernel, length, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        values, kernel = ctx.saved_tensors
        later, earlier = (grad, values) if ctx.direction == 1 else (values, grad)
        return _slide(grad, kernel, len(values), -ctx.direction), _slide(later, earlier, len(kernel), -1), None, None


def tree_pays(costs: Tensor, limit: int) -> bool:
    """Its work grows with the square of the largest cost, and the chain's with the number of values."""
    rows, axes, values = costs.shape
    length, nodes, work = min(int(costs.max()), limit) + 1, axes, 0
    while nodes > 1:
        nodes, work, length = (nodes + 1) // 2, work + (nodes + 1) // 2 * length * length, min(2 * length, limit + 1)
    return rows * work < axes * (20 * rows * values * limit + 100_000)  # the chain's elements and calls cost more
