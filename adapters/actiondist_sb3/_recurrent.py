"""A policy for sb3-contrib's RecurrentPPO that ends in a head. Saved models name this module and its class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import Tensor

from actiondist_sb3._policy import ActorWithHead, Distribution


class RecurrentHeadPolicy(ActorWithHead, RecurrentActorCriticPolicy):
    """sb3-contrib's code runs the LSTMs, and then asks for a distribution without saying for which observation."""

    _is_recurrent = True

    def forward(self, obs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._seeing(obs, is_rollout=True):
            return super().forward(obs, *args, **kwargs)

    def get_distribution(self, obs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._seeing(obs):
            return super().get_distribution(obs, *args, **kwargs)

    def evaluate_actions(self, obs: Any, actions: Tensor, *args: Any, **kwargs: Any) -> Any:
        live = _any_set(obs, actions) if not self._zeros_are_a_step(obs) else None
        actions = actions.reshape(len(actions), *self._example.shape).to(self._example.dtype)
        if live is not None:
            actions = torch.where(live.view(-1, *[1] * self._example.dim()), actions, self._example.to(actions))
        with self._seeing(obs, stored={"action": actions, "live": live}):
            values, log_prob, entropy = super().evaluate_actions(obs, actions, *args, **kwargs)
        if self.training:
            self.decoder.check_stored(log_prob, actions)
        return values, log_prob, entropy

    def _zeros_are_a_step(self, like: Any) -> bool:
        """Sequences are padded with zeros, and the policy is not told where. If zeros are a legal step, no matter."""
        obs = {key: torch.zeros_like(v[:1]) for key, v in like.items()} if isinstance(like, dict) else like[:1] * 0
        with contextlib.suppress(ValueError), torch.no_grad():
            policy = self.decoder.policy(torch.zeros(1, self.decoder.head.param_size, device=self.device), obs)
            return bool(policy.log_prob(torch.zeros_like(self._example[None], device=self.device)).isfinite())
        return False

    @contextlib.contextmanager
    def _seeing(self, obs: Any, **options: Any) -> Iterator[None]:
        # On the instance, so that a subclass's method cannot go round the mask.
        vars(self)["_get_action_dist_from_latent"] = functools.partial(self._distribution, obs=obs, **options)
        try:
            yield
        finally:
            del vars(self)["_get_action_dist_from_latent"]

    def _distribution(self, latent: Tensor, obs: Any, is_rollout: bool = False, stored: Any = None) -> Distribution:
        if stored is None:
            return self._policy(latent, obs, is_rollout)
        policy = self.decoder.distribution(self.decoder(self.action_net(latent), obs, **stored))
        return Distribution(policy.along(stored["action"]), self._example.dtype)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        lstm = {"lstm_hidden_size": self.lstm_actor.hidden_size, "n_lstm_layers": self.lstm_actor.num_layers}
        others = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")}
        return super()._get_constructor_parameters() | lstm | others


def _any_set(obs: Any, actions: Tensor) -> Tensor:
    parts = [actions, *(obs.values() if isinstance(obs, dict) else [obs])]
    return torch.stack([part.reshape(len(part), -1).bool().any(-1) for part in parts]).any(0)
