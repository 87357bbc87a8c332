"""What both API stacks do to their batches: copying observations in, and making padding harmless."""

from __future__ import annotations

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


def features_of(decoder: Decoder, obs: Any, space: Space[Any]) -> Tensor:
    features = decoder.features(obs)
    return features if space.shape == decoder.feature_space.shape else features.flatten(-3)


class Padding:
    """One row of final logits, and an action that they allow.

    RLlib pads with zeros, which need not be either. Its losses multiply a padded row by 0, so it must be finite.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.logits = decoder.head.padding_logits(torch.zeros(())).cpu()
        with torch.random.fork_rng(devices=[]):
            self.action = decoder.distribution(self.logits).sample()

    def fill_logits(self, logits: Tensor, live: Tensor) -> Tensor:
        return _fill(logits, self.logits, live)

    def fill_actions(self, actions: Any, live: Tensor) -> Any:
        return tree.map_structure(lambda values, row: _fill(values, row, live), actions, self.action, check_types=False)


def _fill(values: Tensor, row: Tensor, live: Tensor) -> Tensor:
    return torch.where(live.view(*live.shape, *[1] * (values.dim() - live.dim())), values, row.to(values))
