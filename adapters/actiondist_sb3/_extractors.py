"""Choosing the features extractor, for an observation that may have become a Dict only to carry its mask."""

from __future__ import annotations

from typing import Any

from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN

_MIN_IMAGE_SIDE = 36  # below which NatureCNN's kernels do not fit


def default_extractor(space: Space[Any]) -> type[BaseFeaturesExtractor]:
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    if is_image_space(space) and not _is_board(space):
        return NatureCNN
    return FlattenExtractor


def build_extractor(
    extractor_class: type[BaseFeaturesExtractor], space: Space[Any], keywords: dict[str, Any]
) -> BaseFeaturesExtractor:
    """`CombinedExtractor` takes a part for an image by its space, and flattens one whose space is flat."""
    if not isinstance(space, spaces.Dict):
        return extractor_class(space, **keywords)
    flat_keys = []
    if extractor_class is FlattenExtractor:  # as in MlpPolicy, but it takes no Dict
        extractor_class = CombinedExtractor
        flat_keys = [key for key, part in space.items() if is_image_space(part)]
    elif extractor_class is CombinedExtractor:
        flat_keys = [key for key, part in space.items() if _is_board(part)]
    parts = dict(space.items()) | {key: spaces.flatten_space(space[key]) for key in flat_keys}
    return extractor_class(spaces.Dict(list(parts.items())), **keywords)


def _is_board(space: Space[Any]) -> bool:
    """Whether it passes for an image, but is too small to be one."""
    if not isinstance(space, spaces.Box) or not is_image_space(space):
        return False
    sides = space.shape[:2]
    if is_image_space_channels_first(space):
        sides = space.shape[1:]
    return min(sides) < _MIN_IMAGE_SIDE
