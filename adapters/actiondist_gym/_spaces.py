"""Moving between a space's own coordinates and those of a head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist._stored import Stored
from actiondist._tensors import Action, as_tensor, constant

Observation: TypeAlias = Any  # an array or a tensor, or a dict or tuple of them, as its space says

_MAX_VALUES = 2**24  # on one axis of an integer Box


def parts_of(space: Space[Any] | None) -> dict[Any, Space[Any]] | None:
    """The subspaces of a Dict or Tuple, by key or position; None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def map_leaves(function: Callable[[Any, Space[Any]], Any], value: Any, space: Space[Any]) -> Any:
    """Applies `function(leaf, its_space)` throughout a nested value, in the order of the space."""
    if (parts := parts_of(space)) is None:
        return function(value, space)
    results = {key: map_leaves(function, None if value is None else value[key], p) for key, p in parts.items()}
    return results if isinstance(space, spaces.Dict) else tuple(results.values())


def is_continuous(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"


class Grid(Stored):
    """A space of whole numbers seen as a flat row of axes that count from 0."""

    def __init__(self, shape: tuple[int, ...], nvec: tuple[int, ...], start: list[int], dtype: torch.dtype) -> None:
        self.shape, self.nvec, self.start, self.dtype = shape, nvec, start, dtype

    def _arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, space: Space[Any]) -> Grid:
        start: Any
        counts: Any
        if isinstance(space, spaces.Discrete):
            start, counts = space.start, space.n
        elif isinstance(space, spaces.MultiDiscrete):
            start, counts = space.start, space.nvec
        elif isinstance(space, spaces.MultiBinary):
            start, counts = np.zeros(space.shape), np.full(space.shape, 2)
        elif isinstance(space, spaces.Box) and not is_continuous(space):
            start, counts = space.low, space.high.astype(float) - space.low + 1
            if not space.is_bounded() or (counts > _MAX_VALUES).any():
                raise ValueError(f"{space} has too many values to give each a logit. Narrow its bounds.")
        else:
            raise ValueError(
                f"{type(space).__name__} is not supported here. Use Discrete, MultiDiscrete, MultiBinary or "
                "an integer Box."
            )
        wide_unsigned = space.dtype in (np.uint16, np.uint32, np.uint64)  # torch can do little with these
        dtype = torch.int64 if wide_unsigned else getattr(torch, str(space.dtype))
        return cls(np.shape(counts), tuple(map(int, np.ravel(counts))), list(map(int, np.ravel(start))), dtype)

    def ranges(self) -> list[range]:
        return [range(start, start + n) for start, n in zip(self.start, self.nvec, strict=True)]

    @property
    def is_plain(self) -> bool:
        """Whether the core's heads already give actions of this space."""
        return len(self.shape) <= 1 and not any(self.start) and self.dtype == torch.int64

    def to_axes(self, action: Action) -> Tensor:
        """From `(..., *shape)` in the space's coordinates to `(..., axes)`."""
        values = as_tensor(action)
        batch = values.shape[: values.dim() - len(self.shape)]
        if values.shape != (*batch, *self.shape):
            raise ValueError(f"Actions of shape {tuple(values.shape)} do not end in the shape {self.shape}.")
        values = values if values.is_floating_point() else values.long()
        return values.reshape(*batch, len(self.nvec)) - constant(tuple(self.start), values)

    def from_axes(self, axes: Tensor) -> Tensor:
        """The inverse of `to_axes`."""
        values = axes + constant(tuple(self.start), axes)
        return values.reshape((*axes.shape[:-1], *self.shape)).to(self.dtype)


def to_env_action(action: Action, space: Space[Any]) -> Any:
    """Turns a head's action into NumPy values of the space's dtype, with continuous parts clipped to it.

    Keep the unclipped action for `log_prob`. Batch dimensions are kept.

    Examples:
        >>> to_env_action({"power": torch.tensor([3.0])}, spaces.Dict(power=spaces.Box(0, 1)))
        {'power': array([1.], dtype=float32)}
    """
    return map_leaves(_to_env_leaf, action, space)


def _to_env_leaf(action: Action, space: Space[Any]) -> Any:
    array = action.detach().cpu().numpy() if isinstance(action, Tensor) else np.asarray(action)
    if isinstance(space, spaces.Box) and is_continuous(space):
        array = array.clip(space.low, space.high)
    result = np.asarray(array).astype(space.dtype)
    return result[()] if isinstance(space, spaces.Discrete) else result
