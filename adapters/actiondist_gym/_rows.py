"""Bringing a batch to one dimension, and finding out which of its rows a head can work on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from actiondist._tensors import as_tensor
from actiondist_gym._spaces import Observation, map_leaves


def as_rows(obs: Observation, observation_space: Space[Any], params: Tensor) -> Observation:
    """The observation as tensors with one batch dimension, beside `params`."""
    batch = params.shape[:-1]

    def flatten(value: Any, space: Space[Any]) -> Tensor:
        values = as_tensor(value, params.device)
        row = values.shape[len(batch) :]
        if values.shape[: len(batch)] != batch or (not row if space.shape else row.numel() != 1):
            raise ValueError(
                f"A part of the observation has the shape {tuple(values.shape)}, which does not fit {space} and "
                f"the network's batch of {tuple(batch)}."
            )
        if not space.shape:  # some frameworks give a Discrete a last dimension
            return values.reshape(-1)
        return values if len(batch) == 1 else values.reshape(-1, *row)

    return map_leaves(flatten, obs, observation_space)


def usable_rows(works: Callable[[Tensor], bool], rows: Tensor) -> Tensor:
    """Those of the flagged rows on which something `works`, found by halving."""
    if not rows.any() or works(rows):
        return rows
    if (count := int(rows.sum())) == 1:
        return torch.zeros_like(rows)
    first = rows & (rows.cumsum(0) <= count // 2)
    return usable_rows(works, first) | usable_rows(works, rows & ~first)
