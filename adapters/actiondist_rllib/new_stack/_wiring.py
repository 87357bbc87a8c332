"""How one module's batches reach its network and its decoder."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from torch import Tensor

from actiondist_gym import Decoder
from actiondist_rllib._batches import Observation, features_of, has_continuous_part
from actiondist_rllib._float64 import float64_paths, paths_to_keep, replace_at, rounded
from actiondist_rllib._settings import OPTIONS_KEY, Options, input_space

Batch = dict[str, Any]

# Columns of a batch.
FULL_OBS = "full_obs"  # where the inner module finds the whole observation
LIVE = "is_live"  # an env runner also acts on final observations, and marks them. Anyone else's rows are all live.
_UNROUNDED_OBS = "actiondist_unrounded_obs"  # what the decoder reads, if the observation has float64 parts
# Beside each column of observations, the bits of its float64 parts as int64.
FLOAT64_BITS = {Columns.OBS: "actiondist_obs_bits", Columns.NEXT_OBS: "actiondist_next_obs_bits"}

# The keys of an observation that has its features worked out beside it.
RAW = "actiondist_raw"
FEATURES = "actiondist_normalised"


def is_split(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and FEATURES in space.spaces


class Wiring:
    """Splits each batch into what the network sees and what the decoder reads.

    Attributes:
        input_space: The network's.
        kept_paths: The parts of a batch's observations that need a column of `FLOAT64_BITS`.
        passes: The number of batches so far.
    """

    def __init__(self, observation_space: Any, action_space: Space[Any], model_config: dict[str, Any]) -> None:
        if OPTIONS_KEY not in model_config:
            raise ValueError("The model_config was replaced after configure(), which loses the mask. Call it last.")
        self.options: Options = model_config[OPTIONS_KEY]
        self.is_split = is_split(observation_space)
        raw_space = observation_space
        if self.is_split:
            raw_space = observation_space[RAW]
        self.decoder: Decoder = self.options.decoder(raw_space, action_space)
        self.padding = self.decoder.padding
        self.passes = 0
        _warn_of_unused_clip(model_config, action_space)

        self.input_space = input_space(self.decoder, model_config, self.options.flatten)
        self._float64_paths = float64_paths(raw_space)
        self.kept_paths = paths_to_keep(self.decoder)
        if self.is_split:
            self.kept_paths = [(RAW, *path) for path in self.kept_paths]
            given = observation_space[FEATURES]
            # A connector may have hidden keys, or stacked frames.
            if not self.options.flatten or spaces.flatdim(given) != spaces.flatdim(self.input_space):
                self.input_space = given

    def inner(self, batch: Batch) -> Batch:
        """A shallow copy with the features as the observation. Other threads may be reading the batch."""
        self.passes += 1
        if FULL_OBS in batch:
            return batch
        obs: Observation = self.unrounded(batch)[Columns.OBS]
        if not isinstance(obs, Tensor):
            obs = tree.map_structure(torch.as_tensor, obs)

        raw = obs
        if self.is_split:
            raw = obs[RAW]
        inner = {**batch, FULL_OBS: raw}
        if self._float64_paths:
            inner[FULL_OBS] = rounded(raw, self._float64_paths)
            inner[_UNROUNDED_OBS] = raw

        if not self.is_split:
            inner[Columns.OBS] = features_of(self.decoder, inner[FULL_OBS], self.input_space, self.options.flatten)
            return inner
        if not self.options.flatten:
            inner[Columns.OBS] = obs[FEATURES]
            return inner
        inner[Columns.OBS] = _shaped(obs[FEATURES].float(), self.input_space.shape)
        return _Unfiltered(inner)

    def unrounded(self, batch: Batch) -> Batch:
        """The batch, or a shallow copy in which the observations have their float64 values back."""
        for column, bits_column in FLOAT64_BITS.items():
            if bits_column not in batch:
                continue
            obs = batch[column]
            for index, path in enumerate(self.kept_paths):
                bits = torch.as_tensor(batch[bits_column][str(index)])
                obs = replace_at(obs, path, bits.view(torch.float64))
            batch = {**batch, column: obs}
        return batch


def whole_observation(inner: Batch) -> Observation:
    """What the decoder reads, from a batch that `Wiring.inner` gave."""
    return inner.get(_UNROUNDED_OBS, inner.get(FULL_OBS))


def _shaped(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    if features.shape[-len(shape) :] == shape:
        return features
    return features.unflatten(-1, shape)


class _Unfiltered(dict[str, Any]):
    """A batch that warns a module which goes round the filter."""

    def __getitem__(self, key: str) -> Any:
        if key == FULL_OBS:
            warnings.warn(
                f"batch[{FULL_OBS!r}] is the raw observation: MeanStdFilter changes only batch['obs']. To get that "
                "by its keys and normalised, pass configure(config, flatten=False).",
                stacklevel=2,
            )
        return super().__getitem__(key)


def _warn_of_unused_clip(model_config: dict[str, Any], action_space: Space[Any]) -> None:
    default = DefaultModelConfig.log_std_clip_param
    clip = model_config.get("log_std_clip_param", default)
    if clip != default and has_continuous_part(action_space):
        warnings.warn(
            f"log_std_clip_param={clip} has no effect, because the head makes the standard deviations. Clamp their "
            "scores with logits_fn: under GaussianHead and BoundedHead they are the second half.",
            stacklevel=2,
        )
