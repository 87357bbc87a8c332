"""An actor-critic policy that ends in a head. Saved models name this module and all that is public in it."""

from __future__ import annotations

import abc
import contextlib
import copy
import copyreg
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from actiondist.authoring import can_check
from actiondist_gym import Decoder
from actiondist_sb3._algorithm import (
    building_algorithm,
    refuse_callers_callbacks,
    refuse_unsuitable,
    running_algorithm,
)
from actiondist_sb3._extractors import build_extractor, default_extractor
from actiondist_sb3._metrics import MetricsLog
from actiondist_sb3._normalize import refuse_normalized_mask

# A batch of tensors, or a dict of them.
Observation: TypeAlias = Any

# The Decoder's arguments, in the order in which they are stored. Format 1 has the first three.
_OPTIONS = ("head", "transforms", "mask_key", "mask_fn", "logits_fn", "force", "feature_keys")


class PolicyClass(abc.ABCMeta):
    """The type of the classes that `policy_class` makes, whose pickle says how to make them again."""


def policy_class(options: tuple[Any, ...], bases: tuple[type, ...] = ()) -> Any:
    bases = bases or (HeadPolicy,)
    return PolicyClass(bases[0].__name__, bases, {"default_options": options, "__module__": __name__})


def _reduce(cls: type) -> Any:
    options = vars(cls).get("default_options")
    return cls.__qualname__ if options is None else (policy_class, (options, cls.__bases__))


copyreg.pickle(PolicyClass, _reduce)


class Distribution:
    """What Stable-Baselines3 asks of a distribution."""

    def __init__(self, distribution: Any, dtype: torch.dtype) -> None:
        self.distribution, self._dtype = distribution, dtype

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    def sample(self) -> Tensor:
        return self.distribution.sample()

    def mode(self) -> Tensor:
        return self.distribution.mode

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.distribution.log_prob(self._read(actions))

    def along(self, actions: Tensor) -> Distribution:
        return Distribution(self.distribution.along(self._read(actions)), self._dtype)

    def _read(self, actions: Tensor) -> Tensor:
        """The buffer has a shape and a dtype of its own."""
        return actions.reshape(self.distribution.batch_shape + self.distribution.event_shape).to(self._dtype)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()


@contextlib.contextmanager
def with_advice(decoder: Decoder, obs: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        keys = ", ".join(repr(key) for key in decoder.mask_keys if obs[key].is_floating_point())
        if not keys:
            raise
        raise ValueError(f"{error} If VecNormalize is on, leave {keys} out of its norm_obs_keys.") from None


def _build_decoder(observations: Space[Any], actions: Space[Any], options: dict[str, Any]) -> Decoder:
    try:
        return Decoder(observations, actions, **options)
    except ValueError as error:
        mask_space = getattr(observations, "spaces", {}).get(options["mask_key"])
        if mask_space is None or not is_image_space(mask_space):
            raise
        raise ValueError(
            f"{error} Stable-Baselines3 takes the mask's space for an image, so VecTransposeImage may have moved its "
            "last axis to the front. Declare it as MultiBinary."
        ) from None


def _refuse_nested(actions: Space[Any]) -> None:
    if isinstance(actions, (spaces.Dict, spaces.Tuple)):
        raise ValueError(f"Stable-Baselines3's buffers take one array, not {actions}. Use PackActions(env).")
    if isinstance(actions, spaces.MultiDiscrete) and actions.nvec.size != len(actions.nvec):
        raise ValueError(
            f"Stable-Baselines3's buffers take only a flat MultiDiscrete, not {actions}. Use PackActions(env), or "
            "FlattenActions."
        )


def _refuse_inexact(actions: Space[Any]) -> None:
    """The rollout buffer hands the learner its actions as float32."""
    if isinstance(actions, (spaces.Discrete, spaces.MultiDiscrete)) and np.abs(actions.start).max() >= 2**24:
        raise ValueError(f"Stable-Baselines3 would round the actions of {actions} to float32. Count them from 0.")


def _refuse_free_box(actions: Space[Any]) -> None:
    """With no head, mask or parts, a Box needs nothing of ours. So its user has probably forgotten one of them."""
    if isinstance(actions, spaces.Box) and not hasattr(actions, "unpacked"):
        raise ValueError(
            f"policy_for takes Discrete, MultiDiscrete or MultiBinary actions, not {actions} with no mask. For a Box, "
            "use BinActions, give it limits, or pass a head such as BoundedHead."
        )


class WithDecoder(BasePolicy):
    """Shows a policy's network only the features."""

    default_options: tuple[Any, ...] = (None, (), Decoder.KEY_IF_PRESENT)
    decoder: Decoder
    _checked_env_id: int | None = None  # not the environment itself, which would be pickled with the policy

    def _set_up_decoder(self, observations: Space[Any], actions: Space[Any], options: Any, q_values: bool) -> None:
        self._options = cloudpickle.loads(options) if isinstance(options, bytes) else options or self.default_options
        given = dict(zip(_OPTIONS, copy.deepcopy(self._options), strict=False))  # models must not share weights
        _refuse_nested(actions)
        # Not as a submodule: its parts are registered under the keys that saved models have.
        vars(self)["decoder"] = decoder = _build_decoder(observations, actions, given)
        if given["head"] is None and given.get("mask_fn") is None and decoder.mask_key is None:
            _refuse_free_box(actions)
        decoder.rehearse(q_values=q_values)
        if decoder.changes_nothing and given["head"] is None and given["mask_key"] and not given.get("feature_keys"):
            warnings.warn(
                "The policy finds no mask in the observation, so it will take any action. If the environment has one, "
                "name its key with mask_key, or wrap the environment in MaskInObservation, outside any wrapper that "
                "flattens the observation. If it has none, pass policy_for(mask_key=None).",
                stacklevel=3,
            )
        else:
            self._check_environment(building_algorithm(self))

    def _check_environment(self, algorithm: BaseAlgorithm | None) -> None:
        """Looks at each of the algorithm's environments once. `set_env` can bring a new one at any time."""
        if algorithm is None or id(algorithm.env) == self._checked_env_id:
            return
        self._checked_env_id = id(algorithm.env)
        try:
            self.decoder.check_environment(algorithm.env)
        except ValueError as error:  # only a warning, since programs that ignore such a mask must keep working
            warnings.warn(str(error), stacklevel=4)

    def obs_to_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        space = self.observation_space
        if isinstance(observation, dict) and isinstance(space, spaces.Dict) and observation.keys() - space.keys():
            raise ValueError(
                f"The observation has the keys {list(observation)}, but the policy takes {list(space)}. Pass one from "
                "the environment with its wrappers on. For PackActions, env.observation(obs) converts it."
            )
        return super().obs_to_tensor(observation)

    def make_features_extractor(self) -> Any:
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            keys: Sequence[Any] = self.decoder.feature_keys or ()
            space = spaces.Dict([(key, space[key]) for key in keys])
        return build_extractor(self.features_extractor_class, space, self.features_extractor_kwargs)


class ActorWithHead(WithDecoder, ActorCriticPolicy):
    _is_recurrent = False
    _is_in_rollout = False  # since the last update

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], *args: Any, options: Any = None, **kwargs: Any
    ) -> None:
        self._refuse_unsuitable(building_algorithm(self))
        if kwargs.get("use_sde"):
            raise ValueError(
                "A head explores by sampling from its own distribution, so policy_for works only without gSDE. Drop "
                "use_sde."
            )
        self._set_up_decoder(observation_space, action_space, options, q_values=False)
        _refuse_inexact(action_space)
        if not type(self)._get_action_dist_from_latent.__module__.startswith(("stable_baselines3", "actiondist_sb3")):
            warnings.warn("_get_action_dist_from_latent is never called. Pass a head or a logits_fn.", stacklevel=2)
        _warn_of_unused_std(kwargs.get("log_std_init", 0.0), action_space)
        kwargs.setdefault("features_extractor_class", default_extractor(observation_space))
        # The base class sizes a distribution of its own from the action space, and takes only flat ones.
        super().__init__(observation_space, spaces.Discrete(self.decoder.head.param_size), *args, **kwargs)
        self.action_space = action_space
        self._example = torch.as_tensor(self.decoder.padding.action)
        self._metrics_log = MetricsLog()

    def _refuse_unsuitable(self, algorithm: BaseAlgorithm | None) -> None:
        """A policy that is built with no algorithm is checked when one first trains it."""
        if algorithm is not None:
            refuse_unsuitable(algorithm, self._is_recurrent, self.default_options[0])

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        for name, module in sorted(self.decoder.named_children()):
            self.add_module(name, module)
        self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, self.decoder.head.param_size)
        # Small whatever ortho_init says, for Ordinal's sake, unless it is a context for the head's own layers.
        self.init_weights(self.action_net, gain=1.0 if self.decoder.head.follows_paths else 0.01)
        self.optimizer = self.optimizer_class(self.parameters(), **{"lr": lr_schedule(1), **self.optimizer_kwargs})

    def _get_constructor_parameters(self) -> dict[str, Any]:
        extra = {"options": cloudpickle.dumps(self._options), "share_features_extractor": self.share_features_extractor}
        return super()._get_constructor_parameters() | extra

    def set_training_mode(self, mode: bool) -> None:
        if mode:
            self._end_rollout()
        super().set_training_mode(mode)

    def _end_rollout(self) -> None:
        algorithm = running_algorithm(self)
        self._refuse_unsuitable(algorithm)
        if algorithm is not None:
            self._metrics_log.record_rollout(self.decoder, algorithm.logger)
        elif self._is_in_rollout:
            warnings.warn(
                "This policy is trained outside a Stable-Baselines3 algorithm, so its metrics are not logged. Get "
                "them from policy.decoder.meter.read().metrics().",
                stacklevel=3,
            )
        self._is_in_rollout = False

    def _policy(self, latent: Tensor, obs: Observation, is_rollout: bool = False) -> Distribution:
        params = self.action_net(latent)
        is_step = is_rollout and not torch.is_grad_enabled()
        if is_step and not self._is_in_rollout and not torch.compiler.is_compiling():
            self._start_rollout(obs)
        with with_advice(self.decoder, obs):
            policy = self.decoder.policy(params, obs)
        if is_step:
            self.decoder.meter.add(self.decoder.policy, params, obs)
        return Distribution(policy, self._example.dtype)

    def _start_rollout(self, obs: Observation) -> None:
        refuse_callers_callbacks(self)
        algorithm = running_algorithm(self)
        refuse_normalized_mask(algorithm, self.decoder)
        self._check_environment(algorithm)
        _warn_of_rounding(obs, self.observation_space)
        self._is_in_rollout = True

    def _check_stored(self, log_prob: Tensor, actions: Tensor) -> None:
        is_learning = self.training or torch.is_grad_enabled()  # anyone else may want an illegal action's -inf
        if is_learning and can_check(log_prob) and not log_prob.isfinite().all():
            is_users_data = running_algorithm(self) is None
            self.decoder.check_stored(log_prob, actions, offline=is_users_data)

    def _features(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """The actor's and the critic's."""
        features = self.extract_features(obs)
        if isinstance(features, tuple):
            return features
        return features, features

    def _values(self, features: Tensor) -> Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(features))


def _warn_of_unused_std(log_std_init: float, action_space: Space[Any]) -> None:
    if log_std_init != 0 and isinstance(action_space, spaces.Box):
        warnings.warn(
            f"log_std_init={log_std_init} has no effect, because the head makes the standard deviations. Pass "
            f"GaussianHead(..., scale={math.exp(log_std_init):.3g}), or add it to their scores with logits_fn: under "
            "GaussianHead and BoundedHead they are the second half.",
            stacklevel=3,
        )


def _warn_of_rounding(obs: Observation, space: Space[Any]) -> None:
    """The rollout buffer has the space's dtype, which VecNormalize leaves as it was."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            _warn_of_rounding(obs[key], part)
    elif np.issubdtype(space.dtype, np.integer) and obs.is_floating_point() and obs.frac().any():
        warnings.warn(
            f"An observation in {space} holds fractions, as it does after VecNormalize. Stable-Baselines3 stores it as "
            "integers, so the learner would get another input than the sampler. Declare it as a float32 Box, for "
            "example with gymnasium.wrappers.DtypeObservation.",
            stacklevel=1,
        )


class HeadPolicy(ActorWithHead):
    def forward(self, obs: Observation, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        for_actor, for_critic = self._features(obs)
        distribution = self._policy(self.mlp_extractor.forward_actor(for_actor), obs, is_rollout=True)
        actions = distribution.get_actions(deterministic)
        return actions, self._values(for_critic), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Observation, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for_actor, for_critic = self._features(obs)
        distribution = self._policy(self.mlp_extractor.forward_actor(for_actor), obs).along(actions)
        log_prob = distribution.log_prob(actions)
        self._check_stored(log_prob, actions)
        return self._values(for_critic), log_prob, distribution.entropy()

    def get_distribution(self, obs: Observation) -> Any:
        return self._policy(self.mlp_extractor.forward_actor(self._features(obs)[0]), obs)
