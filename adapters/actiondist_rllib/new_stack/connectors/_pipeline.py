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

from actiondist_rllib._batches import has_rules
from actiondist_rllib._compat import FrameStacking, setting
from actiondist_rllib._permanent import permanent
from actiondist_rllib._settings import Options
from actiondist_rllib.new_stack.connectors._filter import FeatureFilter, HideRaw, RestoreRaw
from actiondist_rllib.new_stack.connectors._last import ClipContinuous, KeepMask, MarkLive
from actiondist_rllib.new_stack.connectors._snapshot import is_users
from actiondist_rllib.new_stack.connectors._stand_ins import FeatureStacking, FlattenUnlessRead, LiftMask, StateMerger

STAGES = ("env_to_module", "module_to_env", "learner")


@permanent
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Builds the connectors for one of RLlib's three pipelines."""

    stage: str
    theirs: Callable[..., Any] | None
    options: Options

    def __call__(self, *args: Any) -> list[ConnectorV2]:
        theirs = self._build_theirs(args)
        if self.stage == "module_to_env":
            return [*theirs, ClipContinuous()]

        last: KeepMask
        if self.stage == "learner":
            connectors = _for_learner(theirs, self.options)
            last = KeepMask(mask_key=self.options.mask_key)
        else:
            connectors = _with_state_mergers(_for_env_runner(theirs, self.options))
            last = MarkLive(mask_key=self.options.mask_key)
            last.has_flattener = any(map(_is_flattener, theirs))
        last.earlier = connectors
        return [*connectors, last]

    def _build_theirs(self, args: tuple[Any, ...]) -> list[ConnectorV2]:
        if self.theirs is None:
            return []
        try:
            inspect.signature(self.theirs).bind(*args)
        except TypeError:
            args = args[:1]  # older code takes only the environment
        return [inner for outer in force_list(self.theirs(*args)) for inner in getattr(outer, "connectors", [outer])]


def _is_flattener(connector: ConnectorV2) -> bool:
    """The module flattens the features itself, and RLlib's connector would flatten the mask in with them."""
    return type(connector).__name__ == "FlattenObservations"  # its module differs by version


def _for_learner(theirs: list[ConnectorV2], options: Options) -> list[ConnectorV2]:
    return [_with_mask_unstacked(each, options) for each in theirs if not _is_flattener(each)]


def _for_env_runner(theirs: list[ConnectorV2], options: Options) -> list[ConnectorV2]:
    """Replaces each of the user's connectors by ours, or keeps it.

    Our filter keeps the raw observation beside the features. Connectors after it do not expect that, so they run
    between `HideRaw` and `RestoreRaw`. That stretch ends where frames are stacked, or else with the last connector.
    """
    if options.keeps_order:
        _check_frames_are_last(theirs)
    hidden = _hidden_keys(theirs, options)
    filters = _filters_among(theirs, hides_keys=bool(hidden))

    connectors: list[ConnectorV2] = []
    restore_raw: RestoreRaw | None = None  # while the raw observation is hidden
    for position, each in enumerate(theirs):
        later = theirs[position + 1 :]
        if restore_raw is not None and isinstance(each, FrameStacking):
            connectors.append(restore_raw)
            restore_raw = None

        if _is_flattener(each):
            connectors += _flattener_for(each, later, options)
        if each not in filters:
            connectors += _stand_ins_for(each, options, raw_is_hidden=restore_raw is not None)
            continue

        has_followers = options.keeps_order and _may_read_observations(later)
        connectors.append(_feature_filter(each, options, hidden, flatten=options.flatten and not has_followers))
        if has_followers:
            hide_raw, restore_raw = _hide_and_restore(each, options)
            connectors.append(hide_raw)

    if restore_raw is not None:
        connectors.append(restore_raw)
    return connectors


def _filters_among(theirs: list[ConnectorV2], hides_keys: bool) -> list[ConnectorV2]:
    """Those that become a `FeatureFilter`. It also hides keys, so with no filter it takes a flattener's place."""
    filters = [each for each in theirs if type(each) is MeanStdFilter]
    if len(filters) > 1:
        raise ValueError("configure() takes one MeanStdFilter. Keep only the last.")
    if hides_keys and not filters:
        return [each for each in theirs if _is_flattener(each)]
    return filters


def _flattener_for(flattener: ConnectorV2, later: list[ConnectorV2], options: Options) -> list[ConnectorV2]:
    """A FlattenObservations is left out, unless a later connector of the user's may count on its output."""
    has_reader = any(is_users(type(each)) for each in later)
    if not (options.keeps_order and has_reader):
        return []
    is_read = has_rules(options) or options.feature_keys is not None or not options.flatten
    return [FlattenUnlessRead(theirs=flattener, mask_key=options.mask_key, is_read=is_read)]


def _stand_ins_for(connector: ConnectorV2, options: Options, raw_is_hidden: bool) -> list[ConnectorV2]:
    """What runs for a connector that does not become a filter."""
    if _is_flattener(connector):
        return []
    if isinstance(connector, PrevActionsPrevRewards):
        only_mask = options.mask_fn is not None and not raw_is_hidden
        multi_agent = setting(connector, "multi_agent")
        return [connector, LiftMask(mask_key=options.mask_key, multi_agent=multi_agent, only_mask=only_mask)]
    _warn_of_own_filter(connector)
    return [_with_mask_unstacked(connector, options)]


def _hidden_keys(theirs: list[ConnectorV2], options: Options) -> list[str]:
    if not options.hides_keys:
        return []
    return [key for each in theirs if _is_flattener(each) for key in setting(each, "keys_to_remove") or ()]


def _may_read_observations(connectors: list[ConnectorV2]) -> bool:
    """Whether one of them, before any frames are stacked, was written for an observation that is not split."""
    for each in connectors:
        if isinstance(each, FrameStacking):
            return False
        if is_users(type(each)) or isinstance(each, PrevActionsPrevRewards):
            return True
    return False


def _feature_filter(theirs: ConnectorV2, options: Options, hidden: list[str], flatten: bool) -> FeatureFilter:
    if isinstance(options.feature_keys, Mapping):
        raise ValueError(
            f"{type(theirs).__name__} cannot treat the policies differently. Give all of them the same feature_keys."
        )
    return FeatureFilter.like(
        theirs, mask_key=options.mask_key, feature_keys=options.feature_keys, hidden=hidden, flatten=flatten
    )


def _hide_and_restore(their_filter: ConnectorV2, options: Options) -> tuple[HideRaw, RestoreRaw]:
    multi_agent = bool(setting(their_filter, "multi_agent"))
    hide_raw = HideRaw(mask_key=options.mask_key, multi_agent=multi_agent)
    restore_raw = RestoreRaw(mask_key=options.mask_key, multi_agent=multi_agent, flatten=options.flatten)
    restore_raw.hide_raw = hide_raw
    return hide_raw, restore_raw


def _with_mask_unstacked(connector: ConnectorV2, options: Options) -> ConnectorV2:
    if type(connector) is not FrameStacking:
        return connector
    if options.replays:
        raise ValueError(
            "FrameStacking does not stack the next observations that DQN and SAC learn from. Stack the frames in the "
            "environment, with gymnasium.wrappers.FrameStackObservation underneath MaskInObservation."
        )
    return FeatureStacking.like(connector, options.mask_key)


def _check_frames_are_last(theirs: list[ConnectorV2]) -> None:
    """Stacked frames go straight into the batch, so the sampler would miss a later change that the learner sees."""
    has_stacked = False
    for each in theirs:
        message = (
            f"{type(each).__name__} comes after FrameStacking, so only the learner would see what it does to the "
            "latest observation. Put FrameStacking last."
        )
        if has_stacked and isinstance(each, (MeanStdFilter, PrevActionsPrevRewards)):
            raise ValueError(message)
        if has_stacked and is_users(type(each)):  # which may leave the observation alone
            warnings.warn(message, stacklevel=1)
        has_stacked = has_stacked or isinstance(each, FrameStacking)


def _warn_of_own_filter(connector: ConnectorV2) -> None:
    if isinstance(connector, MeanStdFilter):
        warnings.warn(
            f"{type(connector).__name__} also rescales what the mask and your callables read. Use MeanStdFilter "
            "itself, which configure() keeps to the features.",
            stacklevel=2,
        )


def _with_state_mergers(connectors: list[ConnectorV2]) -> list[ConnectorV2]:
    stateful = [each for each in connectors if type(each).get_state is not ConnectorV2.get_state]
    if stateful in ([], connectors[:1]):  # as RLlib assumes
        return connectors
    mergers = [StateMerger(index=index) for index in range(len(stateful))]
    for merger in mergers:
        merger.connectors = stateful
    return [*mergers, *connectors]
