"""From a score for each value of each axis to a logit for each tuple.

Each has a way that always works, and a quick one for scores of ordinary size on a CPU.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actiondist._tensors import Sizes, is_plain, widest_float
from actiondist._torch_private import has_tangents
from actiondist.distributions import _softmax
from actiondist.masks._flags import over_tuples

Array: TypeAlias = np.ndarray[Any, Any]

_MODERATE = 64.0  # a sum of scores up to here is as exact in float32 as a table's own logits, and `exp` is safe
_MAX_MATRIX = 2**16  # elements


def _are_moderate(scores: Tensor, sizes: Sizes) -> bool:
    if not (scores.numel() and is_plain(scores) and _softmax._is_tunable(scores)):
        return False
    values, most = scores.detach(), _MODERATE / len(sizes)
    return torch.equal(values.clamp(-most, most), values)


def additive(scores: Tensor, sizes: Sizes) -> Tensor:
    if not _are_moderate(scores, sizes):  # in float32, a large score on one axis would swallow another's differences
        return over_tuples(scores.to(widest_float(scores)), sizes, torch.add)
    if _products_may_round() or sum(sizes) * math.prod(sizes) > _MAX_MATRIX:
        return over_tuples(scores, sizes, torch.add)
    return scores @ _membership(sizes, scores.dtype)


def _products_may_round() -> bool:
    try:
        return torch.is_autocast_enabled("cpu") or torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it has been set for one backend, through `fp32_precision`
        return True


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _membership(sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """1 where a tuple has a value."""
    return over_tuples(torch.eye(sum(sizes), dtype=dtype, device="cpu"), sizes, torch.add)


def sequential(scores: Tensor, sizes: Sizes, mask: Tensor | None) -> Tensor:
    """Right for the legal tuples."""
    if mask is not None and mask.shape[:-1] == scores.shape[:-1] and is_plain(mask) and _are_moderate(scores, sizes):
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


def _transposed(values: Tensor) -> Array:
    """From `(..., width)` to `(width, rows)`."""
    return values.numpy(force=True).reshape(-1, values.shape[-1]).T.copy()


class _Sequential(torch.autograd.Function):
    """The same in NumPy, whose calls cost less. The rows go last, where the loops are vectorised."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, sizes: Sizes, mask: Tensor) -> Tensor:
        axes = _split(_transposed(scores), sizes)
        rows, options = axes[0].shape[-1], _transposed(mask)
        kept, log_totals = [], []  # from the last axis back
        for axis in reversed(axes):
            options = options.astype(axis.dtype).reshape(-1, *axis.shape)  # (prefixes, values, rows)
            totals = np.einsum("pvr,vr->pr", options, np.exp(axis))
            kept += [torch.from_numpy(options), torch.from_numpy(totals)]
            options = totals > 0
            log_totals.append(np.log(np.add(totals, ~options, out=totals)))  # 1 at a dead end
        table = axes[0] - log_totals.pop()
        for axis in axes[1:]:
            table = ((table - log_totals.pop())[:, None] + axis).reshape(-1, rows)
        ctx.save_for_backward(scores, *kept)
        ctx.sizes = sizes
        return torch.from_numpy(table.T.copy().reshape(mask.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scores, *kept = ctx.saved_tensors
        again = torch.is_grad_enabled()  # for higher derivatives
        if not again and is_plain(grad) and not has_tangents():
            with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):  # under an extreme loss weight
                return _gradient(scores, ctx.sizes, kept, grad), None, None
        with torch.enable_grad():
            table = _sequential(scores, ctx.sizes, kept[0].view(grad.shape[-1], -1).T.reshape(grad.shape) > 0)
        return torch.autograd.grad(table, scores, grad, create_graph=again)[0], None, None


def _gradient(scores: Tensor, sizes: Sizes, kept: list[Tensor], grad: Tensor) -> Tensor:
    gradient, after = np.exp(_transposed(scores)), _transposed(grad)
    for weights, options, totals in zip(_split(gradient, sizes)[::-1], kept[::2], kept[1::2], strict=True):
        each = after.reshape(options.shape)
        after = each.sum(1)
        weights *= np.einsum("pvr,pr->vr", options.numpy(), after / totals.numpy())
        np.subtract(each.sum(0), weights, out=weights)
    return torch.from_numpy(gradient.T.copy().reshape(scores.shape))


def _split(columns: Array, sizes: Sizes) -> list[Array]:
    return [columns[stop - size : stop] for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


_sequential_quickly: Callable[..., Tensor] = _Sequential.apply
