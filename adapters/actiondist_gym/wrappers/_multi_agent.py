"""`MaskInObservation` for PettingZoo and for RLlib's MultiAgentEnv, neither of which is imported here.

`wrapper_for` joins one of the classes below with the library's own base class, when it meets an environment.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from gymnasium import Space, spaces

from actiondist._stored import StoredByName
from actiondist_gym._layers import members, outermost_attribute
from actiondist_gym._mask_forms import default_flag_space, infer_space
from actiondist_gym._types import EnvAction, EnvMask, Info, Observation
from actiondist_gym.wrappers._mask_carrier import MaskCarrier
from actiondist_gym.wrappers._mask_source import Source, fetch_mask, missing_mask_error

Agent = Hashable

_OWN_ATTRIBUTES = (
    "env",
    "_source",
    "_carriers",
    "action_space",
    "action_spaces",
    "observation_space",
    "observation_spaces",
)
_FORWARDED_PROPERTIES = ("agents", "possible_agents", "metadata")


class PerAgent(metaclass=StoredByName):
    """Keeps a carrier for each agent. Whatever it does not define is the wrapped environment's, to get or set."""

    def __init__(
        self, env: Any, *, mask_space: Space[Any] | None = None, nest: bool = True, source: Source = None
    ) -> None:
        self.env = env
        self._source = source
        first_steps = self._first_steps()
        agents = env.possible_agents or env.agents or list(first_steps)
        self.action_spaces = {agent: self._inner_action_space(agent) for agent in agents}

        seen = self._spaces_seen_in(first_steps)
        if not seen and mask_space is None:
            raise missing_mask_error(env, source)
        self._carriers: dict[Agent, MaskCarrier] = {}
        for agent, action_space in self.action_spaces.items():
            agents_masks = mask_space or _mask_space_like(action_space, seen)
            self._carriers[agent] = MaskCarrier(self._inner_observation_space(agent), action_space, agents_masks, nest)
        self.observation_spaces: dict[Any, Space[Any]] = {
            agent: carrier.observation_space for agent, carrier in self._carriers.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # asked of an empty instance, during unpickling
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        # RLlib asks `unwrapped` for the spaces, so that must be this wrapper, and users set their attributes on it.
        is_inherited = hasattr(type(self), name) and name not in _FORWARDED_PROPERTIES
        if name in _OWN_ATTRIBUTES or is_inherited:
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)

    def __reduce__(self) -> tuple[type, tuple[type], dict[str, Any]]:
        return _Blank, (type(self.env),), vars(self)

    # The libraries' base classes define these, so `__getattr__` would not be asked.

    @property
    def agents(self) -> Any:
        return self.env.agents

    @property
    def possible_agents(self) -> Any:
        return self.env.possible_agents

    @property
    def metadata(self) -> Any:
        return self.env.metadata

    def render(self) -> Any:
        return self.env.render()

    def state(self) -> Any:
        return self.env.state()

    def close(self) -> None:
        self.env.close()

    def _inner_action_space(self, agent: Agent) -> Space[Any]:
        space: Space[Any] = self.env.action_space(agent)
        return space

    def _inner_observation_space(self, agent: Agent) -> Space[Any]:
        space: Space[Any] = self.env.observation_space(agent)
        return space

    def _first_steps(self) -> dict[Agent, tuple[Observation, Info]]:
        """Resets the environment, and gives the observation and info of each agent that acts first."""
        observations, infos = self.env.reset()
        return {agent: (obs, infos.get(agent)) for agent, obs in observations.items()}

    def _spaces_seen_in(self, steps: dict[Agent, tuple[Observation, Info]]) -> list[tuple[Space[Any], Space[Any]]]:
        """The action space and the mask's space of each agent that has a mask in these steps."""
        seen = []
        for agent, (obs, info) in steps.items():
            mask = self._find_mask(agent, obs, info)
            if mask is not None:
                action_space = self.action_spaces[agent]
                seen.append((action_space, infer_space(mask, action_space, from_method=False)))
        return seen

    def _find_mask(self, agent: Agent, obs: Observation, info: Info | None) -> EnvMask:
        if not info:  # RLlib's PettingZooEnv drops the infos of a reset
            infos = outermost_attribute(self.env, "infos") or {}
            info = infos.get(agent) or {}
        action_space = self._inner_action_space(agent)

        own_env = members(self.env).get(agent)  # as in RLlib's make_multi_agent
        if own_env is not None and not callable(self._source):
            mask = fetch_mask(self._source, own_env, action_space, obs, info)
            if mask is not None:
                return mask
        return fetch_mask(self._source, self.env, action_space, obs, info, agent)

    def _observe(self, agent: Agent, obs: Observation, info: Info | None) -> Observation:
        mask = self._find_mask(agent, obs, info)
        return self._carriers[agent].observe(obs, mask)


def _mask_space_like(action_space: Space[Any], seen: list[tuple[Space[Any], Space[Any]]]) -> Space[Any]:
    """An agent that has not had its turn yet gets the masks of one with the same actions."""
    for other_action_space, mask_space in seen:
        if other_action_space == action_space:
            return mask_space
    if isinstance(action_space, spaces.Discrete):
        return default_flag_space(action_space)
    raise ValueError(f"No agent with the actions {action_space} has a mask after the first reset. Pass mask_space.")


class PettingZooSpaces(PerAgent):
    """What PettingZoo's two kinds of environment share."""

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def observation_space(self, agent: Agent) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: Agent) -> Space[Any]:
        return self.action_spaces[agent]


class InTurns(PettingZooSpaces):
    """For PettingZoo's AECEnv."""

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.env.reset(*args, **kwargs)

    def observe(self, agent: Agent) -> Observation:
        return self._observe(agent, self.env.observe(agent), self.env.infos.get(agent))

    def step(self, action: EnvAction) -> None:
        carrier = self._carriers[self.env.agent_selection]
        carrier.watch(action)
        carrier.last_mask = None  # the agent may act again without observing
        self.env.step(action)

    def agent_iter(self, *args: Any, **kwargs: Any) -> Iterable[Agent]:
        agents: Iterable[Agent] = self.env.agent_iter(*args, **kwargs)
        return agents

    def _first_steps(self) -> dict[Agent, tuple[Observation, Info]]:
        self.env.reset()
        agent = self.env.agent_selection
        return {agent: (self.env.observe(agent), self.env.infos.get(agent))}


class AtOnce(PerAgent):
    """For environments whose steps take and give a dict by agent."""

    def reset(self, *args: Any, **kwargs: Any) -> tuple[dict[Agent, Observation], dict[Agent, Info]]:
        observations, infos = self.env.reset(*args, **kwargs)
        return self._observe_all(observations, infos), infos

    def step(self, actions: Mapping[Agent, EnvAction]) -> tuple[dict[Agent, Any], ...]:
        for agent, action in actions.items():
            self._carriers[agent].watch(action)
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        return self._observe_all(observations, infos), rewards, terminations, truncations, infos

    def _observe_all(
        self, observations: Mapping[Agent, Observation], infos: Mapping[Agent, Info]
    ) -> dict[Agent, Observation]:
        return {agent: self._observe(agent, obs, infos.get(agent)) for agent, obs in observations.items()}


class Parallel(AtOnce, PettingZooSpaces):
    """For PettingZoo's ParallelEnv."""


class MultiAgent(AtOnce):
    """For RLlib's MultiAgentEnv."""

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self.observation_space = spaces.Dict(list(self.observation_spaces.items()))
        self.action_space = spaces.Dict(list(self.action_spaces.items()))

    def _inner_action_space(self, agent: Agent) -> Space[Any]:
        space: Space[Any] = self.env.get_action_space(agent)
        return space

    def _inner_observation_space(self, agent: Agent) -> Space[Any]:
        space: Space[Any] = self.env.get_observation_space(agent)
        return space


# By the name of the library's base class.
_WRAPPERS: dict[str, type[PerAgent]] = {"AECEnv": InTurns, "ParallelEnv": Parallel, "MultiAgentEnv": MultiAgent}


@functools.cache
def wrapper_for(env_class: type) -> type | None:
    """The wrapper's class for a multi-agent environment, or None for any other.

    It has the same base class as the environment, because trainers check for that.
    """
    for base in env_class.__mro__:
        if base.__name__ in _WRAPPERS:
            bases = (_WRAPPERS[base.__name__], base)
            return StoredByName(f"Masked{base.__name__}", bases, {"__module__": __name__})
    return None


class _Blank(metaclass=StoredByName):
    """What a pickle calls to get an empty wrapper for this class of environment."""

    def __new__(cls, env_class: type) -> Any:
        wrapper = wrapper_for(env_class)
        assert wrapper is not None
        return object.__new__(wrapper)
