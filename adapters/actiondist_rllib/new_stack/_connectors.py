"""The connectors that `configure` puts at the end of the user's."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns

from actiondist_gym import to_env_action
from actiondist_rllib._batches import copy_of, has_continuous_part
from actiondist_rllib._compat import keep_arguments
from actiondist_rllib.new_stack._module import LIVE, DecodingModule, is_scripted


def _count(space: Space[Any] | None, key: str | None) -> int:
    parts = space.items() if isinstance(space, spaces.Dict) else ()
    return sum((name == key) + _count(part, key) for name, part in parts)


class KeepMask(ConnectorV2):
    """Comes after the user's connectors, and refuses them if they drop the mask."""

    first: ConnectorV2 | None = None

    def __init__(
        self, input_observation_space: Any = None, input_action_space: Any = None, mask_key: str | None = None
    ) -> None:
        self._mask_key = mask_key
        super().__init__(input_observation_space, input_action_space)
        keep_arguments(self, mask_key=mask_key)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        if self.first is not None:
            key = self._mask_key
            if _count(input_observation_space, key) < _count(self.first.input_observation_space, key):
                raise ValueError(
                    f"A connector drops {key!r} from the observation. Have it keep that key, or do its work in an "
                    "environment wrapper underneath MaskInObservation."
                )
        return input_observation_space

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return batch


class MarkLive(KeepMask):
    """Tells the module which rows are final observations, and looks for masks that it would not apply."""

    def __call__(self, *, batch: dict[str, Any], episodes: Any = (), rl_module: Any = None, **_: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes):
            self.add_batch_item(batch, LIVE, np.bool_(not episode.is_done), episode)
            module = rl_module
            if episode.agent_id is not None:  # for a single agent, Gymnasium's vector environment makes the copy
                obs = copy_of(episode.get_observations(-1), self.input_observation_space[episode.agent_id])
                episode.set_observations(at_indices=-1, new_data=obs)
                module = rl_module[episode.module_id]
                if episode.t == 0 and not isinstance(module, DecodingModule) and not is_scripted(type(module)):
                    _report_added(episode.module_id, rl_module)
            if episode.t <= 1 and isinstance(module, DecodingModule):  # some give a mask only from the first step on
                module.decoder.check_environment(info=episode.get_infos(-1))
        return batch


def _report_added(module_id: str, modules: Any) -> None:
    ours = {name: each.decoder for name, each in modules.items() if isinstance(each, DecodingModule)}
    message = (
        f"The module {module_id!r} was added after configure(), so it has no head and no mask. Build it from one that "
        f"has: RLModuleSpec.from_module(algorithm.get_module({next(iter(ours), 'main')!r}))."
    )
    is_stock = type(modules[module_id]).__module__.startswith("ray.rllib.algorithms")  # a user's own may mask itself
    if is_stock and any(decoder.mask_fn or decoder.mask_key or decoder.force for decoder in ours.values()):
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


class ClipContinuous(ConnectorV2):
    """Sends continuous actions to the environment clipped and in their dtype. The batch keeps the sample."""

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        if self._is_needed:
            space, actions = (self.input_action_space, batch.get(Columns.ACTIONS_FOR_ENV, batch[Columns.ACTIONS]))
            batch[Columns.ACTIONS_FOR_ENV] = {
                key: [to_env_action(action, space if len(key) == 1 else space[key[1]]) for action in items]
                for key, items in actions.items()  # (episode,) or (episode, agent, module)
            }
        return batch

    def recompute_output_action_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        self._is_needed = has_continuous_part(input_action_space)
        return input_action_space
