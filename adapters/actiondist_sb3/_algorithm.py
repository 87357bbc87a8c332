"""A policy's dealings with its algorithm. Stable-Baselines3 never introduces the two, so it is found as the caller."""

from __future__ import annotations

import inspect
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from actiondist_gym import Decoder


def calling_algorithm(method: str) -> Any:
    """The algorithm whose method of this name is running, or None."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), BaseAlgorithm)):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def refuse_unsuitable(recurrent: bool, head: Any) -> None:
    """Raises if the algorithm that is building a policy cannot work with it."""
    if (algorithm := calling_algorithm("_setup_model")) is None:
        return
    name, kinds = type(algorithm).__name__, {cls.__name__ for cls in type(algorithm).__mro__}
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


def record_metrics(decoder: Decoder, logger: Any) -> None:
    """Those of the steps since the logger last wrote."""
    if is_new := "actiondist/forced_fraction" not in logger.name_to_value:
        decoder.meter.clear()
    for name, value in decoder.meter.read(exact=is_new).metrics().items():
        logger.record(f"actiondist/{name}", value)
