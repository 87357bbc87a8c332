"""What the old stack's policies need from us, and what they cannot do."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from torch import Tensor, nn

from actiondist_gym import Decoder
from actiondist_rllib._batches import Observation, copy_of
from actiondist_rllib._float64 import Path, map_at, part_at, paths_to_keep, replace_at
from actiondist_rllib.old_stack._caller import calling_policy


class CopyObservation(AgentConnector):
    """Stands in for the preprocessor, without which a batch would hold the environment's own arrays.

    It also turns the float64 parts that the decoder reads into complex128, since a batch here has no room for another
    column of observations. That dtype holds the same numbers, and RLlib never rounds it.
    """

    decoder: Decoder | None = None
    kept_paths: list[Path] = []

    def __init__(self, ctx: ConnectorContext) -> None:
        super().__init__(ctx)
        self._space = ctx.observation_space

    def transform(self, step: Any) -> Any:
        for key in step.data.keys() & {"obs", "new_obs"}:
            obs = copy_of(step.data[key], self._space)
            step.data[key] = map_at(lambda values: values.astype(np.complex128), obs, self.kept_paths)
        if self.decoder is not None and step.data.get("t", 0) <= 0:
            self.decoder.check_environment(info=step.data.get("infos"))
        return step

    def to_state(self) -> tuple[str, None]:
        return type(self).__name__, None

    @staticmethod
    def from_state(ctx: ConnectorContext, params: None) -> CopyObservation:
        return CopyObservation(ctx)


def unrounded(input_dict: Any, paths: list[Path]) -> Observation:
    """A batch's observations as tensors, with float64 at these paths wherever the batch still has such values."""
    obs = input_dict["obs"]
    for path in paths:
        values = part_at(obs, path)
        # A SampleBatch rounds as it is read. From `compute_single_action`, it holds the caller's own arrays.
        given = part_at(dict.__getitem__(input_dict, "obs"), path)
        if isinstance(values, Tensor) and values.is_complex():
            obs = replace_at(obs, path, values.real)
        elif isinstance(given, np.ndarray):
            obs = replace_at(obs, path, torch.tensor(given, dtype=torch.float64, device=values.device))
    return obs


def take_charge(policy_id: str, policy: Any) -> None:
    """Checks a policy's own settings once it is built, and gives it our connector."""
    model = getattr(policy, "model", None)
    if not isinstance(decoder := getattr(model, "decoder", None), Decoder):
        if isinstance(model, nn.Module):  # or else it is scripted
            warnings.warn(
                f"The policy {policy_id!r} has a model that configure() did not wrap, so it has no head and no mask. "
                "Add it with the config of a policy that has.",
                stacklevel=2,
            )
        return
    by_policy = getattr(policy.config["model"]["custom_model_config"].get("inner"), "by_policy", {})
    if by_policy.get(policy_id):
        raise ValueError(
            f"The policies were replaced after configure(), so {policy_id!r} lost its options. Call it last."
        )
    if by_policy and policy_id not in by_policy:
        warnings.warn(
            f"The policy {policy_id!r} has none of the options that configure() got by policy id. To copy another's, "
            "add it with config=that_policy.config.",
            stacklevel=2,
        )
    check_exploration(policy.config["exploration_config"])
    if decoder.mask_fn or decoder.logits_fn or decoder.force or decoder.feature_keys:
        refuse_filter(policy.config["observation_filter"])
    if not policy.agent_connectors[CopyObservation]:
        policy.agent_connectors.prepend(CopyObservation(ConnectorContext.from_policy(policy)))
    connector = policy.agent_connectors[CopyObservation][0]
    connector.decoder = decoder
    connector.kept_paths = paths_to_keep(decoder)
    policy.model.actiondist_is_ready = True


def refuse_filter(observation_filter: str) -> None:
    if observation_filter != "NoFilter":
        raise ValueError(
            "On the old API stack, observation_filter would also rescale the mask and what your callables read. "
            "Use the new stack's MeanStdFilter connector, which configure() keeps to the features."
        )


def refuse_unguarded() -> None:
    policy = calling_policy("the callbacks of configure() are in place, without which there are no metrics")
    if policy is not None and not getattr(policy.config["callbacks"], "guards_masks", False):
        raise ValueError("The callbacks were replaced after configure(), which needs its own. Call it last.")


def refuse_actions(action_space: Space[Any], head: Any) -> None:
    if hasattr(action_space, "unpacked"):
        raise ValueError(
            "The old API stack saves a space without the parts that PackActions has noted in it, so a checkpoint would "
            "act in another way. Use the new stack, which also takes the environment's own Dict or Tuple actions."
        )
    if getattr(head, "follows_paths", False):
        raise ValueError(
            f"The old API stack stores logits before it samples, but {type(head).__name__} needs its weights for each "
            "later choice. Use the new stack, which is RLlib's default, with configure(config, head=...)."
        )
    if isinstance(action_space, (spaces.Dict, spaces.Tuple)):
        raise ValueError(
            "The old API stack flattens Dict and Tuple actions. Use the new stack, which is RLlib's default, "
            "with configure(config)."
        )


def check_exploration(exploration: dict[str, Any]) -> None:
    kind = exploration.get("type", "StochasticSampling")
    if exploration.get("random_timesteps") or getattr(kind, "__name__", kind).split(".")[-1] != "StochasticSampling":
        raise ValueError(
            f"exploration_config={exploration} picks actions without the mask. Use StochasticSampling with "
            "random_timesteps=0, and raise entropy_coeff to explore more."
        )
