"""A trained model as an ONNX graph."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from actiondist_gym import LoadedPolicy, TrainedNetwork
from actiondist_sb3._dqn import MaskedDQN, MaskedQPolicy
from actiondist_sb3._policy import ActorWithHead, Observation
from actiondist_sb3._preprocessing import Preprocessing


def export_onnx(model: BaseAlgorithm, path: str | os.PathLike[str]) -> None:
    """Writes the greedy policy of a model with `policy_for`, or of a `MaskedDQN`. It needs the extra `onnx`.

    The graph is that of `LoadedPolicy.export_onnx`, and gives the actions of `model.predict(deterministic=True)`. It
    takes raw observations, as it includes the `VecNormalize` and `VecTransposeImage` of the model's environment. So
    load a saved model with that environment. With `VecFrameStack` or a wrapper of your own, it takes their output.
    An LSTM's state is "state_in.c" and "state_in.h", each `(rows, layers, hidden)`, and zeros start an episode.

    Raises:
        ValueError: If the graph could not normalise its input as training did.
    """
    if not isinstance(getattr(model, "policy", None), (ActorWithHead, MaskedQPolicy)):
        raise TypeError(f"export_onnx takes a model whose policy is from policy_for(), or a MaskedDQN, not {model!r}.")
    if _learnt_behind_vec_normalize(model) and model.get_vec_normalize_env() is None:
        raise ValueError(
            "This model was trained with VecNormalize, whose statistics Stable-Baselines3 saves in a separate file. "
            f"Load it with them: {type(model).__name__}.load(path, env=VecNormalize.load(statistics_path, venv))."
        )
    LoadedPolicy(_ModelNetwork(model)).export_onnx(path)


def _learnt_behind_vec_normalize(model: BaseAlgorithm) -> bool:
    if isinstance(model, MaskedDQN):  # which keeps its last original observation in any case
        return model._learnt_behind_vec_normalize
    return model._last_original_obs is not None


class _ModelNetwork(TrainedNetwork):
    """A copy of a model's policy on the CPU, so that exporting leaves the model as it was."""

    def __init__(self, model: BaseAlgorithm) -> None:
        policy: Any = copy.deepcopy(model.policy).cpu()
        epsilon = None
        if isinstance(policy, MaskedQPolicy):
            epsilon = 0.0
            policy.decoder.rehearse(q_values=True)  # whose checks read values, and so must run before the export
        super().__init__(policy.decoder, epsilon)
        self.policy = policy
        self.preprocessing = Preprocessing(model.get_env(), model.observation_space)
        self.observation_space = self.preprocessing.raw_space

    def normalize(self, obs: Observation) -> Observation:
        return self.preprocessing(obs)

    def initial_state(self, rows: int) -> dict[str, Tensor]:
        if not hasattr(self.policy, "lstm_actor"):
            return {}
        lstm = self.policy.lstm_actor
        return {name: torch.zeros(rows, lstm.num_layers, lstm.hidden_size) for name in ("h", "c")}

    def forward(self, obs: Observation, state: Any) -> tuple[Tensor, Observation, dict[str, Tensor]]:
        policy = self.policy
        if isinstance(policy, MaskedQPolicy):
            return policy.q_net.forward(obs), obs, {}  # without the hook that masks them
        features = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
        if state:
            features, state = self._step_lstm(features, state)
        return policy.action_net(policy.mlp_extractor.forward_actor(features)), obs, state

    def _step_lstm(self, features: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The graph's state has the rows first, and torch's has the layers first."""
        before = (state["h"].transpose(0, 1), state["c"].transpose(0, 1))
        output, (hidden, cell) = self.policy.lstm_actor(features.unsqueeze(0), before)
        return output.squeeze(0), {"h": hidden.transpose(0, 1), "c": cell.transpose(0, 1)}
