"""DQN with Q-values of -inf where illegal. Saved models name this module and all that is public in it."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize, is_vecenv_wrapped, unwrap_vec_normalize
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor

from actiondist_sb3._algorithm import building_algorithm, refuse_maskable_callback, running_algorithm
from actiondist_sb3._extractors import default_extractor
from actiondist_sb3._metrics import MetricsLog
from actiondist_sb3._normalize import normalize_for_replay, refuse_normalized_mask
from actiondist_sb3._policy import ActorWithHead, WithDecoder, policy_class, with_advice
from actiondist_sb3._vec_mask import MASK_KEY, VecMaskInObservation


class MaskedQPolicy(WithDecoder, DQNPolicy):
    """Comes before any DQN policy, and hooks a decoder to its two networks."""

    _is_checked = False

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], *args: Any, options: Any = None, **kwargs: Any
    ) -> None:
        _refuse_stock(building_algorithm(self))
        self._set_up_decoder(observation_space, action_space, options, q_values=True)
        super().__init__(observation_space, spaces.Discrete(self.decoder.table.size), *args, **kwargs)
        self.action_space = action_space
        # A replayed next observation may be a final one. Its value is then taken over all actions.
        self.q_net.register_forward_hook(_mask)
        self.q_net_target.register_forward_hook(_mask_tolerantly)
        self._metrics_log = MetricsLog()

    def make_q_net(self) -> Any:
        network = super().make_q_net()
        network.decoder = copy.deepcopy(self.decoder) if hasattr(self, "q_net") else self.decoder
        return network.to(self.device)

    def _predict(self, obs: Any, deterministic: bool = True) -> Tensor:
        return self.decoder.table.action(self.q_net(obs).argmax(-1))

    def set_training_mode(self, mode: bool) -> None:
        if mode and not self._is_checked:  # it may have been built alone, and then been given to an algorithm
            algorithm = running_algorithm(self)
            _refuse_stock(algorithm)
            self._is_checked = algorithm is not None
        super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"options": cloudpickle.dumps(self._options)}


def _refuse_stock(algorithm: BaseAlgorithm | None) -> None:
    if algorithm is not None and not isinstance(algorithm, MaskedDQN):
        raise ValueError(f"{type(algorithm).__name__} would explore without the mask. Use MaskedDQN.load.")


def _mask(network: Any, inputs: tuple[Any], q: Tensor) -> Tensor:
    with with_advice(network.decoder, inputs[0]):
        # In training, a subclass such as double DQN may ask it about next observations too.
        return network.decoder.q_values(q, inputs[0], on_error=_ignore if network.training else None)


def _mask_tolerantly(network: Any, inputs: tuple[Any], q: Tensor) -> Tensor:
    return network.decoder.q_values(q, inputs[0], on_error=_ignore)


def _ignore(error: ValueError) -> None: ...


class _AnyDiscreteSpace(OffPolicyAlgorithm):
    """Comes after DQN, which says that it takes only Discrete."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = None
        super().__init__(*args, **kwargs)


class MaskedDQN(DQN, _AnyDiscreteSpace):
    """Stable-Baselines3's DQN, with the same arguments, with action masking when it acts and in its target.

    It also takes MultiDiscrete and MultiBinary actions, with a Q-value for each tuple. For another `mask_key`, or for
    `mask_fn`, `logits_fn`, `force` or `feature_keys`, pass `policy_for(...)` as the policy.
    """

    policy: MaskedQPolicy
    _learnt_behind_vec_normalize = False

    def _setup_model(self) -> None:
        theirs: Any = self.policy_class
        options = MaskedQPolicy.default_options
        if issubclass(theirs, ActorWithHead):
            if theirs._is_recurrent:
                raise ValueError("MaskedDQN has no recurrent policy. Use sb3-contrib's RecurrentPPO.")
            self.policy_kwargs = {
                "features_extractor_class": default_extractor(self.observation_space),
                **self.policy_kwargs,
            }
            theirs, options = DQNPolicy, theirs.default_options
        if not issubclass(theirs, MaskedQPolicy):
            bases = (MaskedQPolicy,) if theirs is DQNPolicy else (MaskedQPolicy, theirs)
            self.policy_class = policy_class(options, bases)
        self._refuse_unsupported_buffer()
        super()._setup_model()
        buffer: Any = self.replay_buffer
        if not isinstance(self.action_space, spaces.Discrete) or self.action_space.start:  # it keeps their numbers
            buffer.action_space, buffer.action_dim = spaces.Discrete(self.policy.decoder.table.size), 1
            if buffer.actions.shape[-1] != 1 or buffer.actions.dtype != np.int64:
                buffer.actions = np.zeros((*buffer.actions.shape[:2], 1), np.int64)

    def _refuse_unsupported_buffer(self) -> None:
        if self.replay_buffer_class is not None or not isinstance(self.observation_space, spaces.Dict):
            return
        for name, is_set in (("n_steps", self.n_steps > 1), ("optimize_memory_usage", self.optimize_memory_usage)):
            if is_set:
                raise ValueError(
                    f"Stable-Baselines3 has no {name} for Dict observations, such as those with a mask. Drop it, or "
                    "put the mask in a Box observation and read it with policy_for(mask_fn=...)."
                )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._vec_normalize_env = normalize_for_replay(self.env)
        self._learnt_behind_vec_normalize = self._vec_normalize_env is not None  # which a saved model keeps
        refuse_normalized_mask(self, self.policy.decoder)
        self.policy._check_environment(self)
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        refuse_maskable_callback(callback)
        return total_timesteps, callback

    def get_vec_normalize_env(self) -> VecNormalize | None:
        if self.env is None:
            return None
        return unwrap_vec_normalize(self.env)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: Any = None) -> None:
        if any(info.get("TimeLimit.truncated") and MASK_KEY not in info for info in infos):
            self._warn_of_lost_final_mask()
        super()._update_info_buffer(infos, dones)

    def _warn_of_lost_final_mask(self) -> None:
        if self.env is not None and is_vecenv_wrapped(self.env, VecMaskInObservation):
            warnings.warn(
                "This VecEnv resets a truncated episode before its last mask can be read, so the target there is over "
                f"all actions, illegal ones too. Put that mask in info[{MASK_KEY!r}], or wrap each environment in "
                "MaskInObservation.",
                stacklevel=1,
            )

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        """As for DQN, but it explores only among the legal actions."""
        if deterministic:
            return self.policy.predict(observation, state, episode_start, deterministic)
        q, is_vector = self._q_values(observation)
        actions = self.policy.decoder.table.policy(q, self.exploration_rate).sample().cpu().numpy()
        return actions if is_vector else actions.squeeze(0), state

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> Any:
        epsilon = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        (q, _), decoder = self._q_values(self._last_obs), self.policy.decoder
        decoder.meter.add_q_values(q, epsilon)
        actions = decoder.table.policy(q, epsilon).sample()
        return actions.cpu().numpy(), decoder.table.index(actions).cpu().numpy()

    @torch.no_grad()
    def _q_values(self, observation: Any) -> tuple[Tensor, bool]:
        self.policy.set_training_mode(False)
        obs, is_vector = self.policy.obs_to_tensor(observation)
        return self.q_net(obs), is_vector

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        super().train(gradient_steps, batch_size)
        if self.logger.name_to_value["train/loss"] == math.inf:  # which has no gradient, so the weights are sound
            raise ValueError(
                "The replay buffer holds an action that is illegal under the mask that the learner computes. Force's "
                "when and mask_fn must depend on the observation alone, and not on what VecNormalize rescales. For a "
                "random or scheduled rule, use ForceActions."
            )

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        result = super().collect_rollouts(*args, **kwargs)
        is_last = self.num_timesteps >= self._total_timesteps or not result.continue_training
        self.policy._metrics_log.preview(self.policy.decoder, self.logger, exact=is_last)
        return result

    def dump_logs(self) -> None:
        self.policy._metrics_log.record_before_writing(self.policy.decoder, self.logger)
        super().dump_logs()
