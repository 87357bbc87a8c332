"""The connectors that `configure` puts at the end of the user's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns

from actiondist_gym import to_env_action
from actiondist_rllib._batches import copy_of, has_continuous_part
from actiondist_rllib._compat import has_default_filters, keep_arguments
from actiondist_rllib._float64 import float64_paths
from actiondist_rllib._permanent import permanent
from actiondist_rllib.new_stack._module import DecodingModule, is_scripted, modules_of
from actiondist_rllib.new_stack._wiring import LIVE, Batch
from actiondist_rllib.new_stack.connectors._bits import add_float64_bits
from actiondist_rllib.new_stack.connectors._snapshot import Snapshots, is_users, take_snapshot
from actiondist_rllib.new_stack.connectors._stand_ins import count_key


@permanent
class KeepMask(ConnectorV2):
    """Refuses the connectors before it if they drop the mask, and keeps float64 observations from being rounded.

    Attributes:
        earlier: Those connectors, unless this was rebuilt from a checkpoint.
    """

    earlier: Sequence[ConnectorV2] = ()

    def __init__(
        self, input_observation_space: Any = None, input_action_space: Any = None, mask_key: str | None = None
    ) -> None:
        self._mask_key = mask_key
        super().__init__(input_observation_space, input_action_space)
        keep_arguments(self, mask_key=mask_key)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        if not self.earlier:
            return input_observation_space
        key = self._mask_key
        if count_key(input_observation_space, key) < count_key(self.earlier[0].input_observation_space, key):
            raise ValueError(
                f"A connector drops {key!r} from the observation. Have it keep that key, or do its work in an "
                "environment wrapper underneath MaskInObservation."
            )
        return input_observation_space

    def __call__(self, *, batch: Batch, episodes: Any = (), rl_module: Any = None, **_: Any) -> Batch:
        add_float64_bits(batch, episodes, rl_module, is_learner=True)
        return batch


@permanent
class MarkLive(KeepMask):
    """An env runner's `KeepMask`. It also marks final observations, and looks for masks that would not be applied.

    Args:
        snapshots: In a checkpoint, the name and `take_snapshot` of each of the user's connectors, for `load_policy`.

    Attributes:
        remote_snapshots: Those of a remote env runner, to be saved in place of this pipeline's, which never runs.
        has_flattener: Whether the user gave a FlattenObservations.
    """

    remote_snapshots: Snapshots | None = None
    has_flattener = False
    _has_float64 = False

    def __init__(self, *args: Any, snapshots: object = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, object]]:
        return (), {"mask_key": self._mask_key, "snapshots": self.remote_snapshots or self.take_snapshots()}

    def take_snapshots(self) -> Snapshots:
        return [(type(each).__name__, take_snapshot(each)) for each in self.earlier if is_users(type(each))]

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        if self.has_flattener and has_default_filters(input_observation_space.shape or ()):
            warnings.warn(
                "configure() flattens the features in place of FlattenObservations, and gives an image a CNN. For an "
                "MLP, wrap the environment in gymnasium.wrappers.FlattenObservation.",
                stacklevel=1,
            )
        self._has_float64 = bool(float64_paths(input_observation_space))
        return super().recompute_output_observation_space(input_observation_space, input_action_space)

    def __call__(self, *, batch: Batch, episodes: Any = (), rl_module: Any = None, **_: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes):
            self.add_batch_item(batch, LIVE, np.bool_(not episode.is_done), episode)
            module = rl_module
            if episode.agent_id is not None:  # for a single agent, Gymnasium's vector environment makes the copy
                self._copy_latest(episode)
                module = rl_module[episode.module_id]
                if episode.t == 0 and not isinstance(module, DecodingModule) and not is_scripted(type(module)):
                    _report_added(episode.module_id, rl_module)
            if episode.t <= 1 and isinstance(module, DecodingModule):  # some give a mask only from the first step on
                module.decoder.check_environment(info=episode.get_infos(-1))
        if self._has_float64:
            add_float64_bits(batch, episodes, rl_module, is_learner=False)
        return batch

    def _copy_latest(self, episode: Any) -> None:
        obs = copy_of(episode.get_observations(-1), self.input_observation_space[episode.agent_id])
        episode.set_observations(at_indices=-1, new_data=obs)


def _report_added(module_id: str, modules: Any) -> None:
    ours = {name: module.decoder for name, module in modules_of(modules).items()}
    message = (
        f"The module {module_id!r} was added after configure(), so it has no head and no mask. Build it from one that "
        f"has: RLModuleSpec.from_module(algorithm.get_module({next(iter(ours), 'main')!r}))."
    )
    is_stock = type(modules[module_id]).__module__.startswith("ray.rllib.algorithms")  # a user's own may mask itself
    if is_stock and any(decoder.mask_fn or decoder.mask_key or decoder.force for decoder in ours.values()):
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


@permanent
class ClipContinuous(ConnectorV2):
    """Sends continuous actions to the environment clipped and in their dtype. The batch keeps the sample."""

    def __call__(self, *, batch: Batch, **kwargs: Any) -> Batch:
        if not self._is_needed:
            return batch
        actions: Any = batch.get(Columns.ACTIONS_FOR_ENV, batch[Columns.ACTIONS])
        batch[Columns.ACTIONS_FOR_ENV] = {key: self._clip(key, items) for key, items in actions.items()}
        return batch

    def _clip(self, key: tuple[Any, ...], actions: list[Any]) -> list[Any]:
        space = self.input_action_space
        if len(key) == 3:  # the ids of the episode, the agent and the module
            space = space[key[1]]
        return [to_env_action(action, space) for action in actions]

    def recompute_output_action_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        self._is_needed = has_continuous_part(input_action_space)
        return input_action_space
