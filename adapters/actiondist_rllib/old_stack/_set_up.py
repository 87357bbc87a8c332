"""`configure` on the old API stack: puts `HeadModel` in the place of each policy's model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec

from actiondist_rllib._settings import Options
from actiondist_rllib.old_stack._model import DISTRIBUTION, HeadModel, Inner

# These belong to the inner model. Around ours, an LSTM would come after the mask and lose it.
_INNER_KEYS = ("custom_model", "custom_model_config", "use_lstm", "use_attention")


def set_up(config: AlgorithmConfig, options: Options) -> None:
    given = config.policies if isinstance(config.policies, Mapping) else dict.fromkeys(config.policies)
    config.policies = {name: _policy(name, spec, config.model, options) for name, spec in given.items()}
    by_policy = {name: name in options.policies() for name in given} if options.policies() else {}
    config.model = _model(config.model, options.for_policy(None), by_policy)
    # The preprocessor would cast the mask, one-hot what callables read, and mix up a Dict's keys.
    config.experimental(_disable_preprocessor_api=True)
    config.environment(normalize_actions=False, clip_actions=True)  # a Gaussian head has the Box's scale


def _model(model: dict[str, Any], options: Options, by_policy: dict[str, bool]) -> dict[str, Any]:
    # In a plain dict, where Tune finds what it should vary.
    settings = {key: model[key] for key in _INNER_KEYS} | {"custom_action_dist": None}
    inner = {"inner": Inner(options, by_policy), "inner_settings": settings}
    ours = {"custom_model": HeadModel, "custom_model_config": inner, "custom_action_dist": DISTRIBUTION}
    return {**model, **ours, "use_lstm": False, "use_attention": False}


def _policy(name: str, spec: Any, model: dict[str, Any], options: Options) -> PolicySpec:
    spec = spec if isinstance(spec, PolicySpec) else PolicySpec(*(spec or ()))
    own = spec.config.to_dict() if isinstance(spec.config, AlgorithmConfig) else dict(spec.config or {})
    if "model" not in own and name not in options.policies():
        return spec
    if own.get("model", {}).get("custom_action_dist"):
        raise ValueError("For one policy's custom_action_dist, pass configure(config, head={policy: head}) instead.")
    # Only what differs from the shared settings, so that Tune can still vary those.
    changed = _model({**model, **own.get("model", {})}, options.for_policy(name), {})
    own["model"] = {key: changed[key] for key in (*own.get("model", {}), *_INNER_KEYS, "custom_action_dist")}
    return PolicySpec(spec.policy_class, spec.observation_space, spec.action_space, own)
