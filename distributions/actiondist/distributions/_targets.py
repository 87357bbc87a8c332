"""Reading and checking the target of a cross-entropy: a count or probability for each slot."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor

from actiondist._checks import name_slot
from actiondist._errors import InvalidInput, first_true
from actiondist._tensors import as_tensor, broadcast, can_check
from actiondist._types import ArrayLike, Sizes


def read_target(target: ArrayLike, batch: torch.Size, width: int, like: Tensor) -> Tensor:
    """A copy of the target, `(..., width)`, with at least the dimensions of `batch`.

    It has the dtype of `like`, or stays in float64: until it is normalised, it may lie outside the range of float32.
    """
    values = as_tensor(target, like.device)
    common_batch = broadcast(values.shape[:-1], batch)
    if values.shape[-1:] != (width,) or common_batch is None:
        raise ValueError(
            f"A target of shape {tuple(values.shape)} does not fit probs of shape {(*batch, width)}. It needs a count "
            "or probability for each entry of probs. For a target that is one action, use -log_prob(action)."
        )
    if can_check(values) and values.shape == batch and not values.is_floating_point():
        warnings.warn(
            f"A target of shape {tuple(batch)} is read as counts that all rows share. If it holds an action for each "
            "row, use -log_prob(action). Otherwise expand it to the shape of probs.",
            stacklevel=3,
        )
    dtype = torch.float64 if values.dtype == torch.float64 else like.dtype
    # The backward pass may read it, and by then the caller may have edited theirs.
    return values.to(dtype, copy=True).expand(*common_batch, width)


def may_be_faulty(target: Tensor, cross_entropy: Tensor) -> bool:
    """The quick test, which waits for the device only once."""
    if target.numel() == 0:
        return False
    lowest, highest = target.detach().aminmax()
    is_sound = (lowest >= 0) & (highest < math.inf) & cross_entropy.isfinite().all()
    return not is_sound


def check_target(target: Tensor, logits: Tensor, sizes: Sizes) -> None:
    """Refuses a faulty target. It is shaped like the logits, `(..., sum(sizes))`, which are -inf where illegal."""
    is_no_count = ~((target >= 0) & (target < math.inf))
    if is_no_count.any():
        *row, column = first_true(is_no_count)
        raise InvalidInput(
            f"The target is {target[(*row, column)].item():g} in {{row}}, {name_slot(column, sizes)}. It must hold "
            "counts or probabilities, and not logits. Pass counts as they are: a row of zeros needs no division.",
            row=row,
        )
    is_illegal = (target > 0) & logits.isneginf()
    if is_illegal.any():
        *row, column = first_true(is_illegal)
        raise InvalidInput(
            f"The target gives {target[(*row, column)].item():g} to an illegal action in {{row}}, "
            f"{name_slot(column, sizes)}. Pass the mask that the target was made under, or set it to 0 where illegal.",
            row=row,
        )
