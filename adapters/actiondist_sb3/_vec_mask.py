"""A VecEnv's masks -> its observations."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from actiondist_gym import MaskInObservation

MASK_KEY = "action_mask"
FEATURES_KEY = "observations"  # for an observation that is not a Dict

Info = dict[str, Any]


class _Row(gym.Env[Any, Any]):
    """Shows one row of a VecEnv to `MaskInObservation`, which knows how to read masks and watch actions."""

    is_final = False

    def __init__(self, venv: VecEnv, obs: Any, mask: Any) -> None:
        self.observation_space = venv.observation_space
        self.action_space = venv.action_space
        self.show(obs, mask)

    def show(self, obs: Any, mask: Any, is_final: bool = False) -> None:
        self.obs = obs
        self.mask = mask
        self.is_final = is_final

    def reset(self, **_: Any) -> tuple[Any, Info]:
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        return self.obs, 0.0, self.is_final, False, {}

    def action_masks(self) -> Any:
        return self.mask


class _MaskAtTruncation(gym.Wrapper[Any, Any, Any, Any]):
    """Puts the mask in the info of a truncated step, since a VecEnv resets before anyone else can ask for it.

    Attributes are got from and set on the wrapped environment, as if this were not there.
    """

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, MASK_KEY: self.env.get_wrapper_attr("action_masks")()}
        return obs, reward, terminated, truncated, info

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # asked of an empty instance, during unpickling
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name in ("env", "_action_space", "_observation_space", "_metadata", "_cached_spec")
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


class VecMaskInObservation(VecEnvWrapper):
    """`MaskInObservation` for a VecEnv. Put it outside `VecFrameStack` and `VecNormalize`, to keep the mask whole.

    The masks come from the VecEnv's own `action_masks()`, or else from that of each of its environments. A Dict
    observation gets the mask beside its keys.

    The last observation of a truncated episode gets its real mask, which DQN needs, from the environments of a
    `DummyVecEnv` or else from `info["action_mask"]`. Any other final observation gets all zeros.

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
        innermost = venv.unwrapped
        if isinstance(innermost, DummyVecEnv) and not hasattr(venv, "action_masks"):
            innermost.envs = [_MaskAtTruncation(env) for env in innermost.envs]
        self._rows = [_Row(venv, obs, mask) for obs, mask in self._split(venv.reset())]
        self._wrapped = [MaskInObservation(row, mask_space=mask_space, nest=False) for row in self._rows]
        super().__init__(venv, self._wrapped[0].observation_space)

    def reset(self) -> dict[str, Any]:
        return self._observe(self.venv.reset())

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for row, env, action, info in zip(self._rows, self._wrapped, self._actions, infos, strict=True):
            final = info.get("terminal_observation")
            if final is None:
                env.step(action)  # which checks the action against the last mask
                continue
            row.show(final, _final_mask(info), is_final=True)
            info["terminal_observation"] = env.step(action)[0]
        return self._observe(obs), rewards, dones, infos

    def _observe(self, obs: Any) -> dict[str, Any]:
        """The batch with the masks that the environments have now."""
        for row, (latest, mask) in zip(self._rows, self._split(obs), strict=True):
            row.show(latest, mask)
        rows = [env.reset()[0] for env in self._wrapped]
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}

    def _split(self, obs: Any) -> list[tuple[Any, Any]]:
        """The observation and the mask of each environment."""
        count = self.venv.num_envs
        if hasattr(self.venv, "action_masks"):
            masks = self.venv.action_masks()
        else:
            masks = self.venv.env_method("action_masks")
        if len(masks) != count:
            raise ValueError(f"action_masks() must give a mask for each of the {count} environments, not {len(masks)}.")
        rows = obs
        if isinstance(obs, dict):
            rows = [{key: values[index] for key, values in obs.items()} for index in range(count)]
        return list(zip(rows, masks, strict=True))


def _final_mask(info: Info) -> Any:
    if info.get("TimeLimit.truncated"):
        return info.get(MASK_KEY)
    return None
