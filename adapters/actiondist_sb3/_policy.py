"""An actor-critic policy that ends in a head. Saved models name this module and all that is public in it."""

from __future__ import annotations

import abc
import contextlib
import copy
import copyreg
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from actiondist import Head
from actiondist_gym import Decoder, Force
from actiondist_sb3._algorithm import calling_algorithm, record_metrics, refuse_unsuitable

# The Decoder's arguments, in the order in which they are stored. Format 1 has the first three.
_OPTIONS = ("head", "transforms", "mask_key", "mask_fn", "logits_fn", "force", "feature_keys")


def policy_for(
    head: Head | None = None,
    *,
    transforms: Any = (),
    mask_key: str | None = Decoder.KEY_IF_PRESENT,
    mask_fn: Callable[[Any], Any] | None = None,
    logits_fn: Callable[[Tensor, Any], Tensor] | None = None,
    force: Force | None = None,
    feature_keys: Sequence[str] | None = None,
    recurrent: bool = False,
) -> type[ActorCriticPolicy]:
    """A policy class for stock PPO, A2C and TRPO, as in `PPO(policy_for(), env)`, and for `MaskedDQN`.

    With `recurrent`, it is for sb3-contrib's RecurrentPPO. The other arguments are those of `actiondist_gym.Decoder`.
    Each model gets its own copy of them.
    """
    transforms = list(transforms) if isinstance(transforms, Iterator) else transforms
    if head is not None and (transforms or not hasattr(head, "distribution")):
        raise ValueError(f"Pass either a head or transforms, not {head!r} and {transforms!r}.")
    options = (head, transforms, mask_key, mask_fn, logits_fn, force, feature_keys)
    if not recurrent:
        return policy_class(options)
    from actiondist_sb3._recurrent import RecurrentHeadPolicy  # which needs sb3-contrib

    return policy_class(options, (RecurrentHeadPolicy,))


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


def default_extractor(space: Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    return NatureCNN if is_image_space(space) else FlattenExtractor


@contextlib.contextmanager
def with_advice(decoder: Decoder, obs: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        key = decoder.mask_key
        if key is None or not obs[key].is_floating_point():
            raise
        raise ValueError(f"{error} If VecNormalize is on, leave {key!r} out of its norm_obs_keys.") from None


class WithDecoder(BasePolicy):
    """Shows a policy's network only the features."""

    default_options: tuple[Any, ...] = (None, (), Decoder.KEY_IF_PRESENT)
    decoder: Decoder

    def _set_up_decoder(self, observations: Space[Any], actions: Space[Any], options: Any, q_values: bool) -> None:
        self._options = cloudpickle.loads(options) if isinstance(options, bytes) else options or self.default_options
        given = dict(zip(_OPTIONS, copy.deepcopy(self._options), strict=False))  # models must not share weights
        has_limits = given["head"] is not None or given.get("mask_fn")
        if isinstance(actions, (spaces.Dict, spaces.Tuple)) or (isinstance(actions, spaces.Box) and not has_limits):
            raise ValueError(
                f"policy_for takes Discrete, MultiDiscrete or MultiBinary actions, not {actions}. For a Box, use "
                "BinActions, or pass a head such as BoundedHead."
            )
        if isinstance(actions, spaces.MultiDiscrete) and actions.nvec.size != len(actions.nvec):
            raise ValueError(
                f"Stable-Baselines3's buffers take only a flat MultiDiscrete, not {actions}. Declare "
                "MultiDiscrete(nvec.ravel()) and reshape the action in the environment, or use FlattenActions."
            )
        # Not as a submodule: its parts are registered under the keys that saved models have.
        vars(self)["decoder"] = decoder = Decoder(observations, actions, **given)
        decoder.rehearse(q_values=q_values)
        if decoder.changes_nothing and given["head"] is None and given["mask_key"] and not given.get("feature_keys"):
            warnings.warn(
                "The policy finds no mask in the observation, so it will take any action. If the environment has one, "
                "wrap it in MaskInObservation, outside any wrapper that flattens the observation. If it has none, "
                "pass policy_for(mask_key=None).",
                stacklevel=3,
            )

    def make_features_extractor(self) -> Any:
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            keys: Sequence[Any] = self.decoder.feature_keys or ()
            space = spaces.Dict([(key, space[key]) for key in keys])
        return self.features_extractor_class(space, **self.features_extractor_kwargs)


class ActorWithHead(WithDecoder, ActorCriticPolicy):
    _is_recurrent = False

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], *args: Any, options: Any = None, **kwargs: Any
    ) -> None:
        refuse_unsuitable(self._is_recurrent, self.default_options[0])
        if kwargs.get("use_sde"):
            raise ValueError("A head does its own exploring, so policy_for works only without gSDE. Drop use_sde.")
        self._set_up_decoder(observation_space, action_space, options, q_values=False)
        if not type(self)._get_action_dist_from_latent.__module__.startswith(("stable_baselines3", "actiondist_sb3")):
            warnings.warn("_get_action_dist_from_latent is never called. Pass a head or a logits_fn.", stacklevel=2)
        kwargs.setdefault("features_extractor_class", default_extractor(observation_space))
        # The base class sizes a distribution of its own from the action space, and takes only flat ones.
        super().__init__(observation_space, spaces.Discrete(self.decoder.head.param_size), *args, **kwargs)
        self.action_space = action_space
        padding = self.decoder.distribution(self.decoder.head.padding_logits(torch.zeros(())))
        self._example = torch.as_tensor(padding.placeholder)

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
        if mode and (algorithm := calling_algorithm("train")) is not None:  # so a rollout has just ended
            record_metrics(self.decoder, algorithm.logger)
        super().set_training_mode(mode)

    def _policy(self, latent: Tensor, obs: Any, is_rollout: bool = False) -> Distribution:
        params = self.action_net(latent)
        with with_advice(self.decoder, obs):
            policy = self.decoder.policy(params, obs)
        if is_rollout and not torch.is_grad_enabled():
            self.decoder.meter.add(self.decoder.policy, params, obs)
        return Distribution(policy, self._example.dtype)


class HeadPolicy(ActorWithHead):
    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        for_actor, for_critic = self._features(obs)
        distribution = self._policy(self.mlp_extractor.forward_actor(for_actor), obs, is_rollout=True)
        actions = distribution.get_actions(deterministic)
        return actions, self._values(for_critic), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for_actor, for_critic = self._features(obs)
        distribution = self._policy(self.mlp_extractor.forward_actor(for_actor), obs).along(actions)
        log_prob = distribution.log_prob(actions)
        if self.training:
            self.decoder.check_stored(log_prob, actions)
        return self._values(for_critic), log_prob, distribution.entropy()

    def get_distribution(self, obs: Any) -> Any:
        return self._policy(self.mlp_extractor.forward_actor(self._features(obs)[0]), obs)

    def _features(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.extract_features(obs)
        return features if isinstance(features, tuple) else (features, features)

    def _values(self, features: Tensor) -> Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(features))
