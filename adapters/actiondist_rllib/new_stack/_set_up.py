"""`configure` on the new API stack: which module, learner and connectors each algorithm gets."""

from __future__ import annotations

import copy
import warnings

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from actiondist_rllib import _stored
from actiondist_rllib._compat import as_dict, change_setting, setting
from actiondist_rllib._settings import OPTIONS_KEY, Options
from actiondist_rllib.new_stack._module import DecodingModule, is_scripted
from actiondist_rllib.new_stack.connectors._pipeline import STAGES, Pipeline
from actiondist_rllib.new_stack.connectors._stand_ins import MIN_LOOKBACK


def set_up(config: AlgorithmConfig, options: Options, algorithm: str) -> None:
    ours, theirs = getattr(_stored, f"{algorithm}Module", _stored.PPOModule), setting(config, "rl_module_spec")
    if isinstance(theirs, MultiRLModuleSpec):
        spec = copy.deepcopy(theirs)
        for name in config.policies:
            spec.rl_module_specs[name] = _spec(spec.rl_module_specs.get(name), ours, options.for_policy(name))
    elif options.policies() and config.is_multi_agent:
        specs = {name: _spec(theirs, ours, options.for_policy(name)) for name in config.policies}
        spec = MultiRLModuleSpec(rl_module_specs=specs)
    else:
        options = options.for_policy(DEFAULT_MODULE_ID)
        spec = _spec(theirs, ours, options)
        if theirs is None or not theirs.model_config:  # not every Ray merges a spec's settings with the config's
            spec.model_config = None
            config.rl_module(model_config={**as_dict(setting(config, "model_config")), OPTIONS_KEY: options})
    config.rl_module(rl_module_spec=spec)
    change_setting(config, "learner_class", _learner(config, algorithm))
    if setting(config, "env_to_module_connector") is not None:
        # By default a cut episode keeps one earlier step, so stacked frames would differ between sampler and learner.
        config.episode_lookback_horizon = max(config.episode_lookback_horizon, MIN_LOOKBACK)
    for stage in STAGES:
        name = f"{stage}_connector"
        change_setting(config, name, Pipeline(stage, setting(config, name), options))
    config.environment(normalize_actions=False, clip_actions=False)  # the head and ClipContinuous do both
    config.model = {**config.model, "custom_action_dist": None}


def _learner(config: AlgorithmConfig, algorithm: str) -> type | None:
    own = setting(config, "learner_class")
    if algorithm in ("APPO", "IMPALA"):
        return _stored.wrap(_stored.ReportingLearner, config.learner_class)
    if algorithm not in ("DQN", "SAC"):
        return own
    if config.learner_class.__module__.startswith("ray.rllib.algorithms"):
        return _stored.QLearner if algorithm == "DQN" else _stored.SoftQLearner
    if algorithm == "DQN":
        return _stored.wrap(_stored.QLearner, config.learner_class)
    return _stored.wrap(_stored.SoftQInputs, config.learner_class, _stored.DiscreteSAC)


def _spec(theirs: RLModuleSpec | None, ours: type, options: Options) -> RLModuleSpec:
    spec = copy.deepcopy(theirs) or RLModuleSpec()
    mixin, stock = ours.__bases__
    own = spec.module_class
    if is_scripted(own):
        return spec
    if as_dict(spec.model_config).get("custom_action_dist"):
        raise ValueError("Set custom_action_dist with config.training(model=...), or pass head={policy: head}.")
    _warn_of_replaced(spec.catalog_class, ("get_action_dist_cls",))
    if own is None or own is stock:
        spec.module_class = ours
    elif not issubclass(own, DecodingModule):  # as it is in a spec taken from a module that we built
        _warn_of_replaced(own, mixin._actiondist_replaces)  # type: ignore[attr-defined]
        spec.module_class = _stored.wrap(mixin, own)
    spec.model_config = {**as_dict(spec.model_config), OPTIONS_KEY: options}
    return spec


def _warn_of_replaced(own: type | None, methods: tuple[str, ...]) -> None:
    for cls in getattr(own, "__mro__", ()):
        theirs = not cls.__module__.startswith(("ray.rllib.algorithms", "ray.rllib.core"))
        if names := [name for name in methods if theirs and name in vars(cls)]:
            warnings.warn(
                f"configure() never calls {cls.__name__}.{names[0]}, since it would bypass the mask. Pass a "
                "distribution of your own as head=, and an edit of the scores as logits_fn=.",
                stacklevel=5,
            )
