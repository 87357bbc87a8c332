"""What the spaces say about the form of a mask, and the space of a mask that comes without one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from actiondist.authoring import Mask, as_tensor
from actiondist.masks._forms import Bits, MaskForm, declared_by, form_for_grid, is_ambiguous
from actiondist.masks._parsed import NUMBER_KEYS
from actiondist_gym._spaces import Grid, is_continuous, map_leaves, parts_of
from actiondist_gym._types import EnvMask

_CPU = torch.device("cpu")

# The keys of a mask of limits. They mean something only in the mask of an action that has no parts.
FLAGS_KEY = "legal"
STARTS_KEY = "start"  # a dict of indices


def holds_numbers(key: object, space: Space[Any]) -> bool:
    """Whether this entry of a mask has numbers and no flags: a limit, a dict of limits, or the indices of starts."""
    if not isinstance(space, spaces.Dict):
        return key in NUMBER_KEYS
    return key == STARTS_KEY or space.spaces.keys() <= NUMBER_KEYS


def is_mask_of_limits(mask_space: Space[Any] | None) -> bool:
    """Whether it is a Dict of numbers and perhaps `legal`, and not one with a mask for each part or axis."""
    if not isinstance(mask_space, spaces.Dict) or not mask_space.spaces:
        return False
    return all(key == FLAGS_KEY or holds_numbers(key, part) for key, part in mask_space.items())


def example_mask(mask_space: Space[Any]) -> Mask:
    """One row that holds the upper bounds of a mask's space, as `Head.declare_mask` takes it.

    It is a CPU tensor with no batch dimension, or nested dicts and tuples of those.
    """
    example: Mask = map_leaves(lambda _, leaf: as_tensor(upper_bounds(leaf), _CPU), None, mask_space)
    return example


def upper_bounds(space: Space[Any]) -> NDArray[Any]:
    """The highest value of each entry in the space of one array."""
    if space.shape is None:
        raise ValueError(f"A mask must be an array, or a Dict or Tuple of arrays, unlike {space}.")
    if isinstance(space, spaces.Box):
        return space.high
    if isinstance(space, spaces.MultiDiscrete):
        return np.asarray(space.start + space.nvec - 1)
    if isinstance(space, spaces.Discrete):
        return np.asarray(int(space.start) + int(space.n) - 1, space.dtype)
    return np.ones(space.shape, space.dtype)


def form_for(action_space: Space[Any], mask_space: Space[Any] | None) -> MaskForm:
    """How to read flags from `mask_space` for a discrete action."""
    grid = Grid.of(action_space)
    example: Mask = None
    if mask_space is not None:
        example = example_mask(mask_space)
    return form_for_grid(grid.nvec, grid.shape, bits_of(action_space, example), declared_by(example))


def bits_of(action_space: Space[Any], example: Mask) -> Bits | None:
    """As `bits_declared_by`, or None if the action is not a MultiBinary."""
    if not isinstance(action_space, spaces.MultiBinary):
        return None
    return bits_declared_by(example)


def bits_declared_by(example: Mask) -> Bits:
    """How to read a MultiBinary's mask with one entry per bit.

    Args:
        example: The result of `example_mask`, or None. A mask that may hold a 2 is in Gymnasium's form.
    """
    if isinstance(example, Mapping):
        example = example.get(FLAGS_KEY)
    if isinstance(example, Tensor) and (example == 2).all():
        return "gymnasium"
    return "may_be_set"


def flag_space_of(mask_space: Space[Any] | None) -> Space[Any] | None:
    """The space of the flags in the mask of an action that has no parts. A mask of limits may have none."""
    if isinstance(mask_space, spaces.Dict):
        return mask_space.spaces.get(FLAGS_KEY)
    return mask_space


def flag_box(shape: Sequence[int]) -> spaces.Box:
    return spaces.Box(0, 1, tuple(shape), np.int8)


def default_flag_space(action_space: Space[Any]) -> spaces.Box:
    """The space of flags for a discrete action: the axes side by side, or over tuples if that would be ambiguous."""
    nvec = Grid.of(action_space).nvec
    side_by_side = (sum(nvec),)
    is_bits = isinstance(action_space, spaces.MultiBinary)  # which have no masks over tuples
    if is_ambiguous(nvec, side_by_side) and not is_bits:
        return flag_box(nvec)
    return flag_box(side_by_side)


def fill_free_axes(mask: EnvMask, action_space: Space[Any]) -> EnvMask:
    """Replaces each None that stands for an axis with no mask by ones."""
    if not isinstance(action_space, spaces.MultiDiscrete) or not isinstance(mask, (tuple, list)):
        return mask
    has_mask_per_axis = action_space.nvec.shape == (len(mask),)
    if not has_mask_per_axis or all(axis is not None for axis in mask):
        return mask
    axes = list(mask)
    for axis, size in enumerate(action_space.nvec):
        if axes[axis] is None:
            axes[axis] = np.ones(size, np.int8)
    return tuple(axes)


def list_axes(mask: EnvMask) -> list[EnvMask]:
    """The mask of each axis in row-major order, from sequences that nest as a MultiDiscrete's `nvec` does."""
    is_one_axis = not np.iterable(mask[0])
    if is_one_axis:
        return [mask]
    return [axis for part in mask for axis in list_axes(part)]


def space_of(mask: EnvMask) -> Space[Any]:
    """A space for flags laid out like this mask. A tuple, or a ragged list, holds one mask per part or axis."""
    if isinstance(mask, Mapping):
        return spaces.Dict({key: space_of(part) for key, part in mask.items() if part is not None})
    is_nested = isinstance(mask, (tuple, list)) and any(np.iterable(part) for part in mask)
    if not is_nested:
        return flag_box(np.shape(mask))

    parts: dict[Any, Space[Any]] = {index: space_of(part) for index, part in enumerate(mask) if part is not None}
    if len(parts) < len(mask):  # a Tuple cannot leave a position out
        return spaces.Dict(parts)
    shapes = {part.shape for part in parts.values()}
    is_array = isinstance(mask, list) and len(shapes) == 1 and None not in shapes
    if is_array:
        return flag_box(np.shape(mask))
    return spaces.Tuple(parts.values())


def infer_space(mask: EnvMask, action_space: Space[Any], from_method: bool) -> Space[Any]:
    """The space in which an observation will hold masks like this first one.

    Args:
        mask: The mask after a reset.
        action_space: The environment's action space.
        from_method: Whether the mask came from `action_masks()`, and so may have been written for MaskablePPO.
    """
    if isinstance(action_space, spaces.MultiDiscrete) and not isinstance(mask, Mapping):
        return _multi_discrete_space(mask, action_space, from_method)
    if parts_of(action_space) is not None and isinstance(mask, list):
        mask = tuple(mask)
    return _space_with_limits(mask, action_space)


def _space_with_limits(mask: EnvMask, action_space: Space[Any]) -> Space[Any]:
    """As `space_of`, but with room for any number wherever the mask holds limits or costs."""
    mask_space = space_of(mask)
    parts = parts_of(mask_space)
    if parts is None:
        return mask_space
    actions = parts_of(action_space)
    if actions is not None:
        for key in parts.keys() & actions.keys():
            parts[key] = _space_with_limits(mask[key], actions[key])
    elif is_mask_of_limits(mask_space):
        for key in parts.keys() - {FLAGS_KEY}:
            parts[key] = _space_of_numbers(mask[key], action_space)
    if isinstance(mask_space, spaces.Dict):
        return spaces.Dict(parts)
    return spaces.Tuple(parts.values())


def _space_of_numbers(numbers: EnvMask, action_space: Space[Any]) -> Space[Any]:
    if not isinstance(numbers, Mapping):
        return limit_box(np.shape(numbers), action_space)
    given = {key: part for key, part in numbers.items() if part is not None}
    return spaces.Dict({key: _space_of_numbers(part, action_space) for key, part in given.items()})


def limit_box(shape: tuple[int, ...], action_space: Space[Any]) -> spaces.Box:
    dtype: Any = np.float32
    if is_continuous(action_space):
        dtype = action_space.dtype
    return spaces.Box(-np.inf, np.inf, shape or (1,), dtype)


def _multi_discrete_space(mask: EnvMask, action_space: spaces.MultiDiscrete, from_method: bool) -> Space[Any]:
    nvec = Grid.of(action_space).nvec
    space = space_of(mask)
    if isinstance(space, spaces.Tuple):
        # Side by side if that stays unambiguous, since not every framework takes a nested observation.
        side_by_side = (sum(nvec),)
        if is_ambiguous(nvec, side_by_side):
            return space
        if tuple(len(axis) for axis in list_axes(mask)) != nvec:
            raise ValueError(f"The mask {mask} does not have one entry per value of {action_space}.")
        return flag_box(side_by_side)

    could_be_stacked_axes = space.shape == nvec and is_ambiguous(nvec, nvec)
    if could_be_stacked_axes and isinstance(mask, list):
        raise ValueError(
            f"With axes {nvec}, a list of two lists could be per axis or over pairs. Return a tuple for "
            "one mask per axis, or an array for a mask over pairs."
        )
    if could_be_stacked_axes and from_method:
        warnings.warn(
            f"With axes {nvec}, the array from action_masks() is read as a flag per pair, but MaskablePPO reads it "
            "as a row per axis. For that, pass source=lambda env, obs, info: tuple(env.unwrapped.action_masks()). "
            f"If pairs are meant, pass mask_space=MultiBinary({list(nvec)}).",
            stacklevel=4,
        )
    return space
