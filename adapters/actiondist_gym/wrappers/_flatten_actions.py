"""MultiDiscrete -> Discrete, and the mask with it."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from actiondist._stored import Stored
from actiondist._tensors import Mask
from actiondist.heads._joint import check_table_size
from actiondist.masks._flags import over_tuples
from actiondist.masks._forms import MaskForm
from actiondist_gym._mask_forms import fill_free_axes, form_for, space_of
from actiondist_gym._mask_keys import MASK_KEY
from actiondist_gym._spaces import Grid, parts_of, to_env_action


class FlattenActions(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Numbers the tuples of a MultiDiscrete in row-major order, for algorithms that take only Discrete.

    A per-axis or joint mask becomes one flag per tuple, wherever it is: in the observation, in the info
    or behind `action_masks()`.

    Args:
        env: An environment with a MultiDiscrete action space.
        mask_key: The mask's key in the observation or the info.
    """

    _grid: Grid
    _key: str
    _size: int
    _in_observation: bool
    _form: MaskForm | None

    def __init__(self, env: gym.Env[Any, Any], *, mask_key: str = MASK_KEY) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key)
        super().__init__(env)
        self._grid, self._key = Grid.of(env.action_space), mask_key
        self._size = check_table_size(self._grid.nvec)
        self.action_space = spaces.Discrete(self._size)
        parts = parts_of(env.observation_space) or {}
        self._in_observation = mask_key in parts
        self._form = form_for(env.action_space, parts[mask_key]) if self._in_observation else None
        if self._in_observation:
            flat = spaces.Box(0, 1, (self._size,), np.int8)
            self.observation_space = spaces.Dict(list((parts | {mask_key: flat}).items()))
        if env.has_wrapper_attr("action_masks"):
            self.action_masks = self._action_masks

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "mask_key": self._key}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._flatten_masks(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        obs, info = self._flatten_masks(obs, info)
        return obs, reward, terminated, truncated, info

    def action(self, action: Any) -> Any:
        """The tuple with the number `action`."""
        if np.size(action) != 1 or not 0 <= (number := np.asarray(action).item()) < self._size or number % 1:
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        values = np.add(np.unravel_index(int(number), self._grid.nvec), self._grid.start)
        return to_env_action(values.reshape(self._grid.shape), self.env.action_space)

    def _action_masks(self) -> NDArray[np.bool_]:
        return self._flatten(self.env.get_wrapper_attr("action_masks")()).astype(bool)

    def _flatten_masks(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._in_observation:
            obs = {**obs, self._key: self._flatten(obs[self._key])}
        return obs, {**info, self._key: self._flatten(info[self._key])} if self._key in info else info

    def _flatten(self, mask: Mask) -> NDArray[np.int8]:
        mask = fill_free_axes(mask, self.env.action_space)
        self._form = form = self._form or form_for(self.env.action_space, space_of(mask))
        legal = form.read(mask, (), torch.device("cpu"))
        if legal.dim() != 1:
            raise ValueError(f"A mask of shape {np.shape(mask)} does not fit {self.env.action_space}.")
        legal = legal if form.kind == "tuples" else over_tuples(legal, form.sizes, torch.logical_and)
        return legal.numpy().astype(np.int8)
