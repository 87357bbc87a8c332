"""Putting one agent's mask in its observation."""

from __future__ import annotations

import contextlib
import copy
import warnings
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from actiondist._stored import Stored
from actiondist.masks._flags import as_flags
from actiondist.masks._forms import GYMNASIUM_BITS
from actiondist.masks._judge import IllegalAction
from actiondist_gym._judge import Judge, judge_for
from actiondist_gym._mask_forms import STARTS_KEY, holds_numbers, is_mask_of_limits, list_axes, upper_bounds
from actiondist_gym._mask_keys import MASK_KEY
from actiondist_gym._packed_spaces import unpacked_space
from actiondist_gym._spaces import leaves_of, nest_like, part_of, parts_of
from actiondist_gym._types import EnvAction, EnvMask, Observation


class MaskCarrier(Stored):
    """Copies masks into observations, and warns once if an action breaks the last of them.

    Args:
        inner_space: The environment's observation space.
        action_space: The environment's action space.
        mask_space: The space in which the observation holds the masks.
        nest: Whether a Dict observation goes under "observations" too, as any other does.

    Attributes:
        observation_space: The space of what `observe` returns.
        last_mask: The mask that the next action must obey, or None.
        has_own: Whether the environment's observation has a mask of the same shape, which then applies as well.
    """

    _derived = ("_judge",)

    def __init__(self, inner_space: Space[Any], action_space: Space[Any], mask_space: Space[Any], nest: bool) -> None:
        self.inner_space = inner_space
        self.action_space = action_space
        self.mask_space = mask_space
        self.nest = nest or not isinstance(inner_space, spaces.Dict)
        self.observation_space = spaces.Dict(self._with_mask(inner_space, mask_space))
        self.last_mask: EnvMask = None
        self.has_warned = False

        own_space = part_of(inner_space, MASK_KEY)
        is_array = mask_space.shape is not None
        self.has_own = own_space is not None and is_array and own_space.shape == mask_space.shape
        if own_space is not None and not self.has_own:
            warnings.warn(
                f"The observation's own {MASK_KEY!r} has another shape, so only the new one applies.", stacklevel=3
            )

        self._judge: Judge | None = None
        if _holds_flags(mask_space):
            with contextlib.suppress(ValueError):  # a mask that only the user's own head can read
                self._judge = judge_for(action_space, mask_space)

    def _arguments(self) -> dict[str, Any]:
        return {
            "inner_space": self.inner_space,
            "action_space": self.action_space,
            "mask_space": self.mask_space,
            "nest": self.nest,
        }

    def observe(self, obs: Observation, mask: EnvMask, done: bool = False) -> dict[str, Any]:
        """The observation with the mask in it. A mask of None counts as all zeros."""
        if mask is not None:
            mask = _with_defaults(mask, self.mask_space, unpacked_space(self.action_space))
        mask = self._conform(mask, self.mask_space, is_blank=mask is None)
        if self.has_own:
            mask = mask * np.asarray(obs[MASK_KEY]).astype(bool)
        if done:
            self.last_mask = None
        else:
            self.last_mask = copy.deepcopy(mask)  # an outer wrapper may edit the observation
        return self._with_mask(obs, mask)

    def watch(self, action: EnvAction) -> None:
        """Warns if `last_mask` forbids the action, unless it has warned before."""
        if self.has_warned or self._judge is None or self.last_mask is None:
            return
        try:
            self._judge.check(self.last_mask, action, allow_empty=True)
        except IllegalAction as error:
            self.has_warned = True
            warnings.warn(
                f"MaskInObservation was handed an action that its last mask forbade: {error} That is harmless in a "
                "random rollout, an environment check or a part that does not apply. Otherwise check three things. "
                "The policy must come from configure() or policy_for(). A wrapper that flattens, stacks or normalises "
                "the observation must be underneath this one. A wrapper that changes the action must change the mask "
                "to match.",
                stacklevel=3,
            )
        except ValueError:  # these masks mean something that only the policy's head knows
            self._judge = None

    def _with_mask(self, obs: Observation, mask: EnvMask) -> dict[str, Any]:
        """Joins an observation and a mask, or their spaces."""
        if self.nest:
            return {"observations": obs, MASK_KEY: mask}
        return {**obs, MASK_KEY: mask}

    def _conform(self, mask: EnvMask, space: Space[Any], is_blank: bool) -> EnvMask:
        """A copy of the mask that lies in `space`. A part that is left out is free, or all zeros if `is_blank`."""
        parts = parts_of(space)
        if parts is not None:
            given = _given_parts(mask, parts)
            masks = {key: self._conform(given.get(key), part, is_blank) for key, part in parts.items()}
            return nest_like(space, masks)
        if mask is not None:
            return self._conform_array(mask, space)
        if is_blank:
            return np.zeros(space.shape or (), space.dtype)
        return np.array(upper_bounds(space), space.dtype)

    def _conform_array(self, mask: EnvMask, space: Space[Any]) -> NDArray[Any]:
        values = _as_array(mask, space)
        cast = values.astype(space.dtype)
        is_lossless = cast.dtype.kind == "f" or (cast == values).all()
        if not is_lossless or not space.contains(cast):
            self._check_stray_values(values, space)
        return cast

    def _check_stray_values(self, values: NDArray[Any], space: Space[Any]) -> None:
        """Raises, with the likely cause, for values outside their space. Flags are let through in any space."""
        has_bits = any(isinstance(leaf, spaces.MultiBinary) for leaf in leaves_of(self.action_space).values())
        if has_bits and (values == 2).any():
            raise ValueError(GYMNASIUM_BITS)
        if not _holds_flags(space):
            raise ValueError(f"The mask {values} is not in its space, {space}.")
        try:
            as_flags(values)
        except ValueError as error:
            raise ValueError(f"{error} For a mask of limits, pass its mask_space.") from None


def _given_parts(mask: EnvMask, parts: dict[Any, Space[Any]]) -> dict[Any, EnvMask]:
    """The parts of a nested mask by key or position. Raises if there is no space for one of them."""
    if isinstance(mask, (tuple, list)):
        mask = dict(enumerate(mask))
    given: dict[Any, EnvMask] = mask or {}
    for key, part in given.items():
        if part is not None and key not in parts:
            raise ValueError(
                f"The mask has a part {key!r} that the first mask lacked. Give every part from the first "
                "reset on, or pass mask_space."
            )
    return given


def _with_defaults(mask: EnvMask, space: Space[Any], action_space: Space[Any]) -> EnvMask:
    """Fills in the numbers for which the upper bound would be the wrong default: lower limits, and starts."""
    parts = parts_of(space)
    if parts is None:
        return mask
    actions = parts_of(action_space) or {}
    given = _given_parts(mask, parts)
    filled = {key: _with_defaults(given.get(key), part, actions.get(key, action_space)) for key, part in parts.items()}
    if actions or not is_mask_of_limits(space):
        return filled

    low_space = parts.get("low")
    if isinstance(low_space, spaces.Box) and filled["low"] is None:
        filled["low"] = low_space.low
    index_spaces = parts_of(parts.get(STARTS_KEY)) or {}
    given_starts = given.get(STARTS_KEY) or {}
    for name, index_space in index_spaces.items():
        if given_starts.get(name) is None:
            filled[STARTS_KEY][name] = np.zeros(index_space.shape or (), index_space.dtype)
    return filled


def _as_array(mask: EnvMask, space: Space[Any]) -> NDArray[Any]:
    """The mask in the shape of its space. If that is flat, masks per axis are put side by side."""
    is_flat = len(space.shape or ()) == 1
    if is_flat and isinstance(mask, (tuple, list)) and np.iterable(mask[0]):
        values = np.concatenate(list_axes(mask))
    else:
        values = np.asarray(mask)
    if values.shape == () and space.shape == (1,):
        values = values.reshape(1)
    if values.shape != space.shape:
        raise ValueError(f"The mask has shape {values.shape}, but its space is {space}.")
    return values


def _holds_flags(space: Space[Any]) -> bool:
    """Whether all of a mask's space, but for limits and costs, has the range of flags."""
    parts = parts_of(space)
    if parts is not None:
        return all(_holds_flags(part) for key, part in parts.items() if not holds_numbers(key, part))
    if not isinstance(space, spaces.Box):
        return True
    return bool((space.low == 0).all() and (space.high <= 2).all())
