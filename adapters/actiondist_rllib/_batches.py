"""What both API stacks do to their batches: copying observations in, and making padding harmless."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import flatten_space
from torch import Tensor

from actiondist_gym import Decoder


def copy_of(obs: Any, space: Space[Any]) -> Any:
    """As fresh arrays. Environments reuse theirs, and RLlib would batch a list along the wrong dimension."""
    if isinstance(space, spaces.Dict):
        return {key: copy_of(obs[key], part) for key, part in space.items()}
    return tuple(map(copy_of, obs, space)) if isinstance(space, spaces.Tuple) else np.array(obs)


def has_continuous_part(space: Space[Any]) -> bool:
    return any(isinstance(part, spaces.Box) and np.dtype(part.dtype).kind == "f" for part in flatten_space(space))


def own_features(decoder: Decoder, obs: Any, kind: Any = dict) -> Any:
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


def features_of(decoder: Decoder, obs: Any, space: Space[Any], flatten: bool = True) -> Any:
    if not flatten:
        return own_features(decoder, obs)
    features = decoder.features(obs)
    return features if space.shape == decoder.feature_space.shape else features.flatten(-3)


class Padding:
    """One row of final logits, and an action that they allow.

    RLlib pads with zeros, which need not be either. Its losses multiply a padded row by 0, so it must be finite.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.logits = decoder.head.padding_logits(torch.zeros(())).cpu()
        self.action: Any = decoder.distribution(self.logits).placeholder

    def fill_logits(self, logits: Tensor, live: Tensor) -> Tensor:
        return _fill(logits, self.logits, live)

    def fill_actions(self, actions: Any, live: Tensor) -> Any:
        return tree.map_structure(lambda values, row: _fill(values, row, live), actions, self.action, check_types=False)


def _fill(values: Tensor, row: Tensor, live: Tensor) -> Tensor:
    return torch.where(live.view(*live.shape, *[1] * (values.dim() - live.dim())), values, row.to(values))
