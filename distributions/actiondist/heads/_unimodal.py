"""A head for ordered actions that always has a single peak."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from actiondist._tensors import as_size, as_sizes, constant
from actiondist._types import OnEmpty, Sizes
from actiondist.distributions._layout import slots
from actiondist.heads._categorical import IndependentHead
from actiondist.heads._transforms import Ordinal

_LIMIT = 10.0  # far beyond what moves a probability, and near enough that nothing overflows


class UnimodalHead(IndependentHead):
    """A truncated Poisson on each axis, so probabilities rise to one peak and then fall.

    Bin `k` of `n` gets the logit `log(rate**k / k!) / temperature` (Zhu et al. 2024, arXiv 2408.00309).
    The network gives a number `a` for every axis and then a number `b` for every axis, however many bins
    there are: `rate = n / 2 * log2(1 + exp(a))` and `temperature = n / 2 * exp(b)`. Zeros put a low, wide
    peak in the middle.

    Args:
        nvec: The number of bins on each axis, or one number for a single choice.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> UnimodalHead(5)(torch.zeros(2)).probs
        tensor([0.1492, 0.2153, 0.2354, 0.2188, 0.1813])
    """

    def __init__(
        self, nvec: int | Sequence[int], *, on_empty: OnEmpty = "raise", validate_args: bool | None = None
    ) -> None:
        scalar = isinstance(nvec, numbers.Real)
        if scalar:
            sizes: Sizes = (as_size(cast(int, nvec), "nvec"),)
        else:
            sizes = as_sizes(nvec)
        super().__init__(sizes, scalar, 2 * len(sizes), [Ordinal()], on_empty, validate_args)

    def _arguments(self) -> dict[str, Any]:
        nvec = self.nvec[0] if self._scalar else self.nvec
        return {"nvec": nvec, "on_empty": self._on_empty, "validate_args": self._validate}

    def _scores(self, params: Tensor, flags: Tensor | None) -> Tensor:
        """Bin `k` has a logit that exceeds the one before by `log(rate / k) / temperature`.

        `Ordinal` sums these steps. They fall with `k`, so the sum has one peak even after rounding.
        """
        pairs = torch.unflatten(params.clone(), -1, (2, len(self.nvec)))
        # NaN and inf are kept out of the gradient, yet show in the result as NaN, where a mask may hide them.
        nan_if_faulty = (pairs.detach() * 0).sum(-2)
        a, b = pairs.nan_to_num(0.0).clamp(-_LIMIT, _LIMIT).unbind(-2)
        log_softplus_a = a.exp().log1p().log()
        per_axis = torch.stack([log_softplus_a, (-b).exp(), nan_if_faulty], -2)

        # From here on, there is a value for each bin.
        axis, k = slots(self.nvec, params)
        per_bin = per_axis.gather(-1, axis.expand(*per_axis.shape[:-1], -1))
        log_softplus_a, exp_minus_b, nan_if_faulty = per_bin.unbind(-2)
        half_n = constant(self.nvec, params, params.dtype)[axis] / 2
        log_rate_over_k = log_softplus_a + (half_n / math.log(2) / k.clamp_min(1).to(params)).log()
        inverse_temperature = exp_minus_b / half_n
        return super()._scores(log_rate_over_k * inverse_temperature, flags) + nan_if_faulty
