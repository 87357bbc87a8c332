"""What the spaces say about the form of a mask."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actiondist._tensors import Mask, brief
from actiondist.masks._forms import Bits, Declared, MaskForm
from actiondist_gym._spaces import Grid


def form_for(action_space: Space[Any], mask_space: Space[Any] | None) -> MaskForm:
    """How to read masks from `mask_space` for a discrete action."""
    grid, bits = Grid.of(action_space), bits_of(action_space, mask_space)
    declared = None if mask_space is None else declared_by(mask_space)
    if not grid.shape:
        return MaskForm("choice", grid.nvec, declared=declared)
    joint = not bits and isinstance(declared, tuple) and _is_joint(grid, declared)
    return MaskForm("tuples" if joint else "axes", grid.nvec, grid.shape, bits, declared)


def declared_by(mask_space: Space[Any]) -> Declared:
    return "per axis" if isinstance(mask_space, spaces.Tuple) else mask_space.shape or None


def bits_of(action_space: Space[Any], mask_space: Space[Any] | None) -> Bits | None:
    if not isinstance(action_space, spaces.MultiBinary):
        return None
    if isinstance(mask_space, spaces.MultiDiscrete):
        return "gymnasium" if (mask_space.nvec == 3).all() else "may_be_set"
    return "gymnasium" if isinstance(mask_space, spaces.Box) and (mask_space.high == 2).all() else "may_be_set"


def _is_joint(grid: Grid, shape: tuple[int, ...]) -> bool:
    nvec = grid.nvec
    if len(nvec) == 1:
        return False
    flat, tuples = (sum(nvec),), (math.prod(nvec),)
    if shape == flat == tuples:
        raise ValueError(
            f"With axes {nvec}, a mask of {flat[0]} entries could be per axis or over tuples. Shape it {nvec} "
            "for tuples or give a Tuple of masks for the axes, or pass a JointHead or MultiCategoricalHead "
            "as the head."
        )
    if shape not in (flat, tuples, nvec, (len(nvec), nvec[0]), (*grid.shape, nvec[0])):
        raise ValueError(
            f"A mask of shape {shape} does not fit the axes {brief(nvec)}. It must be {flat} for a mask per axis. "
            "A mask over tuples is shaped like the axes, or is that grid flattened."
        )
    return shape in (nvec, tuples)


def fill_free_axes(mask: Mask, action_space: Space[Any]) -> Mask:
    """Replaces the None that stands for an axis with no mask."""
    if isinstance(action_space, spaces.MultiDiscrete) and isinstance(mask, (tuple, list)):
        nvec = action_space.nvec
        if nvec.shape == (len(mask),) and any(axis is None for axis in mask):
            return tuple(np.ones(n, np.int8) if axis is None else axis for axis, n in zip(mask, nvec, strict=True))
    return mask


def space_of(mask: Mask) -> Space[Any]:
    """A space for masks laid out like this one. A tuple, or a ragged list, holds one mask per part or axis."""
    if isinstance(mask, Mapping):
        return spaces.Dict({key: space_of(part) for key, part in mask.items() if part is not None})
    if isinstance(mask, (tuple, list)) and any(isinstance(part, Mapping) or np.iterable(part) for part in mask):
        parts = {index: space_of(part) for index, part in enumerate(mask) if part is not None}
        if len(parts) < len(mask):
            return spaces.Dict(parts)  # type: ignore[arg-type]
        if isinstance(mask, tuple) or len({part.shape for part in parts.values()}) > 1 or parts[0].shape is None:
            return spaces.Tuple(parts.values())
    return spaces.Box(0, 1, np.shape(mask), np.int8)
