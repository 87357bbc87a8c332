"""A policy for sb3-contrib's RecurrentPPO that ends in a head. Saved models name this module and its class."""

from __future__ import annotations

from typing import Any

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from actiondist import ActionDistribution
from actiondist_sb3._policy import ActorWithHead, Distribution, Observation


class RecurrentHeadPolicy(ActorWithHead, RecurrentActorCriticPolicy):
    """sb3-contrib's methods ask for a distribution without saying for which observation, so these replace them."""

    _is_recurrent = True

    def forward(  # type: ignore[override]
        self, obs: Observation, lstm_states: RNNStates, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        latent, values, lstm_states = self._actor_and_critic(obs, lstm_states, episode_starts)
        distribution = self._policy(latent, obs, is_rollout=True)
        actions = distribution.get_actions(deterministic)
        return actions, values, distribution.log_prob(actions), lstm_states

    def get_distribution(self, obs: Observation, lstm_states: Any, episode_starts: Tensor) -> Any:  # type: ignore[override]
        features = BasePolicy.extract_features(self, obs, self.pi_features_extractor)
        memory, lstm_states = self._run(self.lstm_actor, features, lstm_states, episode_starts)
        return self._policy(self.mlp_extractor.forward_actor(memory), obs), lstm_states

    def evaluate_actions(  # type: ignore[override]
        self, obs: Observation, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        latent, values, _ = self._actor_and_critic(obs, lstm_states, episode_starts)

        # Sequences are padded with zeros, and the policy is not told where.
        padding = self.decoder.padding
        actions = actions.reshape(len(actions), *self._example.shape).to(self._example.dtype)
        live = padding.find_live(self._policy_of_equal_scores, obs, actions)
        if live is not None:
            actions = padding.fill_actions(actions, live)

        logits = self.decoder(self.action_net(latent), obs, action=actions, live=live)
        distribution = Distribution(self.decoder.distribution(logits).along(actions), self._example.dtype)
        log_prob = distribution.log_prob(actions)
        self._check_stored(log_prob, actions)
        return values, log_prob, distribution.entropy()

    def _actor_and_critic(
        self, obs: Observation, states: RNNStates, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, RNNStates]:
        """The input of `action_net`, the values, and the next states of both LSTMs."""
        actor_features, critic_features = self._features(obs)
        actor_memory, actor_state = self._run(self.lstm_actor, actor_features, states.pi, episode_starts)

        critic_state = actor_state
        if self.lstm_critic is not None:
            critic_memory, critic_state = self._run(self.lstm_critic, critic_features, states.vf, episode_starts)
        elif self.shared_lstm:  # which only the actor's loss trains
            critic_memory = actor_memory.detach()
            critic_state = (actor_state[0].detach(), actor_state[1].detach())
        else:
            assert self.critic is not None
            critic_memory = self.critic(critic_features)

        latent = self.mlp_extractor.forward_actor(actor_memory)
        return latent, self._values(critic_memory), RNNStates(actor_state, critic_state)

    def _run(self, lstm: nn.LSTM, features: Tensor, state: Any, episode_starts: Tensor) -> tuple[Tensor, Any]:
        """An LSTM's output, and its next hidden and cell states."""
        return self._process_sequence(features, state, episode_starts, lstm)

    def _policy_of_equal_scores(self, obs: Observation) -> ActionDistribution:
        return self.decoder.policy(torch.zeros(1, self.decoder.head.param_size, device=self.device), obs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        lstm = {"lstm_hidden_size": self.lstm_actor.hidden_size, "n_lstm_layers": self.lstm_actor.num_layers}
        others = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")}
        return super()._get_constructor_parameters() | lstm | others
