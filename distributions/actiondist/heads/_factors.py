"""From a score for each value of each axis to a logit for each tuple.

Each has a way that always works, and a quick one for scores of ordinary size on a CPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from actiondist._tensors import Sizes, is_plain, widest_float
from actiondist.distributions import _softmax
from actiondist.masks._flags import over_tuples

_MODERATE = 64.0  # a sum of scores up to here is as exact in float32 as a table's own logits, and `exp` is safe
_MAX_MATRIX = 2**16  # elements


def _are_moderate(scores: Tensor, sizes: Sizes) -> bool:
    if not (scores.numel() and is_plain(scores) and _softmax._is_tunable(scores)):
        return False
    return bool(scores.detach().abs().max().item() * len(sizes) <= _MODERATE)


def additive(scores: Tensor, sizes: Sizes) -> Tensor:
    if not _are_moderate(scores, sizes):  # in float32, a large score on one axis would swallow another's differences
        return over_tuples(scores.to(widest_float(scores)), sizes, torch.add)
    rounds = torch.is_autocast_enabled("cpu") or torch.get_float32_matmul_precision() != "highest"
    if rounds or sum(sizes) * math.prod(sizes) > _MAX_MATRIX:
        return over_tuples(scores, sizes, torch.add)
    return scores @ _membership(sizes, scores.dtype)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _membership(sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """1 where a tuple has a value."""
    return over_tuples(torch.eye(sum(sizes), dtype=dtype, device="cpu"), sizes, torch.add)


def sequential(scores: Tensor, sizes: Sizes, mask: Tensor | None) -> Tensor:
    """Right for the legal tuples."""
    if mask is not None and mask.shape[:-1] == scores.shape[:-1] and _are_moderate(scores, sizes):
        own = scores.clone() if scores.requires_grad else scores  # it is kept, and the caller may yet edit theirs
        return _sequential_quickly(own, sizes, mask)
    return _sequential(scores, sizes, mask)


def _sequential(scores: Tensor, sizes: Sizes, mask: Tensor | None) -> Tensor:
    legal = over_tuples(scores != -math.inf, sizes, torch.logical_and)
    if mask is not None:
        legal = legal & mask
    steps, completable = [], legal
    for axis in reversed(scores.split(list(sizes), -1)):
        options = completable.unflatten(-1, (-1, axis.shape[-1]))  # (..., prefixes, values)
        completable = options.any(-1)
        logits = torch.where(options, axis.unsqueeze(-2), -math.inf)
        steps.append(torch.where(completable.unsqueeze(-1), logits, 0.0).log_softmax(-1))
    table = steps.pop().flatten(-2)
    while steps:
        table = (table.unsqueeze(-1) + steps.pop()).flatten(-2)
    return torch.where(legal, table, -math.inf)


def _transposed(values: Tensor) -> Tensor:
    """From `(..., width)` to `(width, rows)`. NumPy copies that three times as fast."""
    columns = values.reshape(-1, values.shape[-1]).T
    return torch.from_numpy(columns.numpy(force=True).copy()) if is_plain(values) else columns.contiguous()


class _Sequential(torch.autograd.Function):
    """The same in a third of the calls. The rows go last, where the loops are vectorised."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, sizes: Sizes, mask: Tensor) -> Tensor:
        axes = _transposed(scores).split_with_sizes(list(sizes))
        options = _transposed(mask).view(torch.uint8).clamp_max(1).to(scores.dtype)
        chances, log_totals = [], []  # of each value after each prefix, from the last axis back
        for axis in reversed(axes):
            weights = options.view(-1, *axis.shape).mul_(axis.exp())
            totals = weights.sum(1, keepdim=True)
            options = totals.sign()
            chances.append(weights.div_(totals.clamp_min_(1e-35)))  # only a dead end is lower
            log_totals.append(totals.log_())
        table = axes[0] - log_totals.pop()
        for axis in axes[1:]:
            table = (table.view(-1, 1, axis.shape[-1]) - log_totals.pop()) + axis
        ctx.save_for_backward(scores, *chances)
        ctx.sizes = sizes
        return _transposed(table.view(mask.shape[-1], -1)).view(mask.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scores, *chances = ctx.saved_tensors
        if torch.is_grad_enabled():  # for higher derivatives
            legal = chances[0].view(grad.shape[-1], -1).T.reshape(grad.shape) > 0
            return (
                torch.autograd.grad(_sequential(scores, ctx.sizes, legal), scores, grad, create_graph=True)[0],
                None,
                None,
            )
        after, gradients = _transposed(grad), list[Tensor]()
        for chance in chances:
            each = after.reshape(chance.shape)
            after = each.sum(1, keepdim=True)
            gradients.insert(0, torch.addcmul(each, chance, after, value=-1).sum(0))
        return torch.cat(gradients).T.reshape(scores.shape), None, None


_sequential_quickly: Callable[..., Tensor] = _Sequential.apply
