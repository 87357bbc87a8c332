"""What both API stacks do to observations: copying them in, and giving a network its features."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import flatten_space

from actiondist_gym import Decoder

# Arrays or tensors, or a dict or tuple of them, as the observation space says.
Observation: TypeAlias = Any


def copy_of(obs: Observation, space: Space[Any]) -> Observation:
    """As fresh arrays. Environments reuse theirs, and RLlib would batch a list along the wrong dimension."""
    if isinstance(space, spaces.Dict):
        return {key: copy_of(obs[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(copy_of, obs, space))
    return np.array(obs)


def has_continuous_part(space: Space[Any]) -> bool:
    return any(isinstance(part, spaces.Box) and np.dtype(part.dtype).kind == "f" for part in flatten_space(space))


def has_rules(owner: Any) -> bool:
    """Whether a decoder, or the options for one, has a function of the observation."""
    return any(rule is not None for rule in (owner.mask_fn, owner.logits_fn, owner.force))


def own_features(decoder: Decoder, obs: Observation, kind: Any = dict) -> Observation:
    """An observation, or its space, with only the keys that the network sees."""
    if not isinstance(decoder.observation_space, spaces.Dict):
        return obs
    return kind([(key, obs[key]) for key in decoder.feature_keys or ()])


@contextlib.contextmanager
def pointing_to_flatten(network: str, decoder: Decoder, flatten: bool) -> Iterator[None]:
    """Around a user's code, which may have been written for the observation as the environment gives it."""
    try:
        yield
    except (TypeError, AttributeError, IndexError) as error:
        if not flatten or decoder.feature_keys is None:
            raise
        raise ValueError(
            f"{network} raised {error!r}. It gets the features {decoder.feature_keys} joined into one array. If it "
            "reads them by their keys, pass configure(config, flatten=False)."
        ) from error


def features_of(
    decoder: Decoder, obs: Observation, space: Space[Any], flatten: bool = True, dtype: torch.dtype = torch.float32
) -> Observation:
    """The input of a network that takes `space`."""
    if not flatten:
        return own_features(decoder, obs)
    features = decoder.features(obs, dtype=dtype)
    if space.shape == decoder.feature_space.shape:
        return features
    return features.flatten(-3)  # an image, for a network without convolutions
