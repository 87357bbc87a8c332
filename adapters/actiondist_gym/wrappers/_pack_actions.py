"""A Dict or Tuple action -> one array, and a nested mask -> top-level keys."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from gymnasium import Space, spaces

from actiondist._stored import Stored
from actiondist_gym._mask_keys import KEY_IF_PRESENT, declared_mask, report_unseen_mask
from actiondist_gym._packed_spaces import pack, packed_space, unpack, with_mask_keys
from actiondist_gym._spaces import part_of, parts_of
from actiondist_gym._spread_masks import keys_of_mask, spread
from actiondist_gym._types import Env, EnvAction, Info, Observation, StepResult


class PackActions(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Makes a hybrid or other nested action one array, for frameworks with flat buffers such as Stable-Baselines3.

    The parts lie side by side in the order of the space, in a MultiDiscrete if all are discrete and else in a float32
    Box. That space has the environment's as its attribute `unpacked`, so `policy_for`, `head_for` and `Decoder` still
    treat each part as what it is, and take a head that was written for the environment's space. A MultiBinary or
    MultiDiscrete of several dimensions is packed too. Any other action is left as it is.

    A nested mask becomes top-level keys of the observation, such as "action_mask/power/high", which a policy puts
    together again.

    Args:
        env: An environment with its mask, if it has one, in the observation.
        mask_key: The mask's key. The default may be absent, and None leaves the observation as it is.

    Raises:
        ValueError: If a discrete part has values beyond 2**24 in size, which float32 cannot hold exactly.

    Examples:
        >>> env = gym.make("Pendulum-v1").unwrapped
        >>> env.action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 2)])
        >>> PackActions(env).action([1.0, 0.5])
        (np.int64(1), array([0.5], dtype=float32))
    """

    _derived = ("_key", "_space_to_spread", "_packs")

    def __init__(self, env: Env, *, mask_key: str | None = KEY_IF_PRESENT) -> None:
        if not isinstance(env, gym.Env) or hasattr(env, "possible_agents"):
            raise TypeError(f"PackActions takes one Gymnasium environment with one agent, not {env}. Wrap each one.")
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key)
        super().__init__(env)
        self._key = mask_key
        # The policy reports a key that only looks like a mask, as it knows whether a mask_fn reads that.
        mask_space = declared_mask(env.observation_space, mask_key, other_source=True)
        self._may_miss_a_mask = mask_key is not None and mask_space is None

        self._space_to_spread: Space[Any] | None = None
        if parts_of(part_of(env.observation_space, mask_key)) is not None:
            self._space_to_spread = mask_space
            parts = self.observation(parts_of(env.observation_space))
            self.observation_space = spaces.Dict(list(parts.items()))  # a list keeps its order

        packed = packed_space(env.action_space)
        self._packs = packed is not env.action_space
        self.action_space = with_mask_keys(packed, keys_of_mask(self.observation_space, mask_key))

    def _arguments(self) -> dict[str, Any]:
        return {"env": self.env, "mask_key": self._key}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        if self._may_miss_a_mask:
            self._report_unseen_mask(info)
        return self.observation(obs), info

    def step(self, action: EnvAction) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        return self.observation(obs), reward, terminated, truncated, info

    def action(self, action: EnvAction) -> EnvAction:
        """The environment's action for a packed one. A discrete part must be a whole number within its range."""
        if not self._packs:  # though another PackActions may have
            return action
        return unpack(action, self.action_space)

    def reverse_action(self, action: EnvAction) -> EnvAction:
        """The packed form of one of the environment's actions, such as an expert's."""
        if not self._packs:
            return action
        return pack(action, self.action_space)

    def observation(self, observation: Observation) -> Observation:
        """One of the environment's observations, with its mask as top-level keys."""
        if self._key is None or self._space_to_spread is None:
            return observation
        others = {key: part for key, part in observation.items() if key != self._key}
        return {**others, **spread(observation[self._key], self._space_to_spread, self._key)}

    def _report_unseen_mask(self, info: Info) -> None:
        """A policy on packed actions cannot tell that a mask is missing, since such actions often have none."""
        try:
            report_unseen_mask(self.env, info)
        except ValueError as error:
            raise ValueError(
                f"{error} Put MaskInObservation underneath PackActions, and pass mask_key to PackActions."
            ) from None
        self._may_miss_a_mask = False
