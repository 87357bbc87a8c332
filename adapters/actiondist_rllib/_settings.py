"""What the user asked of `configure`, and the decoder that follows from it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from actiondist import CategoricalHead, MultiCategoricalHead, Ordinal
from actiondist_gym import Decoder, head_for
from actiondist_rllib._batches import own_features
from actiondist_rllib._compat import has_default_filters
from actiondist_rllib._permanent import permanent

OPTIONS_KEY = "actiondist"  # where a model's config carries the options
NAMES = ("masked_categorical", "masked_multi_categorical", "joint_categorical", "ordinal")
_PER_POLICY = ("head", "mask_fn", "logits_fn", "force", "feature_keys")


@permanent
@dataclasses.dataclass(frozen=True)
class Options:
    """Checkpoints pickle these fields, so none may go, and the default of a new one is what older ones meant."""

    head: Any = None
    name: str | None = None  # a built-in custom_action_dist
    transforms: Any = ()
    mask_key: str | None = None
    mask_fn: Any = None
    logits_fn: Any = None
    force: Any = None
    offline: bool = False
    feature_keys: Any = None
    vtrace: bool = False
    hides_keys: bool = False  # as FlattenObservations(keys_to_remove) asks; it changes the network's width
    flatten: bool = True
    replays: bool = False  # as DQN and SAC do, whose batches hold next observations
    keeps_order: bool = False  # whether a connector sees the output of a filter or a flattener that comes before it

    def policies(self) -> set[str]:
        """The policies that have options of their own."""
        values = [getattr(self, name) for name in _PER_POLICY]
        return {policy for value in values if isinstance(value, Mapping) for policy in value}

    def for_policy(self, policy: str | None) -> Options:
        values = {name: getattr(self, name) for name in _PER_POLICY}
        own: dict[str, Any] = {name: each.get(policy) for name, each in values.items() if isinstance(each, Mapping)}
        return dataclasses.replace(self, **own)

    def decoder(self, observation_space: Space[Any], action_space: Space[Any]) -> Decoder:
        names = (*_PER_POLICY, "mask_key", "transforms")
        options = copy.deepcopy({name: getattr(self, name) for name in names})  # policies must not share weights
        if self.name is not None:
            options |= _named(self.name, action_space, options["transforms"])
        return Decoder(observation_space, action_space, **options)


def is_head(candidate: object) -> bool:
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in ("logits", "distribution"))


def _named(name: str, space: Space[Any], transforms: Any) -> dict[str, Any]:
    """The head or the transforms that a built-in name stands for."""
    if name == "ordinal":
        chain = [transforms] if callable(transforms) else transforms
        inner = [each for step in chain for each in getattr(step, "modules", list)()]
        if isinstance(transforms, Mapping) or any(isinstance(each, Ordinal) for each in inner):
            raise ValueError("'ordinal' already applies Ordinal to every axis. Drop the name, or those transforms.")
        return {"transforms": [*chain, Ordinal()]}
    if (nvec := getattr(head_for(space), "nvec", None)) is None:
        raise ValueError(f"{name!r} needs Discrete, MultiDiscrete or MultiBinary actions, not {space}.")
    if name == "masked_multi_categorical":
        head: Any = MultiCategoricalHead(nvec, transforms=transforms)
    elif len(nvec) == 1:
        head = CategoricalHead(nvec[0], transforms=transforms)
    elif name == "joint_categorical":
        head = head_for(spaces.MultiDiscrete(nvec), mask_space=spaces.MultiBinary(nvec), transforms=transforms)
    else:
        raise ValueError(f"{name!r} is one choice. For {space} use 'masked_multi_categorical' or 'joint_categorical'.")
    return {"head": head, "transforms": ()}


def input_space(decoder: Decoder, model_config: Mapping[str, Any], flatten: bool = True) -> Any:
    """The features as RLlib's encoders take them: flat, unless they are an image that it has filters for."""
    if model_config.get("free_log_std"):
        raise ValueError("A head takes its standard deviations from the network. Set free_log_std=False.")
    if not flatten:
        return own_features(decoder, decoder.observation_space, spaces.Dict)
    shape, convolve = decoder.feature_space.shape, bool(model_config.get("conv_filters"))
    if len(shape) == 3 and (convolve or has_default_filters(shape)):
        return decoder.feature_space
    parts = get_base_struct_from_space(decoder.observation_space)
    features = [parts[key] for key in decoder.feature_keys or ()]
    if convolve and any(len(space.shape) == 3 for space in tree.flatten(features)):
        raise ValueError(
            "conv_filters apply only when an image is the sole feature. Give it a model or RLModule of your "
            "own, or drop conv_filters to have the image flattened."
        )
    return spaces.Box(-np.inf, np.inf, (int(np.prod(shape)),), np.float32)
