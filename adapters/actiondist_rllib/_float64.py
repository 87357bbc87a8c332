"""Rules and limits must see float64 observations as they are, but RLlib rounds every batch to float32.

So each stack carries those values in a dtype that RLlib leaves alone. The network still gets float32.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from actiondist_gym import Decoder
from actiondist_rllib._batches import Observation, has_rules

# The keys that lead to one array of an observation.
Path = tuple[Hashable, ...]


def float64_paths(space: Space[Any]) -> list[Path]:
    leaves = tree.flatten_with_path(get_base_struct_from_space(space))
    return [path for path, leaf in leaves if leaf.dtype == np.float64]


def paths_to_keep(decoder: Decoder) -> list[Path]:
    """The float64 parts that the decoder may read: all of them if it has rules, and else those of its mask."""
    paths = float64_paths(decoder.observation_space)
    if has_rules(decoder):
        return paths
    return [path for path in paths if path and path[0] in decoder.mask_keys]


def part_at(obs: Observation, path: Path) -> Observation:
    for key in path:
        obs = obs[key]
    return obs


def replace_at(obs: Observation, path: Path, values: Observation) -> Observation:
    """A shallow copy of the observation, with `values` at the end of the path."""
    if not path:
        return values
    key: Any = path[0]
    part = replace_at(obs[key], path[1:], values)
    if isinstance(obs, Mapping):
        return {**obs, key: part}
    return (*obs[:key], part, *obs[key + 1 :])


def map_at(function: Callable[[Observation], Observation], obs: Observation, paths: list[Path]) -> Observation:
    for path in paths:
        obs = replace_at(obs, path, function(part_at(obs, path)))
    return obs


def rounded(obs: Observation, paths: list[Path]) -> Observation:
    """The observation as stock RLlib gives it to a network."""
    return map_at(lambda values: torch.as_tensor(values).float(), obs, paths)
