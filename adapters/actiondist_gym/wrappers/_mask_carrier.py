"""Taking one agent's mask from where its environment keeps it, and putting it in the observation."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actiondist import mask_from_indices
from actiondist._stored import Stored
from actiondist._tensors import Action, Mask
from actiondist.masks._flags import as_flags
from actiondist.masks._forms import GYMNASIUM_BITS
from actiondist.masks._judge import IllegalAction
from actiondist_gym._judge import Judge, judge_for
from actiondist_gym._mask_forms import fill_free_axes, space_of
from actiondist_gym._mask_keys import MASK_KEY, MASK_METHOD, method_of
from actiondist_gym._spaces import Observation, is_continuous, parts_of

Source = str | Callable[[Any, Observation, dict[str, Any]], Mask] | None


def fetch(source: Source, env: Any, action_space: Space[Any], obs: Observation, info: Any, *agent: Any) -> Mask:
    """The mask, or None. With several agents, a method gets the agent's id."""
    if callable(source):
        return fill_free_axes(source(env, obs, info), action_space)
    if isinstance(info, Mapping) and (source or MASK_KEY) in info:
        mask = info[source or MASK_KEY]
    elif (method := method_of(env, source or MASK_METHOD)) is not None:
        mask = _call(method, agent) if callable(method) else method
    else:
        return None
    if mask is not None and source and isinstance(action_space, spaces.Discrete) and "mask" not in source.lower():
        return _flags_or_indices(mask, action_space, source)
    return fill_free_axes(mask, action_space)


def no_mask(env: Any, source: Source) -> ValueError:
    if source is not None:
        return ValueError(f"{env} gave no mask through source={source!r}. It must give one on reset and on every step.")
    return ValueError(
        f"{env} gave no mask. Put it in info[{MASK_KEY!r}] on reset and on every step, give the environment an "
        "action_masks() method, or say where the mask is with source=."
    )


def _call(method: Callable[..., Mask], agent: tuple[Any, ...]) -> Mask:
    """A game in turns may know whose turn it is."""
    return method(*agent) if agent and inspect.signature(method).parameters else method()


def _flags_or_indices(given: Any, space: spaces.Discrete[Any], name: str) -> Mask:
    """A name such as "valid_actions" is used for both. A list of `n` distinct actions is never all 0 and 1 if n > 2."""
    values, n = np.asarray(sorted(given) if isinstance(given, Set) else given), int(space.n)
    if values.dtype.kind in "bf" and values.size:
        return values
    if n <= 2:
        raise ValueError(
            f"With {n} actions, {name!r} could hold flags or a list of legal actions. Pass a function, such as "
            f"source=lambda env, obs, info: actiondist.mask_from_indices(legal_actions, {n})."
        )
    if values.shape == (n,) and np.isin(values, (0, 1)).all():
        return values
    return mask_from_indices(values.astype(int) - int(space.start), n).numpy()


def infer_space(mask: Mask, actions: Space[Any], from_method: bool) -> Space[Any]:
    """The space of masks like the first one."""
    if isinstance(mask, Mapping) and parts_of(actions) is None and set(mask) <= {"legal", "low", "high", "costs"}:
        dtype = actions.dtype if is_continuous(actions) else np.float32
        limits = {key: spaces.Box(-np.inf, np.inf, np.shape(each) or (1,), dtype) for key, each in mask.items()}  # type: ignore[arg-type]
        return spaces.Dict({**limits, **({"legal": space_of(mask["legal"])} if "legal" in mask else {})})
    space = space_of(mask)
    if parts_of(actions) is not None and isinstance(mask, list):
        return space_of(tuple(mask))
    if isinstance(actions, spaces.MultiDiscrete):
        nvec = actions.nvec.ravel().tolist()
        if isinstance(mask, list) and space.shape == tuple(nvec) == (2, 2):
            raise ValueError(
                "With axes (2, 2), a list of two lists could be per axis or over pairs. Return a tuple for "
                "one mask per axis, or an array for a mask over pairs."
            )
        if from_method and space.shape == tuple(nvec) == (2, 2):
            warnings.warn(
                "With axes (2, 2), the array from action_masks() is read as a flag per pair, but MaskablePPO reads it "
                "as a row per axis. For that, pass source=lambda env, obs, info: tuple(env.unwrapped.action_masks()). "
                "If pairs are meant, pass mask_space=MultiBinary([2, 2]).",
                stacklevel=3,
            )
        # Side by side if that stays unambiguous, since not every framework takes a nested observation.
        if isinstance(space, spaces.Tuple) and (sum(nvec) != math.prod(nvec) or len(nvec) == 1):
            if [len(axis) for axis in _axes(mask)] != nvec:
                raise ValueError(f"The mask {mask} does not have one entry per value of {actions}.")
            return spaces.Box(0, 1, (sum(nvec),), np.int8)
    return space


class MaskCarrier(Stored):
    """Copies masks into observations, and warns once if an action breaks the last of them."""

    _judge: Judge | None

    def __init__(self, inner_space: Space[Any], action_space: Space[Any], mask_space: Space[Any], nest: bool) -> None:
        self.inner_space, self.action_space, self.mask_space = inner_space, action_space, mask_space
        self.nest = nest or not isinstance(inner_space, spaces.Dict)
        self.observation_space = spaces.Dict(self._beside(inner_space, mask_space))
        self.last_mask: Mask = None
        own = inner_space.get(MASK_KEY) if isinstance(inner_space, spaces.Dict) else None
        self.has_own = own is not None and own.shape == mask_space.shape is not None
        if own is not None and not self.has_own:
            warnings.warn(
                f"The observation's own {MASK_KEY!r} has another shape, so only the new one applies.", stacklevel=3
            )
        self.has_warned, self._judge = False, None
        with contextlib.suppress(ValueError):  # a mask that only the user's own head can read
            if _holds_flags(mask_space):
                self._judge = judge_for(action_space, mask_space)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("inner_space", "action_space", "mask_space", "nest")}

    def observe(self, obs: Observation, mask: Mask, done: bool = False) -> dict[str, Any]:
        """A missing mask counts as all zeros."""
        mask = self._conform(mask, self.mask_space, blank=mask is None)
        if self.has_own:  # both apply
            mask = mask * np.asarray(obs[MASK_KEY]).astype(bool)
        self.last_mask = None if done else copy.deepcopy(mask)  # an outer wrapper may edit the observation
        return self._beside(obs, mask)

    def watch(self, action: Action) -> None:
        if self.has_warned or self._judge is None or self.last_mask is None:
            return
        try:
            self._judge.check(self.last_mask, action, allow_empty=True)
        except IllegalAction as error:
            self.has_warned = True
            warnings.warn(
                f"MaskInObservation was handed an action that its last mask forbade: {error} That is harmless in a "
                "random rollout, an environment check or a part that does not apply. Otherwise the policy is not from "
                "configure() or policy_for(); or a wrapper further out flattens, stacks or normalises the observation, "
                "and belongs underneath this one; or one changes the action, and must change the mask to match.",
                stacklevel=3,
            )
        except ValueError:
            self._judge = None

    def _beside(self, obs: Any, mask: Any) -> dict[str, Any]:
        return {**({"observations": obs} if self.nest else obs), MASK_KEY: mask}

    def _conform(self, mask: Any, space: Space[Any], blank: bool) -> Any:
        """A copy of the mask that lies in `space`. A part that is left out is free, unless all is `blank`."""
        if (parts := parts_of(space)) is not None:
            given = dict(enumerate(mask)) if isinstance(mask, (tuple, list)) else mask or {}
            if unknown := [key for key, part in given.items() if part is not None and key not in parts]:
                raise ValueError(
                    f"The mask has a part {unknown[0]!r} that the first mask lacked. Give every part from the first "
                    "reset on, or pass mask_space."
                )
            masks = {key: self._conform(given.get(key), part, blank) for key, part in parts.items()}
            return masks if isinstance(space, spaces.Dict) else tuple(masks.values())
        if mask is None:
            free = space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else getattr(space, "high", 1)
            return np.full(space.shape or (), 0 if blank else free, space.dtype)
        side_by_side = isinstance(mask, (tuple, list)) and len(space.shape or ()) == 1 and np.iterable(mask[0])
        values = np.concatenate(_axes(mask)) if side_by_side else np.asarray(mask)
        values = values.reshape(1) if not values.ndim and space.shape == (1,) else values
        if values.shape != space.shape:
            raise ValueError(f"The mask has shape {values.shape}, but its space is {space}.")
        cast = values.astype(space.dtype)
        if not ((cast.dtype.kind == "f" or (cast == values).all()) and space.contains(cast)):
            if (values == 2).any() and "MultiBinary" in repr(self.action_space):
                raise ValueError(GYMNASIUM_BITS)
            if not _holds_flags(space):
                raise ValueError(f"The mask {values} is not in its space, {space}.")
            try:
                as_flags(values)
            except ValueError as error:
                raise ValueError(f"{error} For a mask of limits, pass its mask_space.") from None
        return cast


def _axes(mask: Any) -> list[Any]:
    return [axis for part in mask for axis in _axes(part)] if np.iterable(mask[0]) else [mask]


def _holds_flags(space: Space[Any]) -> bool:
    if (parts := parts_of(space)) is not None:
        return all(key in ("low", "high", "costs") or _holds_flags(part) for key, part in parts.items())
    return not isinstance(space, spaces.Box) or bool((space.low == 0).all() and (space.high <= 2).all())
