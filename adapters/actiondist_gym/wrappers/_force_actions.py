"""A rule that overrides the policy, and tells it so through the mask."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray

from actiondist import Head
from actiondist._checks import NoLegalAction
from actiondist._stored import Stored
from actiondist._tensors import Action, Mask, as_tensor
from actiondist.heads._head import zero_params
from actiondist.heads._spec import find_example
from actiondist_gym._fit import fit
from actiondist_gym._head_for import head_for
from actiondist_gym._judge import check_allowed
from actiondist_gym._mask_keys import MASK_KEY, OptionalKey, declared_mask, find_mask, report_unseen_mask
from actiondist_gym._spaces import Grid, Observation, is_continuous, map_leaves, parts_of
from actiondist_gym.wrappers._mask_carrier import infer_space, no_mask

Rule = Callable[[Observation, dict[str, Any]], Action]


class ForceActions(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Asks `rule(obs, info)` once per step, and leaves only its answer legal in the observation's mask.

    The policy thus takes that action itself, with a log-probability of 0, and every learner stays on-policy. Unlike
    that of `Force`, this rule may use a coin, a schedule or an expert.

    A mask in the observation, in the info or behind `action_masks()` is narrowed. If the observation has none, a Dict
    gets one beside its keys, and anything else becomes `{"observations": ..., "action_mask": ...}`.

    Args:
        env: The environment. If its observation has no mask, it is reset once to look for one.
        rule: From one observation as `env` gives it, and its info, to an action, or to None to leave the choice
            to the policy. An action that the mask forbids is an error. None in its place never forces, for evaluation.
        mask_key: The mask's key in the observation or the info.
        mask_space: The space of the masks that are not in the observation. It saves that reset.
        head: The policy's head, if only it can read the masks, as with limits or entities.

    Examples:
        >>> env = ForceActions(gym.make("CartPole-v1"), lambda obs, info: 1)
        >>> env.reset()[0]["action_mask"]
        array([0, 1], dtype=int8)
    """

    _rule: Rule | None
    _key: str
    _given: Head | None
    _head: Head
    _own_space: Space[Any]
    _mask_space: Space[Any]

    def __init__(
        self,
        env: gym.Env[Any, Any],
        rule: Rule | None,
        *,
        mask_key: str = MASK_KEY,
        mask_space: Space[Any] | None = None,
        head: Head | None = None,
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv) or not isinstance(env, gym.Env) or hasattr(env, "possible_agents"):
            raise TypeError(f"ForceActions takes one Gymnasium environment with one agent, not {env}. Wrap each one.")
        if rule is not None and not callable(rule):
            raise TypeError(f"ForceActions needs a function rule(obs, info), not {rule!r}.")
        options = {"rule": rule, "mask_key": mask_key, "mask_space": mask_space, "head": head}
        gym.utils.RecordConstructorArgs.__init__(self, **options, _disable_deepcopy=True)
        super().__init__(env)
        self._rule, self._key, self._given = rule, mask_key, head
        own = declared_mask(env.observation_space, OptionalKey(mask_key))
        self._own_space = own if own is not None else mask_space if mask_space is not None else self._look_for_mask()
        if head is None:
            self._head = head_for(env.action_space, mask_space=_completed(self._own_space, env.action_space))
        else:
            self._head = fit(copy.deepcopy(head), env.action_space, self._own_space)
        if self._head.follows_paths:
            raise ValueError("Only the policy can force a path. Use Force, or a mask shaped like the grid and no head.")
        self._mask_space = _space_of(self._narrowed(None, None), self._own_space, env.action_space)
        self.observation_space = spaces.Dict(list(self._beside(env.observation_space, self._mask_space).items()))
        self._mask, self._was_forced, self._has_warned, self._has_own = None, False, False, False

    def _arguments(self) -> dict[str, Any]:
        masks = {"mask_key": self._key, "mask_space": self._own_space, "head": self._given}
        return {"env": self.env, "rule": self._rule, **masks}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._observe(*self.env.reset(seed=seed, options=options), done=False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._was_forced and not self._has_warned:
            self._watch(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._observe(obs, info, terminated or truncated)
        return obs, reward, terminated, truncated, info

    def action_masks(self) -> Any:
        """The observation's mask, for MaskablePPO."""
        return copy.deepcopy(self._mask)

    def _look_for_mask(self) -> Space[Any]:
        obs, info = self.env.reset()
        if (mask := find_mask(self.env, obs, info, self._key)) is not None:
            return infer_space(mask, self.action_space, from_method=self._key not in info)
        report_unseen_mask(self.env, info)  # the mask that we add would hide it from the policy's own check
        return _completed(None, self.action_space)

    def _observe(self, obs: Observation, info: dict[str, Any], done: bool) -> tuple[Any, dict[str, Any]]:
        mask = copy.deepcopy(find_mask(self.env, obs, info, self._key))
        if mask is None and self._has_own and not done:
            raise no_mask(self.env, None)
        self._has_own |= mask is not None
        action = None if done or self._rule is None else self._rule(obs, info)
        if isinstance(action, (bool, np.bool_)) and getattr(self.action_space, "n", 0) != 2:
            raise ValueError(f"The rule of ForceActions gave {action}. It must give an action, or None to force none.")
        self._was_forced = action is not None
        if self._was_forced or not (isinstance(mask, np.ndarray) and self._mask_space is self._own_space):
            try:
                mask = self._narrowed(mask, action)
            except NoLegalAction:
                raise ValueError(
                    f"The rule of ForceActions gave {action!r}, which the mask forbids. Have it return None there."
                ) from None
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"The rule of ForceActions gave {action!r}, which does not fit: {error}") from None
        elif mask.dtype == self._mask_space.dtype and mask.shape == self._mask_space.shape:
            return self._report(obs, info, mask)
        else:
            mask = self._head.read_mask(mask, zero_params(self._head))
        return self._report(obs, info, _conform(mask, self._mask_space))

    def _report(self, obs: Observation, info: dict[str, Any], mask: Mask) -> tuple[Any, dict[str, Any]]:
        self._mask = copy.deepcopy(mask)  # an outer wrapper may edit the observation
        return self._beside(obs, mask), {**info, self._key: self.action_masks()} if self._key in info else info

    def _narrowed(self, mask: Mask, action: Action) -> Mask:
        """In the form that the head gives. Parts that a forced action leaves out get their mask too."""
        free = self._head.force(mask, find_example(self._head) if action is None else action, action is not None)
        return free if action is None or not parts_of(self.action_space) else self._narrowed(free, None)

    def _beside(self, obs: Any, mask: Any) -> dict[str, Any]:
        is_dict = isinstance(self.env.observation_space, spaces.Dict)
        return {**(obs if is_dict else {"observations": obs}), self._key: mask}

    def _watch(self, action: Action) -> None:
        try:
            mask = map_leaves(lambda values, _: as_tensor(values), self._mask, self._mask_space)
            check_allowed(self._head(zero_params(self._head), mask), action, self.action_space)
        except ValueError as error:
            self._has_warned = True
            warnings.warn(
                f"ForceActions was handed another action than its rule gave: {error} That is harmless in a random "
                "rollout or an environment check. Otherwise the policy does not read the mask: use configure(), "
                "policy_for() or MaskedDQN, and put this wrapper outside any that flattens the observation.",
                stacklevel=3,
            )


def _completed(own: Space[Any] | None, actions: Space[Any]) -> Space[Any]:
    """The environment's space of masks, with one for each part of the action that has none."""
    if (parts := parts_of(actions)) is not None and (own is None or parts_of(own)):
        masks = [(key, _completed((parts_of(own) or {}).get(key), part)) for key, part in parts.items()]
        return spaces.Dict(masks) if isinstance(actions, spaces.Dict) else spaces.Tuple(mask for _, mask in masks)
    if own is not None:
        return own
    if isinstance(actions, spaces.Box) and is_continuous(actions):
        if not actions.is_bounded():
            raise ValueError(f"ForceActions forces a continuous action by its limits, so give {actions} finite bounds.")
        return spaces.Dict(low=actions, high=actions)
    nvec = Grid.of(actions).nvec
    is_ambiguous = sum(nvec) == math.prod(nvec) and not isinstance(actions, spaces.MultiBinary)  # axes, or tuples?
    return spaces.Box(0, 1, nvec if is_ambiguous else (sum(nvec),), np.int8)


def _size(space: Space[Any]) -> int:
    parts = parts_of(space)
    return math.prod(space.shape or ()) if parts is None else sum(map(_size, parts.values()))


def _space_of(mask: Mask, own: Space[Any] | None, actions: Space[Any]) -> Space[Any]:
    """The environment's own space for what `force` gives, wherever that fits in it."""
    if isinstance(mask, torch.Tensor):
        if own is not None and _size(own) == mask.numel() and not (is_continuous(actions) and own.shape != mask.shape):
            return own
        if mask.dtype != torch.bool:
            return actions
        with contextlib.suppress(ValueError):
            if _size(default := _completed(None, actions)) == mask.numel():
                return default
        return spaces.Box(0, 1, tuple(mask.shape), np.int8)
    given = dict(mask if isinstance(mask, Mapping) else enumerate(mask))
    owns: dict[Any, Any] = {"legal": own, **(parts_of(own) or {})}
    parts = parts_of(actions) or {}
    masks = {key: _space_of(part, owns.get(key), parts.get(key, actions)) for key, part in given.items()}
    masks = {**(parts_of(own) or {}), **masks}
    return spaces.Dict(list(masks.items())) if isinstance(mask, Mapping) else spaces.Tuple(masks.values())


def _conform(mask: Mask, space: Space[Any]) -> Any:
    """A flat mask is dealt out to the space's arrays."""
    if not isinstance(mask, torch.Tensor):
        parts = {key: _conform(mask[key], part) for key, part in (parts_of(space) or {}).items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    rest = [mask.numpy().ravel()]

    def take(_: None, leaf: Space[Any]) -> NDArray[Any]:
        values, rest[0] = np.split(rest[0], [_size(leaf)])
        return values.reshape(leaf.shape or ()).astype(leaf.dtype)

    return map_leaves(take, None, space)
