"""RLlib's observation connectors, made to work on the features and to leave the mask alone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import PrevActionsPrevRewards
from ray.rllib.core.columns import Columns
from torch import Tensor

from actiondist_gym import Decoder
from actiondist_rllib._batches import copy_of, features_of, own_features
from actiondist_rllib._compat import AgentFilters, FrameStacking, keep_arguments, setting
from actiondist_rllib._settings import input_space

# The keys of an observation that has its features worked out beside it.
RAW, FEATURES = "actiondist_raw", "actiondist_normalised"


def is_split(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and FEATURES in space.spaces


def _by_agent(space: Any, multi_agent: bool) -> dict[Any, Any]:
    return dict(space.spaces) if multi_agent else {None: space}


def _for_all(by_agent: dict[Any, Any]) -> Any:
    return by_agent[None] if None in by_agent else spaces.Dict(by_agent)


class FeatureFilter(AgentFilters):
    """Puts the normalised features beside the observation, so that the mask and the callables get it as it was."""

    def __init__(
        self,
        *,
        mask_key: str | None = None,
        feature_keys: Any = None,
        hidden: Sequence[str] = (),
        flatten: bool = True,
        **settings: Any,
    ) -> None:
        self._keys, self._flatten = (mask_key, feature_keys, hidden), flatten
        super().__init__(**settings)
        keep_arguments(self, mask_key=mask_key, feature_keys=feature_keys, hidden=hidden, flatten=flatten, **settings)

    @classmethod
    def like(cls, theirs: Any, **keys: Any) -> FeatureFilter:
        """`theirs` is a MeanStdFilter, or else a connector that normalises nothing."""
        off = {"de_mean_to_zero": False, "de_std_to_one": False, "clip_by_value": None}
        settings: dict[str, Any] = {name: getattr(theirs, name, value) for name, value in off.items()}
        settings |= {name: bool(setting(theirs, name)) for name in ("multi_agent", "update_stats")}
        return cls(**keys, **settings)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        given = _by_agent(input_observation_space, setting(self, "multi_agent"))
        self._readers = {agent: self._reader(space) for agent, space in given.items()}
        self._spaces = {agent: input_space(reader, {}) for agent, reader in self._readers.items()}
        shown = (
            self._spaces
            if self._flatten
            else {a: _as_floats(input_space(r, {}, False)) for a, r in self._readers.items()}
        )
        return _for_all({agent: spaces.Dict({RAW: given[agent], FEATURES: shown[agent]}) for agent in given})

    def split(self, agent: Any, obs: Any, normalise: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """One observation or a batch, as tensors."""
        reader, space = self._readers[agent], self._spaces[agent]
        features = normalise(features_of(reader, obs, space))
        if not self._flatten:
            flat = [features.flatten(-len(space.shape))]
            features = _dealt_out(flat, own_features(reader, obs), input_space(reader, {}, False))
        return {RAW: obs, FEATURES: features}

    def filtered_space(self) -> Any:
        return _for_all(self._spaces)

    def _reader(self, space: Space[Any]) -> Decoder:
        mask_key, keys, hidden = self._keys
        if isinstance(space, spaces.Dict):
            keys = [key for key in keys or space if key not in hidden and (keys or key != mask_key)] or None
        return Decoder(space, spaces.Discrete(1), mask_key=None, feature_keys=keys)

    def __call__(self, *, batch: dict[str, Any], episodes: Any = (), **kwargs: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes):
            obs, agent = episode.get_observations(-1), episode.agent_id
            if not (isinstance(obs, dict) and FEATURES in obs):
                obs = copy_of(obs, self._readers[agent].observation_space)
                split = self.split(agent, obs, functools.partial(self._normalise, agent))
                episode.set_observations(at_indices=-1, new_data=tree.map_structure(np.asarray, split))
                episode.observation_space = self.observation_space
        return batch

    def _normalise(self, agent: Any, features: Tensor) -> Tensor:
        return torch.from_numpy(self.running(agent)(features.numpy(), update=setting(self, "update_stats")))


def _as_floats(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_floats(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_as_floats, space))
    return spaces.Box(-np.inf, np.inf, space.shape) if isinstance(space, spaces.Box) else space


def _dealt_out(rest: list[Tensor], obs: Any, space: Space[Any]) -> Any:
    """Each Box takes its share of the flat features in `rest`. Discrete parts and flags stay as they are."""
    if isinstance(space, spaces.Dict):
        return {key: _dealt_out(rest, obs[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_dealt_out(rest, each, part) for each, part in zip(obs, space, strict=True))
    share, rest[0] = rest[0].tensor_split([spaces.flatdim(space)], -1)
    return share.reshape(share.shape[:-1] + space.shape) if isinstance(space, spaces.Box) else obs


class FeatureStacking(FrameStacking):
    """Stacks each feature of a Dict observation along its last dimension, beside the latest mask."""

    def __init__(self, *, mask_key: str | None = None, **settings: Any) -> None:
        self._unstacked = (mask_key, RAW)
        super().__init__(**settings)
        keep_arguments(self, mask_key=mask_key, **settings)

    @classmethod
    def like(cls, theirs: Any, mask_key: str | None) -> FeatureStacking:
        settings = {name: setting(theirs, name) for name in ("multi_agent", "as_learner_connector")}
        return cls(mask_key=mask_key, num_frames=theirs.num_frames, **settings)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        given = _by_agent(input_observation_space, setting(self, "multi_agent"))
        return _for_all({agent: self._stacked_space(space) for agent, space in given.items()})

    def _stacked_space(self, space: Space[Any]) -> Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(k, v if k in self._unstacked else self._stacked_space(v)) for k, v in space.items()])
        if not isinstance(space, spaces.Box):
            raise ValueError(f"Frames can be stacked only if each feature is a Box, unlike {space}.")
        low, high = (np.concatenate([bound] * self.num_frames, -1) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=space.dtype)  # type: ignore[arg-type]

    def __call__(self, *, batch: dict[str, Any], episodes: Any = (), **kwargs: Any) -> dict[str, Any]:
        back, learning = self.num_frames - 1, setting(self, "as_learner_connector")
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=not learning):
            if learning:
                steps = [slice(start, start + len(episode)) for start in range(self.num_frames)]
                whole = episode.get_observations(slice(-back, len(episode)), neg_index_as_lookback=True, fill=0.0)
                frames = [tree.map_structure(operator.itemgetter(step), whole) for step in steps]
                self.add_n_batch_items(batch, Columns.OBS, self._stack(frames), len(episode), episode)
            else:
                frames = episode.get_observations(slice(-self.num_frames, None), fill=0.0)
                self.add_batch_item(batch, Columns.OBS, self._stack(frames), episode)
        return batch

    def _stack(self, frames: list[Any]) -> Any:
        if not isinstance(frames[-1], dict):
            return np.concatenate(frames, -1).astype(np.asarray(frames[-1]).dtype)
        last = frames[-1].items()
        return {k: v if k in self._unstacked else self._stack([frame[k] for frame in frames]) for k, v in last}


class LiftMask(ConnectorV2):
    """PrevActionsPrevRewards puts the whole observation under a key. This brings a masked one back to the top."""

    def __init__(self, *, mask_key: str, multi_agent: bool) -> None:
        self._mask_key, self._several = mask_key, multi_agent
        super().__init__()
        keep_arguments(self, mask_key=mask_key, multi_agent=multi_agent)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        given = _by_agent(input_observation_space, self._several)
        return _for_all({agent: self._lift(space, spaces.Dict) for agent, space in given.items()})

    def __call__(self, *, batch: dict[str, Any], episodes: Any = (), **kwargs: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(at_indices=-1, new_data=self._lift(episode.get_observations(-1), dict))
            episode.observation_space = self.observation_space
        return batch

    def _lift(self, obs: Any, kind: Any) -> Any:
        key = PrevActionsPrevRewards.ORIG_OBS_KEY
        if kind is spaces.Dict and is_split(obs[key]) and self._mask_key in getattr(obs[key][RAW], "spaces", ()):
            raise ValueError("PrevActionsPrevRewards would hide the mask here. Put it before MeanStdFilter.")
        if not isinstance(obs[key], kind) or self._mask_key not in (inner := dict(obs[key].items())):
            return obs
        return kind({**inner, **{name: part for name, part in obs.items() if name != key}})
