"""What a model's VecEnv wrappers do to an observation, as torch operations that can be exported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)
from torch import Tensor, nn

from actiondist_sb3._policy import Observation
from actiondist_sb3._vec_mask import FEATURES_KEY, VecMaskInObservation

# These leave the features as they are.
_PASSIVE = (VecMonitor, VecCheckNan, VecVideoRecorder, VecMaskInObservation)


class Normalize(nn.Module):
    """`VecNormalize` for one array. It works in float64 and rounds the result, as that does."""

    def __init__(self, wrapper: VecNormalize, statistics: RunningMeanStd) -> None:
        super().__init__()
        if statistics.count < 1:
            raise ValueError(
                "The model's VecNormalize has seen no observation. Load the one that was saved in training, with "
                "VecNormalize.load(path, venv)."
            )
        self.mean = nn.Buffer(torch.tensor(statistics.mean, dtype=torch.float64))
        self.std = nn.Buffer(torch.tensor(np.sqrt(statistics.var + wrapper.epsilon), dtype=torch.float64))
        self.clip = float(wrapper.clip_obs)

    def forward(self, values: Tensor) -> Tensor:
        standardized = (values.double() - self.mean) / self.std
        return standardized.float().clamp(-self.clip, self.clip)


class ChannelsFirst(nn.Module):
    """`VecTransposeImage` for one array."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


class Preprocessing(nn.Module):
    """The wrappers of `env`, from the outside in, as far as they can be reproduced.

    Args:
        env: The model's VecEnv, or None.
        model_space: The model's observation space.

    Attributes:
        raw_space: The space of this module's input.
    """

    def __init__(self, env: VecEnv | None, model_space: Space[Any]) -> None:
        super().__init__()
        self._is_dict = isinstance(model_space, spaces.Dict)
        raw_spaces = dict(_by_key(model_space))
        steps: dict[str, list[nn.Module]] = {key: [] for key in raw_spaces}
        for wrapper in _reproducible_wrappers(env):
            for key, step in _steps_of(wrapper).items():
                steps[key].insert(0, step)
                raw_spaces[key] = _by_key(wrapper.venv.observation_space)[key]

        self._keys = list(steps)  # a ModuleDict would refuse some
        self.steps = nn.ModuleList([nn.Sequential(*each) for each in steps.values()])
        self.raw_space: Space[Any] = spaces.Dict(list(raw_spaces.items()))
        if not self._is_dict:
            self.raw_space = raw_spaces[FEATURES_KEY]

    def forward(self, obs: Observation) -> Observation:
        if not self._is_dict:
            return self.steps[0](obs)
        return {key: step(obs[key]) for key, step in zip(self._keys, self.steps, strict=True)}


def _by_key(space: Space[Any]) -> dict[str, Space[Any]]:
    """A lone array gets the key that `VecMaskInObservation` would give it."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return {FEATURES_KEY: space}


def _reproducible_wrappers(env: VecEnv | None) -> Iterator[VecEnvWrapper]:
    """The wrappers outside the first that is unknown, or that keeps a history. Its output is the graph's input."""
    while isinstance(env, VecEnvWrapper) and type(env) in (VecNormalize, VecTransposeImage, *_PASSIVE):
        yield env
        env = env.venv

    first_unknown = env
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize) and env.norm_obs:
            raise ValueError(
                f"{type(first_unknown).__name__} cannot be exported, and the observations are normalised in it or "
                "underneath it. Train with Stable-Baselines3's own VecNormalize outside it. If it leaves the "
                "observations alone, load the model with an env that lacks it."
            )
        env = env.venv


def _steps_of(wrapper: VecEnvWrapper) -> dict[str, nn.Module]:
    """What a wrapper does to each key that it changes."""
    if isinstance(wrapper, VecTransposeImage) and not wrapper.skip:
        parts = _by_key(wrapper.venv.observation_space)
        return {key: ChannelsFirst() for key, part in parts.items() if is_image_space(part)}
    if not isinstance(wrapper, VecNormalize) or not wrapper.norm_obs:
        return {}
    if isinstance(wrapper.obs_rms, dict):
        return {key: Normalize(wrapper, wrapper.obs_rms[key]) for key in wrapper.norm_obs_keys or ()}
    return {FEATURES_KEY: Normalize(wrapper, wrapper.obs_rms)}
