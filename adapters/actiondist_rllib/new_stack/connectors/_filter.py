"""MeanStdFilter, made to work on the features and to leave the observation as it was for the mask and the rules.

`FeatureFilter` turns an observation into `{RAW: observation, FEATURES: normalised features}`. Connectors that come
after it were written for a normalised observation, so they get one between `HideRaw` and `RestoreRaw`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from torch import Tensor

from actiondist_gym import Decoder
from actiondist_rllib._batches import Observation, copy_of, features_of, own_features
from actiondist_rllib._compat import AgentFilters, keep_arguments, setting
from actiondist_rllib._permanent import permanent
from actiondist_rllib._settings import input_space
from actiondist_rllib.new_stack._wiring import FEATURES, RAW, Batch

Normalize = Callable[[Tensor], Tensor]
AgentSpaces = dict[Hashable, Any]


def by_agent(space: Any, multi_agent: bool) -> AgentSpaces:
    """The space of each agent. A single agent has the id None."""
    if multi_agent:
        return dict(space.spaces)
    return {None: space}


def for_all(agent_spaces: AgentSpaces) -> Any:
    """The inverse of `by_agent`."""
    if None in agent_spaces:
        return agent_spaces[None]
    return spaces.Dict(agent_spaces)  # type: ignore[arg-type]


def set_latest(episode: Any, obs: Observation, space: Any) -> None:
    """`space` is the connector's, which with several agents holds that of each."""
    episode.set_observations(at_indices=-1, new_data=obs)
    if episode.agent_id is not None:
        space = space[episode.agent_id]
    episode.observation_space = space


class _FeatureReader:
    """Takes the features from one agent's observations.

    Attributes:
        flat_space: That of all features as one array, on which a filter works.
        space: That of `read`'s result: `flat_space` if `flatten`, and else the features by their keys.
    """

    def __init__(
        self, space: Space[Any], mask_key: str | None, keys: Sequence[str] | None, hidden: Sequence[str], flatten: bool
    ) -> None:
        if isinstance(space, spaces.Dict):
            wanted = keys or [key for key in space if key != mask_key]
            keys = [key for key in wanted if key not in hidden] or None
        self._decoder = Decoder(space, spaces.Discrete(1), mask_key=None, feature_keys=keys)
        self._flatten = flatten
        self.observation_space = space
        self.flat_space = input_space(self._decoder, {})
        self._keyed_space = input_space(self._decoder, {}, flatten=False)
        self.space = self.flat_space
        if not flatten:
            self.space = _as_floats(self._keyed_space)

    def read(self, obs: Observation, normalize: Normalize) -> Observation:
        """For one observation or a batch. It rounds to float32 only after `normalize`, as stock RLlib does."""
        features = features_of(self._decoder, obs, self.flat_space, dtype=torch.float64)
        features = normalize(features).float()
        if self._flatten:
            return features
        flat = features.flatten(-len(self.flat_space.shape))
        return _unflatten(flat, own_features(self._decoder, obs), self._keyed_space)


def _as_floats(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_floats(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_as_floats, space))
    if isinstance(space, spaces.Box):
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def _unflatten(flat: Tensor, obs: Observation, space: Space[Any]) -> Observation:
    """`obs` with each Box replaced by its share of the flat features. Discrete parts and flags stay as they are."""
    if isinstance(space, spaces.Dict):
        shares = flat.split([spaces.flatdim(part) for part in space.values()], -1)
        return {key: _unflatten(share, obs[key], space[key]) for key, share in zip(space, shares, strict=True)}
    if isinstance(space, spaces.Tuple):
        shares = flat.split([spaces.flatdim(part) for part in space], -1)
        return tuple(map(_unflatten, shares, obs, space))
    if isinstance(space, spaces.Box):
        return flat.reshape(flat.shape[:-1] + space.shape)
    return obs


@permanent
class FeatureFilter(AgentFilters):
    """Puts the normalised features beside the observation. `settings` are those of MeanStdFilter."""

    def __init__(
        self,
        *,
        mask_key: str | None = None,
        feature_keys: Sequence[str] | None = None,
        hidden: Sequence[str] = (),
        flatten: bool = True,
        **settings: Any,
    ) -> None:
        self._make_reader = functools.partial(
            _FeatureReader, mask_key=mask_key, keys=feature_keys, hidden=hidden, flatten=flatten
        )
        super().__init__(**settings)
        keep_arguments(self, mask_key=mask_key, feature_keys=feature_keys, hidden=hidden, flatten=flatten, **settings)

    @classmethod
    def like(cls, theirs: ConnectorV2, **keys: Any) -> FeatureFilter:
        """`theirs` is a MeanStdFilter, or else a connector that normalises nothing."""
        off = {"de_mean_to_zero": False, "de_std_to_one": False, "clip_by_value": None}
        settings: dict[str, Any] = {name: getattr(theirs, name, value) for name, value in off.items()}
        settings |= {name: bool(setting(theirs, name)) for name in ("multi_agent", "update_stats")}
        return cls(**keys, **settings)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        given = by_agent(input_observation_space, setting(self, "multi_agent"))
        self._readers = {agent: self._make_reader(space) for agent, space in given.items()}
        split = {agent: spaces.Dict({RAW: given[agent], FEATURES: each.space}) for agent, each in self._readers.items()}
        return for_all(split)

    def filtered_space(self) -> Any:
        return for_all({agent: reader.flat_space for agent, reader in self._readers.items()})

    def split(self, agent: Hashable, obs: Observation, normalize: Normalize) -> dict[str, Observation]:
        return {RAW: obs, FEATURES: self._readers[agent].read(obs, normalize)}

    def __call__(self, *, batch: Batch, episodes: Any = (), **kwargs: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes):
            obs = episode.get_observations(-1)
            agent = episode.agent_id
            if agent not in self._readers:
                raise ValueError("With several agents, pass multi_agent=True to MeanStdFilter.")
            reader = self._readers[agent]

            update = setting(self, "update_stats")
            if isinstance(obs, dict) and FEATURES in obs:  # Ray 2.48 can pass a final observation twice
                was_flattened = isinstance(obs[FEATURES], np.ndarray) and not isinstance(reader.space, spaces.Box)
                if not was_flattened:
                    continue
                # The connectors after this one need the features by their keys again.
                obs = obs[RAW]
                update = False

            obs = copy_of(obs, reader.observation_space)
            split = self.split(agent, obs, functools.partial(self._normalize, agent, update))
            set_latest(episode, tree.map_structure(np.asarray, split), self.observation_space)
        return batch

    def _normalize(self, agent: Hashable, update: bool, features: Tensor) -> Tensor:
        running = self.running(agent)
        return torch.from_numpy(running(features.numpy(), update=update))


@permanent
class HideRaw(ConnectorV2):
    """Leaves the normalised features by their keys, and the mask. The raw observation waits for `RestoreRaw`."""

    def __init__(self, *, mask_key: str | None, multi_agent: bool) -> None:
        self._mask_key = mask_key
        self._multi_agent = multi_agent
        super().__init__()
        keep_arguments(self, mask_key=mask_key, multi_agent=multi_agent)

    def raw_spaces(self) -> AgentSpaces:
        split = by_agent(self.input_observation_space, self._multi_agent)
        return {agent: space[RAW] for agent, space in split.items()}

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        split = by_agent(input_observation_space, self._multi_agent)
        return for_all({agent: self._shown(space, spaces.Dict) for agent, space in split.items()})

    def __call__(self, *, batch: Batch, episodes: Any = (), shared_data: Any = None, **kwargs: Any) -> Batch:
        shared_data[RAW] = {}
        for episode in self.single_agent_episode_iterator(episodes):
            split = episode.get_observations(-1)
            shared_data[RAW][id(episode)] = split[RAW]
            set_latest(episode, self._shown(split, dict), self.observation_space)
        return batch

    def _shown(self, split: Any, kind: Any) -> Any:
        """For an observation, whose `kind` is dict, or for its space."""
        if not _has_key(split[RAW], self._mask_key):
            return split[FEATURES]
        return _with_key(split[FEATURES], self._mask_key, split[RAW][self._mask_key], kind)


@permanent
class RestoreRaw(ConnectorV2):
    """Takes what the connectors since `HideRaw` have made as the features, and keeps what they did to the mask.

    Args:
        raw_spaces: Given when this is rebuilt from a checkpoint. Otherwise they are those of `hide_raw`.
    """

    hide_raw: HideRaw | None = None

    def __init__(
        self, *, mask_key: str | None, multi_agent: bool, flatten: bool, raw_spaces: AgentSpaces | None = None
    ) -> None:
        self._mask_key = mask_key
        self._multi_agent = multi_agent
        self._flatten = flatten
        self._raw_spaces = raw_spaces or {}
        super().__init__()

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, object]]:
        names = ("mask_key", "multi_agent", "flatten", "raw_spaces")
        return (), {name: setting(self, name) for name in names}

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        if self.hide_raw is not None:
            self._raw_spaces = self.hide_raw.raw_spaces()
        self._readers = {}
        split = {}
        for agent, space in by_agent(input_observation_space, self._multi_agent).items():
            self._readers[agent] = _FeatureReader(space, self._mask_key, None, (), self._flatten)
            raw = self._with_latest_mask(self._raw_spaces[agent], space, spaces.Dict)
            split[agent] = spaces.Dict({RAW: raw, FEATURES: self._readers[agent].space})
        return for_all(split)

    def __call__(self, *, batch: Batch, episodes: Any = (), shared_data: Any = None, **kwargs: Any) -> Batch:
        raw_observations = shared_data.pop(RAW)
        for episode in self.single_agent_episode_iterator(episodes):
            obs = episode.get_observations(-1)
            raw = self._with_latest_mask(raw_observations[id(episode)], obs, dict)
            features = self._readers[episode.agent_id].read(obs, normalize=lambda features: features)
            split = tree.map_structure(np.asarray, {RAW: raw, FEATURES: features})
            set_latest(episode, split, self.observation_space)
        return batch

    def _with_latest_mask(self, raw: Any, latest: Any, kind: Any) -> Any:
        """For observations, whose `kind` is dict, or for their spaces."""
        if not _has_key(latest, self._mask_key):
            return raw
        if not _has_key(raw, self._mask_key):
            raise ValueError(f"A connector adds {self._mask_key!r} after MeanStdFilter. Put it before the filter.")
        return _with_key(raw, self._mask_key, latest[self._mask_key], kind)


def _has_key(obs_or_space: object, key: str | None) -> bool:
    return isinstance(obs_or_space, (dict, spaces.Dict)) and key in obs_or_space.keys()  # noqa: SIM118


def _with_key(obs_or_space: Any, key: str | None, value: object, kind: Any) -> Any:
    """A shallow copy. It is built from a list, which keeps a space from sorting its keys."""
    parts = {**dict(obs_or_space.items()), key: value}
    return kind(list(parts.items()))
