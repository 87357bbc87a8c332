"""A checkpoint's ModelV2 and filter, without the algorithm around them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import tree
from ray.rllib.policy import Policy
from torch import Tensor

from actiondist_gym import TrainedNetwork
from actiondist_rllib._batches import Observation
from actiondist_rllib._saved import NotReproducible, empty_filter, normalized, not_configured
from actiondist_rllib.old_stack._model import HeadModel


class ModelNetwork(TrainedNetwork):
    def __init__(self, path: Path) -> None:
        policy = Policy.from_checkpoint(str(path))
        if not isinstance(getattr(policy, "model", None), HeadModel):
            raise not_configured(path.name)
        super().__init__(policy.model.decoder)
        self.model = policy.model
        _refuse_other_inputs(policy.model.network)
        self._filters = [each.filter for each in policy.agent_connectors.connectors if hasattr(each, "filter")]
        if any(running.running_stats.n == 0 for running in self._filters):
            raise empty_filter()

    def forward(self, obs: Observation, state: Any) -> tuple[Tensor, Observation, tuple[Tensor, ...]]:
        lengths = None
        if state:
            first = tree.flatten(obs)[0]
            lengths = first.new_ones(first.shape[0], dtype=torch.long)
        scores, state = self.model.actiondist_scores({"obs": obs}, obs, list(state), lengths)
        return scores, obs, tuple(state)

    def initial_state(self, rows: int) -> tuple[Tensor, ...]:
        return tuple(torch.stack([torch.as_tensor(values)] * rows) for values in self.model.get_initial_state())

    def normalize(self, obs: Observation) -> Observation:
        for running in self._filters:
            obs = normalized(obs, running)
        return obs


def _refuse_other_inputs(network: Any) -> None:
    settings = network.model_config
    names = ["use_attention"]
    if settings["use_lstm"]:
        names += ["lstm_use_prev_action", "lstm_use_prev_reward"]
    for name in names:
        if settings[name]:
            raise NotReproducible(name)
