"""From an action space to a head."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actiondist import (
    BoundedHead,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    Head,
    JointHead,
    MultiCategoricalHead,
    PerEntityHead,
    SimplexHead,
)
from actiondist._errors import in_part
from actiondist.heads._axis_transforms import Transforms, as_transforms, needs_axes
from actiondist.masks._ranges import RANGE_KEYS, limits_each_axis
from actiondist_gym._fit import fit
from actiondist_gym._mask_forms import flag_space_of, form_for
from actiondist_gym._packed_spaces import unpacked_space
from actiondist_gym._spaces import is_continuous, is_simplex, leaves_of, nest_like, parts_of

# A bound of this size or more stands for no bound, as the largest float32 does in many environments.
_UNBOUNDED = 1e30


def head_for(action_space: Space[Any], *, mask_space: Space[Any] | None = None, transforms: Transforms = ()) -> Head:
    """The head for a Discrete, MultiDiscrete, MultiBinary, Box or RLlib's Simplex, or any Dict or Tuple of those.

    Its actions are in the space's own coordinates and shape. A continuous Box gets a Gaussian that
    starts centred on the Box, with half its width as the standard deviation. If its mask is a Dict of `low`
    and `high`, that Gaussian is truncated to them. The Box then needs bounds below 1e30 in size; where it has none,
    those of the mask's space are used. A discrete action's mask may be such a Dict too, with limits on each axis.

    Args:
        action_space: The environment's action space.
        mask_space: The space of the masks. Its shape picks a per-axis or a joint head.
        transforms: Applied to every discrete axis, or a dict from a part's key or an axis's number to
            its own. A joint head is a table, unless the transforms need axes: then it is additive.

    Examples:
        >>> head_for(spaces.MultiDiscrete([3, 4]), mask_space=spaces.MultiBinary([3, 4])).param_size
        12
        >>> head_for(spaces.MultiDiscrete([3, 4]), mask_space=spaces.MultiBinary(7)).param_size
        7
    """
    transforms = as_transforms(transforms)
    unpacked = unpacked_space(action_space)
    if transforms and not _has_discrete_part(unpacked):
        raise ValueError(f"Transforms act on discrete axes, and {unpacked} has none. Use BinActions.")
    head = _unfitted_head(unpacked, mask_space, transforms)
    return fit(head, action_space, mask_space)


def _unfitted_head(space: Space[Any], mask_space: Space[Any] | None, transforms: Transforms) -> Head:
    if parts_of(space) is not None:
        return _composite_head(space, mask_space, transforms)
    if is_simplex(space):
        return _simplex_head(space.shape or ())
    if not isinstance(space, spaces.Box) or not is_continuous(space):
        return _discrete_head(space, mask_space, transforms)
    if isinstance(mask_space, spaces.Dict):
        return _bounded_head(space, mask_space)
    return _gaussian_head(space)


def _has_discrete_part(space: Space[Any]) -> bool:
    return not all(is_continuous(leaf) for leaf in leaves_of(space).values())


def _composite_head(space: Space[Any], mask_space: Space[Any] | None, transforms: Transforms) -> CompositeHead:
    parts = parts_of(space) or {}
    if mask_space is not None and parts_of(mask_space) is None:
        raise ValueError(
            f"The mask must nest as the action does, with the parts {list(parts)}, unlike {mask_space}. If one part's "
            "choice decides what is legal for another, pass an AutoregressiveHead, and nest its table the same way."
        )
    masks = parts_of(mask_space) or {}
    transforms_by_part = _transforms_by_part(transforms, parts)

    def build(key: Hashable) -> Head:
        return head_for(parts[key], mask_space=masks.get(key), transforms=transforms_by_part.get(key, ()))

    heads = {key: in_part(key, build, key) for key in parts}
    # A flag on a continuous part can mean nothing but a switch. A Dict of limits has no shape.
    optional = [key for key, part in parts.items() if is_continuous(part) and key in masks and masks[key].shape]
    return CompositeHead(nest_like(space, heads), optional=optional)


def _transforms_by_part(transforms: Transforms, parts: dict[Any, Space[Any]]) -> Mapping[Any, Transforms]:
    if not isinstance(transforms, Mapping):
        return {key: transforms for key, part in parts.items() if _has_discrete_part(part)}
    for key in transforms:
        if key not in parts:
            raise ValueError(f"transforms names {key!r}, but the parts are {list(parts)}.")
    return transforms


def _simplex_head(shape: tuple[int, ...]) -> Head:
    """The last dimension holds the shares, and any others hold independent simplices."""
    head: Head = SimplexHead(shape[-1])
    for size in reversed(shape[:-1]):
        head = PerEntityHead(head, size)
    return head


def _gaussian_head(box: spaces.Box) -> GaussianHead:
    """On an axis that lacks a bound or has no width, it starts as a standard normal moved into the Box."""
    low = box.low.astype(float)
    high = box.high.astype(float)
    has_width = (np.abs(low) < _UNBOUNDED) & (np.abs(high) < _UNBOUNDED) & (low < high)
    bottom = np.where(has_width, low, -1.0)
    top = np.where(has_width, high, 1.0)
    center = np.clip((bottom + top) / 2, low, high)
    scale = (top - bottom) / 2
    return GaussianHead(box.shape, center=np.asarray(center), scale=np.asarray(scale))


def _bounded_head(box: spaces.Box, mask_space: spaces.Dict) -> BoundedHead:
    """The network's output is in units of half the head's box, so that box must have a meaningful size."""
    if not mask_space.spaces.keys() <= set(RANGE_KEYS):
        raise ValueError(
            f"A mask with the keys {list(mask_space)} needs a head that reads them. The default for a Box takes only "
            "'low' and 'high'. For shares that add up to a total, pass a SimplexHead."
        )
    low = box.low.astype(float)
    high = box.high.astype(float)
    low_space = mask_space.spaces.get("low")
    high_space = mask_space.spaces.get("high")
    if isinstance(low_space, spaces.Box) and low_space.shape in (box.shape, ()):
        low = np.where(np.abs(low) < _UNBOUNDED, low, low_space.low)
    if isinstance(high_space, spaces.Box) and high_space.shape in (box.shape, ()):
        high = np.where(np.abs(high) < _UNBOUNDED, high, high_space.high)
    if not (np.abs([low, high]) < _UNBOUNDED).all():
        raise ValueError(
            f"An action with moving limits needs finite bounds, below {_UNBOUNDED:g} in size, because they set the "
            f"scale of the policy. {box} has larger or infinite ones. Give the Box, or the spaces of the mask's 'low' "
            "and 'high', the widest limits that any state allows, or pass a BoundedHead with those as the head."
        )
    return BoundedHead(low, high)


def _discrete_head(space: Space[Any], mask_space: Space[Any] | None, transforms: Transforms) -> Head:
    form = form_for(space, flag_space_of(mask_space))
    if isinstance(mask_space, spaces.Dict):
        shapes = {key: part.shape for key, part in mask_space.items()}
        if not limits_each_axis(shapes, form):
            raise ValueError(
                f"A mask with the keys {list(mask_space)} needs a head that reads them. For limits on each axis, give "
                f"'low' and 'high' the action's shape, {space.shape}. Pass a SubsetHead or BudgetHead for limits on a "
                "total, a ConstrainedHead for 'start', or an AutoregressiveHead for a mask per part."
            )
    if form.kind == "choice":
        return CategoricalHead(form.sizes[0], transforms=transforms)
    if form.kind == "axes":
        return MultiCategoricalHead(form.sizes, transforms=transforms)
    # A table can express the most, but it has no axes for transforms to act on.
    if needs_axes(transforms):
        return JointHead(form.sizes, factorization="additive", transforms=transforms)
    return JointHead(form.sizes, factorization="table", transforms=transforms)
