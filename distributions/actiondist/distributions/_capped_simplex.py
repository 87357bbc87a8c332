"""The shares that lie between their limits and add up to a total, and a smooth map onto them from all of space.

    x = low + (high - low) * sigmoid(y),  where y = z + c, and the one number c makes x add up to the total

We call `y` the log-odds: a share's distance from its lower limit, over that from its upper one, is `exp(y)`.

This module uses public names only, as a user's would.
"""

from __future__ import annotations

import torch
from torch import Tensor

# The search for `c` takes this range of `z`. The bisections narrow it to 0.13, and from there each step of Newton's
# method doubles the digits, because a sum of sigmoids has a second derivative that is smaller than its first.
MAX_SCORE = 1000.0
_BISECTIONS = 14
_NEWTON_STEPS = 4
_MAX_NEWTON_STEP = 0.25

# Frameworks store actions in float32, so that sets the scale of a rounding error whatever the dtype is here.
ROUNDING = 2.0**-24


def tolerance(shares: Tensor, total: Tensor) -> Tensor:
    """By how much rounding may take `shares` `(..., n)` past a limit, or their sum away from `total` `(..., 1)`."""
    return 1e-6 * (shares.abs().sum(-1, keepdim=True) + total.abs())


class CappedSimplex:
    """The feasible set of each row. It is one point, where `low == high`, or has room for two or more shares to move.

    Args:
        low: The lower limits, `(..., n)`.
        high: The upper limits, `(..., n)`.
        total: The sum of the shares, `(..., 1)`.

    Attributes:
        is_free: The shares that can move, `(..., n)`.
        has_choice: The rows that have any, `(..., 1)`.
        even_log_odds: The `y` at which all shares fill the same fraction of their ranges, `(..., 1)`.
    """

    def __init__(self, low: Tensor, high: Tensor, total: Tensor) -> None:
        self.low = low
        self.high = high
        self.total = total
        self.is_free = low < high
        self.has_choice = self.is_free.any(-1, keepdim=True)

        # Where there is no choice, ones keep the arithmetic finite. Its results there are not used.
        self._width = torch.where(self.is_free, high - low, 1.0)
        self._to_fill = torch.where(self.has_choice, total - low.sum(-1, keepdim=True), 1.0)
        self._to_spare = torch.where(self.has_choice, high.sum(-1, keepdim=True) - total, 1.0)
        self.even_log_odds = self._to_fill.log() - self._to_spare.log()

    def shift(self, z: Tensor) -> Tensor:
        """`y = z + c`, for `z` `(..., n)` within `MAX_SCORE` of 0. Its gradient includes that of `c`."""
        weights = (self.high - self.low) / self._to_fill  # so the weighted sigmoids must add up to 1
        c = self._bisect(z.detach(), weights)

        # Autograd sees only these steps. At the root, the derivative of one is that of the implicit function.
        for _ in range(_NEWTON_STEPS):
            y = z + c
            filled = weights * y.sigmoid()
            excess = filled.sum(-1, keepdim=True) - 1
            slope = (filled * (-y).sigmoid()).sum(-1, keepdim=True) + torch.finfo(z.dtype).eps
            c = c - (excess / slope).clamp(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        return z + c

    def shares_at(self, y: Tensor) -> Tensor:
        """`x`, from `y` `(..., n)`."""
        return self.low + (self.high - self.low) * y.sigmoid()

    def log_odds_of(self, shares: Tensor) -> Tensor:
        """`y`, from `x` `(..., n)`. A share on a limit, or past it, is read as a rounding error inside it."""
        above_low = self._distance_from(self.low, shares - self.low)
        below_high = self._distance_from(self.high, self.high - shares)
        return torch.where(self.is_free, above_low.log() - below_high.log(), 0.0)

    def slope(self, y: Tensor) -> Tensor:
        """`dx/dy` for each share, `(..., n)`. It is positive, also where a share is not free."""
        return self._width * y.sigmoid() * (-y).sigmoid()

    def log_jacobian(self, y: Tensor) -> Tensor:
        """How the map stretches volume, from the differences of `z` to all but one of the free shares, `(...)`.

        With `d = dx/dy` over the free shares, it is `sum(log d) - log(sum(d))`.
        """
        slope = self.slope(y)
        log_product = torch.where(self.is_free, slope.log(), 0.0).sum(-1)
        total_slope = torch.where(self.is_free, slope, 0.0).sum(-1, keepdim=True)
        return log_product - torch.where(self.has_choice, total_slope, 1.0).log().squeeze(-1)

    def contains(self, shares: Tensor) -> Tensor:
        """Whether `shares` `(..., n)` are feasible but for rounding, `(...)`."""
        margin = tolerance(shares, self.total)
        is_within = (shares >= self.low - margin) & (shares <= self.high + margin)
        adds_up = (shares.sum(-1, keepdim=True) - self.total).abs() <= margin
        return (is_within & adds_up & shares.isfinite()).all(-1)

    def reach(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value that each share can take, given the limits of the others."""
        lowest = torch.maximum(self.low, self.high - self._to_spare)
        highest = torch.minimum(self.high, self.low + self._to_fill)
        return lowest, highest

    def _bisect(self, z: Tensor, weights: Tensor) -> Tensor:
        """A `c` near the root. That lies where the highest `y` is above the even log-odds, and the lowest is below."""
        highest = z.amax(-1, keepdim=True)
        c = self.even_log_odds - highest
        step = highest - z.amin(-1, keepdim=True)
        for _ in range(_BISECTIONS):
            step = step / 2
            further = c + step
            filled = (weights * (z + further).sigmoid()).sum(-1, keepdim=True)
            c = torch.where(filled < 1, further, c)
        return c + step / 2

    def _distance_from(self, limit: Tensor, distance: Tensor) -> Tensor:
        """`distance`, or where that is not positive, the typical distance of a share that was rounded onto `limit`."""
        scale = torch.maximum(limit.abs(), torch.minimum(self._width, self._to_fill))
        return torch.where(distance > 0, distance, scale * ROUNDING / 4)
