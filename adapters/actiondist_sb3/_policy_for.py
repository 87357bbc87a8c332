"""The one line that most users need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from actiondist import Head
from actiondist_gym import Decoder, Force
from actiondist_sb3._policy import policy_class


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
