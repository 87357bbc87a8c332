"""A trained policy, from an observation to an action."""

from __future__ import annotations

import os
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from actiondist import ActionDistribution
from actiondist._nested import map_tensors, tensors_in
from actiondist.authoring import Action
from actiondist_gym._spaces import to_env_action
from actiondist_gym._types import EnvAction, Observation
from actiondist_gym.serving._network import State, TrainedNetwork, greedy_action, policy_of
from actiondist_gym.serving._observations import read_batch
from actiondist_gym.serving._onnx import export_onnx

_Nested = TypeVar("_Nested")


class _Memory(NamedTuple):
    """What a batch of episodes carries from one step to the next."""

    rows: int
    state: State
    history: object
    last_action: Action | None = None


class _Output(NamedTuple):
    """The network's answer to a batch. `memory` is None if the policy needs none."""

    scores: Tensor
    obs: Observation
    memory: _Memory | None
    is_single: bool

    def as_given(self, values: _Nested) -> _Nested:
        """Without the batch dimension, if the observation had none."""
        if self.is_single:
            return map_tensors(lambda batch: batch[0], values)
        return values


class LoadedPolicy:
    """What `load_policy` gives. Its methods take one observation as the environment gives it, or a stacked batch.

    Args:
        network: An adapter's view of what its framework trained.

    Attributes:
        observation_space: The environment's.
        action_space: The environment's.
    """

    def __init__(self, network: TrainedNetwork) -> None:
        self._network = network.eval()
        self._memory: _Memory | None = None
        self.observation_space = network.observation_space
        self.action_space = network.decoder.action_space

    def act(self, obs: Observation, *, greedy: bool = True) -> EnvAction:
        """The action as the environment takes it. With an LSTM or a connector, each call is an episode's step."""
        output = self._run(obs, is_step=True)
        if greedy:
            action = greedy_action(self._network, output.scores, output.obs)
        else:
            action = policy_of(self._network, output.scores, output.obs).sample()
        if output.memory is not None:
            self._memory = output.memory._replace(last_action=action)
        return to_env_action(output.as_given(action), self.action_space)

    def distribution(self, obs: Observation) -> ActionDistribution:
        """The final policy, which leaves the episode where it is. That of DQN has its schedule's last epsilon."""
        output = self._run(obs, is_step=False)
        return policy_of(self._network, output.as_given(output.scores), output.as_given(output.obs))

    def scores(self, obs: Observation) -> Tensor:
        """The network's output before `logits_fn`, transforms and mask. It leaves the episode where it is."""
        output = self._run(obs, is_step=False)
        return output.as_given(output.scores)

    def reset(self) -> None:
        """Starts a new episode, in every row of a batch."""
        self._memory = None

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the greedy policy with a dynamic batch. It needs the extra `onnx`.

        The inputs are named by the observation's keys, joined by "." where they nest, or else "obs". The first output
        is "action", or those are "action.KEY" for its parts. An LSTM's state comes last, as "state_in..." and
        "state_out...". A name that is already taken gets a "_" at its end. The graph cannot raise, so make sure
        yourself that each row has a legal action.
        """
        export_onnx(self._network, path)

    @torch.no_grad()
    def _run(self, obs: Observation, is_step: bool) -> _Output:
        batch = read_batch(obs, self.observation_space)
        memory = self._memory
        if memory is None:
            memory = _Memory(batch.rows, self._network.initial_state(batch.rows), history=None)
        if memory.rows != batch.rows:
            raise ValueError(f"The policy is in {memory.rows} episodes, and this is {batch.rows}. Call reset() first.")

        inputs, history = self._network.preprocess(batch.obs, memory.history, memory.last_action, is_step)
        scores, seen, state = self._network(inputs, memory.state)
        if history is None and not tensors_in(state):
            return _Output(scores, seen, None, batch.is_single)
        return _Output(scores, seen, _Memory(batch.rows, state, history), batch.is_single)
