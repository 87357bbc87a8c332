"""A policy's dealings with its algorithm. Stable-Baselines3 never introduces the two, so it is found as the caller."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy

from actiondist import Head


def _callers() -> Iterator[tuple[BaseAlgorithm, FrameType]]:
    """The running methods of any algorithm, innermost first. Their names do not matter, as a subclass has its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, BaseAlgorithm):
            yield owner, frame


def building_algorithm(policy: BasePolicy) -> BaseAlgorithm | None:
    """The algorithm that is constructing this policy, or None if the policy is built or loaded on its own."""
    for algorithm, _ in _callers():
        if getattr(algorithm, "policy_class", None) is type(policy):
            return algorithm
    return None


def running_algorithm(policy: BasePolicy) -> BaseAlgorithm | None:
    """The algorithm that has this policy and is calling it, or None if the caller is the user's own code."""
    for algorithm, _ in _callers():
        if getattr(algorithm, "policy", None) is policy:
            return algorithm
    return None


def refuse_unsuitable(algorithm: BaseAlgorithm, recurrent: bool, head: Head | None) -> None:
    """Raises if the algorithm cannot work with an actor-critic policy of ours."""
    name = type(algorithm).__name__
    kinds = _class_names(algorithm)
    if "MaskablePPO" in kinds:
        raise ValueError(f"{name} applies masks in its own way. Use Stable-Baselines3's PPO with policy_for().")
    if not isinstance(algorithm, OnPolicyAlgorithm):
        raise ValueError(
            f"{name} would act without the mask. Use actiondist_sb3.MaskedDQN, or PPO, A2C, TRPO or RecurrentPPO."
        )
    if "TRPO" in kinds and getattr(head, "follows_paths", False):
        raise ValueError(f"{name} keeps the old policy, which would share this head's changing weights. Use PPO.")
    if recurrent != ("RecurrentPPO" in kinds):
        raise ValueError(f"{name} needs policy_for(recurrent={not recurrent}).")


def refuse_callers_callbacks(policy: BasePolicy) -> None:
    """For the algorithm that is collecting a rollout. A callback that is not found still fails, with a TypeError."""
    for algorithm, frame in _callers():
        if getattr(algorithm, "policy", None) is policy:
            refuse_maskable_callback(frame.f_locals.get("callback"))


def refuse_maskable_callback(callback: object) -> None:
    """Looks through the callbacks that this one holds, too."""
    if not isinstance(callback, BaseCallback):
        return
    if "MaskableEvalCallback" in _class_names(callback) and getattr(callback, "use_masking", False):
        raise ValueError(
            "MaskableEvalCallback passes action_masks to predict(), which only MaskablePPO takes. This policy finds "
            "the mask in the observation, so use Stable-Baselines3's own EvalCallback and evaluate_policy."
        )
    for inner in (getattr(callback, "callback", None), *getattr(callback, "callbacks", ())):
        refuse_maskable_callback(inner)


def _class_names(instance: object) -> set[str]:
    """By name, because sb3-contrib may not be installed."""
    return {cls.__name__ for cls in type(instance).__mro__}
