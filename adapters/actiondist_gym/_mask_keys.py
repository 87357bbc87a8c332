"""Finding where an environment keeps its mask."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import Space

from actiondist._stored import StoredByName
from actiondist_gym._layers import every_layer, outermost_attribute
from actiondist_gym._mask_forms import fill_free_axes
from actiondist_gym._spaces import parts_of
from actiondist_gym._spread_masks import gather, mask_space_in, whole_key
from actiondist_gym._types import Env, EnvMask, Info, Observation

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"

# Names that almost surely are a mask's, and further ones that may be.
_LOOKALIKE = re.compile(r"masks?|.*(action|legal|valid|avail).*mask.*|(legal|valid|avail|available)_?actions", re.I)
_WIDER_LOOKALIKE = re.compile(r"(get_)?((legal|valid|avail|available|allowed|possible)_?(actions|moves)|masks?)", re.I)


class OptionalKey(str, metaclass=StoredByName):
    """A key that may be absent from the observation, unlike one that the user named."""

    def __deepcopy__(self, memo: dict[int, object]) -> OptionalKey:
        return self


KEY_IF_PRESENT: str = OptionalKey(MASK_KEY)


def declared_mask(space: Space[Any], mask_key: str | None, *, other_source: bool = False) -> Space[Any] | None:
    """The mask's space within an observation space, or None if it has none.

    Args:
        space: The observation space.
        mask_key: The mask's key, or None to ignore any mask.
        other_source: Whether the policy gets its mask in another way, which may read a key with any name.

    Raises:
        ValueError: If the user named a key that is missing, or if a key that looks like a mask would go unused.
    """
    if mask_key is None:
        return None
    mask_space = mask_space_in(space, mask_key)
    if mask_space is not None:
        return mask_space
    parts = parts_of(space) or {}
    if not isinstance(mask_key, OptionalKey):
        raise ValueError(
            f"mask_key={mask_key!r} is not in the observation, whose keys are {list(parts)}. Name the key that holds "
            "the mask, or wrap the environment in MaskInObservation."
        )
    if not other_source:
        _report_lookalikes(space, mask_key)
    return None


def _report_lookalikes(space: Space[Any], mask_key: str) -> None:
    """A key that almost surely holds a mask is an error. One that may hold a mask gives a warning."""
    paths = list(_key_paths(space))
    for path in paths:
        if _looks_like_mask(str(path[-1])):
            raise ValueError(_ignored_key_message(path, mask_key))
    for path in paths:
        name = str(path[-1])
        # `_may_be_mask` leaves out "legal", because it also judges attributes, where that name is too common.
        if _may_be_mask(name) or name == "legal":
            warnings.warn(_ignored_key_message(path, mask_key), stacklevel=4)


def _ignored_key_message(path: list[Hashable], mask_key: str) -> str:
    if len(path) == 1:
        fix = f"mask_key={path[0]!r} to the policy and to any ForceActions or PackActions"
    else:
        lookup = "".join(f"[{key!r}]" for key in path)
        fix = f"mask_fn=lambda obs: obs{lookup}"
    return (
        f"The observation has no {mask_key!r}, but {path[-1]!r} looks like a mask and would be ignored. "
        f"Pass {fix}. If it is only a feature, pass mask_key=None to the policy."
    )


def _key_paths(space: Space[Any]) -> Iterator[list[Hashable]]:
    """The keys that lead to each part of a space, at any depth. A mask that is spread goes by its whole key."""
    parts = parts_of(space) or {}
    for key, part in parts.items():
        yield [whole_key(str(key))]
        for path in _key_paths(part):
            yield [key, *path]


def find_mask(env: Env, obs: Observation, info: Info, key: str) -> EnvMask:
    """The mask from the observation, the info or `action_masks()`, in that order; else None."""
    if isinstance(obs, Mapping) and key not in obs:
        spread_space = mask_space_in(env.observation_space, key)
        if spread_space is not None:
            return gather(obs, spread_space, key)
    for source in (obs, info):
        if isinstance(source, Mapping) and key in source:
            return fill_free_axes(source[key], env.action_space)
    mask = outermost_attribute(env, MASK_METHOD)
    if callable(mask):
        mask = mask()
    return fill_free_axes(mask, env.action_space)


def report_unseen_mask(env: object, info: object, has_other: bool = False) -> None:
    """Raises or warns if an environment seems to have a mask that is not in its observation.

    A mask in one of the usual places is an error. One under a less usual name gives a warning.

    Args:
        env: Any library's environment, or None.
        info: An info from that environment, or None.
        has_other: Whether the policy gets a mask in another way. Then even the usual places give only a warning.
    """
    info_keys = []
    if isinstance(info, Mapping):
        info_keys = [str(key) for key in info if _may_be_mask(str(key))]
    with contextlib.ExitStack() as stack:
        all_layers = list(_layers_with_twins(env, stack))
        attributes = {name for layer in all_layers for name in _mask_attributes(layer)}
        is_hidden = any(_observes_mask(layer) for layer in all_layers)

    certain = [key for key in info_keys if _looks_like_mask(key)]
    if MASK_METHOD in attributes:
        certain.append(MASK_METHOD)
    suspects = certain + info_keys + sorted(attributes)

    if suspects:
        message = _unseen_message(suspects[0], in_info=suspects[0] in info_keys)
        if certain and not has_other:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    elif is_hidden and not has_other:
        warnings.warn(
            f"The environment's observation has {MASK_KEY!r}, but a wrapper flattens or drops it, so the policy cannot "
            "see it. Remove that wrapper, as the features are flattened anyway, or pass mask_key=None.",
            stacklevel=3,
        )


def _layers_with_twins(env: object, stack: contextlib.ExitStack) -> Iterator[object]:
    """Every layer of `env`. For those in other processes, a twin is built here, which `stack` closes."""
    for layer in every_layer(env):
        yield layer
        if isinstance(layer, gym.vector.AsyncVectorEnv):
            twin = stack.enter_context(layer.env_fns[0]())
            yield from _layers_with_twins(twin, stack)


def _mask_attributes(layer: object) -> list[str]:
    """The public attributes whose names suggest a mask."""
    names = []
    for name in dir(layer):
        if name.startswith("_") or not _may_be_mask(name):
            continue
        could_be_anything = name in ("mask", "masks") and not callable(inspect.getattr_static(layer, name, None))
        if not could_be_anything:
            names.append(name)
    return names


def _observes_mask(layer: object) -> bool:
    if not isinstance(layer, gym.Env):
        return False
    return mask_space_in(getattr(layer, "observation_space", None), MASK_KEY) is not None


def _looks_like_mask(name: str) -> bool:
    return _LOOKALIKE.fullmatch(name) is not None


def _may_be_mask(name: str) -> bool:
    return _looks_like_mask(name) or _WIDER_LOOKALIKE.fullmatch(name) is not None


def _unseen_message(name: str, in_info: bool) -> str:
    if in_info:
        place = f"info[{name!r}]"
        default_source = MASK_KEY
    else:
        place = f"{name}()"
        default_source = MASK_METHOD
    arguments = "env"
    if name != default_source:
        arguments += f", source={name!r}"
    return (
        f"The environment has {place}, which looks like a mask that the policy cannot see. "
        f"Wrap it in actiondist_gym.MaskInObservation({arguments}), or pass mask_key=None to ignore it."
    )
