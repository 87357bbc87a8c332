"""From scores and a mask to final logits, or to softmaxes: which path an input takes, and its checks.

Each function first tries a quick way and looks at the result once. Only if that shows a fault does the careful way
run, which names it or repairs it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from actiondist._checks import check_logits, check_not_empty
from actiondist._tensors import OnEmpty, Sizes, can_check, constant, is_eager
from actiondist.distributions import _softmax
from actiondist.distributions._layout import Layout, cached_layout, layout_for, slots
from actiondist.distributions._softmax import Softmax, cut_gradient_at_illegal
from actiondist.distributions._sparse import SparseSoftmax, few_legal, pick
from actiondist.masks._legal_indices import LegalIndices, spread

_NEG_INF = torch.tensor(-math.inf, device="cpu")  # torch would wrap and convert a Python number anew on each call

Blocks = tuple[torch.Size, Layout | None, list[Softmax]]


def _mask_exactly(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    # The backward pass reads the mask, and by then an environment may have written the next one over it.
    mask = mask.clone() if scores.requires_grad else mask
    return torch.where(mask, scores, constant(-math.inf, scores, scores.dtype))


def _mask_quickly(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Right unless an illegal slot holds NaN or +inf, which comes out as NaN."""
    if mask is None:
        return scores
    if scores.numel() <= _softmax._SMALL:
        return _mask_exactly(scores, mask) if scores.requires_grad else torch.where(mask, scores, _NEG_INF)
    illegal = mask.logical_not().view(torch.uint8).neg_().float()  # 255, whose product with alpha overflows to -inf
    return torch.add(scores, illegal, alpha=torch.finfo(scores.dtype).min)


def final_logits(scores: Tensor, mask: Tensor | None, sizes: Sizes, on_empty: OnEmpty, check: bool) -> Tensor:
    """The scores with -inf where illegal."""
    if _softmax._is_tunable(scores):
        if mask is not None and len(sizes) == 1 and (legal := few_legal(scores, mask)) is not None:
            picked = pick(scores, legal)
            if math.isfinite(axis_maxima(picked, sizes).sum()):
                return _put_back(cut_gradient_at_illegal(picked), legal, scores)
        logits = _mask_quickly(scores, mask)
        if math.isfinite(axis_maxima(logits, sizes).sum()):
            return logits.clone() if logits is scores else cut_gradient_at_illegal(logits)
    return _carefully(scores, mask, sizes, on_empty, check)


def _put_back(picked: Tensor, legal: Tensor, like: Tensor) -> Tensor:
    """`spread`, without its copies."""
    starts = torch.arange(0, like.numel(), like.shape[-1], device="cpu").view(*legal.shape[:-1], 1)
    real, logits = legal >= 0, torch.full((like.numel(),), -math.inf, dtype=like.dtype, device="cpu")
    return logits.index_put_(((legal + starts)[real],), picked[real]).view(like.shape)


def _carefully(scores: Tensor, mask: Tensor | None, sizes: Sizes, on_empty: OnEmpty, check: bool) -> Tensor:
    logits, check = _mask_exactly(scores, mask), check and can_check(scores)
    if not check and on_empty == "raise":
        return logits
    maxima = axis_maxima(logits, sizes)
    if check and math.isfinite(maxima.sum()):
        return logits.clone() if logits is scores else logits
    empty = maxima == -math.inf
    if check:
        check_logits(logits, sizes)
        if on_empty == "raise":
            check_not_empty(empty)
    return logits.masked_fill(per_slot(empty, sizes), 0.0)


def per_slot(per_axis: Tensor, sizes: Sizes) -> Tensor:
    """Repeats a value per axis, `(..., axes)`, so that it broadcasts against a flat row `(..., sum(sizes))`."""
    if len(sizes) == 1:
        return per_axis
    axis_of_slot, _ = slots(sizes, per_axis)
    return per_axis[..., axis_of_slot]


def axis_maxima(logits: Tensor, sizes: Sizes) -> Tensor:
    logits = logits.detach()
    if len(sizes) == 1:
        return logits.amax(-1, keepdim=True)
    layout = layout_for(logits, sizes)
    return layout.join_axes([block.amax(-1) for block in layout.split(logits)])


def axis_softmaxes(
    scores: Tensor, mask: Tensor | LegalIndices | None, sizes: Sizes, on_empty: OnEmpty, check: bool, dense: bool
) -> Blocks:
    """A masked softmax for each axis of a flat row: the batch shape, the layout and its blocks."""
    tuned = _softmax._is_tunable(scores)
    looks = tuned or (check and is_eager(scores))  # off the CPU, each look is a wait
    if mask is not None and not isinstance(mask, Tensor):
        scores, legal, is_full = _with_slots(scores, mask, check)
        if (looks or (on_empty == "raise" and not (check and can_check(scores)))) and scores.numel():
            block = SparseSoftmax(pick(scores, legal, is_full), legal, sizes[0], tuned)
            if not looks or _are_sound([block]):
                return scores.shape[:-1], None, [block]
        mask = spread(legal >= 0, legal, sizes[0], False)
    elif tuned and not dense and len(sizes) == 1 and (found := few_legal(scores, mask)) is not None:
        block = SparseSoftmax(pick(scores, found), found, sizes[0], tuned)
        if _are_sound([block]):
            return scores.shape[:-1], None, [block]
    if looks:
        result = _blocks((_mask_quickly if tuned else _mask_exactly)(scores, mask), scores, sizes, tuned)
        if _are_sound(result[2]):
            return result
    return _blocks(_carefully(scores, mask, sizes, on_empty, check), scores, sizes, tuned)


def _with_slots(scores: Tensor, mask: LegalIndices, check: bool) -> tuple[Tensor, Tensor, bool]:
    """The scores and the legal slots in one batch shape, and whether those surely have no padding."""
    *batch, n = scores.shape
    legal, is_full = mask._slots(n, tuple(batch), scores.device, check)
    if legal.shape[:-1] != scores.shape[:-1]:
        both = torch.broadcast_shapes(legal.shape[:-1], batch)
        legal, scores = legal.expand(*both, -1), scores.expand(*both, -1)
    return scores, legal, is_full


def _blocks(logits: Tensor, scores: Tensor, sizes: Sizes, tuned: bool) -> Blocks:
    if len(sizes) == 1:
        return logits.shape[:-1], None, [Softmax(logits, False, tuned)]
    if logits is scores and scores.requires_grad:
        logits = scores.clone()  # a gather keeps it, and the caller may yet edit theirs
    layout = (cached_layout if tuned else layout_for)(logits, sizes)
    return logits.shape[:-1], layout, [Softmax(piece, True, tuned) for piece in layout.split(logits)]


def _are_sound(blocks: list[Softmax]) -> bool:
    """NaN, +inf or an empty row each turn a whole softmax to NaN, so one slot tells."""
    if not blocks[0].tuned:
        peaks = [block.logp.detach().max() for block in blocks if block.logp.numel()]
        return not peaks or not math.isnan(peaks[0] if len(peaks) == 1 else torch.stack(peaks).max())
    for block in blocks:
        witness = block.logp.detach().select(block.dim, 0) if block.large else block.logp
        if not torch.equal(witness, witness):
            return False
    return True
