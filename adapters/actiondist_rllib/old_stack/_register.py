"""The classic route: heads as `custom_action_dist` classes."""

from __future__ import annotations

from typing import Any

from gymnasium import Space, spaces
from ray.rllib.models import ModelCatalog

from actiondist import Head
from actiondist_gym import Decoder
from actiondist_rllib._settings import NAMES, Options, is_head
from actiondist_rllib._stored import make_class
from actiondist_rllib.old_stack._distribution import ModelDistribution, ZeroPadding
from actiondist_rllib.old_stack._policy import calling_policy, refuse_actions, uses_vtrace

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
    _built: tuple[Decoder, ZeroPadding] | None = None

    def __init__(self, inputs: Any, model: Any) -> None:
        super().__init__(inputs, model)
        cls = type(self)
        if cls._built is None or cls._built[0].action_space is not model.action_space:
            _refuse_unread_mask(model)
            decoder = cls._decoder(model.action_space)
            cls._built = decoder, ZeroPadding(decoder)
        (decoder, self.padding), self.errors = cls._built, []
        self.dist = decoder.distribution(decoder(self.inputs, None, on_error=self.errors.append))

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
        if (
            isinstance(action_space, spaces.MultiDiscrete)
            and not decoder.changes_nothing
            and uses_vtrace(calling_policy())
        ):
            raise ValueError(
                "On the old API stack, APPO and IMPALA read a MultiDiscrete model's output as plain logits, so "
                "this custom_action_dist would get wrong importance ratios. Also call configure(config)."
            )
        return decoder.head.param_size


def _refuse_unread_mask(model: Any) -> None:
    space = getattr(model.obs_space, "original_space", model.obs_space)
    # With use_lstm, even a user's model ends in a stock layer, after whatever mask it applied.
    if type(model).__module__.startswith("ray.rllib.models") and Decoder(space, model.action_space).mask_key:
        raise ValueError("RLlib's own model would ignore the observation's action_mask. Also call configure(config).")
