"""The mask, from wherever an environment keeps it -> the observation."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from gymnasium import Space

from actiondist._stored import Stored
from actiondist_gym._mask_forms import infer_space
from actiondist_gym._mask_keys import MASK_KEY
from actiondist_gym._types import Env, EnvAction, EnvMask, Info, Observation, StepResult
from actiondist_gym.wrappers._mask_carrier import MaskCarrier
from actiondist_gym.wrappers._mask_source import Source, fetch_mask, missing_mask_error
from actiondist_gym.wrappers._multi_agent import wrapper_for


class MaskInObservation(Stored, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Makes the observation `{"observations": ..., "action_mask": ...}`, so the mask reaches the policy.

    A mask that is missing after the last step of an episode counts as all zeros. The wrapper warns, once, if it
    is handed an action that its last mask forbade.

    It also takes a PettingZoo environment or RLlib's `MultiAgentEnv`, and then gives one of the same kind, in
    which each agent has the mask from its own info.

    Args:
        env: The environment. Unless `mask_space` is given, it is reset once to see the mask's shape.
        mask_space: The space of the masks.
        nest: False adds the mask beside the keys of a Dict observation, as Stable-Baselines3 needs.
        source: A key of the info, the name of a method, or a function `source(env, obs, info)` that gives the
            mask. By default it is `info["action_mask"]`, or else `action_masks()`. For a Discrete, a key or
            method without "mask" in its name may list the legal actions instead.

    Examples:
        >>> env = MaskInObservation(gym.make("Taxi"))
        >>> env.observation_space["action_mask"]
        Box(0, 1, (6,), int8)
    """

    _derived = ("_source",)

    def __new__(cls, env: object = None, *args: Any, **options: Any) -> Any:
        env_class: type = env.__class__
        multi_agent_wrapper = wrapper_for(env_class)
        if multi_agent_wrapper is None:
            return super().__new__(cls)
        return multi_agent_wrapper(env, *args, **options)

    def __init__(
        self, env: Env, *, mask_space: Space[Any] | None = None, nest: bool = True, source: Source = None
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise TypeError(
                "Wrap each environment, not the vector: "
                'gym.make_vec(..., vectorization_mode="sync", wrappers=[MaskInObservation]).'
            )
        # A copy of a bound method would ask a copy of the environment.
        gym.utils.RecordConstructorArgs.__init__(
            self, mask_space=mask_space, nest=nest, source=source, _disable_deepcopy=True
        )
        super().__init__(env)
        self._source = source
        if mask_space is None:
            obs, info = env.reset()
            from_method = source is None and MASK_KEY not in info
            mask_space = infer_space(self._find_mask(obs, info), env.action_space, from_method)
        self._carrier = MaskCarrier(env.observation_space, env.action_space, mask_space, nest)
        self.observation_space = self._carrier.observation_space

    def _arguments(self) -> dict[str, Any]:
        carrier = self._carrier
        return {"env": self.env, "mask_space": carrier.mask_space, "nest": carrier.nest, "source": self._source}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        mask = self._find_mask(obs, info)
        return self._carrier.observe(obs, mask), info

    def step(self, action: EnvAction) -> StepResult:
        self._carrier.watch(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        done = terminated or truncated
        mask = self._find_mask(obs, info, done)
        return self._carrier.observe(obs, mask, done), reward, terminated, truncated, info

    def _find_mask(self, obs: Observation, info: Info, done: bool = False) -> EnvMask:
        mask = fetch_mask(self._source, self.env, self.env.action_space, obs, info)
        if mask is None and not done:
            raise missing_mask_error(self.env, self._source)
        return mask
