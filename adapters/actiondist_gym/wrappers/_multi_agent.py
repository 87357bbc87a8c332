"""`MaskInObservation` for PettingZoo and for RLlib's MultiAgentEnv, neither of which is imported here."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actiondist._stored import StoredByName
from actiondist._tensors import Action, Mask
from actiondist_gym._mask_keys import members, method_of
from actiondist_gym._spaces import Observation
from actiondist_gym.wrappers._mask_carrier import MaskCarrier, Source, fetch, infer_space, no_mask


class PerAgent(metaclass=StoredByName):
    """Keeps a carrier for each agent. Whatever it does not define is the wrapped environment's."""

    def __init__(
        self, env: Any, *, mask_space: Space[Any] | None = None, nest: bool = True, source: Source = None
    ) -> None:
        self.env, self._source = env, source
        first = self._first_steps()
        agents = env.possible_agents or env.agents or list(first)
        actions = {agent: self._space("action", agent) for agent in agents}
        masks = {agent: self._find(agent, *step) for agent, step in first.items()}
        seen = [(actions[a], infer_space(m, actions[a], False)) for a, m in masks.items() if m is not None]
        if not seen and mask_space is None:
            raise no_mask(env, source)
        self._carriers = {
            agent: MaskCarrier(self._space("observation", agent), space, mask_space or _like(space, seen), nest)
            for agent, space in actions.items()
        }
        self.observation_spaces = {agent: carrier.observation_space for agent, carrier in self._carriers.items()}
        self.action_spaces = actions

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Blank, (type(self.env),), vars(self)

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

    def _first_steps(self) -> dict[Any, tuple[Observation, Any]]:
        obs, infos = self.env.reset()
        return {agent: (obs[agent], infos.get(agent)) for agent in obs}

    def _space(self, kind: str, agent: Any) -> Space[Any]:
        space: Space[Any] = getattr(self.env, f"{kind}_space")(agent)
        return space

    def _find(self, agent: Any, obs: Observation, info: Any) -> Mask:
        if not info:  # RLlib's PettingZooEnv drops the infos of a reset
            info = (method_of(self.env, "infos") or {}).get(agent, {})
        if not callable(self._source) and agent in (own := members(self.env)):  # each agent has an environment
            mask = fetch(self._source, own[agent], self._space("action", agent), obs, info)
            if mask is not None:
                return mask
        return fetch(self._source, self.env, self._space("action", agent), obs, info, agent)

    def _observe(self, agent: Any, obs: Observation, info: Any) -> dict[str, Any]:
        return self._carriers[agent].observe(obs, self._find(agent, obs, info))


def _like(action_space: Space[Any], seen: list[tuple[Space[Any], Space[Any]]]) -> Space[Any]:
    """An agent that has not had its turn yet gets the masks of one with the same actions."""
    for actions, masks in seen:
        if actions == action_space:
            return masks
    if isinstance(action_space, spaces.Discrete):
        return spaces.Box(0, 1, (int(action_space.n),), np.int8)
    raise ValueError(f"No agent with the actions {action_space} has a mask after the first reset. Pass mask_space.")


class PettingZooSpaces(PerAgent):
    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def observation_space(self, agent: Any) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space[Any]:
        return self.action_spaces[agent]


class InTurns(PettingZooSpaces):
    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.env.reset(*args, **kwargs)

    def observe(self, agent: Any) -> dict[str, Any]:
        return self._observe(agent, self.env.observe(agent), self.env.infos.get(agent))

    def step(self, action: Action) -> None:
        carrier = self._carriers[self.env.agent_selection]
        carrier.watch(action)
        carrier.last_mask = None
        self.env.step(action)

    def agent_iter(self, *args: Any, **kwargs: Any) -> Any:
        return self.env.agent_iter(*args, **kwargs)

    def _first_steps(self) -> dict[Any, tuple[Observation, Any]]:
        self.env.reset()
        return {agent: (self.env.observe(agent), self.env.infos.get(agent)) for agent in [self.env.agent_selection]}


class AtOnce(PerAgent):
    def reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        obs, infos = self.env.reset(*args, **kwargs)
        return self._observe_all(obs, infos), infos

    def step(self, actions: Mapping[Any, Action]) -> tuple[Any, ...]:
        for agent, action in actions.items():
            self._carriers[agent].watch(action)
        obs, *rest, infos = self.env.step(actions)
        return self._observe_all(obs, infos), *rest, infos

    def _observe_all(self, obs: Mapping[Any, Observation], infos: Mapping[Any, Any]) -> dict[Any, Any]:
        return {agent: self._observe(agent, each, infos.get(agent)) for agent, each in obs.items()}


class Parallel(AtOnce, PettingZooSpaces): ...


class MultiAgent(AtOnce):
    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self.observation_space = spaces.Dict(list(self.observation_spaces.items()))
        self.action_space = spaces.Dict(list(self.action_spaces.items()))

    def _space(self, kind: str, agent: Any) -> Space[Any]:
        space: Space[Any] = getattr(self.env, f"get_{kind}_space")(agent)
        return space


_KINDS: dict[str, type] = {"AECEnv": InTurns, "ParallelEnv": Parallel, "MultiAgentEnv": MultiAgent}


@functools.cache
def wrapper_for(env_class: Any) -> Any:
    """A class with the same base as a multi-agent environment, since its users check for that; else None."""
    base = next((cls for cls in env_class.__mro__ if cls.__name__ in _KINDS and cls.__module__ != __name__), None)
    return base and StoredByName(f"Masked{base.__name__}", (_KINDS[base.__name__], base), {"__module__": __name__})


class _Blank(metaclass=StoredByName):
    """What a pickle calls to get an empty wrapper for this class of environment."""

    def __new__(cls, env_class: Any) -> Any:
        return object.__new__(wrapper_for(env_class))
