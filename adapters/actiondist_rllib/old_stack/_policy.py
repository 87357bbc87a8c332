"""What the old stack's policies need from us, and what they cannot do."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.algorithms.appo.appo_torch_policy import APPOTorchPolicy
from ray.rllib.algorithms.impala.impala_torch_policy import ImpalaTorchPolicy
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from ray.rllib.policy import Policy
from torch import nn

from actiondist_gym import Decoder
from actiondist_rllib._batches import copy_of


class CopyObservation(AgentConnector):
    """Stands in for the preprocessor, without which a batch would hold the environment's own arrays."""

    decoder: Decoder | None = None

    def __init__(self, ctx: ConnectorContext) -> None:
        super().__init__(ctx)
        self._space = ctx.observation_space

    def transform(self, step: Any) -> Any:
        for key in step.data.keys() & {"obs", "new_obs"}:
            step.data[key] = copy_of(step.data[key], self._space)
        if self.decoder is not None and step.data.get("t", 0) <= 0:
            self.decoder.check_environment(info=step.data.get("infos"))
        return step

    def to_state(self) -> tuple[str, None]:
        return type(self).__name__, None

    @staticmethod
    def from_state(ctx: ConnectorContext, params: None) -> CopyObservation:
        return CopyObservation(ctx)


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
    policy.agent_connectors[CopyObservation][0].decoder, policy.model.actiondist_is_ready = decoder, True


def refuse_filter(observation_filter: str) -> None:
    if observation_filter != "NoFilter":
        raise ValueError(
            "On the old API stack, observation_filter would also rescale the mask and what your callables read. "
            "Use the new stack's MeanStdFilter connector, which configure() keeps to the features."
        )


def refuse_unguarded() -> None:
    policy = calling_policy()
    if policy is not None and not getattr(policy.config["callbacks"], "guards_masks", False):
        raise ValueError("The callbacks were replaced after configure(), which needs its own. Call it last.")


def calling_policy() -> Policy | None:
    """The policy that is being built. Only for where no callback of ours runs, since RLlib then offers nothing else."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Policy):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def uses_vtrace(policy: Policy | None) -> bool:
    return isinstance(policy, (APPOTorchPolicy, ImpalaTorchPolicy))


def refuse_actions(action_space: Space[Any], head: Any) -> None:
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
