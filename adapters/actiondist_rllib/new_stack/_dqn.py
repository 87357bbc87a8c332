"""DQN: Q-values of exactly -inf where illegal, and exploration among the rest."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn.dqn_learner import QF_NEXT_PREDS, QF_PREDS
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core.columns import Columns
from torch import Tensor

from actiondist_gym import Decoder
from actiondist_rllib._compat import REPLAYS_NESTED_OBSERVATIONS
from actiondist_rllib._permanent import permanent
from actiondist_rllib.new_stack._module import DecodingModule, LaggingDecoder
from actiondist_rllib.new_stack._wiring import LIVE, Batch, whole_observation

_ACTING = "actiondist_acting"


def ignore(error: ValueError) -> None:
    """A replayed observation may be a final one. Its value is then taken over all actions."""


@permanent
class QModule(LaggingDecoder):
    _actiondist_replaces = (*DecodingModule._actiondist_replaces, "_forward_inference", "_forward_exploration")
    uses_double_q: bool

    def _actiondist_width(self, decoder: Decoder) -> int:
        decoder.rehearse(q_values=True)
        if not REPLAYS_NESTED_OBSERVATIONS and isinstance(decoder.observation_space, (spaces.Dict, spaces.Tuple)):
            raise ValueError(
                "This version of Ray cannot replay Dict or Tuple observations. Upgrade to Ray 2.61, or put the mask "
                "in a Box observation and read it with mask_fn."
            )
        if not REPLAYS_NESTED_OBSERVATIONS and self._actiondist.is_split:
            warnings.warn(  # not an error, because it works if no episode is split between two batches
                "With MeanStdFilter, configure() stores a dict of the raw and the normalised observation. This version "
                "of Ray cannot replay that, and fails on an episode of several rollout fragments. Upgrade to Ray 2.61, "
                "or normalise with gymnasium.wrappers.NormalizeObservation.",
                stacklevel=2,
            )
        return decoder.table.size

    def setup(self) -> None:
        super().setup()
        if self.num_atoms > 1 and self.decoder.logits_fn is not None:
            raise ValueError(
                "Distributional DQN outputs a distribution over returns, not the Q-values that logits_fn edits. Set "
                "num_atoms=1."
            )
        # RLlib would concatenate the observations to get these in one pass, which fails on some versions.
        self._actiondist_double_q, self.uses_double_q = self.uses_double_q, False

    def compute_q_values(self, batch: Batch) -> Batch:
        inner = self._actiondist.inner(batch)
        return _masked(self.decoder, super().compute_q_values(inner), inner)

    def _actiondist_scores(self, inner: Batch) -> tuple[Tensor, Batch]:
        output = super().compute_q_values(inner)
        return output[QF_PREDS], output

    def forward_target(self, batch: Batch) -> Batch:
        inner = self._actiondist.inner(batch)
        return _masked(self._old_decoder, super().forward_target(inner), inner)

    def compute_advantage_distribution(self, batch: Any) -> Batch:
        numbered = copy.copy(self)  # RLlib reads the number of actions from a Discrete space
        numbered.action_space = spaces.Discrete(self.decoder.table.size)
        return super(QModule, numbered).compute_advantage_distribution(batch)

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        batch = self._actiondist.unrounded(batch)  # RLlib passes on no other column than the observations
        output = super()._forward_train(batch, **kwargs)
        if self._actiondist_double_q:
            after = {Columns.OBS: batch[Columns.NEXT_OBS]}
            if Columns.NEXT_STATE_IN in batch:
                after[Columns.STATE_IN] = batch[Columns.NEXT_STATE_IN]
            with torch.no_grad():
                output[QF_NEXT_PREDS] = self.compute_q_values(after)[QF_PREDS]
        return output

    def _forward_inference(self, batch: Batch, **kwargs: Any) -> Batch:
        return _act(self, batch, epsilon=0.0)

    def _forward_exploration(self, batch: Batch, t: int = 0, **kwargs: Any) -> Batch:
        self.epsilon_schedule.update(t)
        return _act(self, batch, self.epsilon_schedule.get_current_value())


def _masked(decoder: Decoder, output: Batch, inner: Batch) -> Batch:
    on_error = None if _ACTING in inner else ignore
    return {
        **output,
        QF_PREDS: decoder.q_values(output[QF_PREDS], whole_observation(inner), live=inner.get(LIVE), on_error=on_error),
    }


@torch.no_grad()
def _act(module: QModule, batch: Batch, epsilon: float) -> Batch:
    output = module.compute_q_values({**batch, _ACTING: True})
    q, table = output[QF_PREDS], module.decoder.table
    if LIVE in batch:  # so it is an env runner that acts
        module.decoder.meter.add_q_values(q.flatten(0, -2), epsilon, live=batch[LIVE].flatten())
    # RLlib's own exploration would take a Q-value of 0 for illegal.
    actions = table.policy(q, epsilon).sample() if epsilon else table.action(q.argmax(-1))
    state = {Columns.STATE_OUT: output[Columns.STATE_OUT]} if Columns.STATE_OUT in output else {}
    return {Columns.ACTIONS: actions, **state}


def with_indices(learner: Any, module_id: str, batch: Batch) -> Batch:
    """A shallow copy of a training batch in which the actions are their numbers."""
    module, actions = learner.module[module_id].unwrapped(), batch[Columns.ACTIONS]
    if Columns.LOSS_MASK in batch:
        actions = module._actiondist.padding.fill_actions(actions, batch[Columns.LOSS_MASK].bool())
    return {**batch, Columns.ACTIONS: module.decoder.table.index(actions)}


@permanent
class QLearner(DQNTorchLearner):
    def compute_loss_for_module(self, *, module_id: str, batch: Batch, **kwargs: Any) -> Tensor:
        return super().compute_loss_for_module(
            module_id=module_id, batch=with_indices(self, module_id, batch), **kwargs
        )
