"""A wrapper that plays forced steps itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from actiondist._stored import Stored
from actiondist._tensors import Mask
from actiondist_gym._judge import Judge, judge_for
from actiondist_gym._mask_forms import space_of
from actiondist_gym._mask_keys import MASK_KEY, find_mask
from actiondist_gym._spaces import parts_of

_MAX_EMPTY_EPISODES = 100


class SkipForcedSteps(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Plays `action` for as long as `when(obs)` holds, so that the agent sees only real decisions.

    A step's reward is the sum over the steps played, and `info["skipped_steps"]` counts the forced ones.
    What is earned before the first decision is added to it. An episode with no decision is passed over.

    Args:
        env: The environment. If it has a mask, a forced action that the mask forbids is an error.
        action: An action, or a function from one observation to an action.
        when: A function from one observation, not a batch, to a bool.
        mask_key: The mask's key in the observation or the info.
    """

    _action: Any
    _when: Callable[[Any], Any]
    _key: str
    _judge: Judge | None

    def __init__(
        self, env: gym.Env[Any, Any], action: Any, when: Callable[[Any], Any], *, mask_key: str = MASK_KEY
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, action=action, when=when, mask_key=mask_key)
        super().__init__(env)
        self._action, self._when, self._key = action, when, mask_key
        self._owed = 0.0
        self._judge = None

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "action": self._action, "when": self._when, "mask_key": self._key}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        for attempt in range(_MAX_EMPTY_EPISODES):
            obs, info = self.env.reset(seed=None if attempt else seed, options=options)
            obs, self._owed, terminated, truncated, info = self._skip(obs, 0.0, False, False, info)
            if not (terminated or truncated):
                return obs, info
        raise ValueError(
            f"when(obs) held on every step of {_MAX_EMPTY_EPISODES} episodes in a row, so the agent would "
            "never act. Loosen the condition."
        )

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        total, self._owed = float(reward) + self._owed, 0.0
        return self._skip(obs, total, terminated, truncated, info)

    def _skip(
        self, obs: Any, total: float, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        skipped = 0
        while not (terminated or truncated) and self._when(obs):
            action = self._action(obs) if callable(self._action) else self._action
            if (mask := find_mask(self.env, obs, info, self._key)) is not None:
                self._check(mask, action)
            obs, reward, terminated, truncated, info = self.env.step(action)
            total, skipped = total + float(reward), skipped + 1
        return obs, total, terminated, truncated, {**info, "skipped_steps": skipped}

    def _check(self, mask: Mask, action: Any) -> None:
        if self._judge is None:
            declared = (parts_of(self.observation_space) or {}).get(self._key)
            self._judge = judge_for(self.action_space, space_of(mask) if declared is None else declared)
        self._judge.check(mask, action)
