"""What serving needs of a trained network."""

from __future__ import annotations

import abc
from typing import Any, TypeAlias

import torch
from gymnasium import Space
from torch import Tensor, nn

from actiondist import ActionDistribution
from actiondist.authoring import Action, as_tensor
from actiondist_gym._decoder import Decoder
from actiondist_gym._spaces import map_leaves
from actiondist_gym._types import Observation

# A recurrent network's state: a dict or tuple of tensors `(rows, ...)`. It is empty for any other network.
State: TypeAlias = dict[str, Any] | tuple[Any, ...]


class TrainedNetwork(nn.Module, abc.ABC):
    """A framework's network as `LoadedPolicy` uses it. An adapter writes `forward`, and whatever else it needs.

    A step calls `preprocess`, `forward`, and then the decoder. An exported graph calls `normalize` for `preprocess`.

    Args:
        decoder: The one that the network was trained with.
        epsilon: For Q-learning, the chance of a random action when not greedy. None means that the scores are a head's.

    Attributes:
        observation_space: The environment's. Set it if preprocessing changes the space.
    """

    def __init__(self, decoder: Decoder, epsilon: float | None = None) -> None:
        super().__init__()
        self.decoder = decoder
        self.epsilon = epsilon
        self.observation_space: Space[Any] = decoder.observation_space

    @abc.abstractmethod
    def forward(self, obs: Observation, state: State) -> tuple[Tensor, Observation, State]:
        """For a preprocessed batch: the scores `(rows, width)`, the observation for the decoder, and the next state."""

    def initial_state(self, rows: int) -> State:
        """The state at the start of an episode."""
        return ()

    def normalize(self, obs: Observation) -> Observation:
        """The preprocessing that can be exported: from tensors to tensors, with no memory."""
        return obs

    def preprocess(
        self, obs: Observation, history: object, last_action: Action | None, is_step: bool
    ) -> tuple[Observation, object]:
        """The input of `forward`, and the history to keep for the next step, if any.

        Args:
            obs: A batch of arrays, as the environment gave them.
            history: What this returned one step earlier, and None at the start of an episode. Do not change it.
            last_action: The batch of actions that were taken then, if there is a history.
            is_step: False if the caller only looks at the policy, which must leave no trace.
        """
        tensors = map_leaves(lambda values, _: as_tensor(values), obs, self.observation_space)
        return self.normalize(tensors), None

    def check_exportable(self) -> None:
        """Raises if `preprocess` does more than `normalize`."""


@torch.no_grad()
def policy_of(network: TrainedNetwork, scores: Tensor, obs: Observation) -> ActionDistribution:
    decoder = network.decoder
    if network.epsilon is None:
        return decoder.policy(scores, obs)
    return decoder.table.policy(decoder.q_values(scores, obs), network.epsilon)


@torch.no_grad()
def greedy_action(network: TrainedNetwork, scores: Tensor, obs: Observation) -> Action:
    decoder = network.decoder
    if network.epsilon is None:
        return decoder.policy(scores, obs).mode
    return decoder.table.action(decoder.q_values(scores, obs).argmax(-1))
