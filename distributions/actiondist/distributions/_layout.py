"""Turning a flat row of axes into a few rectangular blocks, so that nothing loops over axes.

With axes of sizes (3, 2, 100) and the groups ((0, 1), (2,)), a row of 105 logits becomes two blocks:

    a0 a1 a2        c0 c1 ... c99
    b0 b1 -inf

More blocks cost more calls, and fewer cost more padding. `_group_by_size` weighs the two.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import is_eager
from actiondist._types import Sizes

# The numbers of the axes in each block.
Groups = tuple[tuple[int, ...], ...]

# One more block costs a dozen torch calls, which is about the price of this many slots.
_BLOCK_COST = 6000
# A traced batch size may be symbolic, so a traced layout is planned for this many rows.
_TRACED_ROWS = 64


class _Stretch(NamedTuple):
    """Adjacent axes that no group leaves. A stretch without padding or interleaved groups needs no gather."""

    width: int  # in the flat row
    order: Tensor | None  # its slots in the order of its blocks, with padding; None if they are in that order
    block_widths: list[int]


class Layout:
    """Maps `(..., sum(sizes))` to a block `(..., axes, size)` per group of axes, and back.

    An axis shorter than its block is padded with -inf.

    Attributes:
        groups: As given.
        padded: Whether any block has padding.
    """

    def __init__(self, sizes: Sizes, groups: Groups, device: torch.device) -> None:
        self.groups = groups
        self._counts = [len(group) for group in groups]
        self._shapes = [(len(group), max([sizes[axis] for axis in group])) for group in groups]
        self._paddings = [_padding([sizes[axis] for axis in group], device) for group in groups]
        self.padded = any([padding is not None for padding in self._paddings])
        self._stretches = _cut_into_stretches(sizes, groups, device)
        self._stretch_widths = [stretch.width for stretch in self._stretches]

        # Where each axis lies once the blocks are side by side: among the axes, and among the slots.
        positions = [0] * len(sizes)
        first_columns = [0] * len(sizes)
        order: list[int] = []
        num_columns = 0
        for group, (_, block_size) in zip(groups, self._shapes, strict=True):
            for axis in group:
                positions[axis] = len(order)
                first_columns[axis] = num_columns
                order.append(axis)
                num_columns += block_size
        columns = [range(first, first + size) for first, size in zip(first_columns, sizes, strict=True)]
        self._columns_out = _index(columns, num_columns, device)
        self._axes_in = _index([range(axis, axis + 1) for axis in order], len(sizes), device)
        self._axes_out = _index([range(position, position + 1) for position in positions], len(sizes), device)

    def split(self, flat: Tensor) -> list[Tensor]:
        """From `(..., sum(sizes))` to the blocks. They may be views."""
        if len(self.groups) == 1:
            piece = _take(flat, self._stretches[0].order)
            return [_as_block(piece, self._shapes[0], self._paddings[0])]
        pieces: list[Tensor] = []
        for values, stretch in zip(_split(flat, self._stretch_widths), self._stretches, strict=True):
            pieces += _split(_take(values, stretch.order), stretch.block_widths)
        blocks = zip(pieces, self._shapes, self._paddings, strict=True)
        return [_as_block(piece, shape, padding) for piece, shape, padding in blocks]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return _take(_cat([block.flatten(-2) for block in blocks]), self._columns_out)

    def split_axes(self, values: Tensor) -> Sequence[Tensor]:
        """From a value per axis, `(..., len(sizes))`, to `(..., axes in the group)` for each block."""
        return _split(_take(values, self._axes_in), self._counts)

    def join_axes(self, values: Sequence[Tensor]) -> Tensor:
        """The inverse of `split_axes`."""
        return _take(_cat(values), self._axes_out)


def _cut_into_stretches(sizes: Sizes, groups: Groups, device: torch.device) -> list[_Stretch]:
    starts = [0, *itertools.accumulate(sizes)]
    stretches = []
    runs: list[range] = []  # of slots, counted from the start of the stretch
    block_widths: list[int] = []
    origin = 0
    num_placed = 0
    last_axis = 0
    for group in groups:
        block_size = max([sizes[axis] for axis in group])
        for axis in group:
            start = starts[axis] - origin
            runs.append(range(start, start + sizes[axis]))
            # Padding repeats the axis's own first slot, so a NaN never crosses to another axis.
            runs += [range(start, start + 1)] * (block_size - sizes[axis])
        block_widths.append(len(group) * block_size)
        num_placed += len(group)
        last_axis = max(last_axis, max(group))
        if num_placed == last_axis + 1:  # every axis so far is placed, so the stretch ends here
            width = starts[num_placed] - origin
            stretches.append(_Stretch(width, _index(runs, width, device), block_widths))
            runs = []
            block_widths = []
            origin += width
    return stretches


def _index(runs: Sequence[range], total: int, device: torch.device) -> Tensor | None:
    """The positions in these ranges, or None if that is all `total` of them, in order."""
    are_adjacent = all([first.stop == second.start for first, second in itertools.pairwise(runs)])
    if are_adjacent and runs[0].start == 0 and runs[-1].stop == total:
        return None
    return torch.tensor([position for run in runs for position in run], device=device)


def _padding(sizes: list[int], device: torch.device) -> Tensor | None:
    """What to add to a block of axes with these sizes: -inf past the end of each. None if all are of one size."""
    longest = max(sizes)
    if min(sizes) == longest:
        return None
    rows = [[0.0] * size + [-math.inf] * (longest - size) for size in sizes]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def _as_block(piece: Tensor, shape: tuple[int, int], padding: Tensor | None) -> Tensor:
    block = torch.unflatten(piece, -1, shape)
    if padding is None:
        return block
    return block + padding


def _take(tensor: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return tensor
    return tensor.gather(-1, index.expand((*tensor.shape[:-1], -1)))


def _split(tensor: Tensor, widths: list[int]) -> Sequence[Tensor]:
    if len(widths) == 1:
        return (tensor,)
    return tensor.split_with_sizes(widths, -1)  # not slices: the backward pass of each would fill a whole row


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors), -1)


def _group_by_size(sizes: Sizes, rows: int) -> Groups:
    """The cheapest way to cut the sorted sizes into blocks, counting calls against padded slots.

    It is a dynamic programme over the distinct sizes. A block of the sizes from `start` to `end` costs
    `_BLOCK_COST + rows * (its number of axes) * (its largest size)`.
    """
    axes_by_size: dict[int, list[int]] = {}
    for axis, size in enumerate(sizes):
        axes_by_size.setdefault(size, []).append(axis)
    distinct = sorted(axes_by_size)
    axes_before = [0, *itertools.accumulate([len(axes_by_size[size]) for size in distinct])]

    # For the `end` smallest sizes: the least cost, and where their last block starts.
    least_costs = [0]
    last_starts = [0]
    for end, size in enumerate(distinct, 1):
        block_costs = [_BLOCK_COST + rows * size * (axes_before[end] - axes_before[start]) for start in range(end)]
        costs = [least_costs[start] + block_costs[start] for start in range(end)]
        least_costs.append(min(costs))
        last_starts.append(costs.index(least_costs[-1]))

    groups = []
    end = len(distinct)
    while end > 0:
        start = last_starts[end]
        groups.append(tuple(sorted([axis for size in distinct[start:end] for axis in axes_by_size[size]])))
        end = start
    return tuple(sorted(groups))


def layout_for(flat: Tensor, sizes: Sizes, groups: Groups | None = None) -> Layout:
    """The layout with the given groups, or else with those that suit the size of `flat`."""
    if not is_eager(flat):  # traced tensors must not be cached
        return Layout(sizes, groups or _group_by_size(sizes, _TRACED_ROWS), flat.device)
    if groups:
        return _cached_layout(sizes, groups, 0, flat.device)
    rows = flat.numel() // flat.shape[-1]
    rounded_rows = 1 << (rows // 2).bit_length()  # down to a power of two, so that there are few layouts to cache
    return _cached_layout(sizes, None, rounded_rows, flat.device)


@functools.lru_cache(maxsize=256)
def _cached_layout(sizes: Sizes, groups: Groups | None, rows: int, device: torch.device) -> Layout:
    with torch.inference_mode(False):  # autograd could not use indices made in inference mode
        return Layout(sizes, groups or _group_by_size(sizes, rows), device)


def slots(sizes: Sizes, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each slot of a flat row, its axis and its rank on that axis. They may be shared, so never write to them."""
    if is_eager(like):
        return _cached_slots(sizes, like.device)
    return _slots(sizes, like.device)


def _slots(sizes: Sizes, device: torch.device) -> tuple[Tensor, Tensor]:
    axes = [axis for axis, size in enumerate(sizes) for _ in range(size)]
    ranks = [rank for size in sizes for rank in range(size)]
    return torch.tensor(axes, device=device), torch.tensor(ranks, device=device)


_cached_slots = functools.lru_cache(maxsize=256)(torch.inference_mode(False)(_slots))
