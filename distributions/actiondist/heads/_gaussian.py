"""The head for a continuous part of an action."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import NoLegalAction, first_true, name_row
from actiondist._tensors import Action, Mask, as_scores, can_check, constant
from actiondist.distributions._gaussian import Gaussian
from actiondist.heads._discrete import for_each_row
from actiondist.heads._head import Head
from actiondist.masks._forms import MaskForm

_MAX_LOG_STD = 20.0  # keeps the variance and its inverse finite in float32


class GaussianHead(Head):
    """A diagonal Gaussian, for the continuous parts of a `CompositeHead`.

    The network gives the means and then the log standard deviations. Samples are not clipped, so that
    `log_prob` stays exact. The mask is one flag per row, `(..., 1)`, and serves only to switch an
    optional part off.

    Args:
        shape: The shape of an action, or its length.
        center: The mean when the network gives zeros; a number or an array of `shape`.
        scale: The standard deviation when the network gives zeros, and the unit of the mean.

    Examples:
        >>> GaussianHead(2, center=5.0)(torch.zeros(4)).mode
        tensor([5., 5.])
    """

    # Not buffers, which casting the module to half precision would round.
    _center: tuple[float, ...]
    _scale: tuple[float, ...]

    def __init__(self, shape: int | Sequence[int], *, center: Any = 0.0, scale: Any = 1.0) -> None:
        super().__init__()
        self.shape = torch.Size(shape if isinstance(shape, Sequence) else [shape])
        self.param_size = 2 * self.shape.numel()
        self._center, self._scale = (numbers_of(value, self.shape) for value in (center, scale))
        if not np.isfinite([self._center, self._scale]).all() or min(self._scale, default=1) <= 0:
            raise ValueError(f"center must be finite and scale positive, not {center!r} and {scale!r}.")

    def _arguments(self) -> dict[str, Any]:
        center, scale = (np.reshape(value, self.shape).tolist() for value in (self._center, self._scale))
        return {"shape": tuple(self.shape), "center": center, "scale": scale}

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The means, and then the log standard deviations."""
        params = as_scores(params, self.param_size, "params")
        if (on := self.read_mask(mask, params)) is not None:
            if can_check(on) and not on.all():
                raise NoLegalAction(
                    f"The mask of a continuous action is 0 in {name_row(first_true(~on.squeeze(-1)))}. To switch "
                    "the part off, name it in CompositeHead(..., optional=[...])."
                )
            params = params.expand(*on.shape[:-1], -1)
        return gaussian_logits(params, self._center, self._scale)

    def distribution(self, logits: Tensor) -> Gaussian:
        logits = as_scores(logits, 2 * self.shape.numel())
        mean, log_std = (half.reshape((*logits.shape[:-1], *self.shape)) for half in logits.chunk(2, -1))
        return Gaussian(mean.clone(), log_std.exp(), len(self.shape))

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        raise ValueError("A continuous action cannot be forced under a GaussianHead. Use a BoundedHead.")

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None:
            return None
        try:
            return for_each_row(MaskForm("choice", (1,)).read(mask, params.shape[:-1], params.device), params)
        except ValueError as error:
            raise ValueError(f"{error} A continuous part takes no mask but one flag that switches it off.") from None

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        on = self.read_mask(mask, params)
        return params.new_zeros(params.shape[:-1], dtype=torch.bool) if on is None else ~on.squeeze(-1)


def gaussian_logits(params: Tensor, center: tuple[float, ...], scale: tuple[float, ...]) -> Tensor:
    if can_check(params) and not params.isfinite().all():
        *row, slot = first_true(~params.isfinite())
        raise ValueError(f"Parameter {slot} of a Gaussian is NaN or infinite in {name_row(row)}.")
    mean, log_std = params.clone().chunk(2, -1)
    origin, unit = (constant(value, params, params.dtype) for value in (center, scale))
    return torch.cat([origin + unit * mean, log_std.clamp(-_MAX_LOG_STD, _MAX_LOG_STD) + unit.log()], -1)


def numbers_of(value: Any, shape: Sequence[int]) -> tuple[float, ...]:
    """A number or an array, as one Python float for each element of `shape`."""
    array = np.asarray(value.tolist() if isinstance(value, Tensor) else value, float)
    return tuple(np.broadcast_to(array, tuple(shape)).ravel().tolist())
