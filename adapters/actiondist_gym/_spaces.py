"""Moving between a space's own coordinates and those of a head."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from actiondist._stored import Stored
from actiondist._tensors import constant
from actiondist.authoring import ActionLike, as_tensor
from actiondist_gym._types import EnvAction

_MAX_VALUES = 2**24  # on one axis of an integer Box


def parts_of(space: Space[Any] | None) -> dict[Any, Space[Any]] | None:
    """The subspaces of a Dict or Tuple, by key or position; None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def part_of(space: Space[Any] | None, key: Any) -> Space[Any] | None:
    """The subspace with this key or position, or None if there is none."""
    parts = parts_of(space) or {}
    return parts.get(key)


def nest_like(space: Space[Any], values: Mapping[Any, Any]) -> dict[Any, Any] | tuple[Any, ...]:
    """The values of a space's parts as a dict if it is a Dict, and as a tuple if it is a Tuple."""
    if isinstance(space, spaces.Dict):
        return dict(values)
    return tuple(values.values())


def map_leaves(function: Callable[[Any, Space[Any]], Any], value: Any, space: Space[Any]) -> Any:
    """Applies `function(leaf, its_space)` throughout a nested value, in the order of the space.

    The space decides what is a leaf, so a list or tuple may be one. If `value` is None, so is every leaf.
    """
    parts = parts_of(space)
    if parts is None:
        return function(value, space)
    if value is None:
        value = dict.fromkeys(parts)
    results = {key: map_leaves(function, value[key], part) for key, part in parts.items()}
    return nest_like(space, results)


def leaves_of(space: Space[Any]) -> dict[tuple[Any, ...], Space[Any]]:
    """The spaces within `space` that have no parts, in order, each under the keys that lead to it."""
    parts = parts_of(space)
    if parts is None:
        return {(): space}
    return {(key, *path): leaf for key, part in parts.items() for path, leaf in leaves_of(part).items()}


def split_into_leaves(values: NDArray[Any], space: Space[Any]) -> Any:
    """Cuts a flat array into the arrays of a space, in order. They nest as the space does, and have its dtypes."""
    start = 0

    def take_next(_: None, leaf: Space[Any]) -> NDArray[Any]:
        nonlocal start
        shape = leaf.shape or ()
        piece = values[start : start + math.prod(shape)]
        start += len(piece)
        return piece.reshape(shape).astype(leaf.dtype)

    return map_leaves(take_next, None, space)


def is_continuous(space: Space[Any]) -> bool:
    return is_simplex(space) or (isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f")


def is_simplex(space: Space[Any]) -> bool:
    """Whether it is RLlib's space of shares that add up to 1. That is told without importing Ray."""
    return hasattr(space, "concentration") and not isinstance(space, spaces.Box)


def with_bounds(space: Space[Any]) -> Space[Any]:
    """The Box around a simplex. Any other space is returned as it is."""
    if is_simplex(space):
        return spaces.Box(0, 1, space.shape, space.dtype)  # type: ignore[arg-type]
    return space


class Grid(Stored):
    """A space of whole numbers seen as a flat row of axes that count from 0.

    Attributes:
        shape: The shape of an action.
        nvec: The number of values on each axis, in row-major order.
        start: The lowest value of each axis.
        dtype: The dtype of an action as a tensor.
    """

    _derived = ()

    def __init__(self, shape: tuple[int, ...], nvec: tuple[int, ...], start: list[int], dtype: torch.dtype) -> None:
        self.shape = shape
        self.nvec = nvec
        self.start = start
        self.dtype = dtype

    def _arguments(self) -> dict[str, Any]:
        return {"shape": self.shape, "nvec": self.nvec, "start": self.start, "dtype": self.dtype}

    @classmethod
    def of(cls, space: Space[Any]) -> Grid:
        start, counts = starts_and_counts(space)
        nvec = tuple(int(count) for count in counts.ravel())
        lowest = [int(value) for value in start.ravel()]
        return cls(counts.shape, nvec, lowest, torch_dtype(space))

    def ranges(self) -> list[range]:
        """The values of each axis."""
        return [range(start, start + n) for start, n in zip(self.start, self.nvec, strict=True)]

    @property
    def is_plain(self) -> bool:
        """Whether the core's heads already give actions of this space."""
        return len(self.shape) <= 1 and not any(self.start) and self.dtype == torch.int64

    def to_axes(self, action: ActionLike) -> Tensor:
        """From `(..., *shape)` in the space's coordinates to `(..., axes)`, counting from 0."""
        values = as_tensor(action)
        batch = values.shape[: values.dim() - len(self.shape)]
        if values.shape != (*batch, *self.shape):
            raise ValueError(f"Actions of shape {tuple(values.shape)} do not end in the shape {self.shape}.")
        if not values.is_floating_point():  # a float stays one, so that a fraction can be refused
            values = values.long()
        return values.reshape(*batch, len(self.nvec)) - constant(tuple(self.start), values)

    def from_axes(self, axes: Tensor) -> Tensor:
        """The inverse of `to_axes`."""
        values = axes + constant(tuple(self.start), axes)
        return values.reshape((*axes.shape[:-1], *self.shape)).to(self.dtype)


def starts_and_counts(space: Space[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lowest value and the number of values of each axis, both shaped like an action."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start), np.asarray(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.nvec
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.full(space.shape, 2)
    if isinstance(space, spaces.Box) and not is_continuous(space):
        counts = np.asarray(space.high.astype(float) - space.low + 1)  # in the Box's dtype it could overflow
        if not space.is_bounded() or (counts > _MAX_VALUES).any():
            raise ValueError(f"{space} has too many values to give each a logit. Narrow its bounds.")
        return space.low, counts
    raise ValueError(
        f"{type(space).__name__} is not supported here. Use Discrete, MultiDiscrete, MultiBinary or an integer Box."
    )


def torch_dtype(space: Space[Any]) -> torch.dtype:
    if space.dtype in (np.uint16, np.uint32, np.uint64):  # torch has few operations for these
        return torch.int64
    dtype: torch.dtype = getattr(torch, str(space.dtype))
    return dtype


def to_env_action(action: ActionLike, space: Space[Any]) -> EnvAction:
    """Turns a head's action into NumPy values of the space's dtype, with continuous parts clipped to it.

    Keep the unclipped action for `log_prob`. Batch dimensions are kept.

    Examples:
        >>> to_env_action({"power": torch.tensor([3.0])}, spaces.Dict(power=spaces.Box(0, 1)))
        {'power': array([1.], dtype=float32)}
    """
    return map_leaves(_to_env_leaf, action, space)


def _to_env_leaf(action: EnvAction, space: Space[Any]) -> EnvAction:
    if isinstance(action, Tensor):
        action = action.detach().cpu().numpy()
    if isinstance(space, spaces.Box) and is_continuous(space):
        action = np.clip(action, space.low, space.high)
    array = np.asarray(action).astype(space.dtype)
    if isinstance(space, spaces.Discrete):
        return array[()]  # a NumPy scalar, unless there is a batch
    return array


def clip_to_box(action: Tensor, space: Space[Any]) -> Tensor:
    """The clipping of `to_env_action`, for one array as a tensor. It keeps the dtype and the device."""
    if not isinstance(space, spaces.Box) or not is_continuous(space):
        return action
    low = torch.tensor(space.low).to(action)
    high = torch.tensor(space.high).to(action)
    return action.clamp(low, high)
