"""Heads for one choice, and for independent choices on several axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actiondist._tensors import as_size, as_sizes, constant
from actiondist._types import OnEmpty, Sizes
from actiondist.distributions._categorical import DiscreteDistribution, MaskedCategorical, MultiCategorical
from actiondist.heads._axis_transforms import AxisTransforms, Transforms
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import Head
from actiondist.masks._forms import MaskForm
from actiondist.masks._legal_indices import LegalIndices


class IndependentHead(DiscreteHead):
    """A softmax per axis. A `scalar` head has one axis, and its actions have no dimension for it."""

    def __init__(
        self,
        nvec: Sizes,
        scalar: bool,
        param_size: int,
        transforms: Transforms,
        on_empty: OnEmpty,
        validate_args: bool | None,
    ) -> None:
        form = MaskForm("choice" if scalar else "axes", nvec)
        super().__init__(form, param_size, AxisTransforms(transforms, nvec), on_empty, validate_args)

    def _distribution(self, scores: Tensor, mask: Tensor | LegalIndices | None) -> DiscreteDistribution:
        if self._scalar:
            return MaskedCategorical(scores, mask, on_empty=self._on_empty, validate_args=self._validate)
        return MultiCategorical(scores, self.nvec, mask, on_empty=self._on_empty, validate_args=self._validate)

    def _flags_of(self, action: Tensor) -> Tensor:
        starts = constant((0, *itertools.accumulate(self.nvec[:-1])), action)
        nothing = torch.zeros(*action.shape[:-1], sum(self.nvec), dtype=torch.bool, device=action.device)
        return nothing.scatter(-1, action + starts, True)


class CategoricalHead(IndependentHead):
    """One choice among `n` actions. It gives a `MaskedCategorical`.

    The mask is a flag for each action, or `LegalIndices`, or a dict with any of `low` and `high`, the lowest and the
    highest legal action, and `legal`, flags that apply as well.

    Args:
        n: The number of actions, which is also `param_size`.
        transforms: Applied to the scores in order, before the mask.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> CategoricalHead(3).logits(torch.tensor([1.0, 2.0, 3.0]), mask=[1, 1, 0])
        tensor([1., 2., -inf])
    """

    def __init__(
        self, n: int, *, transforms: Transforms = (), on_empty: OnEmpty = "raise", validate_args: bool | None = None
    ) -> None:
        nvec = (as_size(n, "n"),)
        super().__init__(nvec, True, nvec[0], transforms, on_empty, validate_args)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.nvec[0], **super()._arguments()}


class MultiCategoricalHead(IndependentHead):
    """An independent choice on each axis. It gives a `MultiCategorical`.

    The mask is as for that distribution, or a dict with any of `low` and `high`, which are shaped like an action, and
    `legal`, flags that apply as well.

    Args:
        nvec: The number of values on each axis. `param_size` is their sum.
        transforms: Applied to every axis, or a dict from an axis's number to its own transforms.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> from actiondist import Ordinal
        >>> MultiCategoricalHead((3, 2), transforms={0: Ordinal()})(torch.ones(5)).probs
        tensor([0.0900, 0.2447, 0.6652, 0.5000, 0.5000])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        *,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        sizes = as_sizes(nvec)
        super().__init__(sizes, False, sum(sizes), transforms, on_empty, validate_args)

    def _arguments(self) -> dict[str, Any]:
        return {"nvec": self.nvec, **super()._arguments()}


def is_bare_softmax(head: Head) -> bool:
    """Whether a head's final logits are sure to be its scores, so that a framework may leave the head out.

    This is no field of `HeadSpec`, because a wrapper that edits the logits would pass the field on, and be left out.
    """
    if type(head) not in (CategoricalHead, MultiCategoricalHead) or "logits" in vars(head):
        return False
    return not head.get_submodule("transforms.steps")
