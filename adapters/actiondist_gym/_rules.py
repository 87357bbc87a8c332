"""Calling the user's functions of the observation, and checking what they return."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist import Head, LegalIndices
from actiondist._tensors import Mask, as_tensor, can_check
from actiondist.masks._flags import as_flags, map_tensors
from actiondist.masks._forms import MaskForm
from actiondist_gym._force import Force
from actiondist_gym._spaces import Grid, Observation, is_continuous, map_leaves, parts_of

PROBE_ROWS = 3


def call(name: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        result = function(*args)
    except (AttributeError, KeyError, IndexError, TypeError) as error:  # RLlib would swallow some of these
        shapes = map_tensors(lambda value: list(value.shape), args[-1])
        raise ValueError(f"{name} raised {error!r}. It gets a batch of tensors, here shaped {shapes}.") from error
    if result is None:
        raise ValueError(f"{name} returned None. It must return its result.")
    return result


def edit(logits_fn: Callable[..., Any] | None, scores: Tensor, obs: Observation) -> Tensor:
    if logits_fn is None:
        return scores
    edited = call("logits_fn", logits_fn, scores.clone(), obs)
    if not isinstance(edited, Tensor) or edited.shape != scores.shape:
        got = getattr(edited, "shape", edited)
        raise ValueError(f"logits_fn must return scores of the shape it was given, {scores.shape}, not {got}.")
    return edited


def both(given: Mask, computed: Mask, key: str | None) -> Tensor:
    """The flags that are set in the observation's mask and in `mask_fn`'s."""
    if isinstance(computed, LegalIndices) and isinstance(given, Tensor):
        computed = MaskForm("choice", (math.prod(given.shape[1:]),)).read(computed, given.shape[:1], given.device)
        computed = computed.expand(given.shape[0], -1).reshape(given.shape)
    if not isinstance(given, Tensor) or getattr(computed, "shape", None) != given.shape:
        raise ValueError(
            f"Both mask_fn and obs[{key!r}] give a mask, in different shapes. Give them one shape "
            "so that both apply, or pass mask_key=None so that only mask_fn does."
        )
    return as_flags(given) & as_flags(computed, given.device)


def check_within(mask: Tensor, space: Space[Any]) -> None:
    """For a head that may not check its mask. Normalising one takes it out of its space."""
    low, high = (space.low.min(), space.high.max()) if isinstance(space, spaces.Box) else (-np.inf, np.inf)
    low, high = (0, 1) if isinstance(space, spaces.MultiBinary) else (float(low), float(high))
    outside = (mask < low) | (mask > high) if mask.dtype != torch.bool else mask & False
    if mask.is_floating_point() and not is_continuous(space):
        outside = outside | (mask != mask.round())
    if can_check(mask) and outside.any():
        raise ValueError(
            f"The mask holds {mask[outside][0].item()}, which is outside its space, {space}. The usual cause is an "
            "observation filter or normalisation that also changed the mask: exclude the mask from it."
        )


def narrow(force: Force, head: Head, mask: Mask, obs: Observation, params: Tensor, live: Tensor | None) -> Mask:
    where = as_flags(call("Force.when", force.when, obs), params.device, name="result of Force.when")
    if where.shape not in (params.shape[:1], (*params.shape[:1], 1)):
        raise ValueError(
            f"Force.when must return one bool for each of the {len(params)} rows, not the shape "
            f"{tuple(where.shape)}. It gets a batch: write obs[:, 0], not obs[0]."
        )
    action = call("Force.action", force.action, obs) if callable(force.action) else force.action
    return head.force(mask, action, where.reshape(-1) if live is None else where.reshape(-1) & live)


def probe(observation_space: Space[Any]) -> Observation:
    """A small batch of observations, to find faults before the first step. Ones suit a mask too."""

    def rows(_: None, space: Space[Any]) -> Tensor:
        if isinstance(space, spaces.Box):
            row = np.ones(space.shape).clip(space.low, space.high)
        else:
            row = getattr(space, "start", np.ones(space.shape or ()))
        values = torch.as_tensor(np.stack([row] * PROBE_ROWS).astype(space.dtype))
        return values.float() if values.is_floating_point() else values

    return map_leaves(rows, None, observation_space)


def check_rows_of(mask: LegalIndices) -> None:
    if mask.indices.dim() < 2 or len(mask.indices) != PROBE_ROWS:
        raise ValueError(
            f"mask_fn must give LegalIndices a list for each of the {PROBE_ROWS} rows, not the shape "
            f"{tuple(mask.indices.shape)}. For one legal action in each, write indices[:, None]."
        )


def row_space(mask: Mask, actions: Space[Any]) -> Space[Any]:
    """The space of one row of what `mask_fn` gave for the probe. For indices, it is that of their flags."""
    parts = parts_of(actions) or {}
    if isinstance(mask, Mapping):
        given = {key: part for key, part in mask.items() if part is not None}
        return spaces.Dict({key: row_space(part, parts.get(key, actions)) for key, part in given.items()})
    if isinstance(mask, (tuple, list)):
        if isinstance(actions, spaces.MultiDiscrete):
            parts = dict(enumerate(map(spaces.Discrete, actions.nvec.ravel())))
        return spaces.Tuple(row_space(part, parts.get(key, actions)) for key, part in enumerate(mask))
    if isinstance(mask, LegalIndices):
        check_rows_of(mask)
        return spaces.Box(
            0, 1, actions.shape if isinstance(actions, spaces.MultiBinary) else Grid.of(actions).nvec, np.int8
        )
    if callable(mask):
        raise ValueError(
            "mask_fn gave a function as a mask, which only an AutoregressiveHead takes. Pass one as head=."
        )
    shape = as_tensor(mask).shape
    if shape[:1] != (PROBE_ROWS,):
        raise ValueError(f"mask_fn must return a mask for each of the {PROBE_ROWS} rows, not the shape {tuple(shape)}.")
    return spaces.Box(0, 1, tuple(shape[1:]), np.int8)
