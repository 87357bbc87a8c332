"""The part that all heads with a logit per flag share."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._checks import NoLegalAction, check_actions, first_true, name_row
from actiondist._tensors import (
    Action,
    Mask,
    OnEmpty,
    Sizes,
    as_on_empty,
    as_scores,
    as_tensor,
    brief,
    broadcast,
    can_check,
    widest_float,
)
from actiondist.distributions._masking import axis_maxima, final_logits
from actiondist.heads._axis_transforms import AxisTransforms
from actiondist.heads._head import Head
from actiondist.masks._flags import as_flags
from actiondist.masks._forms import Declared, MaskForm, needs_reading
from actiondist.masks._legal_indices import LegalIndices


class DiscreteHead(Head):
    """A head whose final logits are a softmax for each of `_sizes`."""

    _form: MaskForm
    _sizes: Sizes
    _scalar: bool  # whether an action lacks a last dimension that runs over the axes
    _on_empty: OnEmpty
    _validate: bool

    def __init__(
        self, form: MaskForm, param_size: int, transforms: AxisTransforms, on_empty: OnEmpty, validate_args: bool | None
    ) -> None:
        super().__init__()
        self.nvec, self.param_size, self.transforms = form.sizes, param_size, transforms
        self._form, self._sizes, self._scalar = form, form.softmaxes(), form.kind == "choice"
        self._on_empty, self._validate = as_on_empty(on_empty), validate_args is not False
        self._declared_mask: Declared = None  # `head_for` sets it, so it is stored

    def _arguments(self) -> dict[str, Any]:
        return {"transforms": self.transforms.as_given(), "on_empty": self._on_empty, "validate_args": self._validate}

    def extra_repr(self) -> str:
        return f"nvec={brief(self.nvec)}"

    def forward(self, params: Tensor, mask: Mask = None) -> Any:
        if self._overrides(DiscreteHead, "logits", "distribution"):
            return super().forward(params, mask)
        params = as_scores(params, self.param_size, "params")
        if isinstance(mask, LegalIndices) and self._takes_indices():
            return self._distribution(self._scores(params, None), mask)
        scores, mask = self._scores_and_mask(params, mask)
        if scores.dtype != params.dtype:
            return self._distribution(self._finish(scores, mask, params.dtype), None)
        return self._distribution(scores, mask)  # the same, but it masks and checks once instead of twice

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The final logits: transforms in order, per axis, then the mask. They are -inf where illegal."""
        params = as_scores(params, self.param_size, "params")
        return self._finish(*self._scores_and_mask(params, mask), params.dtype)

    def distribution(self, logits: Tensor) -> Any:
        return self._distribution(as_scores(logits, sum(self._sizes)), None)

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None or not needs_reading(mask, params, sum(self._sizes)):
            return mask
        form = self._form if self._declared_mask is None else self._form._replace(declared=self._declared_mask)
        flags = form.read(mask, params.shape[:-1], params.device, self._validate)
        return for_each_row(flags, params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        if isinstance(mask, LegalIndices):
            mask = self._form.read(mask, params.shape[:-1], params.device, check=False)
        scores, mask = self._scores_and_mask(as_scores(params, self.param_size, "params").detach(), mask)
        logits = scores if mask is None else torch.where(mask, scores, -math.inf)
        return axis_maxima(logits, self._sizes).isneginf().any(-1)

    def padding_logits(self, like: Tensor) -> Tensor:
        if self._overrides(DiscreteHead, "logits"):
            return super().padding_logits(like)
        return like.new_zeros(sum(self._sizes))

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        where = as_flags(where, mask.device if isinstance(mask, Tensor) else None, name="condition")
        given = as_tensor(action, where.device)
        action = given.unsqueeze(-1) if self._scalar else given
        fits = action.shape[-1:] == (len(self.nvec),) and broadcast(action.shape[:-1], where.shape) is not None
        if not fits or (where.dim() and broadcast(action.shape[:-1], where.shape) != where.shape):
            raise ValueError(
                f"A forced action of shape {tuple(given.shape)} does not fit axes {brief(self.nvec)} and a "
                f"condition of shape {tuple(where.shape)}: give one action, or one per row."
            )
        where = where.unsqueeze(-1)
        action = torch.where(where, action, action.new_zeros(()))  # other rows may hold anything
        check = self._validate and can_check(action)
        if check:
            check_actions(action, self.nvec)
        only = self._only(action.long())
        if mask is None:
            return only | ~where
        mask = self.read_mask(mask, where)
        # A condition shaped (rows, 1) would broadcast against a mask for each row.
        if where.dim() > 2 and where.shape[-2] == 1 < mask.shape[-2] and mask.stride(-3) == 0:
            raise ValueError(f"The condition has shape {tuple(where.shape[:-1])}: drop its last dimension.")
        if check:
            clash = (where & only & ~mask).any(-1)
            if self._on_empty == "uniform":
                clash = clash & mask.any(-1)  # padding stays padding
            if clash.any():
                raise NoLegalAction(
                    f"The forced action is illegal in {name_row(first_true(clash))}. Force it only where "
                    "the mask allows it, or pass mask=None to overrule the mask."
                )
        return torch.logical_and(mask, only | ~where)

    @abc.abstractmethod
    def _distribution(self, logits: Tensor, mask: Mask) -> Distribution: ...

    @abc.abstractmethod
    def _only(self, action: Tensor) -> Tensor:
        """The flat mask that allows nothing but `action`, which is shaped `(..., axes)`."""

    def _takes_indices(self) -> bool:
        """Whether the scores need no mask, so that a list of legal actions can stay a list."""
        return self._form.kind != "axes" and self.param_size == self._sizes[0] and not self.transforms.wants_float64()

    def _scores(self, params: Tensor, mask: Tensor | None) -> Tensor:
        """The logits before the mask. They may come in a wider dtype than `params`."""
        return self.transforms.forward(params)

    def _scores_and_mask(self, params: Tensor, mask: Mask) -> tuple[Tensor, Tensor | None]:
        mask = self.read_mask(mask, params)
        # The legal bins may lie far from the mode of a running sum, where float32 has few digits.
        if mask is not None and self.transforms.wants_float64():
            params = params.to(widest_float(params))
        return self._scores(params, mask), mask

    def _finish(self, scores: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        logits = final_logits(scores, mask, self._sizes, self._on_empty, self._validate)
        if logits.dtype != dtype:  # normalise first, so that narrowing keeps the digits that matter
            logits = self._distribution(logits, None).logits.to(dtype)  # type: ignore[attr-defined]
        return logits


def for_each_row(flags: Tensor, params: Tensor) -> Tensor:
    """A view of flat flags that has all the batch dimensions."""
    if flags.shape[:-1] == params.shape[:-1]:
        return flags
    return flags.expand(*torch.broadcast_shapes(flags.shape[:-1], params.shape[:-1]), -1)
