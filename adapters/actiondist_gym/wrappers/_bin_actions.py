"""Box -> MultiDiscrete."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from actiondist import Bins
from actiondist._stored import Stored
from actiondist_gym._spaces import is_continuous


class BinActions(Stored, gym.ActionWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Cuts a bounded Box into evenly spaced bins, both bounds among them.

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

    _box: spaces.Box
    _values: list[dict[int, float]]

    def __init__(self, env: gym.Env[Any, Any], bins: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, bins=bins)
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, spaces.Box):
            raise TypeError(f"BinActions needs a Box action space, not {box}.")
        if not box.is_bounded():
            raise ValueError(f"BinActions needs a bounded Box, not {box}. Give the actions finite bounds.")
        counts = np.ravel(bins) if np.shape(bins) == box.shape else bins
        self.bins = Bins(box.low.ravel(), box.high.ravel(), counts)
        self.action_space = spaces.MultiDiscrete(list(self.bins.nvec))
        self._box = box
        # Looking a value up costs far less per step than computing it with torch.
        nvec = np.array(self.bins.nvec)
        values = self.bins.to_value(np.minimum(np.arange(nvec.max())[:, None], nvec - 1), dtype=torch.float64)
        values = values if is_continuous(box) else values.round()
        self._values = [dict(enumerate(axis[:n].tolist())) for axis, n in zip(values.T, nvec, strict=True)]

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "bins": self.bins.nvec}

    def action(self, action: Any) -> NDArray[Any]:
        """The values of the bins `action`."""
        try:
            values = [axis[index] for axis, index in zip(self._values, np.asarray(action).tolist(), strict=True)]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.") from None
        return np.array(values, self._box.dtype).reshape(self._box.shape)
