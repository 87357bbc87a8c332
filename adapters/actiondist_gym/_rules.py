"""Calling the user's functions of the observation, and checking what they return."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from actiondist import Head, LegalIndices
from actiondist._nested import by_part, map_tensors, parts_in, tensors_in
from actiondist.authoring import Mask, as_tensor, read_flags
from actiondist.masks._flags import as_flags
from actiondist.masks._parsed import NUMBER_KEYS
from actiondist_gym._force import Force
from actiondist_gym._mask_forms import flag_box
from actiondist_gym._packed_spaces import unpacked_space
from actiondist_gym._rows import Rows
from actiondist_gym._spaces import Grid, map_leaves, parts_of
from actiondist_gym._types import Observation

MaskFn = Callable[[Observation], Mask]
LogitsFn = Callable[[Tensor, Observation], Tensor]
_Result = TypeVar("_Result")

EXAMPLE_ROWS = 3


def check_types(mask_fn: object, logits_fn: object, force: object) -> None:
    for name, function in (("mask_fn", mask_fn), ("logits_fn", logits_fn)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a Callable, not {function!r}.")
    if force is not None and not isinstance(force, Force):
        raise TypeError(f"force must be a Force, not {force!r}.")


def call(name: str, function: Callable[[Observation], _Result], obs: Observation) -> _Result:
    """Calls a user's function of the observation. Errors call it `name`."""
    try:
        result = _in_the_widest_float(name, function, obs)
    except (AttributeError, KeyError, IndexError, TypeError) as error:  # RLlib would swallow some of these
        shapes = map_tensors(lambda value: list(value.shape), obs)
        raise ValueError(f"{name} raised {error!r}. It gets a batch of tensors, here shaped {shapes}.") from error
    if result is None:
        raise ValueError(f"{name} returned None. It must return its result.")
    return result


def _in_the_widest_float(name: str, function: Callable[[Observation], _Result], obs: Observation) -> _Result:
    """A function with float32 weights of its own cannot take float64, and so gets the observation rounded."""
    try:
        return function(obs)
    except RuntimeError:
        if not any([values.dtype == torch.float64 for values in tensors_in(obs)]):
            raise
    result = function(map_tensors(_without_float64, obs))
    warnings.warn(
        f"{name} fails on the observation's float64 values, so it gets them rounded to float32. To choose what is "
        "rounded, call .float() on those parts yourself.",
        stacklevel=1,
    )
    return result


def _without_float64(values: Tensor) -> Tensor:
    if values.dtype == torch.float64:
        return values.float()
    return values


def edit_scores(logits_fn: LogitsFn | None, rows: Rows) -> Rows:
    """The rows with the scores that `logits_fn` gives."""
    if logits_fn is None:
        return rows
    shape = rows.scores.shape
    edited = call("logits_fn", lambda obs: logits_fn(rows.scores.clone(), obs), rows.obs)  # it may edit in place
    if not isinstance(edited, Tensor) or edited.shape != shape:
        found = getattr(edited, "shape", edited)
        raise ValueError(f"logits_fn must return scores of the shape it was given, {shape}, not {found}.")
    if edited.dtype == torch.float64:  # as it is after arithmetic with such an observation
        edited = edited.to(rows.scores.dtype)
    return Rows(edited, rows.obs, rows.live)


def intersect(observed: Mask, computed: Mask, action_space: Space[Any], mask_key: str | None) -> Mask:
    """What both the observation's mask and the one that `mask_fn` computed allow, part by part."""
    if observed is None:
        return computed
    if computed is None:
        return observed
    parts = parts_of(unpacked_space(action_space))
    if parts is not None and parts_in(observed) and parts_in(computed):
        ours = by_part(observed, list(parts), "mask")
        theirs = by_part(computed, list(parts), "mask")
        masks = {key: intersect(ours.get(key), theirs.get(key), part, mask_key) for key, part in parts.items()}
        return {key: mask for key, mask in masks.items() if mask is not None}
    if isinstance(observed, Mapping) or isinstance(computed, Mapping):
        raise ValueError(
            f"Both mask_fn and obs[{mask_key!r}] give a mask for one part, and only flags can be combined, unlike "
            "limits. Have mask_fn return the whole mask, and pass mask_key=None."
        )
    if isinstance(computed, LegalIndices) and isinstance(observed, Tensor):
        width = math.prod(observed.shape[1:])
        computed = read_flags(computed, width, observed.reshape(-1, width)).reshape(observed.shape)
    if not isinstance(observed, Tensor) or getattr(computed, "shape", None) != observed.shape:
        raise ValueError(
            f"Both mask_fn and obs[{mask_key!r}] give a mask, in different shapes. Give them one shape "
            "so that both apply, or pass mask_key=None so that only mask_fn does."
        )
    return as_flags(observed) & as_flags(computed, observed.device)


def apply_force(force: Force | None, head: Head, mask: Mask, rows: Rows) -> Mask:
    """The mask, narrowed to the forced action in the rows where the condition holds."""
    if force is None:
        return mask
    num_rows = rows.scores.shape[0]
    where = as_flags(call("Force.when", force.when, rows.obs), rows.scores.device, name="result of Force.when")
    if where.shape not in ((num_rows,), (num_rows, 1)):
        raise ValueError(
            f"Force.when must return one bool for each of the {num_rows} rows, not the shape "
            f"{tuple(where.shape)}. It gets a batch: write obs[:, 0], not obs[0]."
        )
    action = force.action
    if callable(action):
        action = call("Force.action", action, rows.obs)
    return head.force(mask, action, rows.that_count(where.reshape(-1)))


# Trying the functions before the first step


def example_batch(observation_space: Space[Any]) -> Observation:
    """`EXAMPLE_ROWS` observations. They hold ones where the space allows it, which suits a mask too."""

    def example(_: None, space: Space[Any]) -> Tensor:
        if isinstance(space, spaces.Box):
            row = np.ones(space.shape).clip(space.low, space.high)
        else:
            row = getattr(space, "start", np.ones(space.shape or ()))
        values = torch.as_tensor(np.stack([row] * EXAMPLE_ROWS).astype(space.dtype))
        if values.dtype == torch.float16:
            return values.float()
        return values

    return map_leaves(example, None, observation_space)


def check_has_a_list_per_row(mask: LegalIndices) -> None:
    if mask.indices.dim() < 2 or len(mask.indices) != EXAMPLE_ROWS:
        raise ValueError(
            f"mask_fn must give LegalIndices a list for each of the {EXAMPLE_ROWS} rows, not the shape "
            f"{tuple(mask.indices.shape)}. For one legal action in each, write indices[:, None]."
        )


def space_of_one_row(mask: Mask, action_space: Space[Any]) -> Space[Any]:
    """The space of the masks that `mask_fn` gives, from its result for `example_batch`. Indices count as flags."""
    action_space = unpacked_space(action_space)
    parts = parts_of(action_space) or {}
    if isinstance(mask, Mapping):
        entries: dict[Any, Space[Any]] = {}
        for key, part in mask.items():
            is_limit = key in NUMBER_KEYS and key not in parts
            if is_limit and isinstance(part, (int, float)):  # it fits any shape, and so declares none
                continue
            if is_limit and _is_constant(part):  # which all rows share
                entries[key] = flag_box(np.shape(part))  # type: ignore[arg-type]
            elif part is not None:
                entries[key] = space_of_one_row(part, parts.get(key, action_space))
        return spaces.Dict(entries)
    if isinstance(mask, (tuple, list)):
        if isinstance(action_space, spaces.MultiDiscrete):
            parts = {axis: spaces.Discrete(size) for axis, size in enumerate(action_space.nvec.ravel())}
        return spaces.Tuple(space_of_one_row(part, parts.get(key, action_space)) for key, part in enumerate(mask))
    if isinstance(mask, LegalIndices):
        check_has_a_list_per_row(mask)
        if isinstance(action_space, spaces.MultiBinary):
            return flag_box(action_space.shape)
        return flag_box(Grid.of(action_space).nvec)
    if callable(mask):
        raise ValueError(
            "mask_fn gave a function as a mask, which only an AutoregressiveHead takes. Pass one as head=."
        )
    shape = tuple(as_tensor(mask).shape)
    if shape[:1] != (EXAMPLE_ROWS,):
        raise ValueError(
            f"mask_fn must return a mask for each of the {EXAMPLE_ROWS} rows that it was tried on, not the shape "
            f"{shape}. Give a limit that all rows share as a Python number or list."
        )
    return flag_box(shape[1:])


def _is_constant(value: object) -> bool:
    """Python's own numbers. A tensor without the batch dimension was probably taken from one row by mistake."""
    if isinstance(value, (list, tuple)):
        return all(_is_constant(each) for each in value)
    return isinstance(value, (int, float))
