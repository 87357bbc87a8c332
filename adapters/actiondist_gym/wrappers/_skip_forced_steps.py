"""A wrapper that plays forced steps itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from actiondist._stored import Stored
from actiondist_gym._judge import Judge, judge_for
from actiondist_gym._mask_forms import space_of
from actiondist_gym._mask_keys import MASK_KEY, find_mask
from actiondist_gym._spread_masks import mask_space_in
from actiondist_gym._types import Env, EnvAction, EnvMask, Info, Observation, StepResult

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

    _derived = ("_action", "_when", "_key", "_judge")

    def __init__(
        self, env: Env, action: EnvAction, when: Callable[[Observation], object], *, mask_key: str = MASK_KEY
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, action=action, when=when, mask_key=mask_key)
        super().__init__(env)
        self._action = action
        self._when = when
        self._key = mask_key
        self._owed = 0.0  # the reward from before the first decision, which a reset cannot return
        self._judge: Judge | None = None  # built for the first mask, if there is one

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "action": self._action, "when": self._when, "mask_key": self._key}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        for _ in range(_MAX_EMPTY_EPISODES):
            obs, info = self.env.reset(seed=seed, options=options)
            obs, reward, terminated, truncated, info = self._skip(obs, 0.0, False, False, info)
            self._owed = float(reward)
            if not (terminated or truncated):
                return obs, info
            seed = None  # the same seed would give the same episode
        raise ValueError(
            f"when(obs) held on every step of {_MAX_EMPTY_EPISODES} episodes in a row, so the agent would never act. "
            "Make the condition stricter, so that it holds on fewer steps."
        )

    def step(self, action: EnvAction) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        total_reward = float(reward) + self._owed
        self._owed = 0.0
        return self._skip(obs, total_reward, terminated, truncated, info)

    def _skip(self, obs: Observation, total_reward: float, terminated: bool, truncated: bool, info: Info) -> StepResult:
        """Goes on from the result of a step until the next decision, or the end of the episode."""
        skipped = 0
        while not (terminated or truncated) and self._when(obs):
            action = self._forced_action(obs)
            mask = find_mask(self.env, obs, info, self._key)
            if mask is not None:
                self._check(mask, action)
            obs, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            skipped += 1
        return obs, total_reward, terminated, truncated, {**info, "skipped_steps": skipped}

    def _forced_action(self, obs: Observation) -> EnvAction:
        if callable(self._action):
            return self._action(obs)
        return self._action

    def _check(self, mask: EnvMask, action: EnvAction) -> None:
        if self._judge is None:
            mask_space = mask_space_in(self.observation_space, self._key)
            if mask_space is None:
                mask_space = space_of(mask)
            self._judge = judge_for(self.action_space, mask_space)
        self._judge.check(mask, action)
