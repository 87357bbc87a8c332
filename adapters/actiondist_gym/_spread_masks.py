"""A nested mask as top-level keys of the observation, for frameworks that take no nested observations.

Each array's key is its path, joined by "/", so the keys alone say how the mask nests:

    obs["action_mask"]["power"]["high"]     obs["action_mask/power/high"]
    position 0 of a Tuple                   obs["action_mask/[0]"]
    the key 0 of a Dict                     obs["action_mask/{0}"]

Other characters than letters and digits are quoted as in a URL, so a key may hold "/" or a bracket itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from gymnasium import Space, spaces

from actiondist_gym._spaces import nest_like, parts_of
from actiondist_gym._types import EnvMask, Observation

_SEPARATOR = "/"


def keys_of_mask(observation_space: Space[Any] | None, mask_key: str | None) -> list[str]:
    """The top-level keys that hold the mask: `mask_key` itself, those that it is spread over, or none."""
    keys = parts_of(observation_space) or {}
    if mask_key is None:
        return []
    if mask_key in keys:
        return [str(mask_key)]
    return [key for key in keys if isinstance(key, str) and key.startswith(mask_key + _SEPARATOR)]


def whole_key(key: str) -> str:
    """The key of the whole mask, if `key` is that of one of its arrays."""
    return key.partition(_SEPARATOR)[0]


def mask_space_in(observation_space: Space[Any] | None, mask_key: str) -> Space[Any] | None:
    """The space of an observation's mask, nested whether or not that is spread. None if it has no mask."""
    parts = parts_of(observation_space) or {}
    if mask_key in parts:
        return parts[mask_key]
    keys = keys_of_mask(observation_space, mask_key)
    if not keys:
        return None
    return _nested_space({key.removeprefix(mask_key + _SEPARATOR): parts[key] for key in keys})


def spread(mask: EnvMask, mask_space: Space[Any], mask_key: str) -> dict[str, EnvMask]:
    """Each array of a mask, or of its space, under its own key. A mask that is one array keeps `mask_key`."""
    parts = parts_of(mask_space)
    if parts is None:
        return {str(mask_key): mask}
    arrays = {}
    for key, part in parts.items():
        arrays.update(spread(mask[key], part, _child_key(mask_key, mask_space, key)))
    return arrays


def gather(obs: Observation, mask_space: Space[Any], mask_key: str) -> EnvMask:
    """The mask in an observation, or in a batch of them, nested whether or not it is spread."""
    parts = parts_of(mask_space)
    if parts is None or mask_key in obs:
        return obs[mask_key]
    masks = {key: gather(obs, part, _child_key(mask_key, mask_space, key)) for key, part in parts.items()}
    return nest_like(mask_space, masks)


def _child_key(parent_key: str, parent: Space[Any], key: Hashable) -> str:
    if isinstance(parent, spaces.Tuple):
        name = f"[{key}]"
    elif isinstance(key, int):
        name = f"{{{key}}}"
    else:
        name = quote(str(key), safe="")
    return parent_key + _SEPARATOR + name


def _nested_space(leaves: Mapping[str, Space[Any]]) -> Space[Any]:
    """From each array's space by its path, to the space of the whole mask. An array's own path is empty."""
    if "" in leaves:
        return leaves[""]
    children: dict[str, dict[str, Space[Any]]] = {}
    for path, leaf in leaves.items():
        name, _, rest = path.partition(_SEPARATOR)
        children.setdefault(name, {})[rest] = leaf

    parts = {_key_from(name): _nested_space(child) for name, child in children.items()}
    if all(name.startswith("[") for name in children):
        return spaces.Tuple(parts[position] for position in range(len(parts)))
    return spaces.Dict(list(parts.items()))  # a list keeps its order


def _key_from(name: str) -> Any:
    if name.startswith(("[", "{")):
        return int(name[1:-1])
    return unquote(name)
