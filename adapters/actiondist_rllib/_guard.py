"""Settings that would defeat the mask, checked by `configure` and again once the algorithm is built."""

from __future__ import annotations

import collections
import warnings
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec

from actiondist_rllib._batches import has_continuous_part
from actiondist_rllib._compat import HAS_DISCRETE_SAC, setting, steps_sampled
from actiondist_rllib._metrics import METRICS_KEY, collect, decoders_of
from actiondist_rllib._permanent import permanent
from actiondist_rllib.new_stack._dqn import QLearner
from actiondist_rllib.new_stack._module import DecodingModule, is_scripted
from actiondist_rllib.new_stack._sac import SoftQInputs
from actiondist_rllib.new_stack.connectors._pipeline import STAGES, Pipeline
from actiondist_rllib.new_stack.connectors._remote import fetch_snapshots
from actiondist_rllib.new_stack.connectors._stand_ins import MIN_LOOKBACK, lookback_of
from actiondist_rllib.old_stack._model import DISTRIBUTION, HeadModel
from actiondist_rllib.old_stack._policy import check_exploration, refuse_filter, take_charge

STACK = "_actiondist_new_stack"  # a config's attribute: which stack `configure` set it up for

_NEW_STACK = ("PPO", "APPO", "IMPALA", "DQN", "SAC", "BC", "MARWIL")
_OLD_STACK = ("PPO", "APPO", "IMPALA")
_MAX_RESTARTS = 3  # of one env runner, before any has sampled a step


def algorithm_of(config: AlgorithmConfig) -> str:
    """The nearest of RLlib's own algorithms that the config belongs to."""
    stock = next(cls for cls in type(config).__mro__ if cls.__module__.startswith("ray.rllib.algorithms."))
    return stock.__name__.removesuffix("Config")


def check_settings(config: AlgorithmConfig) -> None:
    algorithm, new_stack = algorithm_of(config), config.enable_rl_module_and_learner
    if config.framework_str != "torch":
        raise ValueError(f"actiondist is for PyTorch, not {config.framework_str!r}. Call config.framework('torch').")
    if algorithm not in _NEW_STACK:
        raise ValueError(f"configure() does not support {type(config).__name__}. Use one of {', '.join(_NEW_STACK)}.")
    if not new_stack and algorithm not in _OLD_STACK:
        raise ValueError(
            f"{algorithm} on the old API stack would not honour the mask. Use the new stack, which is RLlib's "
            "default: remove the call to api_stack()."
        )
    if algorithm == "SAC" and not HAS_DISCRETE_SAC:
        raise ValueError("This version of Ray has no SAC for discrete actions. Upgrade to Ray 2.61, or use DQN.")
    if algorithm == "SAC" and config.model_config.get("use_lstm"):
        raise ValueError("RLlib's SAC cannot run an LSTM. Drop use_lstm, or use PPO.")
    if not new_stack:
        check_exploration(config.exploration_config)


@permanent
class Guard(RLlibCallback):
    """Adds the metrics, and catches what the user, Tune or `evaluation_config` changed after `configure`."""

    guards_masks = True
    _actiondist_restarts: collections.Counter[int] = collections.Counter()

    def on_sub_environment_created(self, *, worker: Any, sub_environment: Any, **kwargs: Any) -> None:
        # Before any policy is built, since RLlib's filter then fails on a nested observation without saying why.
        space = getattr(sub_environment, "observation_space", None)
        if not worker.config.is_multi_agent and isinstance(space, (spaces.Dict, spaces.Tuple)):
            refuse_filter(worker.config.observation_filter)
        super().on_sub_environment_created(worker=worker, sub_environment=sub_environment, **kwargs)

    def on_create_policy(self, *, policy_id: str, policy: Any) -> None:
        take_charge(policy_id, policy)
        super().on_create_policy(policy_id=policy_id, policy=policy)

    def on_postprocess_trajectory(self, *, postprocessed_batch: Any, **kwargs: Any) -> None:
        # To cut an LSTM's minibatches, the old stack takes `len` of the first column, which must not be a dict.
        for column in ("obs", "new_obs"):
            if column in postprocessed_batch:
                postprocessed_batch[column] = postprocessed_batch.pop(column)
        super().on_postprocess_trajectory(postprocessed_batch=postprocessed_batch, **kwargs)

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        for config in filter(None, [algorithm.config, algorithm.evaluation_config]):
            new_stack = config.enable_rl_module_and_learner
            if new_stack != getattr(config, STACK, new_stack):
                raise ValueError("The API stack was switched after configure(), which loses the mask. Call it last.")
            check_settings(config)
            if not (_new_stack_is_intact(config) if new_stack else _old_stack_is_intact(config)):
                raise ValueError(
                    "The model, module, learner or connectors were replaced after configure(), which can lose the "
                    "mask. Call it last."
                )
        for group in filter(None, [algorithm.env_runner_group, algorithm.eval_env_runner_group]):
            for findings in group.foreach_env_runner(_inspect):
                for finding in findings:
                    if isinstance(finding, ValueError):
                        raise finding
                    warnings.warn(finding, stacklevel=2)
        super().on_algorithm_init(algorithm=algorithm, **kwargs)

    def on_env_runners_recreated(self, *, algorithm: Any, env_runner_indices: list[int], **kwargs: Any) -> None:
        # RLlib restarts a remote env runner that raised, a hundred times and with a minute between.
        if not kwargs["is_evaluation"] and steps_sampled(algorithm) == 0:
            self._actiondist_restarts = self._actiondist_restarts + collections.Counter(env_runner_indices)
            if max(self._actiondist_restarts.values(), default=0) >= _MAX_RESTARTS:
                raise RuntimeError(
                    f"A remote env runner has failed {_MAX_RESTARTS} times, and none has sampled a step. Its error is "
                    "in the log. To have it raised here, set config.env_runners(num_env_runners=0)."
                )
        super().on_env_runners_recreated(algorithm=algorithm, env_runner_indices=env_runner_indices, **kwargs)

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        result[METRICS_KEY] = collect(algorithm.env_runner_group)
        if algorithm.config.enable_rl_module_and_learner and algorithm.env_runner_group:
            fetch_snapshots(algorithm)
        super().on_train_result(algorithm=algorithm, result=result, **kwargs)

    def on_evaluate_end(self, *, algorithm: Any, evaluation_metrics: dict[str, Any], **kwargs: Any) -> None:
        evaluation_metrics[METRICS_KEY] = collect(algorithm.eval_env_runner_group or algorithm.env_runner_group)
        super().on_evaluate_end(algorithm=algorithm, evaluation_metrics=evaluation_metrics, **kwargs)


def _new_stack_is_intact(config: AlgorithmConfig) -> bool:
    spec = setting(config, "rl_module_spec")
    specs = (
        [spec.rl_module_specs.get(name) for name in config.policies] if isinstance(spec, MultiRLModuleSpec) else [spec]
    )
    modules = [each and each.module_class for each in specs]
    return (
        all(module and (issubclass(module, DecodingModule) or is_scripted(module)) for module in modules)
        and all(isinstance(setting(config, f"{stage}_connector"), Pipeline) for stage in STAGES)
        and issubclass(config.learner_class, {"DQN": QLearner, "SAC": SoftQInputs}.get(algorithm_of(config), object))
    )


def _old_stack_is_intact(config: AlgorithmConfig) -> bool:
    model, ours = config.model, config.model["custom_model"]
    wrapped = model["use_lstm"] or model["use_attention"]
    is_ours = isinstance(ours, type) and issubclass(ours, HeadModel)
    return is_ours and model["custom_action_dist"] == DISTRIBUTION and not wrapped


def _inspect(runner: Any) -> list[Any]:
    """An env runner's errors and warnings. They are returned, since a remote one would keep them to its log."""
    decoders = decoders_of(runner).values()
    if runner.config.normalize_actions and any(has_continuous_part(decoder.action_space) for decoder in decoders):
        return [
            ValueError("normalize_actions was set after configure(), but a head already has the Box's scale. Unset it.")
        ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        _warn_of_short_lookback(runner)
        masked = any(decoder.mask_key for decoder in decoders)
        try:
            for decoder in decoders:
                decoder.check_environment(runner.env)
        except ValueError as error:  # it may be the mask that another policy has in its observation
            return [UserWarning(str(error)) if masked else error]
    return [warning.message for warning in caught]


def _warn_of_short_lookback(runner: Any) -> None:
    pipeline = setting(runner, "env_to_module")
    if pipeline is None:
        return
    needed = lookback_of(pipeline.connectors)
    if needed > max(runner.config.episode_lookback_horizon, MIN_LOOKBACK):
        warnings.warn(
            f"A connector reads {needed} earlier steps, but an episode that is split between two batches keeps fewer, "
            f"so the policy would get zeros for the rest. Set config.env_runners(episode_lookback_horizon={needed}).",
            stacklevel=1,
        )
