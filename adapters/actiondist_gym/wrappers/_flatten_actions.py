"""MultiDiscrete -> Discrete, and the mask with it."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from actiondist._stored import Stored
from actiondist.heads._joint import check_table_size
from actiondist.masks._forms import MaskForm
from actiondist_gym._mask_forms import fill_free_axes, flag_box, form_for, space_of
from actiondist_gym._mask_keys import MASK_KEY, MASK_METHOD
from actiondist_gym._spaces import Grid, parts_of, to_env_action
from actiondist_gym._types import Env, EnvAction, EnvMask, Info, Observation, StepResult

_CPU = torch.device("cpu")


class FlattenActions(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Numbers the tuples of a MultiDiscrete in row-major order, for algorithms that take only Discrete.

    A per-axis or joint mask becomes one flag per tuple, wherever it is: in the observation, in the info
    or behind `action_masks()`.

    Args:
        env: An environment with a MultiDiscrete action space.
        mask_key: The mask's key in the observation or the info.
    """

    _derived = ("_grid", "_key", "_size", "_in_observation", "_form")

    def __init__(self, env: Env, *, mask_key: str = MASK_KEY) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key)
        super().__init__(env)
        self._key = mask_key
        self._grid = Grid.of(env.action_space)
        self._size = check_table_size(self._grid.nvec)
        self.action_space = spaces.Discrete(self._size)

        parts = parts_of(env.observation_space) or {}
        self._in_observation = mask_key in parts
        self._form: MaskForm | None = None  # a mask that has no space shows its form on the first reset
        if self._in_observation:
            self._form = form_for(env.action_space, parts[mask_key])
            parts[mask_key] = flag_box((self._size,))
            self.observation_space = spaces.Dict(list(parts.items()))  # a list keeps its order
        if env.has_wrapper_attr(MASK_METHOD):
            self.action_masks = self._action_masks

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "mask_key": self._key}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._flatten_masks(obs, info)

    def step(self, action: EnvAction) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        obs, info = self._flatten_masks(obs, info)
        return obs, reward, terminated, truncated, info

    def action(self, action: EnvAction) -> EnvAction:
        """The tuple with the number `action`."""
        number = np.asarray(action)
        if not self._is_in_table(number):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        axes = np.unravel_index(int(number.item()), self._grid.nvec)
        values = np.add(axes, self._grid.start).reshape(self._grid.shape)
        return to_env_action(values, self.env.action_space)

    def _is_in_table(self, number: NDArray[Any]) -> bool:
        if number.size != 1:
            return False
        value: float = number.item()
        return 0 <= value < self._size and value % 1 == 0

    def _action_masks(self) -> NDArray[np.bool_]:
        mask = self.env.get_wrapper_attr(MASK_METHOD)()
        return self._flatten(mask).astype(bool)

    def _flatten_masks(self, obs: Observation, info: Info) -> tuple[Observation, Info]:
        if self._in_observation:
            obs = {**obs, self._key: self._flatten(obs[self._key])}
        if self._key in info:
            info = {**info, self._key: self._flatten(info[self._key])}
        return obs, info

    def _flatten(self, mask: EnvMask) -> NDArray[np.int8]:
        """A flag for each tuple, shaped `(prod(nvec),)`."""
        mask = fill_free_axes(mask, self.env.action_space)
        if self._form is None:
            self._form = form_for(self.env.action_space, space_of(mask))
        flags = self._form.read(mask, (), _CPU)
        if flags.dim() != 1:
            raise ValueError(f"A mask of shape {np.shape(mask)} does not fit {self.env.action_space}.")
        return self._form.per_tuple(flags).numpy().astype(np.int8)
