"""A checkpoint's RLModule and connectors, without the algorithm around them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from torch import Tensor

from actiondist_gym import TrainedNetwork
from actiondist_rllib._batches import Observation
from actiondist_rllib._saved import not_configured
from actiondist_rllib.new_stack._dqn import QModule
from actiondist_rllib.new_stack._module import DecodingModule
from actiondist_rllib.new_stack._wiring import Batch, whole_observation
from actiondist_rllib.new_stack.connectors._checkpoint import open_pipeline
from actiondist_rllib.new_stack.connectors._serving import ServedConnectors


class ModuleNetwork(TrainedNetwork):
    """Its preprocessing gives a whole batch, since a connector may add columns beside the observations.

    Args:
        path: The module's folder.
        checkpoint: The algorithm's folder, if the module is in one.
        agent: For connectors that work agent by agent.
    """

    def __init__(self, path: Path, checkpoint: Path | None, agent: Hashable) -> None:
        module = RLModule.from_checkpoint(path)
        if not isinstance(module, DecodingModule):
            raise not_configured(path.name)
        epsilon = None
        if isinstance(module, QModule):
            epsilon = float(module.epsilon_schedule.update(sys.maxsize))
        super().__init__(module.decoder, epsilon)
        self.module = module

        pipeline = None
        if checkpoint is not None:
            pipeline = open_pipeline(checkpoint, module._actiondist.options.offline)
        self._connectors: ServedConnectors | None = None
        if pipeline is not None:
            self._connectors = ServedConnectors(pipeline, module, path.name, agent)
            self.observation_space = self._connectors.observation_space
        elif module._actiondist.is_split:
            raise ValueError(f"{path} lacks the filter that this module needs. Pass the whole algorithm's checkpoint.")
        elif checkpoint is None:
            warnings.warn(
                f"{path} holds a module alone. If it was trained with connectors, pass the algorithm's checkpoint.",
                stacklevel=3,
            )

    def forward(self, batch: Batch, state: Any) -> tuple[Tensor, Observation, Any]:
        inner = self.module._actiondist.inner(batch)
        obs = whole_observation(inner)
        if not self.module.is_stateful():
            return self.module._actiondist_scores(inner)[0], obs, {}
        one_step = tree.map_structure(lambda values: values.unsqueeze(1), batch)
        inner = self.module._actiondist.inner({**one_step, Columns.STATE_IN: state})
        scores, output = self.module._actiondist_scores(inner)
        return scores.squeeze(1), obs, output[Columns.STATE_OUT]

    def initial_state(self, rows: int) -> Any:
        if not self.module.is_stateful():
            return {}
        state = self.module.get_initial_state()
        return tree.map_structure(lambda values: torch.stack([torch.as_tensor(values)] * rows), state)

    def normalize(self, obs: Observation) -> Batch:
        if self._connectors is not None:
            obs = self._connectors.normalize(obs)
        return {Columns.OBS: obs}

    def preprocess(self, obs: Observation, history: Any, last_action: Any, is_step: bool) -> tuple[Batch, object]:
        if self._connectors is None or not self._connectors.not_in_torch():
            return super().preprocess(obs, history, last_action, is_step)
        return self._connectors.run(obs, history, last_action, is_step)

    def check_exportable(self) -> None:
        if self._connectors is not None and (others := self._connectors.not_in_torch()):
            raise ValueError(f"Of the connectors, only MeanStdFilter can be exported, not {others[0]}. Use act().")
