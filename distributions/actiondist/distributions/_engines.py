"""The one place that chooses the algorithm behind a budget. All of them give the same distribution."""

from __future__ import annotations

import torch

from actiondist._tensors import is_eager, is_plain
from actiondist._torch_private import has_tangents
from actiondist.distributions._convolution_tree import ConvolutionTree
from actiondist.distributions._forward_backward import ForwardBackward
from actiondist.distributions._single_row import SingleRow
from actiondist.distributions._trellis import Trellis

Engine = SingleRow | ConvolutionTree | ForwardBackward

# Beyond these, the tree is faster than a loop in NumPy.
MAX_SINGLE_ROW_AXES = 64
MAX_SINGLE_ROW_TOTAL = 200
# With more axes, the limit is so unlikely a total that the untilted products would often underflow.
MAX_UNTILTED_AXES = 64


def fast_engine(trellis: Trellis) -> SingleRow | ConvolutionTree | None:
    """The fastest engine, or None if only `ForwardBackward` will do.

    If there is one, then every row has a legal action and no score is NaN or +inf.
    """
    if suits_single_row(trellis):
        single_row = SingleRow(trellis)
        if single_row.is_accurate:
            return single_row
    return _tree(trellis)


def general_engine(trellis: Trellis, built: Engine | None = None) -> ConvolutionTree | ForwardBackward:
    """An engine that can give marginals and any number of samples here and now: `built`, if that can.

    A policy that was built eagerly may yet be used under vmap or in a compiled loss, where the tree cannot run.
    """
    if isinstance(built, ForwardBackward):
        return built
    if isinstance(built, ConvolutionTree) and is_eager(trellis.scores):
        return built
    return _tree(trellis) or ForwardBackward(trellis)


def suits_single_row(trellis: Trellis) -> bool:
    """Whether this is one small row that needs no gradient, as when acting in a single environment."""
    scores = trellis.scores
    if not is_plain(scores) or scores.requires_grad or has_tangents():
        return False
    rows, axes, _ = scores.shape
    return rows == 1 and axes <= MAX_SINGLE_ROW_AXES and trellis.max_total <= MAX_SINGLE_ROW_TOTAL


def _tree(trellis: Trellis) -> ConvolutionTree | None:
    """The tree, if it can run, is faster than forward-backward and is accurate in every row."""
    scores = trellis.scores
    # It branches on values, has a backward pass of its own, and needs the range of float64.
    if not is_eager(scores) or has_tangents() or scores.dtype != torch.float64:
        return None
    rows, axes, _ = scores.shape
    if rows == 0:
        return None
    max_cost = min(int(trellis.costs.max()), trellis.max_total)
    if not tree_is_faster(scores.shape, max_cost, trellis.max_total):
        return None

    if axes <= MAX_UNTILTED_AXES:
        untilted = ConvolutionTree(trellis, max_cost, tilt=False)
        if untilted.is_accurate:
            return untilted
    tilted = ConvolutionTree(trellis, max_cost, tilt=True)
    if tilted.is_accurate:
        return tilted
    return None


def tree_is_faster(shape: torch.Size, max_cost: int, max_total: int) -> bool:
    """Whether the tree is faster than forward-backward, for scores shaped `(rows, axes, values)`.

    The tree's work grows with the square of the largest cost, and forward-backward's with the number of values.
    """
    rows, axes, values = shape
    length = max_cost + 1
    nodes = axes
    products_per_row = 0
    while nodes > 1:
        nodes = (nodes + 1) // 2
        products_per_row += nodes * length * length
        length = min(2 * length, max_total + 1)
    # In forward-backward, an edge takes about as long as 20 products, and an axis's calls as long as 100,000.
    forward_backward_work = axes * (20 * rows * values * max_total + 100_000)
    return rows * products_per_row < forward_backward_work
