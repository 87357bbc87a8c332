"""The flat action spaces of `PackActions`. Each knows the space that it stands for, so a policy needs no telling."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from actiondist._stored import StoredByName
from actiondist_gym._spaces import (
    is_continuous,
    leaves_of,
    map_leaves,
    parts_of,
    split_into_leaves,
    starts_and_counts,
    to_env_action,
    with_bounds,
)
from actiondist_gym._types import EnvAction

# Past this, float32 skips whole numbers. A packed Box has that dtype, and frameworks store even integers in it.
MAX_EXACT = 2**24
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class PackedSpace(Space[Any], metaclass=StoredByName):
    """What the two packed spaces share.

    Attributes:
        unpacked: The environment's action space.
    """

    unpacked: Space[Any]
    # The observation's keys that hold the mask, so that a policy can tell if it would miss one.
    _mask_keys: Sequence[str] = ()

    def __eq__(self, other: object) -> bool:
        """Two Dicts with their keys in another order are equal, but they are packed differently."""
        if isinstance(other, PackedSpace):
            return list(leaves_of(self.unpacked).items()) == list(leaves_of(other.unpacked).items())
        return super().__eq__(other)


class PackedBox(PackedSpace, spaces.Box):
    """A float32 Box in which the discrete parts of `unpacked` are whole numbers.

    An infinite bound becomes the largest float32, because Stable-Baselines3 takes only finite ones.
    """

    def __init__(self, unpacked: Space[Any]) -> None:
        low, high = np.clip(_bounds(unpacked), -_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32)
        spaces.Box.__init__(self, low, high)
        self.unpacked = unpacked

    def seed(self, seed: int | None = None) -> Any:
        self.unpacked.seed(seed)
        return super().seed(seed)

    def sample(self, *args: Any, **kwargs: Any) -> EnvAction:
        """A sample of `unpacked`, as a Box's own would have fractions in the discrete parts."""
        return pack(self.unpacked.sample(*args, **kwargs), self)


class PackedMultiDiscrete(PackedSpace, spaces.MultiDiscrete):
    """An axis for each element of `unpacked`, all of whose parts are discrete."""

    def __init__(self, unpacked: Space[Any]) -> None:
        low, high = _bounds(unpacked).astype(np.int64)
        spaces.MultiDiscrete.__init__(self, high - low + 1, start=low)
        self.unpacked = unpacked


def packed_space(space: Space[Any]) -> Space[Any]:
    """The flat space for a nested one, or for a discrete one of several dimensions. Any other is flat enough."""
    if parts_of(space) is None and (isinstance(space, spaces.Box) or len(space.shape or ()) <= 1):
        return space
    if any(is_continuous(leaf) for leaf in leaves_of(space).values()):
        return PackedBox(space)
    return PackedMultiDiscrete(space)


def unpacked_space(space: Space[Any]) -> Space[Any]:
    """The inverse of `packed_space`."""
    if isinstance(space, PackedSpace):
        return space.unpacked
    return space


def with_mask_keys(space: Space[Any], mask_keys: Sequence[str]) -> Space[Any]:
    """A copy of a packed space that notes these keys. Any other space is returned as it is."""
    if not isinstance(space, PackedSpace):
        return space
    noted = copy.copy(space)
    noted._mask_keys = tuple(mask_keys)
    return noted


def check_mask_keys(space: Space[Any], found: Sequence[str]) -> None:
    """Raises if a policy finds only these of the keys in which `PackActions` left the mask."""
    if not isinstance(space, PackedSpace):
        return
    missing = [key for key in space._mask_keys if key not in found]
    if missing:
        raise ValueError(
            f"PackActions left the mask in {missing}, where the policy would not find it. Give the policy the same "
            "mask_key as PackActions, and put any wrapper that flattens or drops keys of the observation underneath "
            "MaskInObservation. To ignore the mask, pass mask_key=None."
        )


def pack(action: EnvAction, space: Space[Any]) -> EnvAction:
    """From one action of `unpacked_space(space)` to one of `space`."""
    if not isinstance(space, PackedSpace):
        return action
    pieces: list[NDArray[Any]] = []

    def collect(values: EnvAction, leaf: Space[Any]) -> None:
        if np.shape(values) != leaf.shape:
            raise ValueError(f"The action's part {values!r} does not have the shape of {leaf}.")
        pieces.append(np.ravel(values))

    map_leaves(collect, action, space.unpacked)
    packed = np.concatenate(pieces, dtype=np.float64)
    _check_discrete_parts(packed, space)
    return packed.astype(space.dtype)


def unpack(action: EnvAction, space: Space[Any]) -> EnvAction:
    """The inverse of `pack`. The parts get their own dtypes, and the continuous ones are clipped to their Box."""
    if not isinstance(space, PackedSpace):
        return action
    packed = np.asarray(action)
    if packed.shape != space.shape:
        raise ValueError(f"A packed action must be one array of shape {space.shape}, not {action!r}.")
    _check_discrete_parts(packed, space)
    return to_env_action(split_into_leaves(packed, space.unpacked), space.unpacked)


def _check_discrete_parts(packed: NDArray[Any], space: PackedSpace) -> None:
    """Rounding would take another action than the one that the policy is credited with."""
    start = 0
    for path, leaf in leaves_of(space.unpacked).items():
        values = packed[start : start + math.prod(leaf.shape or ())]
        start += len(values)
        if is_continuous(leaf):
            continue
        low, high = _bounds_of_leaf(leaf)
        if not ((low <= values) & (values <= high) & (values == np.floor(values))).all():
            raise ValueError(
                f"The packed action has {values.tolist()} for the part {list(path)}, which is not in {leaf}. Use a "
                "policy from policy_for(), configure() or a Decoder, and switch off any rescaling of actions."
            )


def _bounds(space: Space[Any]) -> NDArray[np.float64]:
    """The lowest and the highest value of each element, `(2, elements)`."""
    bounds = []
    for path, leaf in leaves_of(space).items():
        bounds.append(_bounds_of_leaf(leaf))
        if not is_continuous(leaf) and (np.abs(bounds[-1]) > MAX_EXACT).any():
            raise ValueError(
                f"The part {list(path)}, {leaf}, has values beyond {MAX_EXACT:,} in size, which a packed action's "
                "float32 cannot hold exactly. Narrow it, count it from 0, or split it into several axes."
            )
    return np.concatenate(bounds, axis=1)


def _bounds_of_leaf(leaf: Space[Any]) -> NDArray[np.float64]:
    leaf = with_bounds(leaf)
    if isinstance(leaf, spaces.Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    low, counts = starts_and_counts(leaf)
    low = low.ravel().astype(np.float64)
    return np.array([low, low + counts.ravel() - 1])
