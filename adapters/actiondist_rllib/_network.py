"""What serving needs of a trained policy, on either stack."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

import torch
import tree
from gymnasium import Space
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor, nn

from actiondist_gym import Decoder


class Memory(NamedTuple):
    """What a batch of episodes carries from one step to the next. It has no rows if the policy needs none."""

    rows: int = 0
    state: Any = None
    episodes: Any = None
    action: Any = None


class Network(nn.Module, abc.ABC):
    """From raw observations to scores, and from those to actions."""

    decoder: Decoder
    observation_space: Space[Any]
    epsilon: float | None = None  # set if the scores are Q-values

    @abc.abstractmethod
    def forward(self, obs: Any, state: Any) -> tuple[Tensor, Any, Any]:
        """For filtered observations: the scores, the observation as the decoder takes it, and the next state."""

    @abc.abstractmethod
    def initial_state(self, rows: int) -> Any:
        """Empty unless the network is recurrent."""

    @abc.abstractmethod
    def normalise(self, obs: Any) -> Any:
        """The filter, in torch."""

    def check_exportable(self) -> None:
        """Raises if more than `normalise` comes before `forward`."""

    def prepare(self, obs: Any, rows: int, memory: Memory) -> tuple[Any, Any]:
        """The network's input for a batch of arrays, and the episodes to keep, if any."""
        return self.normalise(tree.map_structure(torch.as_tensor, obs)), None

    def step(self, obs: Any, rows: int, memory: Memory) -> tuple[Tensor, Any, Memory]:
        obs, episodes = self.prepare(obs, rows, memory)
        scores, seen, state = self(obs, memory.state if memory.rows else self.initial_state(rows))
        return scores, seen, Memory(rows, state, episodes) if episodes or tree.flatten(state) else Memory()

    def policy(self, scores: Tensor, obs: Any) -> Any:
        if self.epsilon is not None:
            return self.decoder.table.policy(self.decoder.q_values(scores, obs), self.epsilon)
        return self.decoder.policy(scores, obs)

    @torch.no_grad()
    def choose(self, scores: Tensor, obs: Any, greedy: bool) -> Any:
        if greedy and self.epsilon is not None:
            return self.decoder.table.action(self.decoder.q_values(scores, obs).argmax(-1))
        return self.policy(scores, obs).mode if greedy else self.policy(scores, obs).sample()


def normalised(values: Tensor, running: Any) -> Tensor:
    """What one of RLlib's running filters gives, without updating it."""
    result, stats = values.double(), running.running_stats
    result = result - torch.tensor(stats.mean) if running.demean else result
    result = result / torch.tensor(stats.std + SMALL_NUMBER) if running.destd else result
    return (result.clamp(-running.clip, running.clip) if running.clip else result).to(values.dtype)


def not_configured(name: str) -> ValueError:
    return ValueError(
        f"The policy {name!r} was not trained through configure(), or is scripted, so it has no head. Open it with "
        "RLlib's own from_checkpoint."
    )


def needs_more(cause: str) -> ValueError:
    return ValueError(f"With {cause} the policy needs more than act(obs) gets. Use Algorithm.from_checkpoint.")
