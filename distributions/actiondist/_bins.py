"""Cutting continuous actions into ordered bins."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import check_actions
from actiondist._stored import Stored
from actiondist._tensors import as_sizes, as_tensor, can_check, widest_float
from actiondist._types import ArrayLike, Sizes
from actiondist.distributions._layout import slots


class _OverBins(Protocol):
    """A discrete distribution. Its `probs` are flat: for each value of each axis, or for each tuple."""

    @property
    def nvec(self) -> Sizes: ...

    @property
    def probs(self) -> Tensor: ...


class _Grid(NamedTuple):
    """The bounds of each axis, and the index of its last bin. Each is shaped `(axes,)`."""

    low: Tensor
    high: Tensor
    last: Tensor


class Bins(Stored):
    """Evenly spaced values from `low` to `high` on each axis, including both bounds.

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

    _derived = ("_low", "_high")

    def __init__(self, low: ArrayLike, high: ArrayLike, bins: ArrayLike) -> None:
        arrays = [np.asarray(argument) for argument in (low, high, bins)]
        shapes = [array.shape for array in arrays]
        lengths = {len(array) for array in arrays if array.ndim == 1}
        if len(lengths) > 1 or any(array.ndim > 1 for array in arrays):
            raise ValueError(f"low, high and bins must each be one number or one per axis, not shapes {shapes}.")
        lows, highs, counts = np.broadcast_arrays(*np.atleast_1d(*arrays))
        if counts.dtype.kind not in "iu" or (counts < 2).any():
            raise ValueError(f"bins must be whole numbers of at least 2, one for each bound, not {bins!r}.")
        if not (np.isfinite(lows) & np.isfinite(highs)).all():
            raise ValueError(f"Unbounded actions cannot be cut into bins: give finite bounds, not {low} to {high}.")
        if (lows > highs).any():
            raise ValueError(f"low must not exceed high, but they are {low} and {high}.")
        self.nvec = as_sizes(counts)
        self._low: list[float] = lows.astype(float).tolist()
        self._high: list[float] = highs.astype(float).tolist()

    def _arguments(self) -> dict[str, object]:
        return {"low": self._low, "high": self._high, "bins": self.nvec}

    def to_value(self, index: ArrayLike, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of the bins `index`, shaped `(..., axes)`."""
        index = self._read(index, "index")
        if can_check(index):
            check_actions(index, self.nvec)
        grid = self._grid(index)
        return torch.lerp(grid.low, grid.high, index / grid.last).to(dtype)  # lerp is exact at both ends

    def to_index(self, value: ArrayLike) -> Tensor:
        """The nearest bins to `value`, shaped `(..., axes)`. Past a bound, that is the end bin."""
        value = self._read(value, "value")
        if can_check(value) and value.isnan().any():
            raise ValueError("A value is NaN, so it has no nearest bin.")
        grid = self._grid(value)
        fraction = (value - grid.low) / (grid.high - grid.low)
        fraction = fraction.nan_to_num(0.0)  # 0 / 0 where low equals high
        return torch.round(fraction.clamp(0, 1) * grid.last).long()

    def mean(self, distribution: _OverBins) -> Tensor:
        """The expected value on each axis under a distribution over these bins. It is differentiable."""
        if distribution.nvec != self.nvec:
            raise ValueError(f"The distribution has sizes {distribution.nvec}, but the bins have {self.nvec}.")
        probs = self._probs_per_axis(distribution)
        axis, values = self._slots(probs)
        means = probs.new_zeros(*probs.shape[:-1], len(self.nvec))
        return means.index_add(-1, axis, probs * values.to(probs))

    def mask(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Tensor:
        """The flat per-axis mask of the bins from `low` to `high` inclusive, each shaped `(..., axes)`.

        A range that holds no bin leaves its axis empty, which a head reports.
        """
        lowest = self._read(self._low if low is None else low, "low")
        highest = self._read(self._high if high is None else high, "high")
        like = highest if low is None else lowest  # one that was given, for its device
        axis, values = self._slots(like)
        slack = self._slack(like)
        is_high_enough = values >= (lowest.to(like) - slack)[..., axis]
        is_low_enough = values <= (highest.to(like) + slack)[..., axis]
        return is_high_enough & is_low_enough

    def _probs_per_axis(self, distribution: _OverBins) -> Tensor:
        """The probability of each bin of each axis, `(..., sum(nvec))`."""
        probs = distribution.probs
        may_be_over_tuples = len(self.nvec) > 1 and probs.shape[-1] == math.prod(self.nvec)
        if may_be_over_tuples and hasattr(distribution, "marginal"):
            return torch.cat([distribution.marginal(axis).probs for axis in range(len(self.nvec))], -1)
        if probs.shape[-1] != sum(self.nvec):
            raise ValueError(f"The distribution has {probs.shape[-1]} probabilities for {sum(self.nvec)} bins.")
        return probs

    def _slack(self, like: Tensor) -> Tensor:
        """One float32 rounding, so that a limit of 0.2 keeps the bin at 0.2, but well short of the next bin."""
        grid = self._grid(like)
        rounding = torch.finfo(torch.float32).eps * torch.maximum(grid.low.abs(), grid.high.abs())
        spacing = torch.where(grid.high > grid.low, (grid.high - grid.low) / grid.last, math.inf)
        return torch.minimum(rounding, spacing / 4)

    def _read(self, value: ArrayLike, name: str) -> Tensor:
        """A number or an array, as `(..., axes)` in the widest float."""
        if not isinstance(value, Tensor):
            value = as_tensor(np.asarray(value))
        if value.dim() == 0:
            value = value.expand(len(self.nvec))
        if value.shape[-1] != len(self.nvec):
            raise ValueError(f"{name} must have shape (..., {len(self.nvec)}), not {tuple(value.shape)}.")
        return value.to(widest_float(value))

    def _grid(self, like: Tensor) -> _Grid:
        last = [size - 1 for size in self.nvec]
        rows = torch.tensor([self._low, self._high, last], dtype=widest_float(like), device=like.device)
        return _Grid(*rows.unbind())

    def _slots(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The axis and the value of each slot of a flat per-axis row."""
        grid = self._grid(like)
        axis, index = slots(self.nvec, like)
        return axis, torch.lerp(grid.low[axis], grid.high[axis], index / grid.last[axis])
