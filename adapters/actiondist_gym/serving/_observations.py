"""Reading an observation that a user hands over, with a clear error if it is not the environment's."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from actiondist._nested import parts_in
from actiondist_gym._spaces import nest_like, parts_of
from actiondist_gym._types import Observation


class Batch(NamedTuple):
    """Observations as fresh arrays `(rows, ...)` in their space's dtypes. `is_single` if one came without a batch."""

    obs: Observation
    rows: int
    is_single: bool


def read_batch(obs: Observation, space: Space[Any]) -> Batch:
    """Reads one observation, or a batch that is stacked part by part."""
    batch_shapes: set[tuple[int, ...]] = set()
    arrays = _read(obs, space, "obs", batch_shapes)
    if len(batch_shapes) > 1:
        raise ValueError(f"The parts of the observation have different batch shapes: {sorted(batch_shapes)}.")
    (batch_shape,) = batch_shapes
    if batch_shape == ():
        return Batch(arrays, rows=1, is_single=True)
    return Batch(arrays, rows=batch_shape[0], is_single=False)


def _read(value: Observation, space: Space[Any], name: str, batch_shapes: set[tuple[int, ...]]) -> Observation:
    """Errors call the value `name`. The batch shape of each array is added to `batch_shapes`."""
    parts = parts_of(space)
    if parts is None:
        array, batch_shape = _read_array(value, space, name)
        batch_shapes.add(batch_shape)
        if batch_shape == ():
            return array[None]
        return array
    given = _given_parts(value, list(parts), name)
    arrays = {key: _read(given[key], part, f"{name}[{key!r}]", batch_shapes) for key, part in parts.items()}
    return nest_like(space, arrays)


def _given_parts(value: Observation, keys: list[Hashable], name: str) -> dict[Hashable, Observation]:
    given = parts_in(value)
    if set(given) == set(keys):
        return given
    found = f"is a {type(value).__name__}"
    if isinstance(value, Mapping):
        found = f"has {list(given)}"
    raise ValueError(
        f"{name} must have the parts {keys}, but it {found}. Pass what the training environment gave, with its "
        "wrappers on, and stack a batch part by part."
    )


def _read_array(value: Observation, space: Space[Any], name: str) -> tuple[NDArray[Any], tuple[int, ...]]:
    """A copy in the space's dtype, and its batch shape."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
    values = np.asarray(value)
    shape = space.shape or ()
    batch_shape = values.shape[: values.ndim - len(shape)]
    is_numeric = values.dtype.kind in "biuf"
    has_shape = values.shape == (*batch_shape, *shape) and len(batch_shape) <= 1 and batch_shape != (0,)
    if not (is_numeric and has_shape):
        raise ValueError(
            f"{name} must be numbers shaped {shape}, or a batch of those, not {values.shape} of {values.dtype}."
        )

    with np.errstate(invalid="ignore"):
        cast = values.astype(space.dtype)
    is_outside = _is_outside(values, cast, space)
    if is_outside.any():
        stray = values[is_outside].flat[0]
        raise ValueError(
            f"{name} holds {stray}, which is not in {space}. Pass the observation as the environment gives it, "
            "without normalising it."
        )
    return cast, batch_shape


def _is_outside(values: NDArray[Any], cast: NDArray[Any], space: Space[Any]) -> NDArray[np.bool_]:
    """A Box's bounds are not checked, because many environments exceed their own."""
    if cast.dtype.kind == "f":
        return np.asarray(np.isnan(cast))
    is_outside = np.asarray(cast != values)
    if isinstance(space, spaces.Discrete):
        is_outside |= (cast < space.start) | (cast - space.start >= space.n)
    if isinstance(space, spaces.MultiDiscrete):
        is_outside |= (cast < space.start) | (cast - space.start >= space.nvec)
    return is_outside
