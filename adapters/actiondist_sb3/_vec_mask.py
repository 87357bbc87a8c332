"""A VecEnv's masks -> its observations."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from actiondist_gym import MaskInObservation


class _Row(gym.Env[Any, Any]):
    """Shows one row of a VecEnv to `MaskInObservation`, which knows how to read masks and watch actions."""

    def __init__(self, venv: VecEnv, obs: Any, mask: Any) -> None:
        self.observation_space, self.action_space = venv.observation_space, venv.action_space
        self.obs, self.mask = obs, mask

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.obs, 0.0, False, False, {}

    def action_masks(self) -> Any:
        return self.mask


class VecMaskInObservation(VecEnvWrapper):
    """`MaskInObservation` for a VecEnv. Put it outside `VecFrameStack` and `VecNormalize`, to keep the mask whole.

    The masks come from the VecEnv's own `action_masks()`, or else from that of each of its environments. A Dict
    observation gets the mask beside its keys. A final observation gets all zeros.

    Args:
        venv: It is reset once, to see the mask's shape.
        mask_space: The space of one environment's masks.
    """

    def __init__(self, venv: VecEnv, *, mask_space: gym.Space[Any] | None = None) -> None:
        self.venv = venv
        if not (hasattr(venv, "action_masks") or venv.has_attr("action_masks")):
            raise ValueError(
                "Neither the VecEnv nor its environments have action_masks(). For a mask that is somewhere else, wrap "
                "each environment in MaskInObservation(env, source=...)."
            )
        self._rows = [_Row(venv, *row) for row in self._split(venv.reset())]
        self._wrapped = [MaskInObservation(row, mask_space=mask_space, nest=False) for row in self._rows]
        super().__init__(venv, self._wrapped[0].observation_space)

    def reset(self) -> Any:
        self._show(self.venv.reset())
        return _stack([env.reset()[0] for env in self._wrapped])

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._show(obs)
        rows = [env.step(action)[0] for env, action in zip(self._wrapped, self._actions, strict=True)]
        for row, info in zip(rows, infos, strict=True):
            if (final := info.get("terminal_observation")) is not None:
                features = final if isinstance(final, dict) else {"observations": final}
                info["terminal_observation"] = {**features, "action_mask": np.zeros_like(row["action_mask"])}
        return _stack(rows), rewards, dones, infos

    def _show(self, obs: Any) -> None:
        for row, latest in zip(self._rows, self._split(obs), strict=True):
            row.obs, row.mask = latest

    def _split(self, obs: Any) -> list[tuple[Any, Any]]:
        count = self.venv.num_envs
        masks = self.venv.action_masks() if hasattr(self.venv, "action_masks") else self.venv.env_method("action_masks")
        if len(masks) != count:
            raise ValueError(f"action_masks() must give a mask for each of the {count} environments, not {len(masks)}.")
        rows = [{key: values[i] for key, values in obs.items()} for i in range(count)] if isinstance(obs, dict) else obs
        return list(zip(rows, masks, strict=True))


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
