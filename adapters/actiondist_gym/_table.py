"""Q-learning keeps a value per whole action, so it sees any discrete space as one numbered table."""

from __future__ import annotations

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor
from torch.distributions import Distribution

from actiondist import Head, JointCategorical, MaskedCategorical
from actiondist._stored import Stored
from actiondist._tensors import Action
from actiondist.distributions._categorical import ravel, unravel
from actiondist.heads._adopted import AdoptedHead
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import zero_params
from actiondist.heads._joint import check_table_size
from actiondist_gym._grid_head import GridDistribution
from actiondist_gym._spaces import Grid, is_continuous, parts_of


def first_best(q: Tensor) -> Tensor:
    """1 at the first of the highest Q-values, which is DQN's greedy action, and 0 at the other legal ones."""
    return torch.zeros_like(q).scatter(-1, q.argmax(-1, keepdim=True), 1.0).masked_fill(q == -math.inf, -math.inf)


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
        inner = getattr(head, "base", head)
        if head.follows_paths or (isinstance(inner, Stored) and not isinstance(inner, (DiscreteHead, AdoptedHead))):
            raise ValueError(
                f"This algorithm needs a Q-value for each action, and {type(inner).__name__} is for actions that "
                "are too many to list. Use PPO, APPO or IMPALA."
            )
        self._grid, self._only_masks = Grid.of(space), False
        self.size = check_table_size(self._grid.nvec)

    def action(self, index: Tensor) -> Tensor:
        return self._grid.from_axes(unravel(index, self._grid.nvec))

    def index(self, action: Action) -> Tensor:
        return ravel(self._grid.to_axes(action).long(), self._grid.nvec)

    def policy(self, q: Tensor, epsilon: float) -> Any:
        """The epsilon-greedy policy over whole actions, for Q-values that are -inf where illegal."""
        grid, best = self._grid, first_best(q)
        policy = (JointCategorical(best, grid.nvec) if grid.shape else MaskedCategorical(best)).epsilon_greedy(epsilon)
        return policy if grid.is_plain else GridDistribution(policy, grid)

    def log_probs(self, policy: Distribution, like: Tensor) -> Tensor:
        """The log-probability of every action, shaped `(*batch, size)`, on the device of `like`."""
        actions = self.action(torch.arange(self.size, device=like.device))
        actions = actions.view(self.size, *[1] * len(policy.batch_shape), *self._grid.shape)
        return policy.log_prob(actions).movedim(0, -1)

    def check_only_masks(self, head: Head) -> None:
        """Raises if a head does more than mask, going by what it does to some scores."""
        if self._only_masks:
            return
        scores = zero_params(head, 1)
        scores += torch.linspace(-1.0, 2.0, head.param_size).to(scores)
        with torch.no_grad():
            logits = head.logits(scores, None)
        self._only_masks = logits.shape == scores.shape and bool(((logits == scores) | (logits == -math.inf)).all())
        if not self._only_masks:
            raise ValueError(
                "Transforms and factorizations shape a policy's logits, and mean nothing for DQN's Q-values. Drop "
                "them, or use PPO or SAC. To edit Q-values, use logits_fn."
            )
