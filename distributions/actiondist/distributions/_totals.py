"""The dynamic programme behind a budget: independent axes, conditioned on the total of their costs.

The engines take `scores` and `costs` shaped `(rows, axes, values)`.
`Chain` goes axis by axis in log space, and always works. `Tree` is the quick one, and `Few` the one for acting on
a single small row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from actiondist._tensors import constant
from actiondist.distributions._softmax import gumbel, log_uniform

_MIN_LOG_CHANCE = -300.0  # above this, what underflowed cannot matter, and no second derivative overflows
_FEW = 1500  # elements; for fewer, a call costs more than its arithmetic


class Limits(NamedTuple):
    """The least and the most that each row may spend, and a number that no row's most exceeds."""

    low: Tensor
    high: Tensor
    highest: int


def _never(like: Tensor) -> float:
    """In place of -inf, which would make gradients NaN."""
    return -1e200 if like.dtype == torch.float64 else -1e30


class Chain:
    """For each axis and each amount spent before it, the weight of all the ways to finish."""

    def __init__(self, scores: Tensor, costs: Tensor, limits: Limits, best: bool = False) -> None:
        """With `best`, the weight of the best way only."""
        low, high, limit = limits
        never, spent = _never(scores), torch.arange(limit + 2, device=scores.device)  # the last is any excess
        finish = torch.where((spent >= low[:, None]) & (spent <= high[:, None]), 0.0, scores.new_full((), never))
        self._costs, self._spent = costs.unbind(1), spent
        self._terms: list[Tensor] = []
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
                scores = scores - scores.amax(-1, keepdim=True) + gumbel(scores.shape, scores)
            choices.append(scores.argmax(-1))
            spent = spent + cost.gather(1, choices[-1])
        return torch.stack(choices, -1).transpose(0, 1)


class Tree:
    """Merges the axes pairwise, as products of polynomials in the cost. That takes log(axes) steps, and no `exp`.

    The products are probabilities, which can underflow. With `tilt`, the scores get a price per unit of cost,
    until the limit is a likely total. The price cancels in every result. If the limit is still unlikely in some
    row, `is_sound` is False.
    """

    def __init__(self, scores: Tensor, costs: Tensor, limits: Limits, dearest: int, tilt: bool) -> None:
        # Rows go last, where the loops are vectorised. A value that costs more than `dearest` is illegal.
        (low, high, limit), scores = limits, scores.permute(2, 1, 0).contiguous()
        self._costs = costs.permute(2, 1, 0).clamp_max(dearest).contiguous()
        if tilt:
            price = _price(scores.detach(), self._costs.to(scores), low, high)
            scores = scores + price * self._costs
        self._chances, (_, axes, rows) = scores.softmax(0), scores.shape
        level = scores.new_zeros(dearest + 1, 1 << (axes - 1).bit_length(), rows)
        if level.shape[1] > axes:  # up to a power of two, with axes that cost nothing
            level[0, axes:] = 1.0
        level, self._pairs = level.scatter_add(0, self._costs, self._chances), list[Tensor]()
        while level.shape[1] > 1:
            self._pairs.append(pair := level.unflatten(1, (2, -1)))
            first, second = pair.unbind(1)
            level = _slide(first, second, min(2 * len(level) - 1, limit + 1), 1)
        total = _counting(len(level), level, 2)
        self._ends, self.log_total = total.clamp(low, high) == total, scores.logsumexp(0).sum(0)
        if tilt:
            anchor = torch.where(price < 0, high, low)
            self._ends = torch.where(self._ends, (price * (anchor - total)).exp(), 0.0)
            self.log_total = self.log_total - price * anchor
        self._totals = level.squeeze(1) * self._ends
        self._chance = self._totals.sum(0)
        self.is_sound = self._chance.min().item() > math.exp(_MIN_LOG_CHANCE)
        self.log_total = self.log_total + self._chance.log()

    def marginals(self) -> Tensor:
        outside = (self._ends / self._chance).unsqueeze(1)  # by a node's cost, the weight of all the other axes
        for pair in reversed(self._pairs):
            outside = outside.unsqueeze(1).expand(-1, 2, -1, -1)
            outside = _slide(outside, pair.flip(1), len(pair), -1).flatten(1, 2)
        return (self._chances * outside[:, : self._costs.shape[1]].gather(0, self._costs)).permute(2, 1, 0)

    @torch.no_grad()
    def draw(self, count: int) -> Tensor:
        def each_draw(values: Tensor) -> Tensor:
            return values if count == 1 else values.tile(count)

        spent = _choose(each_draw(self._totals)).unsqueeze(0)
        for pair in reversed(self._pairs):  # share each node's cost between its two halves
            first, second = each_draw(pair).unbind(1)
            # Zeros on both sides of the second half take the shares that would leave it too much, or less than 0.
            rest = spent + _counting(len(pair), pair, 3, backwards=True)
            share = _choose(first * pad(second, (0, 0, 0, 0, len(pair) - 1, len(pair) - 1)).gather(0, rest))
            spent = torch.cat([share, spent - share])
        _, axes, rows = self._costs.shape
        choices = _choose(each_draw(self._chances) * (each_draw(self._costs) == spent[:axes]))
        return choices.T.reshape(count, rows, axes)


class Few:
    """One row with no gradient, axis by axis in NumPy, whose calls cost far less. It gives no marginals."""

    def __init__(self, scores: Tensor, costs: Tensor, limits: Limits) -> None:
        self._weights, self._costs, limit = np.exp(scores.numpy()[0]), costs.numpy()[0], limits.highest
        finish = np.zeros(2 * limit + 2)  # by what is spent, the weight of all the ways to finish
        finish[max(int(limits.low), 0) : max(min(int(limits.high), limit) + 1, 0)] = 1.0
        self._finishes = []
        for weights, cost in zip(self._weights[::-1], self._costs[::-1], strict=True):
            self._finishes.append(finish)
            finish = np.zeros(2 * limit + 2)
            finish[: limit + 1] = np.correlate(self._finishes[-1], np.bincount(cost, weights, limit + 2))
        self.is_sound = math.exp(_MIN_LOG_CHANCE) < finish[0] < math.inf
        self.log_total = scores.new_full((1,), math.log(finish[0]) if self.is_sound else 0.0)

    def draw(self) -> Tensor:
        spent, choices, points = 0, [], torch.rand(len(self._costs), dtype=torch.float64, device="cpu").tolist()
        for weights, cost, finish, point in zip(self._weights, self._costs, self._finishes[::-1], points, strict=True):
            running = (weights * finish[spent:][cost]).cumsum()
            choices.append(running.searchsorted(point * running[-1], "right"))
            spent += cost[choices[-1]]
        return torch.from_numpy(np.array(choices))


def _counting(length: int, like: Tensor, dims: int, backwards: bool = False) -> Tensor:
    """0, 1, 2 and so on, along the first of `dims` dimensions."""
    return constant(tuple(range(length)[:: -1 if backwards else 1]), like).view(-1, *[1] * (dims - 1))


def _choose(weights: Tensor) -> Tensor:
    """An index along the first dimension, never one of weight 0."""
    if not weights.is_cpu:  # where a parallel running sum may step by a rounding error
        return (log_uniform(weights.shape, weights) / weights).argmax(0)
    running = weights.cumsum(0)
    return (running <= torch.rand_like(total := running[-1]).mul_(total)).sum(0)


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
        return _slide_with_gradient(values, kernel, length, direction)
    if length * values.numel() // len(values) < _FEW:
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


_slide_with_gradient: Callable[..., Tensor] = _Slide.apply


def tree_pays(shape: torch.Size, dearest: int, limit: int) -> bool:
    """Its work grows with the square of the largest cost, and the chain's with the number of values."""
    rows, axes, values = shape
    length, nodes, work = dearest + 1, axes, 0
    while nodes > 1:
        nodes, work, length = (nodes + 1) // 2, work + (nodes + 1) // 2 * length * length, min(2 * length, limit + 1)
    return rows * work < axes * (20 * rows * values * limit + 100_000)  # the chain's elements and calls cost more
