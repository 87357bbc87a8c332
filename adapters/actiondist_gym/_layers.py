"""Looking through the wrappers of an environment, whichever library they are from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

# Where the wrappers of Gymnasium, PettingZoo, RLlib and Stable-Baselines3 keep what they wrap.
_INNER_NAMES = ("env", "par_env", "aec_env", "venv")


def layers(env: object) -> Iterator[object]:
    """An environment and those that it wraps, from the outside in."""
    while env is not None:
        yield env
        env = _inner_env(env)


def members(env: object) -> dict[Hashable, object]:
    """The environments that make up a vector or multi-agent one, by number or by agent."""
    for layer in layers(env):
        envs = _own_attribute(layer, "envs")
        if isinstance(envs, list):
            return dict(enumerate(envs))
        if isinstance(envs, dict):
            return envs
    return {}


def every_layer(env: object) -> Iterator[object]:
    """The layers of an environment and of its members, as far as they are in this process."""
    yield from layers(env)
    for member in members(env).values():
        yield from every_layer(member)


def outermost_attribute(env: object, name: str) -> Any:
    """The attribute of the outermost layer that has one of this name, or None."""
    for layer in layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    return None


def _inner_env(layer: object) -> object:
    for name in _INNER_NAMES:
        inner = _own_attribute(layer, name)
        if inner is not layer and hasattr(inner, "step"):
            return inner
    return None


def _own_attribute(layer: object, name: str) -> object:
    """Not `getattr`, which many wrappers forward to the next layer."""
    return getattr(layer, "__dict__", {}).get(name)
