"""Finding where an environment keeps its mask."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import Space

from actiondist._stored import StoredByName
from actiondist._tensors import Mask
from actiondist_gym._mask_forms import fill_free_axes
from actiondist_gym._spaces import Observation, parts_of

MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
_LOOKALIKE = re.compile(r"masks?|.*(action|legal|valid|avail).*mask.*|(legal|valid|avail|available)_?actions", re.I)
_WIDER_LOOKALIKE = re.compile(r"(get_)?((legal|valid|avail|available|allowed|possible)_?(actions|moves)|masks?)", re.I)


class OptionalKey(str, metaclass=StoredByName):
    """A key that may be absent from the observation, unlike one that the user named."""

    def __deepcopy__(self, memo: dict[int, Any]) -> OptionalKey:
        return self


KEY_IF_PRESENT: str = OptionalKey(MASK_KEY)


def declared_mask(space: Space[Any], mask_key: str | None, *, other_source: bool = False) -> Space[Any] | None:
    """The mask's space within an observation space, or None. Raises if a mask would go unused."""
    if mask_key is None:
        return None
    keys = list(parts_of(space) or ())
    if mask_key in keys:
        return (parts_of(space) or {})[mask_key]
    if not isinstance(mask_key, OptionalKey):
        raise ValueError(
            f"mask_key={mask_key!r} is not in the observation, whose keys are {keys}. Name the key that holds "
            "the mask, or wrap the environment in MaskInObservation."
        )
    if not other_source and (path := next(_lookalikes(space), None)):
        lookup = "".join(f"[{key!r}]" for key in path)
        fix = f"mask_key={path[0]!r}" if len(path) == 1 else f"mask_fn=lambda obs: obs{lookup}"
        raise ValueError(
            f"The observation has no {mask_key!r}, but {path[-1]!r} looks like a mask and would be ignored. "
            f"Pass {fix}, or mask_key=None if it is only a feature."
        )
    return None


def looks_like_mask(key: Any) -> bool:
    return _LOOKALIKE.fullmatch(str(key)) is not None


def _lookalikes(space: Space[Any]) -> Iterator[list[Any]]:
    for key, part in (parts_of(space) or {}).items():
        if looks_like_mask(key):
            yield [key]
        yield from ([key, *path] for path in _lookalikes(part))


def find_mask(env: gym.Env[Any, Any], obs: Observation, info: Mapping[str, Any], key: str) -> Mask:
    """The mask from the observation, the info or `action_masks()`, in that order; else None."""
    for source in (obs, info):
        if isinstance(source, Mapping) and key in source:
            return fill_free_axes(source[key], env.action_space)
    method = method_of(env, MASK_METHOD)
    return fill_free_axes(method() if callable(method) else method, env.action_space)


def layers(env: Any) -> Iterator[Any]:
    """An environment and those that it wraps, whichever library's wrappers they are."""
    while env is not None:
        yield env
        inner = [getattr(env, "__dict__", {}).get(name) for name in ("env", "par_env", "aec_env", "venv")]
        env = next((each for each in inner if each is not env and hasattr(each, "step")), None)


def members(env: Any) -> dict[Any, Any]:
    """The environments that make up a vector or multi-agent one, by number or by agent."""
    for layer in layers(env):
        if isinstance(several := getattr(layer, "__dict__", {}).get("envs"), (list, dict)):
            return dict(enumerate(several)) if isinstance(several, list) else several
    return {}


def method_of(env: Any, name: str) -> Any:
    """The outermost attribute of this name, or None."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def report_unseen_mask(env: Any, info: Any, has_other: bool = False) -> None:
    """Refuses the usual places for a mask. Of others it warns, as it does if the policy `has_other` masks."""
    keys = [str(key) for key in info if _may_be_mask(str(key))] if isinstance(info, Mapping) else []
    names, hidden = set[str](), False
    with contextlib.ExitStack() as stack:
        for layer in _every_layer(env, stack):
            names |= {name for name in dir(layer) if not name.startswith("_") and _is_source(layer, name)}
            hidden |= isinstance(layer, gym.Env) and MASK_KEY in (
                parts_of(getattr(layer, "observation_space", None)) or ()
            )
    certain = [key for key in keys if looks_like_mask(key)] + [MASK_METHOD] * (MASK_METHOD in names)
    if certain and not has_other:
        raise ValueError(_unseen(certain[0], certain[0] in keys))
    if likely := certain + keys + sorted(names):
        warnings.warn(_unseen(likely[0], likely[0] in keys), stacklevel=3)
    elif hidden and not has_other:
        warnings.warn(
            f"The environment's observation has {MASK_KEY!r}, but a wrapper flattens or drops it, so the policy cannot "
            "see it. Remove that wrapper, as the features are flattened anyway, or pass mask_key=None.",
            stacklevel=3,
        )


def _every_layer(env: Any, stack: contextlib.ExitStack) -> Iterator[Any]:
    for layer in layers(env):
        yield layer
        if isinstance(layer, gym.vector.AsyncVectorEnv):  # whose environments are in other processes
            yield from _every_layer(stack.enter_context(layer.env_fns[0]()), stack)
    for member in members(env).values():
        yield from _every_layer(member, stack)


def _is_source(layer: Any, name: str) -> bool:
    """An attribute called just "mask" could be anything."""
    return _may_be_mask(name) and (name not in ("mask", "masks") or callable(inspect.getattr_static(layer, name, None)))


def _may_be_mask(name: str) -> bool:
    return looks_like_mask(name) or _WIDER_LOOKALIKE.fullmatch(name) is not None


def _unseen(name: str, in_info: bool) -> str:
    source = "" if name == (MASK_KEY if in_info else MASK_METHOD) else f", source={name!r}"
    place = f"info[{name!r}]" if in_info else f"{name}()"
    return (
        f"The environment has {place}, which looks like a mask that the policy cannot see. "
        f"Wrap it in actiondist_gym.MaskInObservation(env{source}), or pass mask_key=None to ignore it."
    )
