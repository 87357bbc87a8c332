"""Choosing a head for a space."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actiondist import BoundedHead, CategoricalHead, CompositeHead, GaussianHead, Head, JointHead, MultiCategoricalHead
from actiondist._checks import in_part
from actiondist.heads._axis_transforms import Transforms, as_transforms, needs_axes
from actiondist_gym._fit import fit
from actiondist_gym._mask_forms import form_for
from actiondist_gym._spaces import is_continuous, parts_of


def head_for(action_space: Space[Any], *, mask_space: Space[Any] | None = None, transforms: Transforms = ()) -> Head:
    """The head for a Discrete, MultiDiscrete, MultiBinary or Box, or any Dict or Tuple of those.

    Its actions are in the space's own coordinates and shape. A continuous Box gets a Gaussian that
    starts centred on the Box, with half its width as the standard deviation. If its mask is a Dict of `low`
    and `high`, that Gaussian is truncated to them.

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
    if transforms and not _has_discrete_part(action_space):
        raise ValueError(f"Transforms act on discrete axes, and {action_space} has none. Use BinActions.")
    if (parts := parts_of(action_space)) is not None:
        head: Head = _composite(action_space, parts, mask_space, transforms)
    elif isinstance(action_space, spaces.Box) and is_continuous(action_space):
        has_limits = isinstance(mask_space, spaces.Dict)
        head = BoundedHead(action_space.low, action_space.high) if has_limits else _gaussian(action_space)
    else:
        head = _discrete(action_space, mask_space, transforms)
    return fit(head, action_space, mask_space)


def _has_discrete_part(space: Space[Any]) -> bool:
    parts = parts_of(space)
    return not is_continuous(space) if parts is None else any(map(_has_discrete_part, parts.values()))


def _composite(
    space: Space[Any], parts: dict[Any, Space[Any]], mask_space: Space[Any] | None, transforms: Any
) -> CompositeHead:
    masks = {} if mask_space is None else parts_of(mask_space)
    if masks is None:
        raise ValueError(
            f"The mask must nest as the action does, with the parts {list(parts)}, unlike {mask_space}. If one part's "
            "choice decides what is legal for another, pass an AutoregressiveHead, and nest its table the same way."
        )
    if not isinstance(transforms, Mapping):
        transforms = {key: transforms for key, part in parts.items() if _has_discrete_part(part)}
    if unknown := [key for key in transforms if key not in parts]:
        raise ValueError(f"transforms names {unknown[0]!r}, but the parts are {list(parts)}.")

    def build(key: Any) -> Head:
        return head_for(parts[key], mask_space=masks.get(key), transforms=transforms.get(key, ()))

    heads = {key: in_part(key, build, key) for key in parts}
    # A flag on a continuous part can mean nothing but a switch.
    optional = [key for key, part in parts.items() if is_continuous(part) and getattr(masks.get(key), "shape", None)]
    return CompositeHead(heads if isinstance(space, spaces.Dict) else tuple(heads.values()), optional=optional)


def _gaussian(box: spaces.Box) -> GaussianHead:
    low, high = box.low.astype(float), box.high.astype(float)
    bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30) & (low < high)  # float32's limit stands for none
    bottom, top = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    center = np.asarray(np.clip((bottom + top) / 2, low, high))
    return GaussianHead(box.shape, center=center, scale=np.asarray((top - bottom) / 2))


def _discrete(space: Space[Any], mask_space: Space[Any] | None, transforms: Any) -> Head:
    if isinstance(mask_space, spaces.Dict):
        raise ValueError(
            f"A mask with the keys {list(mask_space)} needs a head that reads them. Pass a SubsetHead or BudgetHead "
            "for limits, or an AutoregressiveHead for a mask per part."
        )
    form = form_for(space, mask_space)
    if form.kind == "choice":
        return CategoricalHead(form.sizes[0], transforms=transforms)
    if form.kind == "axes":
        return MultiCategoricalHead(form.sizes, transforms=transforms)
    # A table can express the most, but it has no axes for transforms to act on.
    return JointHead(form.sizes, factorization="additive" if needs_axes(transforms) else "table", transforms=transforms)
