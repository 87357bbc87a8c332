"""Taking one agent's mask from where `MaskInObservation` was told that it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike, NDArray

from actiondist import mask_from_indices
from actiondist_gym._layers import outermost_attribute
from actiondist_gym._mask_forms import fill_free_axes
from actiondist_gym._mask_keys import MASK_KEY, MASK_METHOD
from actiondist_gym._types import EnvMask, Info, Observation

# A key of the info or the name of a method, a function `source(env, obs, info)`, or None for the usual places.
Source = str | Callable[[Any, Observation, Info], EnvMask] | None


def fetch_mask(
    source: Source, env: object, action_space: Space[Any], obs: Observation, info: Info, agent: Hashable | None = None
) -> EnvMask:
    """The mask, or None if the source has none. With several agents, a method gets the id of `agent`."""
    if callable(source):
        return fill_free_axes(source(env, obs, info), action_space)

    key = source or MASK_KEY
    if isinstance(info, Mapping) and key in info:
        mask = info[key]
    else:
        mask = _from_attribute(env, source or MASK_METHOD, agent)
    if mask is None:
        return None

    may_list_actions = "mask" not in key.lower()
    if may_list_actions and isinstance(action_space, spaces.Discrete):
        return _flags_from_either(mask, action_space, key)
    return fill_free_axes(mask, action_space)


def missing_mask_error(env: object, source: Source) -> ValueError:
    if source is not None:
        return ValueError(f"{env} gave no mask through source={source!r}. It must give one on reset and on every step.")
    return ValueError(
        f"{env} gave no mask. Put it in info[{MASK_KEY!r}] on reset and on every step, give the environment an "
        "action_masks() method, or say where the mask is with source=."
    )


def _from_attribute(env: object, name: str, agent: Hashable | None) -> EnvMask:
    attribute = outermost_attribute(env, name)
    if not callable(attribute):
        return attribute
    # A game in turns may know whose turn it is, and take no argument.
    takes_agent = agent is not None and len(inspect.signature(attribute).parameters) > 0
    if takes_agent:
        return attribute(agent)
    return attribute()


def _flags_from_either(given: ArrayLike | Set[int], space: spaces.Discrete[Any], name: str) -> NDArray[Any]:
    """Flags from either flags or a list of legal actions, since a name such as "valid_actions" is used for both."""
    if isinstance(given, Set):
        given = sorted(given)
    values = np.asarray(given)
    n = int(space.n)

    holds_bools_or_floats = values.dtype.kind in "bf" and values.size > 0  # an empty list has a float dtype too
    if holds_bools_or_floats:
        return values
    if n <= 2:
        raise ValueError(
            f"With {n} actions, {name!r} could hold flags or a list of legal actions. Pass a function, such as "
            f"source=lambda env, obs, info: actiondist.mask_from_indices(legal_actions, {n})."
        )
    # More than two distinct actions are never all 0 and 1.
    if values.shape == (n,) and np.isin(values, (0, 1)).all():
        return values
    return mask_from_indices(values.astype(int) - int(space.start), n).numpy()
