"""Running a checkpoint's connectors on observations that come one step at a time, with no env runner."""

from __future__ import annotations

import copy
import dataclasses
import functools
import uuid
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.observation_preprocessor import MultiAgentObservationPreprocessor
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import batch as stack
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from actiondist_rllib._batches import Observation
from actiondist_rllib._compat import change_setting, setting
from actiondist_rllib._saved import NotReproducible, empty_filter, normalized
from actiondist_rllib.new_stack._wiring import Batch
from actiondist_rllib.new_stack.connectors._filter import FeatureFilter
from actiondist_rllib.new_stack.connectors._last import MarkLive
from actiondist_rllib.new_stack.connectors._snapshot import NotGiven, is_users
from actiondist_rllib.new_stack.connectors._stand_ins import StateMerger, lookback_of

# A user's connector may read any earlier step. So that memory is bounded, a longer episode is cut, as in training.
_MAX_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Steps:
    """One episode so far. Its lists start with `lookback` steps from before the last cut, at time `t_started`."""

    id_: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    observations: list[Observation] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    custom_data: dict[str, Any] = dataclasses.field(default_factory=dict)
    t_started: int = 0
    lookback: int = 0

    def __len__(self) -> int:
        return len(self.actions) - self.lookback

    def cut(self, lookback: int) -> Steps:
        lookback = min(lookback, len(self.actions))
        first = len(self.actions) - lookback
        return dataclasses.replace(
            self,
            observations=self.observations[first:],
            actions=self.actions[first:],
            t_started=self.t_started + len(self),
            lookback=lookback,
        )


class _CustomData(dict[str, Any]):
    """An episode's `custom_data`, which notes the keys that were looked for in vain."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(data)
        self.missed: set[object] = set()

    def __contains__(self, key: object) -> bool:
        is_there = super().__contains__(key)
        if not is_there:
            self.missed.add(key)
        return is_there

    def get(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self[key]
        return default


class ServedConnectors:
    """The connectors of a pipeline that come before ours. RLlib's defaults after it only make a batch.

    Attributes:
        observation_space: The environment's, for this agent.
    """

    def __init__(self, pipeline: EnvToModulePipeline, module: RLModule, module_id: str, agent: Hashable) -> None:
        ours = next(index for index, each in enumerate(pipeline.connectors) if isinstance(each, MarkLive))
        self._connectors = [each for each in pipeline.connectors[:ours] if not isinstance(each, StateMerger)]
        self._has_users = any(is_users(type(each)) for each in self._connectors)
        self._module = module
        self._module_id = module_id
        self._agent = None
        self.observation_space = module.decoder.observation_space
        if not self._connectors:
            return

        self.observation_space = pipeline.input_observation_space
        if any(type(each).__name__ == "AgentToModuleMapping" for each in pipeline.connectors):
            self._agent = _choose_agent(list(self.observation_space), agent)
            self.observation_space = self.observation_space[self._agent]
        for each in self._connectors:
            _refuse_if_not_reproducible(each, self._agent)
            if isinstance(each, MeanStdFilter):
                change_setting(each, "update_stats", False)
        if self._has_users:
            self._dry_run()

    def not_in_torch(self) -> list[str]:
        """The names of the connectors that `normalize` leaves out, those of the user first."""
        others = [type(each) for each in self._connectors if not isinstance(each, FeatureFilter)]
        return [cls.__name__ for cls in sorted(others, key=lambda cls: cls.__module__.startswith("actiondist"))]

    def normalize(self, obs: Observation) -> Observation:
        for each in self._connectors:
            obs = each.split(self._agent, obs, functools.partial(normalized, running=each.running(self._agent)))
        return obs

    def run(
        self, obs: Observation, history: list[Steps] | None, last_action: Any, is_step: bool
    ) -> tuple[Batch, list[Steps]]:
        """The module's batch for a batch of arrays, and the episodes with this step in them."""
        history = self._with_step(history, unbatch(obs), last_action)
        episodes = [self._episode(steps) for steps in history]
        connectors = self._connectors
        if self._has_users and not is_step:  # they may keep a state of their own
            connectors = list(map(_copy_of, connectors))

        batch: Batch = {}
        arguments = {
            "rl_module": self._module,
            "episodes": episodes,
            "explore": False,
            "shared_data": {},
            Columns.OBS: unbatch(obs),
            Columns.REWARDS: NotGiven("rewards"),
            Columns.INFOS: NotGiven("infos"),
        }
        try:
            for each in connectors:
                batch = each(batch=batch, **arguments)
        except AttributeError as error:
            if isinstance(error.obj, SingleAgentEpisode) and self._agent is not None:
                raise NotReproducible(f"a connector that reads {error.name} of all agents' episode") from error
            raise

        history = [_after(steps, episode) for steps, episode in zip(history, episodes, strict=True)]
        return _as_tensors(batch, history), history

    def _with_step(self, history: list[Steps] | None, rows: list[Observation], last_action: Any) -> list[Steps]:
        if history is None:
            return [Steps(observations=[obs]) for obs in rows]
        actions = unbatch(tree.map_structure(np.asarray, last_action))
        return list(map(self._extend, history, rows, actions))

    def _extend(self, steps: Steps, obs: Observation, action: Any) -> Steps:
        if not self._has_users or len(steps) >= _MAX_STEPS:
            steps = steps.cut(lookback_of(self._connectors))
        return dataclasses.replace(steps, observations=[*steps.observations, obs], actions=[*steps.actions, action])

    def _episode(self, steps: Steps) -> SingleAgentEpisode:
        """A new one, so that what a connector does to it leaves `steps` as they are."""
        episode = SingleAgentEpisode(
            steps.id_,
            observations=list(steps.observations),
            observation_space=self.observation_space,  # which gives the first frames their zeros
            actions=list(steps.actions),
            action_space=self._module.decoder.action_space,
            rewards=[0.0] * len(steps.actions),  # by which it counts its steps
            t_started=steps.t_started,
            len_lookback_buffer=steps.lookback,
        )
        change_setting(episode, "custom_data", _CustomData(copy.deepcopy(steps.custom_data)))
        episode.rewards = NotGiven("rewards")
        episode.infos = NotGiven("infos")
        episode.extra_model_outputs = NotGiven("the module's earlier outputs")
        if self._agent is not None:
            episode.agent_id = self._agent
            episode.module_id = self._module_id
            episode.multi_agent_episode_id = episode.id_
        return episode

    def _dry_run(self) -> None:
        """Takes two made-up steps, so that a connector that cannot be served is refused before the first real one."""
        obs = stack([copy.deepcopy(self.observation_space).sample()])
        action = stack([copy.deepcopy(self._module.decoder.action_space).sample()])
        try:
            _, history = self.run(obs, None, None, is_step=False)
            self.run(obs, history, action, is_step=False)
        except NotReproducible:
            raise
        except Exception:  # the environment may never give such an observation
            return


def _copy_of(connector: ConnectorV2) -> ConnectorV2:
    try:
        return copy.deepcopy(connector)
    except TypeError:  # it holds a lock, a file or the like
        return copy.copy(connector)


def _choose_agent(agents: list[Hashable], given: Hashable) -> Hashable:
    if given is None and len(agents) == 1:
        return agents[0]
    if given not in agents:
        raise ValueError(f"The connectors work agent by agent, so agent_id must be one of {agents}.")
    return given


def _refuse_if_not_reproducible(connector: ConnectorV2, agent: Hashable) -> None:
    if isinstance(connector, PrevActionsPrevRewards) and connector.n_prev_rewards:
        raise NotReproducible("PrevActionsPrevRewards")
    if isinstance(connector, MultiAgentObservationPreprocessor):
        raise NotReproducible(f"{type(connector).__name__}, which reads the observations of all agents,")
    if isinstance(connector, MeanStdFilter) and setting(connector, "update_stats"):
        all_stats = connector.get_state()[agent]["running_stats"]
        if not any(stats["num_pushes"] for stats in all_stats):
            raise empty_filter()


def _after(steps: Steps, episode: SingleAgentEpisode) -> Steps:
    """The steps with what the connectors did to their episode."""
    for key in episode.custom_data.missed - episode.custom_data.keys():
        warnings.warn(
            f"A connector reads episode.custom_data[{key!r}], which no connector has set. Callbacks do not run here, "
            "so if one sets it in training, the policy now gets another input. Set it in the connector.",
            stacklevel=1,
        )
    observations = [*steps.observations[:-1], episode.get_observations(-1)]
    return dataclasses.replace(steps, observations=observations, custom_data=dict(episode.custom_data))


def _as_tensors(batch: Batch, history: list[Steps]) -> Batch:
    """Stacks the one item of each episode in each column. The observations keep their dtypes."""
    columns = {name: stack([items[-1] for items in column.values()]) for name, column in batch.items()}
    obs = columns.pop(Columns.OBS, None)  # it is there if frames are stacked
    if obs is None:
        obs = stack([steps.observations[-1] for steps in history])
    return {**convert_to_torch_tensor(columns), Columns.OBS: tree.map_structure(torch.as_tensor, obs)}
