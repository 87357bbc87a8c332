"""The spaces in which `ForceActions` holds its masks, and putting a head's mask into one of them.

A forced mask may need more room than the environment's own. For example, one flag per bit cannot force a bit on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist_gym._mask_forms import (
    FLAGS_KEY,
    default_flag_space,
    flag_box,
    is_mask_of_limits,
    limit_box,
    upper_bounds,
)
from actiondist_gym._spaces import is_continuous, leaves_of, nest_like, parts_of, split_into_leaves, with_bounds
from actiondist_gym._types import EnvMask


def completed_space(own_space: Space[Any] | None, action_space: Space[Any]) -> Space[Any]:
    """The environment's own space of masks, with a default for each part of the action that has none."""
    if own_space is None:
        return default_mask_space(action_space)
    actions = parts_of(action_space)
    own_parts = parts_of(own_space)
    if actions is None or not own_parts:
        return own_space
    parts = {key: completed_space(own_parts.get(key), action) for key, action in actions.items()}
    return _nested_space(parts, is_dict=isinstance(action_space, spaces.Dict))


def default_mask_space(action_space: Space[Any]) -> Space[Any]:
    """A space of masks that can force any action: flags where it is discrete, and limits where it is continuous."""
    actions = parts_of(action_space)
    if actions is not None:
        parts = {key: default_mask_space(action) for key, action in actions.items()}
        return _nested_space(parts, is_dict=isinstance(action_space, spaces.Dict))
    action_space = with_bounds(action_space)
    if not isinstance(action_space, spaces.Box) or not is_continuous(action_space):
        return default_flag_space(action_space)
    if not action_space.is_bounded():
        raise ValueError(
            f"ForceActions forces a continuous action by its limits, so give {action_space} finite bounds."
        )
    return spaces.Dict(low=action_space, high=action_space)


def free_mask(own_space: Space[Any] | None, action_space: Space[Any]) -> EnvMask:
    """A mask that forbids nothing. It is None, but a dict where the environment's is one of limits.

    That is because a discrete head forces by flags if it is given none, and by limits if it is given those.
    """
    actions = parts_of(action_space)
    own_parts = parts_of(own_space) or {}
    if actions is not None:
        masks = {key: free_mask(own_parts.get(key), action) for key, action in actions.items()}
        return {key: mask for key, mask in masks.items() if mask is not None} or None
    if not is_mask_of_limits(own_space) or is_continuous(action_space):
        return None
    return {key: upper_bounds(part) for key, part in own_parts.items() if key == FLAGS_KEY}


def space_for_forced(mask: EnvMask, own_space: Space[Any] | None, action_space: Space[Any]) -> Space[Any]:
    """The space for masks like this one from `Head.force`. It is the environment's own wherever they fit in that."""
    if isinstance(mask, Tensor):
        return _array_space(mask, own_space, action_space)

    is_dict = isinstance(mask, Mapping)
    actions = parts_of(action_space) or {}
    own_parts = parts_of(own_space) or {}
    # What the environment gives and `force` did not, such as a limit that it leaves alone, keeps its space.
    parts = dict(own_parts)
    became_limits = is_dict and not actions and not isinstance(own_space, spaces.Dict)
    if became_limits and own_space is not None:  # the environment gives only the flags
        own_parts = {FLAGS_KEY: own_space}
        parts = {}

    if not is_dict:
        mask = dict(enumerate(mask))
    for key, part in mask.items():
        parts[key] = space_for_forced(part, own_parts.get(key), actions.get(key, action_space))
    return _nested_space(parts, is_dict)


def _array_space(mask: Tensor, own_space: Space[Any] | None, action_space: Space[Any]) -> Space[Any]:
    if own_space is not None and _size(own_space) == mask.numel():
        # Flags may be laid out in any shape, but a limit that is one number is not one with an entry per axis.
        can_reshape = not is_continuous(action_space)
        if can_reshape or own_space.shape == mask.shape:
            return own_space
    is_limit = mask.dtype != torch.bool
    action_space = with_bounds(action_space)
    if is_limit and isinstance(action_space, spaces.Box):
        return action_space
    if is_limit:  # a number, which a framework must not encode as it would a discrete observation
        return limit_box(action_space.shape or (), action_space)
    with contextlib.suppress(ValueError):  # the action may have no default
        default = default_mask_space(action_space)
        if _size(default) == mask.numel():
            return default
    return flag_box(mask.shape)


def to_env_mask(mask: EnvMask, space: Space[Any]) -> EnvMask:
    """A head's mask as NumPy arrays in `space`. Flat flags are dealt out in order to the arrays of a nested space."""
    if not isinstance(mask, Tensor):
        parts = parts_of(space) or {}
        return nest_like(space, {key: to_env_mask(mask[key], part) for key, part in parts.items()})
    return split_into_leaves(mask.numpy().ravel(), space)


def _nested_space(parts: dict[Any, Space[Any]], is_dict: bool) -> Space[Any]:
    if is_dict:
        return spaces.Dict(list(parts.items()))  # a list keeps its order
    return spaces.Tuple(parts[position] for position in sorted(parts))


def _size(space: Space[Any]) -> int:
    """The number of entries in all of a space's arrays."""
    return sum(math.prod(leaf.shape or ()) for leaf in leaves_of(space).values())
