"""Q-learning keeps a value per whole action, so it sees any discrete space as one numbered table."""

from __future__ import annotations

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor
from torch.distributions import Distribution

from actiondist import Head
from actiondist._tensors import Action
from actiondist.distributions._categorical import ravel, unravel
from actiondist.heads._joint import check_table_size
from actiondist_gym._spaces import Grid, is_continuous, parts_of


class ActionTable:
    """The actions of a space in row-major order.

    Attributes:
        size: How many there are.
    """

    def __init__(self, space: Space[Any]) -> None:
        if parts_of(space) is not None or is_continuous(space):
            raise ValueError(
                f"This algorithm needs a Q-value for each action, which {space} does not allow. Use PPO, or "
                "BinActions for a Box."
            )
        self._grid = Grid.of(space)
        self.size = check_table_size(self._grid.nvec)

    def action(self, index: Tensor) -> Tensor:
        return self._grid.from_axes(unravel(index, self._grid.nvec))

    def index(self, action: Action) -> Tensor:
        return ravel(self._grid.to_axes(action).long(), self._grid.nvec)

    def log_probs(self, policy: Distribution, like: Tensor) -> Tensor:
        """The log-probability of every action, shaped `(*batch, size)`, on the device of `like`."""
        actions = self.action(torch.arange(self.size, device=like.device))
        actions = actions.view(self.size, *[1] * len(policy.batch_shape), *self._grid.shape)
        return policy.log_prob(actions).movedim(0, -1)


def keeps_scores(head: Head, like: Tensor) -> bool:
    """Whether a head only masks, going by what it does to some scores."""
    scores = torch.linspace(-1.0, 2.0, head.param_size).to(like).unsqueeze(0)
    with torch.no_grad():
        logits = head.logits(scores, None)
    return logits.shape == scores.shape and bool(((logits == scores) | (logits == -math.inf)).all())
