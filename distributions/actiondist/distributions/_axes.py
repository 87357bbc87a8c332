"""Independent softmaxes, one for each axis of an action, whose logits lie side by side in a flat row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from actiondist.distributions._layout import Layout
from actiondist.distributions._softmax import DenseSoftmax, Softmax


class AxisSoftmaxes:
    """A `Softmax` over several axes. Choices are `(..., axes)`, and log-probability, entropy and KL add up over them.

    Args:
        layout: How the axes are grouped into blocks.
        blocks: For each group, a softmax over logits `(..., axes in the group, size)`.
    """

    def __init__(self, layout: Layout, blocks: Sequence[DenseSoftmax]) -> None:
        self.layout = layout
        self.blocks = blocks
        self.is_rectangular = not layout.padded

    def logits(self) -> Tensor:
        return self.layout.join([block.logits() for block in self.blocks])

    def probs(self) -> Tensor:
        return self.layout.join([block.probs() for block in self.blocks])

    def map_logits(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.layout.join([block.map_logits(function) for block in self.blocks])

    def mode(self) -> Tensor:
        return self.layout.join_axes([block.mode() for block in self.blocks])

    def sample(self, sample_shape: Sequence[int]) -> Tensor:
        if len(self.blocks) == 1:  # then its axes are in their own order
            return self.blocks[0].sample(sample_shape)
        return self.layout.join_axes([block.sample(sample_shape) for block in self.blocks])

    def log_prob(self, choices: Tensor) -> Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0].log_prob(choices).sum(-1)
        pairs = zip(self.blocks, self.layout.split_axes(choices), strict=True)
        return _sum_over_axes([block.log_prob(own_choices) for block, own_choices in pairs])

    def entropy(self) -> Tensor:
        return _sum_over_axes([block.entropy() for block in self.blocks])

    def cross_entropy(self, target: Tensor) -> Tensor:
        targets = [block.clamp_min(0.0) for block in self.layout.split(target)]  # the layout pads with -inf
        pairs = zip(self.blocks, targets, strict=True)
        return _sum_over_axes([block.cross_entropy(own_target) for block, own_target in pairs])

    def log_count(self) -> Tensor:
        return _sum_over_axes([block.log_count() for block in self.blocks])

    def is_aligned_with(self, other: Softmax) -> bool:
        if not isinstance(other, AxisSoftmaxes) or other.layout.groups != self.layout.groups:
            return False
        return all([p.is_aligned_with(q) for p, q in zip(self.blocks, other.blocks, strict=True)])

    def kl(self, other: Softmax) -> Tensor:
        return _sum_over_axes([p.kl(q) for p, q in zip(self.blocks, other.blocks, strict=True)])


def _sum_over_axes(per_block: list[Tensor]) -> Tensor:
    """From a tensor `(..., axes in the group)` for each block to their total `(...)`."""
    total = per_block[0].sum(-1)
    for values in per_block[1:]:
        total = total + values.sum(-1)
    return total
