"""The user's connectors, made safe, and then ours."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.utils import force_list

from actiondist_rllib._compat import FrameStacking, setting
from actiondist_rllib._settings import Options

STAGES = ("env_to_module", "module_to_env", "learner")


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Builds the connectors for one of RLlib's three pipelines."""

    stage: str
    theirs: Callable[..., Any] | None
    options: Options

    def __call__(self, *args: Any) -> list[ConnectorV2]:
        from actiondist_rllib import _stored  # which imports this module

        theirs, options = self._build_theirs(args), self.options
        if self.stage == "module_to_env":
            return [*theirs, _stored.ClipContinuous()]
        # The module flattens the features itself, and RLlib's connector would flatten the mask in with them.
        flatteners = [each for each in theirs if type(each).__name__ == "FlattenObservations"]
        hidden = [key for each in flatteners if options.hides_keys for key in setting(each, "keys_to_remove") or ()]
        filters = [each for each in theirs if type(each) is MeanStdFilter] or (flatteners if hidden else [])
        connectors: list[ConnectorV2] = []
        for each in theirs:
            if each in filters and self.stage == "env_to_module":
                if isinstance(options.feature_keys, Mapping):
                    raise ValueError(
                        f"{type(each).__name__} knows no policies. Give all of them the same feature_keys."
                    )
                keys = {"mask_key": options.mask_key, "feature_keys": options.feature_keys, "hidden": hidden}
                connectors.append(_stored.FeatureFilter.like(each, **keys, flatten=options.flatten))
            elif type(each) is FrameStacking:
                connectors.append(_stored.FeatureStacking.like(each, options.mask_key))
            elif each not in flatteners:
                connectors.append(each)
            if isinstance(each, MeanStdFilter) and type(each) is not MeanStdFilter:
                warnings.warn(
                    f"{type(each).__name__} also rescales what the mask and your callables read. Use MeanStdFilter "
                    "itself, which configure() keeps to the features.",
                    stacklevel=2,
                )
            if isinstance(each, PrevActionsPrevRewards) and options.mask_key and options.mask_fn is None:
                connectors.append(_stored.LiftMask(mask_key=options.mask_key, multi_agent=setting(each, "multi_agent")))
        last = (_stored.MarkLive if self.stage == "env_to_module" else _stored.KeepMask)(mask_key=options.mask_key)
        last.first = connectors[0] if connectors else None
        return [*connectors, last]

    def _build_theirs(self, args: tuple[Any, ...]) -> list[ConnectorV2]:
        if self.theirs is None:
            return []
        try:
            inspect.signature(self.theirs).bind(*args)
        except TypeError:
            args = args[:1]  # older code takes only the environment
        return [inner for outer in force_list(self.theirs(*args)) for inner in getattr(outer, "connectors", [outer])]
