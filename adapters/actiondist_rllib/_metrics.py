"""Bringing each policy's counts from the env runners into the results."""

from __future__ import annotations

from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from actiondist_gym import Decoder

METRICS_KEY = "actiondist"


def decoders_of(runner: Any) -> dict[str, Decoder]:
    """By policy, on either stack."""
    if not hasattr(runner, "module"):
        networks = {name: getattr(policy, "model", None) for name, policy in runner.policy_map.items()}
    elif isinstance(runner.module, MultiRLModule):
        networks = dict(runner.module.items())
    else:
        networks = {DEFAULT_MODULE_ID: runner.module}
    decoders = {name: getattr(network, "decoder", None) for name, network in networks.items()}
    return {name: decoder for name, decoder in decoders.items() if isinstance(decoder, Decoder)}


def collect(runners: Any) -> dict[str, dict[str, float]]:
    """The metrics of the steps that a group of env runners has taken since the last call."""
    totals: dict[str, Any] = {}
    for counts in runners.foreach_env_runner(_take) if runners else ():
        totals |= {name: totals[name] + each if name in totals else each for name, each in counts.items()}
    return {name: each.metrics() for name, each in totals.items() if each.rows}


def _take(runner: Any) -> dict[str, Any]:
    meters = {name: decoder.meter for name, decoder in decoders_of(runner).items()}
    totals = {name: meter.read() for name, meter in meters.items()}
    for meter in meters.values():
        meter.clear()
    return totals
