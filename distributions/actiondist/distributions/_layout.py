"""Turning a flat row of axes into a few rectangular blocks, so that nothing loops over axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from actiondist._tensors import Sizes, is_eager

Groups = tuple[tuple[int, ...], ...]

# One more block costs a dozen torch calls, which is about the price of this many slots.
_BLOCK_COST = 6000
_FEW = 2048  # elements


def _index(runs: Sequence[tuple[int, int]], total: int, device: torch.device) -> Tensor | None:
    """The positions in these ranges, or None if that is all `total` of them, in order."""
    if runs[0][0] == 0 and runs[-1][1] == total and all(a[1] == b[0] for a, b in itertools.pairwise(runs)):
        return None
    return torch.tensor([i for start, stop in runs for i in range(start, stop)], device=device)


def _take(tensor: Tensor, index: Tensor | None) -> Tensor:
    return tensor if index is None else tensor.gather(-1, index.expand(*tensor.shape[:-1], -1))


def _split(tensor: Tensor, widths: list[int]) -> Sequence[Tensor]:
    # Not slices: the backward pass of each would fill a whole row with zeros.
    return tensor.split_with_sizes(widths, -1) if len(widths) > 1 else (tensor,)


class Layout:
    """Maps `(..., sum(sizes))` to a block `(..., axes, size)` per group of axes, and back.

    An axis shorter than its block is padded with -inf. The row is first cut into stretches that no
    group crosses, so that only those with padding or interleaved groups need a gather.
    """

    def __init__(self, sizes: Sizes, groups: Groups, device: torch.device) -> None:
        starts = [0, *itertools.accumulate(sizes)]
        axis_places, column_places = [(0, 0)] * len(sizes), [(0, 0)] * len(sizes)
        self._shapes = [(len(group), max([sizes[axis] for axis in group])) for group in groups]
        self._paddings = [_padding([sizes[axis] for axis in group], device) for group in groups]
        self._stretch_widths: list[int] = []
        self._stretches: list[tuple[Tensor | None, list[int]]] = []
        runs: list[tuple[int, int]] = []
        widths: list[int] = []
        position = column = origin = furthest = 0
        for group, (axes, size) in zip(groups, self._shapes, strict=True):
            for axis in group:
                start, n = starts[axis] - origin, sizes[axis]
                # Padding repeats the axis's own first slot, so a NaN never crosses to another axis.
                runs += [(start, start + n)] + [(start, start + 1)] * (size - n)
                axis_places[axis], column_places[axis] = (position, position + 1), (column, column + n)
                position, column, furthest = position + 1, column + size, max(furthest, axis + 1)
            widths.append(axes * size)
            if position == furthest:  # every axis so far is placed, so the stretch ends here
                self._stretch_widths.append(starts[position] - origin)
                self._stretches.append((_index(runs, starts[position] - origin, device), widths))
                runs, widths, origin = [], [], starts[position]
        self.padded = column > starts[-1]
        self._is_view = len(groups) == 1 and not self.padded
        self._counts = [len(group) for group in groups]
        self._columns_out = _index(column_places, column, device)
        self._axes_in = _index([(axis, axis + 1) for group in groups for axis in group], len(sizes), device)
        self._axes_out = _index(axis_places, len(sizes), device)

    def split(self, flat: Tensor) -> list[Tensor]:
        if self._is_view:
            return [torch.unflatten(flat, -1, self._shapes[0])]
        if len(self._shapes) == 1 and is_eager(flat) and flat.numel() <= _FEW:  # the same, in the fewest calls
            (index, _), padding = self._stretches[0], self._paddings[0]
            return [flat.index_select(-1, index).view(*flat.shape[:-1], *self._shapes[0]).add_(padding)]  # type: ignore[arg-type]
        pieces: list[Tensor] = []
        for stretch, (index, widths) in zip(_split(flat, self._stretch_widths), self._stretches, strict=True):
            pieces += _split(_take(stretch, index), widths)
        blocks = [piece.view(*flat.shape[:-1], *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return [b if padding is None else b + padding for b, padding in zip(blocks, self._paddings, strict=True)]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return _take(_cat([block.flatten(-2) for block in blocks]), self._columns_out)

    def split_axes(self, values: Tensor) -> Sequence[Tensor]:
        """Deals one value per axis out to the blocks."""
        return _split(_take(values, self._axes_in), self._counts)

    def join_axes(self, values: Sequence[Tensor]) -> Tensor:
        """The inverse of `split_axes`."""
        return _take(_cat(values), self._axes_out)


def _padding(sizes: list[int], device: torch.device) -> Tensor | None:
    size = max(sizes)
    if min(sizes) == size:
        return None
    rows = [[0.0] * n + [-math.inf] * (size - n) for n in sizes]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), -1)


def _group_by_size(sizes: Sizes, rows: int) -> Groups:
    """The cheapest way to cut the sorted sizes into blocks, counting calls against padded slots."""
    by_size: dict[int, list[int]] = {}
    for axis, size in enumerate(sizes):
        by_size.setdefault(size, []).append(axis)
    distinct = sorted(by_size)
    before = [0, *itertools.accumulate([len(by_size[size]) for size in distinct])]
    costs, cuts = [0], [0]  # for the shortest k sizes: the least cost, and where their last block starts
    for end, size in enumerate(distinct, 1):
        options = [costs[k] + _BLOCK_COST + rows * size * (before[end] - before[k]) for k in range(end)]
        costs.append(min(options))
        cuts.append(options.index(costs[-1]))
    groups, end = [], len(distinct)
    while end:
        groups.append(tuple(sorted([axis for size in distinct[cuts[end] : end] for axis in by_size[size]])))
        end = cuts[end]
    return tuple(sorted(groups))


@functools.lru_cache(maxsize=256)
def _cached(sizes: Sizes, groups: Groups | None, rows: int, device: torch.device) -> Layout:
    with torch.inference_mode(False):  # autograd could not use indices made in inference mode
        return Layout(sizes, groups or _group_by_size(sizes, rows), device)


def layout_for(flat: Tensor, sizes: Sizes, groups: Groups | None = None) -> Layout:
    """The layout with the given groups, or else with those that suit the size of `flat`."""
    if not is_eager(flat):  # the batch size may be symbolic, and traced tensors must not be cached
        return Layout(sizes, groups or _group_by_size(sizes, 64), flat.device)
    return cached_layout(flat, sizes, groups)


def cached_layout(flat: Tensor, sizes: Sizes, groups: Groups | None = None) -> Layout:
    """`layout_for`, for callers that know they run eagerly."""
    rows = 0 if groups else 1 << (flat.numel() // flat.shape[-1] // 2).bit_length()  # few plans to cache
    return _cached(sizes, groups, rows, flat.device)


def slots(sizes: Sizes, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each slot of a flat row, its axis and its rank on that axis. Never write to them."""
    return (_cached_slots if is_eager(like) else _slots)(sizes, like.device)


def _slots(sizes: Sizes, device: torch.device) -> tuple[Tensor, Tensor]:
    axes = [axis for axis, n in enumerate(sizes) for _ in range(n)]
    return torch.tensor(axes, device=device), torch.tensor([rank for n in sizes for rank in range(n)], device=device)


_cached_slots = functools.lru_cache(maxsize=256)(torch.inference_mode(False)(_slots))
