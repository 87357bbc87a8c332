"""`only_if`: a part that applies only after certain values of an earlier part."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._tensors import constant


class Condition(NamedTuple):
    """A part applies only when `parent` applies and takes one of `values`."""

    parent: Hashable
    values: tuple[int, ...]

    def holds(self, choice: Tensor, parent_applies: Tensor | None = None) -> Tensor:
        """Whether the part applies after the parent's `choice`. None stands for a parent that applies in all rows."""
        # A lookup table with False at both ends, so that the cost does not grow with the number of values.
        wanted = set(self.values)
        first = min(self.values) - 1
        last = max(self.values) + 1
        table = constant(tuple([value in wanted for value in range(first, last + 1)]), choice, torch.bool)
        index = (choice.long() - first).clamp(0, last - first)
        is_wanted = table.index_select(0, index.reshape(-1)).reshape(index.shape)
        return in_both(is_wanted, parent_applies)

    def can_hold(self, parent: Distribution) -> Tensor:
        """The rows in which the parent's distribution allows one of the values."""
        choices = parent.enumerate_support()
        is_legal = ~parent.log_prob(choices).isneginf()
        return self.holds(choices, is_legal).any(0)


def in_both(rows: Tensor, others: Tensor | None) -> Tensor:
    """`rows & others`, where None stands for all rows."""
    if others is None:
        return rows
    return rows & others
