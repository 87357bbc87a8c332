"""What takes the place of RLlib's other connectors, or follows them, so that the mask stays whole."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import PrevActionsPrevRewards
from ray.rllib.core.columns import Columns

from actiondist_rllib._batches import Observation
from actiondist_rllib._compat import FrameStacking, keep_arguments, setting
from actiondist_rllib._permanent import permanent
from actiondist_rllib.new_stack._wiring import RAW, Batch, is_split
from actiondist_rllib.new_stack.connectors._filter import by_agent, for_all, set_latest

MIN_LOOKBACK = 10  # the earlier steps of an episode that any connector may read


def lookback_of(connectors: Sequence[ConnectorV2]) -> int:
    """How many steps before the latest they may read."""
    lookback = MIN_LOOKBACK
    for each in connectors:
        if isinstance(each, FrameStacking):
            lookback = max(lookback, each.num_frames - 1)
        if isinstance(each, PrevActionsPrevRewards):
            lookback = max(lookback, each.n_prev_actions - 1, each.n_prev_rewards - 1)
    return lookback


def count_key(space: Space[Any] | None, key: str | None) -> int:
    """How often a key occurs in a Dict space, at any depth."""
    if not isinstance(space, spaces.Dict):
        return 0
    return sum((name == key) + count_key(part, key) for name, part in space.items())


@permanent
class FlattenUnlessRead(ConnectorV2):
    """FlattenObservations before a user's connector. It is left out if a mask or a rule needs the observation whole.

    Args:
        theirs: The user's FlattenObservations.
        mask_key: The mask's key, which the observation may lack.
        is_read: Whether a rule or the user's module reads the observation by its keys.
    """

    def __init__(self, *, theirs: ConnectorV2, mask_key: str | None, is_read: bool) -> None:
        self._theirs = theirs
        self._mask_key = mask_key
        self._is_read = is_read
        self._flattens = False
        super().__init__()
        keep_arguments(self, theirs=theirs, mask_key=mask_key, is_read=is_read)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        self._flattens = not self._is_read and count_key(input_observation_space, self._mask_key) == 0
        if self._flattens:
            self._theirs.input_observation_space = input_observation_space
            return self._theirs.observation_space
        given = by_agent(input_observation_space, setting(self._theirs, "multi_agent")).values()
        if not all(isinstance(space, spaces.Box) and len(space.shape) == 1 for space in given):
            warnings.warn(
                "Your connector after FlattenObservations gets the observation unflattened, because the mask or a "
                "rule reads the original. Make it accept the unflattened observation, and put it before "
                "FlattenObservations.",
                stacklevel=1,
            )
        return input_observation_space

    def __call__(self, *, batch: Batch, **kwargs: Any) -> Batch:
        if self._flattens:
            return self._theirs(batch=batch, **kwargs)
        return batch


@permanent
class FeatureStacking(FrameStacking):
    """Stacks each feature of a Dict observation along its last dimension, beside the latest mask."""

    def __init__(self, *, mask_key: str | None = None, **settings: Any) -> None:
        self._unstacked = (mask_key, RAW)
        super().__init__(**settings)
        keep_arguments(self, mask_key=mask_key, **settings)

    @classmethod
    def like(cls, theirs: FrameStacking, mask_key: str | None) -> FeatureStacking:
        settings = {name: setting(theirs, name) for name in ("multi_agent", "as_learner_connector")}
        return cls(mask_key=mask_key, num_frames=theirs.num_frames, **settings)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        if setting(self, "as_learner_connector"):  # which RLlib may give any space, and whose own is never read
            return input_observation_space
        given = by_agent(input_observation_space, setting(self, "multi_agent"))
        return for_all({agent: self._stacked_space(space) for agent, space in given.items()})

    def _stacked_space(self, space: Space[Any]) -> Space[Any]:
        if isinstance(space, spaces.Dict):
            parts = dict(space.items())
            parts |= {key: self._stacked_space(part) for key, part in parts.items() if key not in self._unstacked}
            return spaces.Dict(list(parts.items()))
        if not isinstance(space, spaces.Box):
            raise ValueError(f"Frames can be stacked only if each feature is a Box, unlike {space}.")
        low = np.concatenate([space.low] * self.num_frames, -1)
        high = np.concatenate([space.high] * self.num_frames, -1)
        return spaces.Box(low, high, dtype=space.dtype)  # type: ignore[arg-type]

    def __call__(self, *, batch: Batch, episodes: Any = (), **kwargs: Any) -> Batch:
        is_learner = setting(self, "as_learner_connector")
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=not is_learner):
            if is_learner:
                self.add_n_batch_items(batch, Columns.OBS, self._stack_every_step(episode), len(episode), episode)
            else:
                frames = episode.get_observations(slice(-self.num_frames, None), fill=0.0)
                self.add_batch_item(batch, Columns.OBS, self._stack(frames), episode)
        return batch

    def _stack_every_step(self, episode: Any) -> Observation:
        with_lookback = slice(1 - self.num_frames, len(episode))
        whole = episode.get_observations(with_lookback, neg_index_as_lookback=True, fill=0.0)
        windows = [slice(start, start + len(episode)) for start in range(self.num_frames)]
        return self._stack([tree.map_structure(operator.itemgetter(window), whole) for window in windows])

    def _stack(self, frames: list[Observation]) -> Observation:
        latest = frames[-1]
        if not isinstance(latest, dict):
            return np.concatenate(frames, -1).astype(np.asarray(latest).dtype)
        keys = [key for key in latest if key not in self._unstacked]
        return latest | {key: self._stack([frame[key] for frame in frames]) for key in keys}


@permanent
class LiftMask(ConnectorV2):
    """PrevActionsPrevRewards puts the whole observation under a key. This brings a masked one back to the top.

    It also makes that connector keep to its own space, which has a key for the rewards or actions even if it adds
    none, and in which they are flat and float32.

    Args:
        only_mask: Copies the mask to the top and leaves the rest, for a `mask_fn` that looks for it under that key.
    """

    def __init__(self, *, mask_key: str | None, multi_agent: bool, only_mask: bool = False) -> None:
        self._mask_key = mask_key
        self._multi_agent = multi_agent
        self._only_mask = only_mask
        super().__init__()
        keep_arguments(self, mask_key=mask_key, multi_agent=multi_agent, only_mask=only_mask)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        given = by_agent(input_observation_space, self._multi_agent)
        for space in given.values():
            original = space[PrevActionsPrevRewards.ORIG_OBS_KEY]
            if is_split(original) and count_key(original, self._mask_key):
                raise ValueError("PrevActionsPrevRewards would hide the mask here. Put it before MeanStdFilter.")
        return for_all({agent: self._lift(_without_empty_parts(space), spaces.Dict) for agent, space in given.items()})

    def __call__(self, *, batch: Batch, episodes: Any = (), **kwargs: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes):
            obs = dict(episode.get_observations(-1))
            for key in obs.keys() - {PrevActionsPrevRewards.ORIG_OBS_KEY}:
                obs[key] = np.ravel(obs[key]).astype(np.float32)
            set_latest(episode, self._lift(obs, dict), self.observation_space)
        return batch

    def _lift(self, obs: Any, kind: Any) -> Any:
        """For an observation, whose `kind` is dict, or for its space."""
        outer = dict(obs.items())
        original = outer[PrevActionsPrevRewards.ORIG_OBS_KEY]
        if not isinstance(original, kind) or self._mask_key not in dict(original.items()):
            return obs
        if self._only_mask:
            return kind({**outer, self._mask_key: original[self._mask_key]})
        del outer[PrevActionsPrevRewards.ORIG_OBS_KEY]
        return kind({**dict(original.items()), **outer})


def _without_empty_parts(space: spaces.Dict) -> spaces.Dict:
    return spaces.Dict([(key, part) for key, part in space.items() if part.shape != (0,)])


@permanent
class StateMerger(ConnectorV2):
    """Hands the states of remote env runners to the connector that they belong to.

    RLlib gives the i-th state to the i-th connector of the pipeline, even if that is one without a state. So one of
    these for each state comes first. It does nothing else.
    """

    connectors: Sequence[ConnectorV2] = ()

    def __init__(self, *, index: int) -> None:
        self._index = index
        super().__init__()
        keep_arguments(self, index=index)

    def __call__(self, *, batch: Batch, **kwargs: Any) -> Batch:
        return batch

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        # As in the pipeline's own state, there is one entry for each name.
        stateful = {type(each).__name__: each for each in self.connectors if each.get_state()}
        return list(stateful.values())[self._index].merge_states(states)
