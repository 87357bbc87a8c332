"""The head for a continuous action within limits that move."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import NoLegalAction, first_true, name_row
from actiondist._tensors import Action, Mask, as_scores, brief, can_check, constant, widest_float
from actiondist.distributions._truncated import TruncatedGaussian
from actiondist.heads._gaussian import gaussian_logits, numbers_of
from actiondist.heads._head import Head
from actiondist.masks._flags import as_flags, join
from actiondist.masks._limits import read_bounds


class BoundedHead(Head):
    """A diagonal Gaussian truncated to a box. No sample leaves the limits, so nothing needs clipping.

    The network gives the means and then the log standard deviations, in units of half the head's box and from its
    centre. The mask is a dict of this state's `low` and `high`, each shaped like the action and within the head's.
    Where they are equal the axis is forced, and adds 0 to the log-probability, entropy, KL and gradient.

    Args:
        low: The lowest action that any state allows. Its shape, broadcast with that of `high`, is the action's.
        high: The highest.

    Examples:
        >>> BoundedHead([0.0], [10.0])(torch.zeros(2), {"high": [2.0]}).mode
        tensor([2.])
    """

    _low: tuple[float, ...]
    _high: tuple[float, ...]

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        self.shape = torch.Size(np.broadcast_shapes(np.shape(low), np.shape(high)))
        self.param_size = 2 * self.shape.numel()
        self._low, self._high = numbers_of(low, self.shape), numbers_of(high, self.shape)
        if not (np.abs([self._low, self._high]) < 1e30).all() or np.greater(self._low, self._high).any():
            raise ValueError(f"low and high must be finite and in that order, not {brief(low)} and {brief(high)}.")

    def _arguments(self) -> dict[str, Any]:
        return {"low": np.reshape(self._low, self.shape).tolist(), "high": np.reshape(self._high, self.shape).tolist()}

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The Gaussian's means and log standard deviations, and then the lower and upper limits."""
        params = as_scores(params, self.param_size, "params")
        low, high, faulty = self._limits(params, mask)
        if can_check(faulty) and faulty.any():
            *row, axis = where = first_true(faulty)
            raise NoLegalAction(
                f"No legal action in {name_row(row)}, axis {axis}: its limits, {low[tuple(where)]:g} to "
                f"{high[tuple(where)]:g}, must be in that order and within the head's, {self._low[axis]:g} to "
                f"{self._high[axis]:g}."
            )
        box = list(zip(self._low, self._high, strict=True))
        center, scale = tuple([(a + b) / 2 for a, b in box]), tuple([(b - a) / 2 or 1.0 for a, b in box])
        return join([gaussian_logits(params, center, scale), *_round_inwards(low, high, params.dtype)])

    def distribution(self, logits: Tensor) -> TruncatedGaussian:
        return TruncatedGaussian(as_scores(logits, 4 * self.shape.numel()), tuple(self.shape))

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        where = as_flags(where, name="condition").unsqueeze(-1)
        low, high, _ = self._limits(where, mask)
        given = read_bounds({"low": action}, tuple(self.shape), where)["low"]
        value = given.unsqueeze(-1).flatten(-1 - len(self.shape)).to(low)
        clash = where & ~((value.float() >= low.float()) & (value.float() <= high.float()))
        if can_check(clash) and clash.any():
            raise NoLegalAction(
                f"The forced action is illegal in {name_row(first_true(clash)[:-1])}. Force it only where the "
                "limits allow it."
            )
        limits = {"low": torch.where(where, value, low), "high": torch.where(where, value, high)}
        return {key: flat.reshape(flat.shape[:-1] + self.shape) for key, flat in limits.items()}

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        return None if mask is None else read_bounds(mask, tuple(self.shape), params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self._limits(params, mask)[2].any(-1)

    def _limits(self, params: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor]:
        """This state's, flat, and the axes on which they are faulty."""
        mask, wide = self.read_mask(mask, params) or {}, widest_float(params)
        own = [constant(each, params, wide).expand(*params.shape[:-1], -1) for each in (self._low, self._high)]
        low, high = torch.broadcast_tensors(
            *[
                mask[key].detach().unsqueeze(-1).flatten(-1 - len(self.shape)).to(wide) if key in mask else default
                for key, default in zip(("low", "high"), own, strict=True)
            ]
        )
        # In float32, as an observation may hold them.
        fits = (own[0].float() <= low.float()) & (low.float() <= high.float()) & (high.float() <= own[1].float())
        return low, torch.where(fits, torch.maximum(low, high), high), ~fits


def _round_inwards(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """So that a sample is within the limits as they were given, if `dtype` has any number between them."""
    first, last = low.to(dtype), high.to(dtype)
    if dtype == low.dtype:
        return first, last
    step = torch.finfo(dtype).eps  # one unit in the last place, or two; `nextafter` does not export
    inner_first = torch.where(first < low, first + first.abs() * step, first)
    inner_last = torch.where(last > high, last - last.abs() * step, last)
    has_room = inner_first <= inner_last
    middle = ((low + high) / 2).to(dtype)
    return torch.where(has_room, inner_first, middle), torch.where(has_room, inner_last, middle)
