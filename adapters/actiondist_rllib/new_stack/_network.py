"""A checkpoint's RLModule and connectors, without the algorithm around them."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import batch as stack
from ray.rllib.utils.spaces.space_utils import unbatch
from torch import Tensor

from actiondist_rllib._compat import change_setting
from actiondist_rllib._network import Memory, Network, needs_more, normalised, not_configured
from actiondist_rllib.new_stack._connectors import ClipContinuous, MarkLive
from actiondist_rllib.new_stack._dqn import QModule
from actiondist_rllib.new_stack._features import FeatureFilter
from actiondist_rllib.new_stack._module import DecodingModule, whole_observation

_LOOKBACK = 10  # steps of an episode that a user's own connector may read


class ModuleNetwork(Network):
    observation_space: Any
    _connectors: list[Any]
    _agent: Any

    def __init__(self, path: Path, checkpoint: Path | None, agent: Any) -> None:
        super().__init__()
        self.module, self._policy_id = RLModule.from_checkpoint(path), path.name
        if not isinstance(self.module, DecodingModule):
            raise not_configured(path.name)
        self.decoder, self.observation_space = self.module.decoder, self.module.decoder.observation_space
        if isinstance(self.module, QModule):
            self.epsilon = float(self.module.epsilon_schedule.update(sys.maxsize))
        self._connectors, self._agent = [], None
        if (pipeline := _pipeline(EnvToModulePipeline, checkpoint, "env_to_module")) is not None:
            self._take_connectors(pipeline, agent)
        elif self.module._actiondist.is_split:
            raise ValueError(f"{path} lacks the filter that this module needs. Pass the whole algorithm's checkpoint.")
        elif checkpoint is None:
            warnings.warn(
                f"{path} holds a module alone. If it was trained behind connectors, pass the algorithm's checkpoint.",
                stacklevel=3,
            )
        after = _pipeline(ModuleToEnvPipeline, checkpoint, "module_to_env")
        for each in after.connectors if after is not None else ():
            if not isinstance(each, ClipContinuous) and not type(each).__module__.startswith("ray.rllib.connectors"):
                raise ValueError(f"load_policy cannot apply {type(each).__name__} to actions. Do that in a wrapper.")

    def _take_connectors(self, pipeline: Any, agent: Any) -> None:
        """Those before ours: RLlib's defaults after it only make a batch."""
        ours = next(i for i, each in enumerate(pipeline.connectors) if isinstance(each, MarkLive))
        self._connectors = pipeline.connectors[:ours]
        for each in self._connectors:
            if isinstance(each, PrevActionsPrevRewards):
                raise needs_more("PrevActionsPrevRewards")
            if isinstance(each, MeanStdFilter):
                change_setting(each, "update_stats", False)
        if self._connectors:
            self.observation_space = pipeline.input_observation_space
        if self._connectors and any(type(each).__name__ == "AgentToModuleMapping" for each in pipeline.connectors):
            agents = list(self.observation_space)
            self._agent = agent if agent is not None else agents[0] if len(agents) == 1 else None
            if self._agent not in agents:
                raise ValueError(f"The connectors work agent by agent, so agent_id must be one of {agents}.")
            self.observation_space = self.observation_space[self._agent]

    def forward(self, obs: Any, state: Any) -> tuple[Tensor, Any, Any]:
        batch = {Columns.OBS: obs}
        if self.module.is_stateful():
            batch = {Columns.OBS: tree.map_structure(lambda values: values.unsqueeze(1), obs), Columns.STATE_IN: state}
        scores, output = self.module._actiondist_scores(self.module._actiondist.inner(batch))
        seen = whole_observation(self.module._actiondist.inner({Columns.OBS: obs}))
        return (scores.squeeze(1), seen, output[Columns.STATE_OUT]) if self.module.is_stateful() else (scores, seen, {})

    def initial_state(self, rows: int) -> Any:
        state = self.module.get_initial_state() if self.module.is_stateful() else {}
        return tree.map_structure(lambda values: torch.stack([torch.as_tensor(values)] * rows), state)

    def normalise(self, obs: Any) -> Any:
        for each in self._connectors:
            obs = each.split(self._agent, obs, lambda values: normalised(values, each.running(self._agent)))  # noqa: B023
        return obs

    def check_exportable(self) -> None:
        if others := self._others():
            raise ValueError(f"Of the connectors, only MeanStdFilter can be exported, not {others[0]}. Use act().")

    def _others(self) -> list[str]:
        return [type(each).__name__ for each in self._connectors if not isinstance(each, FeatureFilter)]

    def prepare(self, obs: Any, rows: int, memory: Memory) -> tuple[Any, Any]:
        if not self._others():
            return super().prepare(obs, rows, memory)
        episodes, batch = self._episodes(unbatch(obs), memory), dict[str, Any]()
        for episode in episodes:
            episode.__class__ = _WithoutRewards
        for each in self._connectors:
            batch = each(rl_module=self.module, batch=batch, episodes=episodes, explore=False, shared_data={})
        for episode in episodes:
            episode.__class__ = SingleAgentEpisode  # whose own methods read them
        if Columns.OBS in batch:  # stacked frames
            latest = [items[-1] for items in batch[Columns.OBS].values()]
        else:
            latest = [episode.get_observations(-1) for episode in episodes]
        return tree.map_structure(torch.as_tensor, stack(latest)), episodes

    def _episodes(self, rows: list[Any], memory: Memory) -> list[SingleAgentEpisode]:
        """New ones, so that a look at the scores leaves no trace."""
        if memory.episodes is None:
            episodes = [SingleAgentEpisode(action_space=self.decoder.action_space) for _ in rows]
            for episode, obs in zip(episodes, rows, strict=True):
                episode.add_env_reset(obs)
        else:
            back = [getattr(each, "num_frames", 0) for each in self._connectors]
            episodes = [episode.cut(len_lookback_buffer=max(_LOOKBACK, *back)) for episode in memory.episodes]
            actions = unbatch(tree.map_structure(np.asarray, memory.action))
            for episode, obs, action in zip(episodes, rows, actions, strict=True):
                episode.observation_space = None
                episode.add_env_step(obs, action, 0.0)
        for episode in episodes:
            episode.observation_space = self.observation_space  # which gives the first frames their zeros
            if self._agent is not None:
                episode.agent_id, episode.module_id = self._agent, self._policy_id
                episode.multi_agent_episode_id = episode.id_
        return episodes


class _WithoutRewards(SingleAgentEpisode):
    __slots__ = ()

    def get_rewards(self, *args: Any, **kwargs: Any) -> None:
        raise needs_more("a connector that reads rewards")

    get_return = get_rewards


def _pipeline(kind: Any, checkpoint: Path | None, stage: str) -> Any:
    """It is the local env runner's, or else the algorithm's own."""
    paths = [checkpoint / inside / f"{stage}_connector" for inside in ("env_runner", "")] if checkpoint else []
    return next((kind.from_checkpoint(path) for path in paths if path.exists()), None)
