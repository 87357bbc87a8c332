"""Running any head on a batch in which some rows do not count, such as padding. The head never sees those."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actiondist._checks import first_true, name_row
from actiondist._tensors import Mask, can_check
from actiondist.heads._head import Head
from actiondist.masks._flags import map_tensors


def with_stand_ins(value: Any, live: Tensor) -> Any:
    """Copies a live row over the others, in each tensor."""
    first = live.reshape(-1).long().argmax(0, keepdim=True)

    def fill(values: Tensor) -> Tensor:
        row = values.shape[live.dim() :]
        stand_in = values.reshape(-1, *row).index_select(0, first).squeeze(0)
        return torch.where(live.reshape((*live.shape, *[1] * len(row))), values, stand_in)

    return map_tensors(fill, value)


def live_logits(head: Head, params: Tensor, mask: Mask, live: Tensor) -> Tensor:
    """Final logits, with the head's padding in the rows that are not `live`. The mask comes from `read_mask`."""
    if can_check(live) and live.all():
        return head.logits(params, mask)
    mask = None if can_check(live) and not live.any() else with_stand_ins(mask, live)
    try:
        logits = head.logits(torch.where(live.unsqueeze(-1), params, 0.0), mask)
    except ValueError as error:
        # If the row that stands in for others is faulty, the error must name it and not its first copy.
        if mask is not None:
            error.args = (str(error).replace(name_row([0] * live.dim()), name_row(first_true(live)), 1),)
        raise
    check_rows(head, logits, live.shape)
    return torch.where(live.unsqueeze(-1), logits, head.padding_logits(logits))


def check_rows(head: Head, logits: Tensor, batch: torch.Size) -> None:
    if logits.shape[:-1] != batch:
        raise ValueError(
            f"{type(head).__name__}.logits gave the shape {tuple(logits.shape)} for a batch of {tuple(batch)}. It must "
            "give a flat row for each, and a mask with one number per row needs a last dimension of 1."
        )
