"""A wrapper that finds faults in masks and in the actions taken under them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import Space
from torch.distributions import Distribution

from actiondist import Head
from actiondist._stored import Stored
from actiondist_gym._fit import fit
from actiondist_gym._head_for import head_for
from actiondist_gym._judge import Judge, check_allowed, judge_for, policy_under
from actiondist_gym._layers import layers
from actiondist_gym._mask_forms import space_of
from actiondist_gym._mask_keys import MASK_KEY, find_mask
from actiondist_gym._packed_spaces import unpacked_space
from actiondist_gym._spaces import is_simplex, leaves_of
from actiondist_gym._spread_masks import mask_space_in
from actiondist_gym._types import Env, EnvAction, EnvMask, Info, Observation, StepResult


class CheckMask(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Raises on an illegal action, an empty mask on a live step, or a mask outside its declared space.

    The error gives the step, counted from the last reset, and the part and axis. An illegal action
    never reaches the environment.

    Args:
        env: An environment with a mask in its observation, in its info or behind `action_masks()`.
        mask_key: The mask's key in the observation or the info.
        head: The policy's head, if it is not the one that `head_for` gives, as when parts are conditional.
    """

    _derived = ("_key", "_given", "_declared", "_judge", "_fitted")

    def __init__(self, env: Env, *, mask_key: str = MASK_KEY, head: Head | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key, head=head)
        super().__init__(env)
        self._key = mask_key
        self._given = head
        self._steps = 0
        # What the next action must obey: the last mask, or the head's policy under it. It is None between episodes.
        self._allowed: EnvMask | Distribution = None

        # One of these two checks the actions. If the masks have no declared space, it is built for the first of them.
        self._judge: Judge | None = None
        self._fitted: Head | None = None
        self._declared = mask_space_in(env.observation_space, mask_key)
        if self._declared is not None:
            self._prepare(self._declared)

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "mask_key": self._key, "head": self._given}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        self._read_mask(obs, info, live=True)
        return obs, info

    def step(self, action: EnvAction) -> StepResult:
        if self._allowed is not None:
            with self._naming_the_step():
                self._check_action(action)
        elif self._steps > 0 and self._resets_itself():
            self._steps = -1  # this step resets, and ignores the action
        else:
            raise gym.error.ResetNeeded("Call reset() before step(), and after the end of an episode.")
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        self._read_mask(obs, info, live=not (terminated or truncated))
        return obs, reward, terminated, truncated, info

    def _resets_itself(self) -> bool:
        return any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(self.env))

    def _prepare(self, mask_space: Space[Any]) -> None:
        leaves = leaves_of(unpacked_space(self.action_space)).values()
        if self._given is not None:  # a copy, because fitting tells the head the form of this environment's masks
            self._fitted = fit(copy.deepcopy(self._given), self.action_space, mask_space)
        elif any(is_simplex(leaf) for leaf in leaves):  # whose total no judge knows
            self._fitted = head_for(self.action_space, mask_space=mask_space)
        else:
            self._judge = judge_for(self.action_space, mask_space)

    def _space_of(self, mask: EnvMask) -> Space[Any]:
        if self._declared is None:
            return space_of(mask)
        return self._declared

    def _read_mask(self, obs: Observation, info: Info, live: bool) -> None:
        self._allowed = None
        mask = find_mask(self.env, obs, info, self._key)
        with self._naming_the_step():
            self._check_space(mask)
            if live:
                self._allowed = self._allowed_by(mask)

    def _check_space(self, mask: EnvMask) -> None:
        if self._declared is None or self._declared.contains(mask):
            return
        subject = f"The mask {mask}"
        if hasattr(mask, "dtype"):
            subject += f" of dtype {mask.dtype}"
        raise ValueError(f"{subject} is not in its declared space, {self._declared}.")

    def _allowed_by(self, mask: EnvMask) -> EnvMask | Distribution:
        """What the next action must obey. Raises if the mask allows nothing."""
        if mask is None:
            raise ValueError(f"There is no {self._key!r} in the observation or the info, and no action_masks().")
        if self._judge is None and self._fitted is None:
            self._prepare(self._space_of(mask))
        if self._fitted is not None:
            return policy_under(self._fitted, mask, self._space_of(mask))
        self._check_without_head(mask, action=None)
        return copy.deepcopy(mask)  # environments reuse their arrays

    def _check_action(self, action: EnvAction) -> None:
        if isinstance(self._allowed, Distribution):
            check_allowed(self._allowed, action, self.action_space)
        else:
            self._check_without_head(self._allowed, action)

    def _check_without_head(self, mask: EnvMask, action: EnvAction) -> None:
        if self._judge is None:  # as after unpickling in the middle of an episode
            self._judge = judge_for(self.action_space, self._space_of(mask))
        self._judge.check(mask, action)

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            error.args = (f"At step {self._steps}: {error}",)  # in place, so that it keeps its type and fields
            raise
