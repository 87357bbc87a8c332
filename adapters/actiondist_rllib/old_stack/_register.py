"""The classic route: heads as `custom_action_dist` classes."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.algorithms.appo.appo_torch_policy import APPOTorchPolicy
from ray.rllib.algorithms.impala.impala_torch_policy import ImpalaTorchPolicy
from ray.rllib.models import ModelCatalog

from actiondist import Head
from actiondist_gym import Decoder
from actiondist_rllib._permanent import make_class
from actiondist_rllib._settings import NAMES, Options, is_head
from actiondist_rllib.old_stack._caller import calling_policy, is_restoring
from actiondist_rllib.old_stack._distribution import ModelDistribution
from actiondist_rllib.old_stack._policy import refuse_actions

# For `configure`, which on the new stack has no use for RLlib's registry.
REGISTERED: dict[str, Head] = {}


def register(name: str | None = None, head: Head | None = None) -> None:
    """Makes heads available as `custom_action_dist`. Calling it again is harmless.

    With no arguments it registers `"masked_categorical"`, `"masked_multi_categorical"`,
    `"joint_categorical"` and `"ordinal"`, which take their sizes from the action space. They read the
    model's output as the head's parameters, and -inf in it as illegal.

    RLlib's default API stack ignores `custom_action_dist`, unless you also call `configure`.

    Args:
        name: A name for your own head.
        head: That head.
    """
    if name is None and head is None:
        sources = {built_in: Options(name=built_in) for built_in in NAMES}
    elif isinstance(name, str) and head is not None and is_head(head):
        REGISTERED[name], sources = head, {name: Options(head=head)}
    else:
        raise TypeError(f"Call register() or register(name, head), not register({name!r}, {head!r}).")
    for key, source in sources.items():
        ModelCatalog.register_custom_action_dist(key, make_class(key, (_Registered,), {"source": source}))


class _Registered(ModelDistribution):
    source: Options
    _built: Decoder | None = None

    def __init__(self, inputs: Any, model: Any) -> None:
        super().__init__(inputs, model)
        cls = type(self)
        if cls._built is None or cls._built.action_space is not model.action_space:
            _refuse_unread_mask(model)
            cls._built = cls._decoder(model.action_space)
        self.decoder = cls._built
        self.errors = []
        self.dist = self.decoder.distribution(self.decoder(self.inputs, None, on_error=self.errors.append))

    @classmethod
    def _decoder(cls, space: Space[Any]) -> Decoder:
        refuse_actions(space, cls.source.head)
        if cls.source.head is None:
            return cls.source.decoder(spaces.Discrete(1), space)
        return Decoder(spaces.Discrete(1), space, head=cls.source.head)

    @classmethod
    def required_model_output_shape(cls, action_space: Space[Any], model_config: Any) -> int:
        decoder = cls._decoder(action_space)
        if list(decoder.parameters()):
            raise ValueError("RLlib would never train this head's parameters. Pass it to configure(config, head=...).")
        if isinstance(action_space, spaces.MultiDiscrete) and not decoder.changes_nothing:
            _refuse_vtrace()
        if isinstance(action_space, spaces.Box):
            _report_rescaling(decoder, action_space)
        return decoder.head.param_size


def _refuse_vtrace() -> None:
    policy = calling_policy("the algorithm is not APPO or IMPALA, which would misread this head's logits")
    if isinstance(policy, (APPOTorchPolicy, ImpalaTorchPolicy)):
        raise ValueError(
            "On the old API stack, APPO and IMPALA read a MultiDiscrete model's output as plain logits, so "
            "this custom_action_dist would get wrong importance ratios. Also call configure(config)."
        )


def _report_rescaling(decoder: Decoder, space: spaces.Box) -> None:
    """RLlib's `normalize_actions` maps floats from [-1, 1] to a bounded Box, and adds `low` to integers."""
    is_integer = np.issubdtype(space.dtype, np.integer)
    if is_integer:
        is_identity = not space.low.any()
    else:
        is_identity = bool((space.low == -1).all() and (space.high == 1).all())
    if is_identity or not space.is_bounded():
        return
    policy = calling_policy("normalize_actions is off, which would change this head's actions")
    is_remote = policy is not None and policy.config.get("worker_index", 0) > 0  # the local worker tells the user
    if policy is None or is_remote or not policy.config["normalize_actions"]:
        return

    message = (
        f"normalize_actions is on, so RLlib would rescale this custom_action_dist's actions to {space}, and the "
        "environment would not get what the head chose. Also call configure(config), or set "
        "config.environment(normalize_actions=False)."
    )
    typical_action = np.asarray(decoder.padding.action)
    may_be_meant = not is_integer and (np.abs(typical_action) <= 1).all()
    if not may_be_meant and not is_restoring():
        raise ValueError(message)
    warnings.warn(f"{message} Leave it on only if the head's actions are meant for [-1, 1].", stacklevel=1)


def _refuse_unread_mask(model: Any) -> None:
    space = getattr(model.obs_space, "original_space", model.obs_space)
    # With use_lstm, even a user's model ends in a stock layer, after whatever mask it applied.
    if type(model).__module__.startswith("ray.rllib.models") and Decoder(space, model.action_space).mask_key:
        raise ValueError("RLlib's own model would ignore the observation's action_mask. Also call configure(config).")
