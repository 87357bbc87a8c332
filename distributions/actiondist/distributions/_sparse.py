"""A softmax over the few legal slots of a long row, which never looks at the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._tensors import constant, is_eager, is_plain
from actiondist._torch_private import has_tangents
from actiondist.distributions._softmax import Softmax
from actiondist.masks._legal_indices import listed, spread

_MANY, _LONG = 32_768, 512  # logits in all and in a row; with fewer, finding the legal ones costs more than it saves
_SHARE = 1 / 6  # of any row may be legal, and half that on average
_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def few_legal(scores: Tensor, mask: Tensor | None) -> Tensor | None:
    """The legal slots, padded with -1, if listing them pays. Final logits have no mask but their -inf."""
    if scores.shape[-1] < _LONG or scores.numel() < _MANY or not is_plain(scores):
        return None
    if mask is not None and mask.shape != scores.shape:
        return None
    most = int(scores.shape[-1] * _SHARE)
    if mask is not None:
        return listed(mask.numpy(), most) if is_plain(mask) else None
    values = scores.detach().numpy()
    sample = values[(0,) * (values.ndim - 1)][:: 1 + values.shape[-1] // 1024]  # spares most dense inputs a pass
    return listed(values != -math.inf, most) if (sample != -math.inf).mean() <= 1.5 * _SHARE else None


def pick(scores: Tensor, slots: Tensor, is_full: bool = False) -> Tensor:
    """The scores in `slots`, which have their batch shape, and -inf for padding."""
    index = slots if is_full else slots.clamp_min(0)
    if not scores.requires_grad:
        picked = scores.gather(-1, index)
    elif is_eager(scores) and not has_tangents():
        picked = _gather(scores, index)
    else:
        picked = scores.clone().gather(-1, index)
    return picked if is_full else picked.masked_fill(slots < 0, -math.inf)


class _Gather(torch.autograd.Function):
    """Torch's own keeps the scores, which the caller may yet edit. And most of a step goes to the gradient's zeros."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = scores.shape
        return scores.gather(-1, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        if not is_plain(grad) or grad.dtype not in _NUMPY_TYPES:
            return grad.new_zeros(ctx.shape).scatter_add_(-1, index, grad), None
        # NumPy asks for memory that is already zero, and in huge pages.
        return torch.from_numpy(np.zeros(ctx.shape, _NUMPY_TYPES[grad.dtype])).scatter_add_(-1, index, grad), None


_gather: Callable[..., Tensor] = _Gather.apply


class SparseSoftmax(Softmax):
    """`logp` has a value for each of `slots`. Arguments and results are of the whole row, as for any `Softmax`."""

    def __init__(self, picked: Tensor, slots: Tensor, n: int, tuned: bool) -> None:
        super().__init__(picked, False, tuned)
        self.slots, self._n, self._is_one_row = slots, n, tuned and slots.numel() == slots.shape[-1]

    def logits(self) -> Tensor:
        return spread(super().logits(), self.slots, self._n, -math.inf)

    def probs(self) -> Tensor:
        return spread(super().probs(), self.slots, self._n, 0.0)

    def mode(self) -> Tensor:
        return self._slot(super().mode())

    def sample(self, shape: Sequence[int]) -> Tensor:
        return self.draw(shape)[0]

    def draw(self, shape: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """A sample, and for acting its place among the slots. What autograd records must not depend on past draws."""
        place = super().sample(shape)
        return self._slot(place), place if self.tuned and not self.logp.requires_grad else None

    def log_prob(self, choices: Tensor) -> Tensor:
        is_listed, place = (self.slots == choices.unsqueeze(-1)).max(-1)
        return super().log_prob(place).where(is_listed, constant(-math.inf, place, self.logp.dtype))

    def log_prob_at(self, place: Tensor) -> Tensor:
        """That of a draw, which needs no search."""
        return self.logp.take(place) if self._is_one_row else super().log_prob(place)

    def is_like(self, other: Softmax) -> bool:
        return super().is_like(other) and is_eager(self.slots) and torch.equal(self.slots, other.slots)  # type: ignore[attr-defined]

    def _slot(self, place: Tensor) -> Tensor:
        if self._is_one_row and is_eager(place):  # as in acting, where each call counts
            return self.slots.take(place)
        slots = self.slots if place.dim() < self.slots.dim() else self.slots.expand(*place.shape, -1)
        return slots.gather(-1, place.unsqueeze(-1)).squeeze(-1)
