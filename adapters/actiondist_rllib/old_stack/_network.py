"""A checkpoint's ModelV2 and filter, without the algorithm around them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import tree
from ray.rllib.policy import Policy
from torch import Tensor

from actiondist_rllib._network import Network, needs_more, normalised, not_configured
from actiondist_rllib.old_stack._model import HeadModel


class ModelNetwork(Network):
    def __init__(self, path: Path) -> None:
        super().__init__()
        policy = Policy.from_checkpoint(str(path))
        if not isinstance(getattr(policy, "model", None), HeadModel):
            raise not_configured(path.name)
        self.model, self.decoder = policy.model, policy.model.decoder
        self.observation_space, settings = self.decoder.observation_space, policy.model.network.model_config
        recurrent = ("lstm_use_prev_action", "lstm_use_prev_reward") if settings["use_lstm"] else ()
        for name in ("use_attention", *recurrent):
            if settings[name]:
                raise needs_more(name)
        self._filters = [each.filter for each in policy.agent_connectors.connectors if hasattr(each, "filter")]

    def forward(self, obs: Any, state: Any) -> tuple[Tensor, Any, Any]:
        first = tree.flatten(obs)[0]
        lengths = first.new_ones(first.shape[0], dtype=torch.long) if state else None
        scores, state = self.model.actiondist_scores({"obs": obs}, list(state), lengths)
        return scores, obs, tuple(state)

    def initial_state(self, rows: int) -> Any:
        return tuple(torch.stack([torch.as_tensor(values)] * rows) for values in self.model.get_initial_state())

    def normalise(self, obs: Any) -> Any:
        for running in self._filters:
            obs = normalised(obs, running)
        return obs
