"""The part of an observation that a network sees."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist.authoring import as_tensor
from actiondist_gym._spaces import Grid, leaves_of, parts_of
from actiondist_gym._types import Observation

Path = tuple[Hashable, ...]


def feature_keys_of(
    space: Space[Any], mask_keys: Sequence[str], wanted: Sequence[Hashable] | None
) -> list[Hashable] | None:
    """The keys of the features, in the order of the space; None if the observation has no keys.

    By default they are all keys but the mask's. An observation that holds only a mask has that as its feature.
    """
    parts = parts_of(space)
    if wanted is None and parts is None:
        return None
    keys = list(parts or ())
    if wanted is None:
        return [key for key in keys if key not in mask_keys] or keys

    if isinstance(wanted, str):
        wanted = [wanted]
    wanted = list(wanted)
    if not wanted or not set(wanted) <= set(keys):
        raise ValueError(f"feature_keys={wanted} must name some of the observation's keys, {keys}.")
    return [key for key in keys if key in wanted]


class _Leaf(NamedTuple):
    """One array within an observation. It has a grid if it is discrete, and so is encoded one-hot."""

    path: Path
    shape: tuple[int, ...]
    grid: Grid | None

    def pick(self, obs: Observation) -> Tensor:
        for key in self.path:
            obs = obs[key]
        return as_tensor(obs)

    def encode(self, values: Tensor, batch: torch.Size, dtype: torch.dtype) -> Tensor:
        """From `(*batch, *shape)` to floats `(*batch, width)`."""
        has_batch = values.shape[: len(batch)] == batch
        has_size = math.prod(values.shape[len(batch) :]) == math.prod(self.shape)
        if not (has_batch and has_size):
            name = f"obs{list(self.path) or ''}"
            raise ValueError(f"{name} has the shape {tuple(values.shape)}, not {(*batch, *self.shape)}.")
        if self.grid is not None:
            values = _one_hot(values.reshape(batch + self.shape), self.grid)
        return values.to(dtype).unsqueeze(-1).flatten(len(batch))


class Features:
    """Turns observations into a network's input.

    An image alone keeps its shape. Anything else is encoded one-hot where it is discrete, flattened and concatenated.

    Args:
        observation_space: The space of one observation.
        keys: The top-level keys to use, or None for all of the observation.

    Attributes:
        space: The space of one row of the result.
    """

    def __init__(self, observation_space: Space[Any], keys: Sequence[Hashable] | None) -> None:
        leaves = leaves_of(observation_space)
        if keys:
            leaves = {path: leaf for key in keys for path, leaf in leaves.items() if path[0] == key}
        self._leaves = [_leaf(path, space) for path, space in leaves.items()]

        first = self._leaves[0]
        is_one_array = len(leaves) == 1 and first.grid is None
        shape = first.shape
        is_image = is_one_array and len(shape) == 3
        if not is_image:
            shape = (sum(spaces.flatdim(space) for space in leaves.values()),)
        self.space = spaces.Box(-np.inf, np.inf, shape, np.float32)
        self._needs_no_encoding = is_one_array and first.shape == shape

    def __call__(self, obs: Observation, dtype: torch.dtype) -> Tensor:
        """The features `(..., *space.shape)`."""
        first = self._leaves[0]
        values = first.pick(obs)
        if self._needs_no_encoding and values.shape[-len(first.shape) :] == first.shape:
            return values.to(dtype)  # the usual case, and it runs on every step
        batch = values.shape[: values.dim() - len(first.shape)]
        columns = [first.encode(values, batch, dtype)]
        columns += [leaf.encode(leaf.pick(obs), batch, dtype) for leaf in self._leaves[1:]]
        return torch.unflatten(torch.cat(columns, -1), -1, self.space.shape)


def _leaf(path: Path, space: Space[Any]) -> _Leaf:
    if space.shape is None:
        raise ValueError(f"The observation's part {path} is a {type(space).__name__}, which has no fixed shape.")
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return _Leaf(path, space.shape, Grid.of(space))
    return _Leaf(path, space.shape, None)


def _one_hot(values: Tensor, grid: Grid) -> Tensor:
    """From `(..., *grid.shape)` to bools `(..., sum(grid.nvec))`."""
    columns = []
    for axis, size in zip(grid.to_axes(values).unbind(-1), grid.nvec, strict=True):
        # By comparison, because padding holds zeros that may lie outside the space.
        columns.append(axis.unsqueeze(-1) == torch.arange(size, device=axis.device))
    return torch.cat(columns, -1)
