"""The part of an observation that a network sees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist._tensors import as_tensor
from actiondist_gym._spaces import Grid, Observation, parts_of

Path = tuple[Any, ...]


def feature_keys_of(space: Space[Any], mask_key: str | None, wanted: Sequence[Any] | None) -> list[Any] | None:
    """The keys of the features, in the order of the space; None if the observation has no keys."""
    parts = parts_of(space)
    if wanted is None:
        return None if parts is None else [key for key in parts if key != mask_key] or list(parts)
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if not wanted or not set(wanted) <= set(parts or ()):
        raise ValueError(f"feature_keys={wanted} must name some of the observation's keys, {list(parts or ())}.")
    return [key for key in parts or () if key in wanted]


class Features:
    """A lone image as it is; anything else one-hot where discrete, flattened and joined."""

    def __init__(self, observation_space: Space[Any], keys: Sequence[Any] | None) -> None:
        parts = parts_of(observation_space) or {}
        leaves = [leaf for key in keys or () for leaf in _leaves(parts[key], (key,))] or _leaves(observation_space, ())
        self._leaves = [(path, space.shape or (), _grid(space)) for path, space in leaves]
        _, shape, grid = self._leaves[0]
        if len(leaves) > 1 or len(shape) != 3 or grid:
            shape = (sum(spaces.flatdim(space) for _, space in leaves),)
        self.space = spaces.Box(-np.inf, np.inf, shape, np.float32)

    def __call__(self, obs: Observation) -> Tensor:
        columns, batch = [], None
        for path, shape, grid in self._leaves:
            values = as_tensor(functools.reduce(operator.getitem, path, obs))
            if len(self._leaves) == 1 and not grid and values.shape[-len(shape) :] == shape == self.space.shape:
                return values.float()  # the usual case, and it runs on every step
            batch = values.shape[: values.dim() - len(shape)] if batch is None else batch
            if values.shape[: len(batch)] != batch or math.prod(values.shape[len(batch) :]) != math.prod(shape):
                raise ValueError(f"obs{list(path) or ''} has the shape {tuple(values.shape)}, not {(*batch, *shape)}.")
            values = _one_hot(values.reshape(batch + shape), grid) if grid else values
            columns.append(values.float().unsqueeze(-1).flatten(len(batch)))
        return torch.unflatten(torch.cat(columns, -1), -1, self.space.shape)


def _leaves(space: Space[Any], path: Path) -> list[tuple[Path, Space[Any]]]:
    if (parts := parts_of(space)) is not None:
        return [leaf for key, part in parts.items() for leaf in _leaves(part, (*path, key))]
    if space.shape is None:
        raise ValueError(f"The observation's part {path} is a {type(space).__name__}, which has no fixed shape.")
    return [(path, space)]


def _grid(space: Space[Any]) -> Grid | None:
    return Grid.of(space) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else None


def _one_hot(values: Tensor, grid: Grid) -> Tensor:
    # By comparison, because padding holds zeros that may lie outside the space.
    axes = zip(grid.to_axes(values).unbind(-1), grid.nvec, strict=True)
    return torch.cat([axis.unsqueeze(-1) == torch.arange(n, device=axis.device) for axis, n in axes], -1)
