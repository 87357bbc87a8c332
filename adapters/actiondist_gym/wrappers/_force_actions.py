"""A rule that overrides the policy, and tells it so through the mask."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from actiondist import Head, NoLegalAction
from actiondist._stored import Stored
from actiondist.heads._head import spec_of
from actiondist.heads._spec import zero_params
from actiondist.masks._flags import shape_of
from actiondist_gym._fit import fit
from actiondist_gym._head_for import head_for
from actiondist_gym._judge import check_allowed, policy_under
from actiondist_gym._layers import layers
from actiondist_gym._mask_forms import infer_space
from actiondist_gym._mask_keys import MASK_KEY, OptionalKey, declared_mask, find_mask, report_unseen_mask
from actiondist_gym._packed_spaces import unpack, unpacked_space, with_mask_keys
from actiondist_gym._spaces import parts_of
from actiondist_gym._spread_masks import keys_of_mask, spread
from actiondist_gym._types import Env, EnvAction, EnvMask, Info, Observation, StepResult
from actiondist_gym.wrappers._forced_masks import (
    completed_space,
    default_mask_space,
    free_mask,
    space_for_forced,
    to_env_mask,
)
from actiondist_gym.wrappers._mask_source import missing_mask_error
from actiondist_gym.wrappers._pack_actions import PackActions

Rule = Callable[[Observation, Info], EnvAction]


class ForceActions(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Asks `rule(obs, info)` once per step, and leaves only its answer legal in the observation's mask.

    The policy thus takes that action itself, with a log-probability of 0, and every learner stays on-policy. Unlike
    that of `Force`, this rule may be random, follow a schedule or ask an expert.

    A mask in the observation, in the info or behind `action_masks()` is narrowed. If the observation has none, a Dict
    gets one beside its keys, and anything else becomes `{"observations": ..., "action_mask": ...}`.

    Beside an observation whose action is forced, the info has the rule's answer as "forced_action", and the mask that
    the observation would otherwise have had as "unforced_mask". To imitate the rule, train under that mask.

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

    _derived = ("_rule", "_key", "_given", "_head", "_actions", "_spreads_mask", "_own_space", "_mask_space")

    def __init__(
        self,
        env: Env,
        rule: Rule | None,
        *,
        mask_key: str = MASK_KEY,
        mask_space: Space[Any] | None = None,
        head: Head | None = None,
    ) -> None:
        _check_arguments(env, rule, mask_key)
        gym.utils.RecordConstructorArgs.__init__(
            self, rule=rule, mask_key=mask_key, mask_space=mask_space, head=head, _disable_deepcopy=True
        )
        super().__init__(env)
        self._rule = rule
        self._key = mask_key
        self._given = head
        # Outside PackActions, masks are still those of the actions underneath it.
        self._actions = unpacked_space(env.action_space)
        self._spreads_mask = any(isinstance(layer, PackActions) for layer in layers(env))

        # The space of the environment's masks, and that of the masks which this wrapper gives.
        self._own_space = self._find_own_space(mask_space)
        self._head = self._build_head()
        self._mask_space = space_for_forced(self._unforced(None), self._own_space, self._actions)
        parts = self._with_mask(env.observation_space, self._mask_space)
        self.observation_space = spaces.Dict(list(parts.items()))  # a list keeps its order
        self.action_space = with_mask_keys(env.action_space, keys_of_mask(self.observation_space, mask_key))

        self._mask: EnvMask = None  # the one in the last observation
        self._was_forced = False
        self._has_warned = False
        self._has_own = False  # whether the environment has ever given a mask

    def _arguments(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "rule": self._rule,
            "mask_key": self._key,
            "mask_space": self._own_space,
            "head": self._given,
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._observe(obs, info, done=False)

    def step(self, action: EnvAction) -> StepResult:
        if self._was_forced and not self._has_warned:
            self._warn_if_disobeyed(unpack(action, self.action_space))
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._observe(obs, info, done=terminated or truncated)
        return obs, reward, terminated, truncated, info

    def action_masks(self) -> EnvMask:
        """The observation's mask, for MaskablePPO."""
        return copy.deepcopy(self._mask)

    def _find_own_space(self, given_space: Space[Any] | None) -> Space[Any]:
        declared_space = declared_mask(self.env.observation_space, OptionalKey(self._key))
        if declared_space is not None:
            return declared_space
        if given_space is not None:
            return given_space

        obs, info = self.env.reset()
        mask = find_mask(self.env, obs, info, self._key)
        if mask is not None:
            return infer_space(mask, self._actions, from_method=self._key not in info)
        report_unseen_mask(self.env, info)  # the mask that we add would hide it from the policy's own check
        return self._space_without_own_mask()

    def _space_without_own_mask(self) -> Space[Any]:
        """The default for the action space, or if the head takes no such mask, that of the masks which it forces by."""
        space = default_mask_space(self._actions)
        if self._given is None:
            return space
        head = fit(copy.deepcopy(self._given), self._actions)
        try:
            fit(head, self._actions, space)
        except ValueError:
            return space_for_forced(head.force(None, spec_of(head).example, False), None, self._actions)
        return space

    def _build_head(self) -> Head:
        if self._given is None:
            return head_for(self._actions, mask_space=completed_space(self._own_space, self._actions))
        # A copy, because fitting tells the head the form of this environment's masks.
        head = fit(copy.deepcopy(self._given), self._actions, self._own_space)
        if head.follows_paths:
            raise ValueError(
                "ForceActions cannot force the actions of an autoregressive head through its mask. Use Force, or a "
                "mask shaped like the grid and no head."
            )
        return head

    def _observe(self, obs: Observation, info: Info, done: bool) -> tuple[Observation, Info]:
        """Asks the rule, and puts the resulting mask in the observation, and in the info if it had one."""
        own_mask = self._find_own_mask(obs, info, done)
        action = None
        if not done:
            action = self._ask_rule(obs, info)
        self._was_forced = action is not None

        if self._was_forced:
            mask = to_env_mask(self._forced(own_mask, self._unpacked(action)), self._mask_space)
            info = {**info, "forced_action": copy.deepcopy(action), "unforced_mask": self._passed_on(own_mask)}
        else:
            mask = self._passed_on(own_mask)
        self._mask = copy.deepcopy(mask)  # an outer wrapper may edit the observation
        if self._key in info:
            info = {**info, self._key: self.action_masks()}
        return self._with_mask(obs, mask), info

    def _find_own_mask(self, obs: Observation, info: Info, done: bool) -> EnvMask:
        mask = find_mask(self.env, obs, info, self._key)
        if mask is not None:
            self._has_own = True
        elif self._has_own and not done:
            raise missing_mask_error(self.env, None)
        return copy.deepcopy(mask)  # environments reuse their arrays

    def _ask_rule(self, obs: Observation, info: Info) -> EnvAction:
        if self._rule is None:
            return None
        action = self._rule(obs, info)
        # As from `lambda obs, info: in_danger(obs) and 1`, where False would be taken for the action 0.
        is_yes_or_no = getattr(self._actions, "n", None) == 2
        if isinstance(action, (bool, np.bool_)) and not is_yes_or_no:
            raise ValueError(f"The rule of ForceActions gave {action}. It must give an action, or None to force none.")
        return action

    def _unpacked(self, action: EnvAction) -> EnvAction:
        """Outside PackActions the rule may give a packed action, or one of the environment underneath."""
        if isinstance(action, (np.ndarray, list)) and shape_of(action) == self.action_space.shape:
            return unpack(action, self.action_space)
        return action

    def _forced(self, mask: EnvMask, action: EnvAction) -> EnvMask:
        """The head's mask that leaves only `action` legal."""
        try:
            forced = self._head.force(mask, action, True)
            if parts_of(self._actions) is not None:  # parts that the action leaves out need a mask too
                forced = self._unforced(forced)
        except NoLegalAction:
            raise ValueError(
                f"The rule of ForceActions gave {action!r}, which the mask forbids. Have it return None there."
            ) from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"The rule of ForceActions gave {action!r}, which does not fit: {error}") from None
        return forced

    def _unforced(self, mask: EnvMask) -> EnvMask:
        """A mask that allows the same actions, in the form that `force` gives."""
        if mask is None:
            mask = free_mask(self._own_space, self._actions)
        return self._head.force(mask, spec_of(self._head).example, False)

    def _passed_on(self, mask: EnvMask) -> EnvMask:
        """The environment's mask, in this wrapper's space."""
        space = self._mask_space
        has_same_form = isinstance(mask, np.ndarray) and space is self._own_space
        if not has_same_form:
            return to_env_mask(self._unforced(mask), space)
        if mask.dtype == space.dtype and mask.shape == space.shape:
            return mask
        return to_env_mask(self._head.read_mask(mask, zero_params(self._head)), space)

    def _with_mask(self, obs: Observation, mask: EnvMask) -> dict[str, Any]:
        """Joins an observation and a mask, or their spaces."""
        if not isinstance(self.env.observation_space, spaces.Dict):
            obs = {"observations": obs}
        if not self._spreads_mask:
            return {**obs, self._key: mask}
        own_keys = keys_of_mask(self.env.observation_space, self._key)
        others = {key: part for key, part in obs.items() if key not in own_keys}
        return {**others, **spread(mask, self._mask_space, self._key)}

    def _warn_if_disobeyed(self, action: EnvAction) -> None:
        try:
            policy = policy_under(self._head, self._mask, self._mask_space)
            check_allowed(policy, action, self._actions)
        except ValueError as error:
            self._has_warned = True
            warnings.warn(
                f"ForceActions was handed another action than its rule gave: {error} That is harmless in a random "
                "rollout or an environment check. Otherwise the policy does not read the mask: use configure(), "
                "policy_for() or MaskedDQN, and put this wrapper outside any that flattens the observation.",
                stacklevel=3,
            )


def _check_arguments(env: object, rule: object, mask_key: object) -> None:
    if mask_key is None:
        raise TypeError("ForceActions works through the mask, so its mask_key cannot be None. Name a key, or omit it.")
    is_one_env = isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv)
    if not is_one_env or hasattr(env, "possible_agents"):
        raise TypeError(f"ForceActions takes one Gymnasium environment with one agent, not {env}. Wrap each one.")
    if rule is not None and not callable(rule):
        raise TypeError(f"ForceActions needs a function rule(obs, info), not {rule!r}.")
