"""From a score for each value of each axis, `(..., sum(sizes))`, to a logit for each tuple, `(..., prod(sizes))`."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist import _tuning
from actiondist._tensors import is_plain, widest_float
from actiondist._torch_private import has_tangents
from actiondist._types import Sizes
from actiondist.masks._flags import over_tuples

Array: TypeAlias = NDArray[Any]


def additive(scores: Tensor, sizes: Sizes) -> Tensor:
    """The sum of a tuple's scores. It may be in float64, where a large score cannot swallow another's differences."""
    if not _tuning.narrow_additive(scores, sizes):
        scores = scores.to(widest_float(scores))
    return over_tuples(scores, sizes, torch.add)


def sequential(scores: Tensor, sizes: Sizes, mask: Tensor | None) -> Tensor:
    """The log-probability of each legal tuple, if the axes are chosen in order. The others may get any number.

    Each step is a softmax of its axis's scores over the values that still have a legal completion:

        log p(a) = sum over i of (scores[i][a[i]] - logsumexp(scores[i][v] for v that can follow a[:i]))
    """
    if mask is not None and _tuning.numpy_sequential(scores, sizes, mask):
        return _sequential_in_numpy(scores.clone(), sizes, mask)  # which keeps them, and the caller may edit theirs
    return _sequential_in_log_space(scores, sizes, mask)


def _sequential_in_log_space(scores: Tensor, sizes: Sizes, mask: Tensor | None) -> Tensor:
    is_legal = over_tuples(scores != -math.inf, sizes, torch.logical_and)
    if mask is not None:
        is_legal = is_legal & mask

    # From the last axis back, find the prefixes that can be completed, and each step's log-probabilities.
    steps = []
    can_complete = is_legal
    for axis_scores, size in zip(scores.split(list(sizes), -1)[::-1], sizes[::-1], strict=True):
        options = torch.unflatten(can_complete, -1, (-1, size))  # (..., prefixes, values)
        can_complete = options.any(-1)
        logits = torch.where(options, axis_scores.unsqueeze(-2), -math.inf)
        logits = torch.where(can_complete.unsqueeze(-1), logits, 0.0)  # a dead end must not give NaN
        steps.append(logits.log_softmax(-1))

    # From the first axis on, add them up along each tuple.
    table = steps.pop().flatten(-2)
    while steps:
        table = (table.unsqueeze(-1) + steps.pop()).flatten(-2)
    return torch.where(is_legal, table, -math.inf)


class _SequentialInNumPy(torch.autograd.Function):
    """The same for moderate scores, whose `exp` is safe. The rows go last, where NumPy's loops are vectorised."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, sizes: Sizes, mask: Tensor) -> Tensor:
        axes = _split_axes(_rows_last(scores), sizes)
        num_rows = axes[0].shape[-1]

        all_options: list[Array] = []  # for each axis (prefixes, values, rows): 1 if the value has a legal completion
        all_totals: list[Array] = []  # for each axis (prefixes, rows): the softmax's denominator, or 1 at a dead end
        can_complete = _rows_last(mask)
        for axis_scores in reversed(axes):
            options = can_complete.astype(axis_scores.dtype).reshape(-1, *axis_scores.shape)
            totals = np.einsum("pvr,vr->pr", options, np.exp(axis_scores))
            can_complete = totals > 0
            totals += ~can_complete
            all_options.insert(0, options)
            all_totals.insert(0, totals)

        table = axes[0] - np.log(all_totals[0])  # (prefixes, rows)
        for axis_scores, totals in zip(axes[1:], all_totals[1:], strict=True):
            table = ((table - np.log(totals))[:, None] + axis_scores).reshape(-1, num_rows)

        ctx.save_for_backward(scores, *map(torch.from_numpy, all_options + all_totals))
        ctx.sizes = sizes
        return _rows_first(table, mask.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scores, *saved = ctx.saved_tensors
        all_options = saved[: len(ctx.sizes)]
        all_totals = saved[len(ctx.sizes) :]
        wants_higher_derivatives = torch.is_grad_enabled()
        if not wants_higher_derivatives and is_plain(grad) and not has_tangents():
            with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):  # under an extreme loss weight
                return _gradient(scores, ctx.sizes, all_options, all_totals, grad), None, None

        mask = all_options[-1].view(grad.shape[-1], -1).T.reshape(grad.shape) > 0
        with torch.enable_grad():
            table = _sequential_in_log_space(scores, ctx.sizes, mask)
        (gradient,) = torch.autograd.grad(table, scores, grad, create_graph=wants_higher_derivatives)
        return gradient, None, None


_sequential_in_numpy: Callable[[Tensor, Sizes, Tensor], Tensor] = _SequentialInNumPy.apply


def _gradient(
    scores: Tensor, sizes: Sizes, all_options: list[Tensor], all_totals: list[Tensor], grad: Tensor
) -> Tensor:
    """For each axis, the softmax's gradient `g - p * sum(g)`, added up over the prefixes."""
    all_weights = _split_axes(np.exp(_rows_last(scores)), sizes)
    gradients: list[Array] = []
    by_prefix = _rows_last(grad)
    for weights, options, totals in zip(all_weights[::-1], all_options[::-1], all_totals[::-1], strict=True):
        by_value = by_prefix.reshape(options.shape)  # (prefixes, values, rows)
        by_prefix = by_value.sum(1)
        expected = weights * np.einsum("pvr,pr->vr", options.numpy(), by_prefix / totals.numpy())
        gradients.insert(0, by_value.sum(0) - expected)
    return _rows_first(np.concatenate(gradients), scores.shape)


def _rows_last(values: Tensor) -> Array:
    """A copy, from `(..., width)` to `(width, rows)`."""
    return values.numpy(force=True).reshape(-1, values.shape[-1]).T.copy()


def _rows_first(values: Array, shape: Sequence[int]) -> Tensor:
    """The inverse of `_rows_last`."""
    return torch.from_numpy(values.T.copy().reshape(shape))


def _split_axes(values: Array, sizes: Sizes) -> list[Array]:
    """From `(sum(sizes), rows)` to a view `(size, rows)` for each axis."""
    return [values[stop - size : stop] for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]
