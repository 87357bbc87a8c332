"""Checking a head against a space, by the actions that it gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.distributions import Distribution

from actiondist import CompositeHead, GaussianHead, Head
from actiondist._checks import in_part
from actiondist._tensors import Action
from actiondist.distributions._actions import ranges_of
from actiondist.distributions._composite import Composite
from actiondist.distributions._path import Path
from actiondist.heads._adopted import as_head
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import zero_params
from actiondist.masks._forms import declared_by
from actiondist_gym._grid_head import GridHead
from actiondist_gym._mask_forms import bits_of, example_mask
from actiondist_gym._spaces import Grid, is_continuous, map_leaves, parts_of

_SAMPLES = 256  # of a distribution that does not state its support


def fit(head: Any, action_space: Space[Any], mask_space: Space[Any] | None = None) -> Head:
    """`head`, made to speak the space's coordinates and told the mask's form. Raises if it suits neither."""
    fitted: Head = as_head(head)
    params = zero_params(fitted, 1)
    if params.is_meta:
        return fitted
    with torch.device(params.device):  # whatever the default is
        return _fit(fitted, params, action_space, mask_space)


def _fit(fitted: Head, params: Tensor, action_space: Space[Any], mask_space: Space[Any] | None) -> Head:
    policy = _try_out(fitted, params)
    if parts_of(action_space) is None and not is_continuous(action_space) and not isinstance(fitted, GridHead):
        grid = Grid.of(action_space)
        counts_from_0 = ranges_of(policy) == [range(n) for n in grid.nvec]
        if counts_from_0 and not (grid.is_plain and policy.event_shape == grid.shape):
            fitted = GridHead(fitted, grid, bits_of(action_space, None))
            policy = _try_out(fitted, params)
    _check_actions(policy, action_space, fitted)
    if mask_space is not None:
        _declare(fitted, action_space, mask_space)
        mask = fitted.read_mask(map_leaves(_one_row, None, mask_space), params)
        flat = isinstance(getattr(fitted, "base", fitted), (DiscreteHead, GaussianHead))
        if flat and mask.shape[:-1] != (1,):  # the mask's own dimensions were taken for a batch
            raise ValueError(f"A mask from {mask_space} does not fit {action_space} and {fitted}.")
    return fitted


def _try_out(head: Head, params: Tensor) -> Distribution:
    policy = head.distribution(head.padding_logits(params).unsqueeze(0))
    if not isinstance(policy, Distribution) or policy.batch_shape != (1,):
        raise ValueError(
            f"{head} must give a torch Distribution with one log-probability for each row, but for one row it gives "
            f"{policy!r}. Wrap independent dimensions in torch.distributions.Independent."
        )
    return policy


def _check_actions(policy: Distribution, space: Space[Any], head: Head) -> None:
    parts, ranges = parts_of(space), ranges_of(policy)
    if isinstance(policy, (Composite, Path)) and not policy.event_shape:
        is_tuple = policy._is_tuple if isinstance(policy, Composite) else policy.nesting == "tuple"
        fits = policy.parts.keys() == (parts or {}).keys() and is_tuple == isinstance(space, spaces.Tuple)
        for key, part in (parts or {}).items() if fits else ():
            in_part(key, _check_actions, policy.parts[key], part, head)
    elif ranges is not None and parts is None and not is_continuous(space):
        grid = Grid.of(space)
        fits = policy.event_shape == grid.shape and ranges == grid.ranges()
    else:
        with torch.random.fork_rng(devices=[]):
            fits = _contains(space, policy.sample(torch.Size([1 if head.follows_paths else _SAMPLES])))
    if not fits:
        raise ValueError(f"{head} does not give actions of {space}. head_for(space) builds a head that does.")


def _contains(space: Space[Any], samples: Action) -> bool:
    if (parts := parts_of(space)) is not None:
        kind: type = Mapping if isinstance(space, spaces.Dict) else tuple
        given = dict(enumerate(samples)) if isinstance(samples, tuple) else samples
        nests = isinstance(samples, kind) and given.keys() == parts.keys()
        return nests and all(_contains(part, given[key]) for key, part in parts.items())
    if not isinstance(samples, Tensor) or samples.shape[2:] != space.shape:
        return False
    if is_continuous(space):
        return samples.is_floating_point()  # they are clipped on their way to the environment
    grid = Grid.of(space)
    axes = grid.to_axes(samples).cpu().numpy()
    return bool(((axes >= 0) & (axes < np.array(grid.nvec)) & (axes % 1 == 0)).all())


def _declare(head: Head, action_space: Space[Any], mask_space: Space[Any]) -> None:
    if isinstance(head, (DiscreteHead, GridHead)):
        head._declared_mask = declared_by(example_mask(mask_space))
    if isinstance(head, GridHead):
        head._bits = bits_of(action_space, example_mask(mask_space))
    if isinstance(head, CompositeHead):
        actions, masks = parts_of(action_space) or {}, parts_of(mask_space) or {}
        for key, part in head._parts().items():
            if key in masks and key in actions:
                in_part(key, fit, part, actions[key], masks[key])


def _one_row(_: None, space: Space[Any]) -> Tensor:
    if space.shape is None:
        raise ValueError(f"A mask must be an array, or a Dict or Tuple of arrays, unlike {space}.")
    return torch.ones(1, *space.shape, device="cpu")
