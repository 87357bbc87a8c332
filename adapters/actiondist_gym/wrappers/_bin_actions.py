"""Box -> MultiDiscrete."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from actiondist import Bins
from actiondist._stored import Stored
from actiondist_gym._spaces import is_continuous
from actiondist_gym._types import Env


class BinActions(Stored, gym.ActionWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Discretises a bounded Box into evenly spaced bins, including both bounds.

    The action space becomes a MultiDiscrete with an axis per element of the Box, in row-major order.

    Args:
        env: An environment with a bounded Box of actions.
        bins: One count for all dimensions, or one per dimension.

    Attributes:
        bins: The `actiondist.Bins` that map between values and bins, and build masks.

    Examples:
        >>> env = BinActions(gym.make("Pendulum-v1"), 5)
        >>> env.action_space, env.action([4])
        (MultiDiscrete([5]), array([2.], dtype=float32))
    """

    _derived = ("_box", "_values")

    def __init__(self, env: Env, bins: ArrayLike) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, bins=bins)
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, spaces.Box):
            raise TypeError(f"BinActions needs a Box action space, not {box}.")
        if not box.is_bounded():
            raise ValueError(f"BinActions needs a bounded Box, not {box}. Give the actions finite bounds.")
        counts = np.asarray(bins)
        if counts.shape == box.shape:
            counts = counts.ravel()
        self.bins = Bins(box.low.ravel(), box.high.ravel(), counts.tolist())
        self.action_space = spaces.MultiDiscrete(list(self.bins.nvec))
        self._box = box
        self._values = _values_by_bin(self.bins, rounded=not is_continuous(box))

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "bins": self.bins.nvec}

    def action(self, action: ArrayLike) -> NDArray[Any]:
        """The values of the bins `action`, in the Box's shape and dtype."""
        try:
            indices = np.asarray(action).tolist()
            values = [axis[index] for axis, index in zip(self._values, indices, strict=True)]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.") from None
        return np.array(values, self._box.dtype).reshape(self._box.shape)


def _values_by_bin(bins: Bins, rounded: bool) -> list[dict[int, float]]:
    """For each axis, the value of each bin. Looking one up costs far less per step than computing it with torch.

    They are dicts, so that a negative or fractional index is not found.
    """
    nvec = np.array(bins.nvec)
    # (bins, axes), where an axis with fewer bins repeats its last.
    indices = np.minimum(np.arange(nvec.max())[:, None], nvec - 1)
    values = bins.to_value(indices, dtype=torch.float64)
    if rounded:
        values = values.round()
    return [dict(enumerate(axis[:count].tolist())) for axis, count in zip(values.T, nvec, strict=True)]
