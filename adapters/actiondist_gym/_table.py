"""Q-learning keeps a value per whole action, so it sees any discrete space as one numbered table."""

from __future__ import annotations

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor
from torch.distributions import Distribution

from actiondist import ActionDistribution, Head, JointCategorical, MaskedCategorical
from actiondist.authoring import ActionLike
from actiondist.distributions._categorical import ravel, unravel
from actiondist.heads._head import spec_of
from actiondist.heads._joint import check_table_size
from actiondist.heads._spec import zero_params
from actiondist_gym._grid_distribution import GridDistribution
from actiondist_gym._spaces import Grid, is_continuous, parts_of


def first_best(q: Tensor) -> Tensor:
    """1 at DQN's greedy action, the first of the highest Q-values. 0 at the other legal ones, and else -inf."""
    one_hot = torch.zeros_like(q).scatter(-1, q.argmax(-1, keepdim=True), 1.0)
    return one_hot.masked_fill(q == -math.inf, -math.inf)


class ActionTable:
    """The actions of a space in row-major order.

    Attributes:
        size: How many there are.
    """

    def __init__(self, space: Space[Any], head: Head) -> None:
        if parts_of(space) is not None or is_continuous(space):
            raise ValueError(
                f"This algorithm needs a Q-value for each action, which {space} does not allow. Use PPO, or "
                "BinActions for a Box."
            )
        if not spec_of(head).is_listable:
            raise ValueError(
                "This algorithm needs a Q-value for each action, and this head's actions are too many to list. Use "
                "PPO, APPO or IMPALA."
            )
        self._grid = Grid.of(space)
        self._head_only_masks = False  # until that has been checked
        self.size = check_table_size(self._grid.nvec)

    def action(self, index: Tensor) -> Tensor:
        """The action with each of these numbers."""
        return self._grid.from_axes(unravel(index, self._grid.nvec))

    def index(self, action: ActionLike) -> Tensor:
        """The number of each action."""
        return ravel(self._grid.to_axes(action).long(), self._grid.nvec)

    def policy(self, q: Tensor, epsilon: float) -> ActionDistribution:
        """The epsilon-greedy policy over whole actions, for Q-values that are -inf where illegal."""
        policy: ActionDistribution
        if self._grid.shape:
            policy = JointCategorical(first_best(q), self._grid.nvec).epsilon_greedy(epsilon)
        else:
            policy = MaskedCategorical(first_best(q)).epsilon_greedy(epsilon)
        if self._grid.is_plain:
            return policy
        return GridDistribution(policy, self._grid)

    def log_probs(self, policy: Distribution, like: Tensor) -> Tensor:
        """The log-probability of every action, shaped `(*batch, size)`, on the device of `like`."""
        actions = self.action(torch.arange(self.size, device=like.device))
        for_every_row = actions.view(self.size, *[1] * len(policy.batch_shape), *self._grid.shape)
        return policy.log_prob(for_every_row).movedim(0, -1)

    def check_only_masks(self, head: Head) -> None:
        """Raises if a head does more than mask, going by what it does to some scores."""
        if self._head_only_masks:
            return
        scores = zero_params(head, 1)
        scores += torch.linspace(-1.0, 2.0, head.param_size).to(scores)
        with torch.no_grad():
            logits = head.logits(scores, None)
        if logits.shape != scores.shape or not ((logits == scores) | logits.isneginf()).all():
            raise ValueError(
                "Transforms and factorizations shape a policy's logits, and mean nothing for DQN's Q-values. The same "
                "holds for a head with weights of its own. Remove them, or use PPO, or SAC if the head has no "
                "weights. To edit Q-values, use logits_fn."
            )
        self._head_only_masks = True
