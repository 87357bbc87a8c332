"""A wrapper that finds faults in masks and in the actions taken under them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch
from torch.distributions import Distribution

from actiondist import Head
from actiondist._stored import Stored
from actiondist._tensors import Mask, as_tensor
from actiondist.distributions._foreign import complete
from actiondist.heads._head import zero_params
from actiondist_gym._fit import fit
from actiondist_gym._judge import Judge, check_allowed, judge_for
from actiondist_gym._mask_forms import space_of
from actiondist_gym._mask_keys import MASK_KEY, find_mask, layers
from actiondist_gym._spaces import map_leaves, parts_of


class CheckMask(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Raises on an illegal action, an empty mask on a live step, or a mask outside its declared space.

    The error gives the step, counted from the last reset, and the part and axis. An illegal action
    never reaches the environment.

    Args:
        env: An environment with a mask in its observation, in its info or behind `action_masks()`.
        mask_key: The mask's key in the observation or the info.
        head: The policy's head, if it is not the one that `head_for` gives, as when parts are conditional.
    """

    _key: str
    _given: Head | None
    _declared: gym.Space[Any] | None
    _judge: Head | Judge | None

    def __init__(self, env: gym.Env[Any, Any], *, mask_key: str = MASK_KEY, head: Head | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key, head=head)
        super().__init__(env)
        self._key, self._given, self._steps = mask_key, head, 0
        self._declared = (parts_of(env.observation_space) or {}).get(mask_key)
        self._judge = None if self._declared is None else self._judge_for(self._declared)
        self._allowed: Any = None  # the last mask, or the head's distribution under it

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "mask_key": self._key, "head": self._given}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        self._read(obs, info, live=True)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._allowed is not None:
            with self._at_this_step():
                self._check(action)
        elif self._steps and any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(self.env)):
            self._steps = -1  # this step resets, and ignores the action
        else:
            raise gym.error.ResetNeeded("Call reset() before step(), and after the end of an episode.")
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        self._read(obs, info, live=not (terminated or truncated))
        return obs, reward, terminated, truncated, info

    def _judge_for(self, mask_space: gym.Space[Any]) -> Head | Judge:
        if self._given is None:
            return judge_for(self.action_space, mask_space)
        return fit(copy.deepcopy(self._given), self.action_space, mask_space)

    def _check(self, action: Any) -> None:
        if isinstance(self._allowed, Distribution):
            check_allowed(self._allowed, action, self.action_space)
        else:
            self._judge = judge = self._judge or self._judge_for(space_of(self._allowed))
            assert not isinstance(judge, Head)
            judge.check(self._allowed, action)

    def _allowed_by(self, mask: Mask) -> Any:
        """Raises if nothing is."""
        space = space_of(mask) if self._declared is None else self._declared
        self._judge = judge = self._judge or self._judge_for(space)
        if not isinstance(judge, Head):
            judge.check(mask)
            return copy.deepcopy(mask)  # environments reuse their arrays
        with torch.no_grad():
            params, mask = zero_params(judge), map_leaves(lambda values, _: as_tensor(values), mask, space)
            if judge.follows_paths and judge.is_empty(params, mask):
                raise ValueError("No legal action: every path is a dead end.")
            return complete(judge(params, mask))

    def _read(self, obs: Any, info: dict[str, Any], live: bool) -> None:
        self._allowed, mask = None, find_mask(self.env, obs, info, self._key)
        with self._at_this_step():
            if self._declared is not None and not self._declared.contains(mask):
                dtype = f" of dtype {mask.dtype}" if hasattr(mask, "dtype") else ""
                raise ValueError(f"The mask {mask}{dtype} is not in its declared space, {self._declared}.")
            if live and mask is None:
                raise ValueError(f"There is no {self._key!r} in the observation or the info, and no action_masks().")
            if live:
                self._allowed = self._allowed_by(mask)

    @contextlib.contextmanager
    def _at_this_step(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"At step {self._steps}: {error}") from None
