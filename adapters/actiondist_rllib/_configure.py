"""The one line that most users need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list
from torch import Tensor

from actiondist import Head
from actiondist_gym import Decoder, Force
from actiondist_rllib import _stored
from actiondist_rllib._guard import STACK, Guard, algorithm_of, check_settings
from actiondist_rllib._settings import NAMES, Options, is_head
from actiondist_rllib.new_stack._set_up import set_up as set_up_new_stack
from actiondist_rllib.old_stack._register import REGISTERED
from actiondist_rllib.old_stack._set_up import set_up as set_up_old_stack

_Config = TypeVar("_Config", bound=AlgorithmConfig)
_T = TypeVar("_T")
_PerPolicy: TypeAlias = _T | Mapping[str, _T] | None


def configure(
    config: _Config,
    *,
    head: _PerPolicy[Head] = None,
    transforms: Any = (),
    mask_key: str | None = Decoder.KEY_IF_PRESENT,
    mask_fn: _PerPolicy[Callable[[Any], Any]] = None,
    logits_fn: _PerPolicy[Callable[[Tensor, Any], Tensor]] = None,
    force: _PerPolicy[Force] = None,
    feature_keys: _PerPolicy[Sequence[str]] = None,
    flatten: bool = True,
) -> _Config:
    """Adds action masking, or any head, to an algorithm's config. Call it once, after all other settings.

    It keeps RLlib's encoders, your model settings and your own RLModule or ModelV2. The callables get
    the observation as a batch of tensors. Each policy gets its own copy of them and of the head. `head`,
    `mask_fn`, `logits_fn`, `force` and `feature_keys` may each be a dict from a policy's id to its own.

    Args:
        config: Changed in place, and returned.
        head: By default the one named by `custom_action_dist`, or else what `head_for` gives.
        transforms: For the default head.
        mask_key: The observation's key for the mask. The default may be absent, and None ignores any mask.
        mask_fn: `mask_fn(obs)` gives the mask. If the observation has one too, both apply.
        logits_fn: `logits_fn(scores, obs)` edits the network's output, before transforms and mask.
        force: Takes an action whenever a condition holds.
        feature_keys: The observation's keys that the network sees; by default all but the mask's.
        flatten: False gives your own module or model those keys as they are, and not joined into one vector.

    Raises:
        ValueError: If a setting would defeat the mask. Faults that depend on the environment's spaces
            are raised when the algorithm is built.
    """
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(f"configure() needs an AlgorithmConfig such as PPOConfig(), not a {type(config).__name__}.")
    if hasattr(config, STACK):
        raise ValueError("configure() was already called on this config. Pass all the options in one call.")
    check_settings(config)
    algorithm, name = algorithm_of(config), config.model.get("custom_action_dist")
    if config.enable_rl_module_and_learner:
        name = config.model_config.get("custom_action_dist") or name
    transforms = list(transforms) if isinstance(transforms, Iterator) else transforms
    if name is not None:
        if head is not None or name not in (*NAMES, *REGISTERED):
            raise ValueError(
                f"custom_action_dist={name!r} must be one of {[*NAMES, *REGISTERED]}, and cannot go with head=. "
                "Use register(name, head) to add a name."
            )
        head, name = (REGISTERED[name], None) if name in REGISTERED else (None, name)
    if head is not None and transforms:
        raise ValueError(
            "transforms= cannot be combined with head=, which has its own transforms. Pass them to the head's "
            "constructor, not to configure()."
        )
    options = Options(
        head=head,
        name=name,
        transforms=transforms,
        mask_key=mask_key,
        mask_fn=mask_fn,
        logits_fn=logits_fn,
        force=force,
        feature_keys=feature_keys,
        flatten=bool(flatten),
        offline=algorithm in ("BC", "MARWIL"),
        vtrace=algorithm in ("APPO", "IMPALA"),
        replays=algorithm in ("DQN", "SAC"),
        hides_keys=True,
        keeps_order=True,
    )
    _check_options(options, set(config.policies))

    new_stack, callbacks = config.enable_rl_module_and_learner, force_list(config.callbacks_class)
    if new_stack:
        set_up_new_stack(config, options, algorithm)
    else:
        set_up_old_stack(config, options)
    if callbacks == [RLlibCallback]:
        config.callbacks_class = Guard
    elif new_stack:
        config.callbacks_class = [Guard, *callbacks]
    elif len(callbacks) == 1 and isinstance(callbacks[0], type):
        config.callbacks_class = _stored.wrap(Guard, callbacks[0])
    else:  # RLlib's way to combine callbacks drops some of their methods, so it is the last resort
        config.callbacks_class = make_multi_callbacks([Guard, *callbacks])
        config.callbacks_class.guards_masks = True
    config.environment(disable_env_checking=True)  # the check takes a random step, unmasked
    setattr(config, STACK, new_stack)
    return config


def _check_options(options: Options, policies: set[str]) -> None:
    if unknown := options.policies() - policies:
        raise ValueError(
            f"A dict of options names {sorted(unknown)}, but the policies are {sorted(policies)}. For the parts of "
            "a Dict action, use CompositeHead."
        )
    kinds: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "head": ("Head", is_head),
        "force": ("Force", lambda value: isinstance(value, Force)),
        **dict.fromkeys(["mask_fn", "logits_fn"], ("Callable", callable)),
    }
    for each in map(options.for_policy, policies):
        for name, (kind, fits) in kinds.items():
            if (value := getattr(each, name)) is not None and not fits(value):
                raise TypeError(f"{name} must be a {kind}, not {value!r}.")
