"""Cutting continuous actions into ordered bins."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import check_actions
from actiondist._stored import Stored
from actiondist._tensors import as_sizes, as_tensor, can_check, widest_float
from actiondist.distributions._layout import slots


class Bins(Stored):
    """Evenly spaced values from `low` to `high` on each axis, both bounds among them.

    Args:
        low: The lowest value on each axis.
        high: The highest value on each axis.
        bins: One count for all axes, or one per axis; at least 2.

    Attributes:
        nvec: The number of bins on each axis, to build a head with.

    Examples:
        >>> bins = Bins(low=[-2.0], high=[2.0], bins=5)
        >>> bins.to_value([3]), bins.to_index([0.9])
        (tensor([1.]), tensor([3]))
        >>> bins.mask(low=[-0.5], high=[2.0])
        tensor([False, False,  True,  True,  True])
    """

    _low: list[float]
    _high: list[float]

    def __init__(self, low: Any, high: Any, bins: Any) -> None:
        shapes = [tuple(np.shape(argument)) for argument in (low, high, bins)]
        if len({shape for shape in shapes if shape}) > 1 or any(len(shape) > 1 for shape in shapes):
            raise ValueError(f"low, high and bins must each be one number or one per axis, not shapes {shapes}.")
        lows, highs, counts = np.broadcast_arrays(*np.atleast_1d(np.asarray(low), np.asarray(high), np.asarray(bins)))
        if counts.dtype.kind not in "iu" or (counts < 2).any():
            raise ValueError(f"bins must be whole numbers of at least 2, one for each bound, not {bins!r}.")
        if not (np.isfinite(lows) & np.isfinite(highs)).all():
            raise ValueError(f"Unbounded actions cannot be cut into bins: give finite bounds, not {low} to {high}.")
        if (lows > highs).any():
            raise ValueError(f"low must not exceed high, but they are {low} and {high}.")
        self.nvec = as_sizes(counts)
        self._low, self._high = lows.astype(float).tolist(), highs.astype(float).tolist()

    def _arguments(self) -> dict[str, Any]:
        return {"low": self._low, "high": self._high, "bins": self.nvec}

    def to_value(self, index: Any, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of the bins `index`, shaped `(..., axes)`."""
        index = self._read(index, "index")
        if can_check(index):
            check_actions(index, self.nvec)
        low, high, last = self._grid(index)
        return torch.lerp(low, high, index / last).to(dtype)  # lerp is exact at both ends

    def to_index(self, value: Any) -> Tensor:
        """The nearest bins to `value`, shaped `(..., axes)`. Past a bound, that is the end bin."""
        value = self._read(value, "value")
        if can_check(value) and value.isnan().any():
            raise ValueError("A value is NaN, so it has no nearest bin.")
        low, high, last = self._grid(value)
        fraction = ((value - low) / (high - low)).nan_to_num(0.0)  # 0 / 0 where low equals high
        return torch.round(fraction.clamp(0, 1) * last).long()

    def mean(self, distribution: Any) -> Tensor:
        """The expected value on each axis under a distribution over these bins. It is differentiable."""
        if distribution.nvec != self.nvec:
            raise ValueError(f"The distribution has sizes {distribution.nvec}, but the bins have {self.nvec}.")
        probs: Tensor = distribution.probs
        axis, values = self._slots(probs)
        if distribution._is_joint:  # weigh the values of each tuple
            tuples = torch.cartesian_prod(*values.split(list(self.nvec))).view(-1, len(self.nvec))
            with torch.autocast(probs.device.type, enabled=False):  # which would round them to 8 bits
                return probs @ tuples.to(probs)
        return probs.new_zeros(*probs.shape[:-1], len(self.nvec)).index_add(-1, axis, probs * values.to(probs))

    def mask(self, low: Any = None, high: Any = None) -> Tensor:
        """The flat per-axis mask of the bins from `low` to `high` inclusive, each shaped `(..., axes)`.

        A range that holds no bin leaves its axis empty, which a head reports.
        """
        lowest = self._read(self._low if low is None else low, "low")
        highest = self._read(self._high if high is None else high, "high")
        like = highest if low is None else lowest
        axis, values = self._slots(like)
        # Allow one float32 rounding, so that a limit of 0.2 keeps the bin at 0.2, but stay well short of the next bin.
        bottom, top, last = self._grid(like)
        rounding = torch.finfo(torch.float32).eps * torch.maximum(bottom.abs(), top.abs())
        spacing = torch.where(top > bottom, (top - bottom) / last, torch.inf)
        slack = torch.minimum(rounding, spacing / 4)[axis]
        return (values >= lowest.to(like)[..., axis] - slack) & (values <= highest.to(like)[..., axis] + slack)

    def _read(self, value: Any, name: str) -> Tensor:
        tensor = value if isinstance(value, Tensor) else as_tensor(np.asarray(value))
        if tensor.dim() == 0:
            tensor = tensor.expand(len(self.nvec))
        if tensor.shape[-1] != len(self.nvec):
            raise ValueError(f"{name} must have shape (..., {len(self.nvec)}), not {tuple(tensor.shape)}.")
        return tensor.to(widest_float(tensor))

    def _grid(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = [self._low, self._high, [n - 1 for n in self.nvec]]
        low, high, last = torch.tensor(rows, dtype=widest_float(like), device=like.device)
        return low, high, last

    def _slots(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The axis and the value of each slot of a flat per-axis row."""
        low, high, last = self._grid(like)
        axis, rank = slots(self.nvec, like)
        return axis, torch.lerp(low[axis], high[axis], rank / last[axis])
