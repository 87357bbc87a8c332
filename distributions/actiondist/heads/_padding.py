"""Running any head on a batch in which some rows do not count, such as padding. The head never sees those."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actiondist._checks import first_true, name_row
from actiondist._tensors import Action, Mask, can_check
from actiondist.heads._head import Head
from actiondist.masks._flags import map_tensors


def with_stand_ins(value: Any, live: Tensor) -> Any:
    """Copies a live row over the others, in each tensor."""
    flat = live.reshape(-1)
    rows = torch.where(flat, torch.arange(flat.shape[0], device=flat.device), flat.long().argmax(0, keepdim=True))
    return map_tensors(lambda v: v.reshape(-1, *v.shape[live.dim() :]).index_select(0, rows).view(v.shape), value)


def _logits(head: Head, params: Tensor, mask: Mask, action: Action, greedy: bool) -> Tensor:
    if not head.follows_paths or (action is None and not greedy):
        return head.logits(params, mask)
    policy = head(params, mask)
    logits: Tensor = policy.along(policy.mode if action is None else action).logits
    return logits


def live_logits(
    head: Head, params: Tensor, mask: Mask, live: Tensor | None, action: Action = None, greedy: bool = False
) -> Tensor:
    """Final logits, with the head's padding in the rows that are not `live`. The mask comes from `read_mask`.

    A head that follows paths takes that of `action`, or else the greedy one, or else one that it draws.
    """
    if live is None or (can_check(live) and live.all()):
        return check_rows(head, _logits(head, params, mask, action, greedy), params.shape[:-1])
    none_live = can_check(live) and not live.any()
    mask, action = (None, None) if none_live else with_stand_ins((mask, action if head.follows_paths else None), live)
    try:
        logits = _logits(head, torch.where(live.unsqueeze(-1), params, 0.0), mask, action, greedy)
    except ValueError as error:
        # If the row that stands in for others is faulty, the error must name it and not its first copy.
        if mask is not None:
            error.args = (str(error).replace(name_row([0] * live.dim()), name_row(first_true(live)), 1),)
        raise
    check_rows(head, logits, live.shape)
    return torch.where(live.unsqueeze(-1), logits, head.padding_logits(logits))


def check_rows(head: Head, logits: Tensor, batch: torch.Size) -> Tensor:
    if logits.shape[:-1] != batch:
        raise ValueError(
            f"{type(head).__name__}.logits gave the shape {tuple(logits.shape)} for a batch of {tuple(batch)}. It must "
            "give a flat row for each, and a mask with one number per row needs a last dimension of 1."
        )
    return logits
