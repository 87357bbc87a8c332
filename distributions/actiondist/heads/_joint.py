"""The head for actions of which only some tuples are legal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from actiondist._tensors import as_sizes
from actiondist._types import OnEmpty, Sizes
from actiondist.distributions._categorical import JointCategorical, ravel
from actiondist.heads._axis_transforms import AxisTransforms, Transforms, as_transforms, needs_axes
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._factors import additive, sequential
from actiondist.masks._forms import MaskForm
from actiondist.masks._legal_indices import LegalIndices

Factorization = Literal["table", "additive", "sequential"]

MAX_TUPLES = 2**26  # 256 MiB of float32 logits for each row of a batch


def check_table_size(sizes: Sizes) -> int:
    """The number of tuples, unless that is too many to hold a logit for each."""
    tuples = math.prod(sizes)
    if tuples > MAX_TUPLES:
        raise ValueError(
            f"These axes make more tuples than the limit of {MAX_TUPLES:,}, and a joint head holds a "
            "logit for each. Use AutoregressiveHead, which costs the sum of the axes, or MultiCategoricalHead if they "
            "are independent. RankingHead picks distinct items, and PerEntityHead an action for each unit."
        )
    return tuples


class JointHead(DiscreteHead):
    """A choice among tuples, any set of which can be legal. It gives a `JointCategorical`.

    Args:
        nvec: The number of values on each axis. Their product may be at most 2**26.
        factorization: `"table"` has a parameter per tuple. `"additive"` has `sum(nvec)`, adds one
            score per axis and normalises over the legal tuples. `"sequential"` has `sum(nvec)` and
            picks axis by axis among the values that still have a legal completion.
        transforms: Applied to every axis, or a dict from an axis's number to its own. A table is a
            single unordered axis of tuples.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> legal = [[1, 1, 1], [1, 1, 0]]
        >>> JointHead((2, 3))(torch.zeros(6), legal).probs
        tensor([0.2000, 0.2000, 0.2000, 0.2000, 0.2000, 0.0000])
        >>> JointHead((2, 3), factorization="sequential")(torch.zeros(5), legal).probs
        tensor([0.1667, 0.1667, 0.1667, 0.2500, 0.2500, 0.0000])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        *,
        factorization: Factorization = "table",
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        sizes = as_sizes(nvec)
        transforms = as_transforms(transforms)
        tuples = check_table_size(sizes)
        if factorization not in ("table", "additive", "sequential"):
            raise ValueError(f"factorization must be 'table', 'additive' or 'sequential', not {factorization!r}.")
        scored_axes = sizes  # the axes of the network's output, on which the transforms act
        if factorization == "table":
            scored_axes = (tuples,)
        if scored_axes != sizes and needs_axes(transforms):
            raise ValueError(
                "A table has one score per tuple, so it has no axis for Ordinal or for per-axis transforms "
                "to act on. Pass factorization='additive' or 'sequential'."
            )
        form = MaskForm("tuples", sizes)
        super().__init__(form, sum(scored_axes), AxisTransforms(transforms, scored_axes), on_empty, validate_args)
        self.factorization = factorization

    def _arguments(self) -> dict[str, Any]:
        return {"nvec": self.nvec, "factorization": self.factorization, **super()._arguments()}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, factorization={self.factorization!r}"

    def _distribution(self, scores: Tensor, mask: Tensor | LegalIndices | None) -> JointCategorical:
        return JointCategorical(scores, self.nvec, mask, on_empty=self._on_empty, validate_args=self._validate)

    def _flags_of(self, action: Tensor) -> Tensor:
        return torch.arange(self._sizes[0], device=action.device) == ravel(action, self.nvec).unsqueeze(-1)

    def _takes_indices(self) -> bool:
        return self.factorization == "table" and super()._takes_indices()

    def _scores(self, params: Tensor, flags: Tensor | None) -> Tensor:
        scores = super()._scores(params, flags)
        if self.factorization == "additive":
            return additive(scores, self.nvec)
        if self.factorization == "sequential":
            return sequential(scores, self.nvec, flags)
        return scores
