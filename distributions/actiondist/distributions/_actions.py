"""Handling any head's actions, which may nest, with nothing to go by but one example."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._tensors import Action, as_tensor
from actiondist.masks._flags import join, map_tensors, tensors_in


def map_like(function: Callable[[Tensor, Tensor], Tensor], action: Action, example: Action) -> Action:
    """Applies `function(values, the_example's)` to each leaf. Its values end in the example's shape."""
    if isinstance(example, (Mapping, tuple)):
        keys = list(example) if isinstance(example, Mapping) else range(len(example))
        try:
            leaves = [map_like(function, action[key], example[key]) for key in keys]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"The action needs all the parts {list(keys)}.") from None
        return dict(zip(keys, leaves, strict=True)) if isinstance(example, Mapping) else tuple(leaves)
    values = as_tensor(action)
    if values.shape[max(values.dim() - example.dim(), 0) :] != example.shape:
        raise ValueError(f"Actions of shape {tuple(values.shape)} do not end in the shape {tuple(example.shape)}.")
    return function(values, example)


def batch_of(action: Action, example: Action) -> torch.Size:
    pairs = zip(tensors_in(action), tensors_in(example), strict=True)
    return torch.Size(torch.broadcast_shapes(*[values.shape[: values.dim() - one.dim()] for values, one in pairs]))


def where_else_example(rows: Tensor, action: Action, example: Action) -> Action:
    def pick(values: Tensor, one: Tensor) -> Tensor:
        return torch.where(rows.reshape((*rows.shape, *[1] * one.dim())), values.to(rows.device), one.to(rows.device))

    return map_like(pick, action, example)


def size_of(example: Action) -> int:
    return sum([leaf.numel() for leaf in tensors_in(example)])


def flatten(action: Action, example: Action, dtype: torch.dtype) -> Tensor:
    def row(values: Tensor, one: Tensor) -> Tensor:
        return values.reshape((*values.shape[: values.dim() - one.dim()], one.numel())).to(dtype)

    return join(tensors_in(map_like(row, action, example)))


def unflatten(flat: Tensor, example: Action) -> Action:
    """The inverse of `flatten`."""
    pieces = list(torch.split(flat, [leaf.numel() for leaf in tensors_in(example)], -1))

    def leaf(one: Tensor) -> Tensor:
        values = pieces.pop(0).reshape((*flat.shape[:-1], *one.shape))
        return values if one.is_floating_point() else values.to(one.dtype)

    return map_tensors(leaf, example)


def ranges_of(policy: Distribution) -> list[range] | None:
    """The whole numbers that each element of an action may be, if the distribution says."""
    try:
        support: Any = policy.support
    except NotImplementedError:
        return None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if not (hasattr(support, "lower_bound") and hasattr(support, "upper_bound") and support.is_discrete):
        return None
    shape, count = policy.batch_shape + policy.event_shape, math.prod(policy.event_shape)
    low, high = (
        torch.as_tensor(bound, device="cpu").expand(shape).flatten()[:count].tolist()
        for bound in (support.lower_bound, support.upper_bound)
    )
    return [range(int(first), int(last) + 1) for first, last in zip(low, high, strict=True)]
