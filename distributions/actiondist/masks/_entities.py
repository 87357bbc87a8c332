"""Finding the entities' dimension in the arrays of a mask."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import broadcast
from actiondist._types import Shape


class _Reading(NamedTuple):
    """One way to take an array's shape as `(*batch, entities..., *own)`."""

    batch: Shape
    own: Shape
    is_flat: bool


def split_entities(values: Tensor, n: int, batch: Shape, flat_shapes: Mapping[int, Shape]) -> tuple[Tensor, Shape]:
    """An array as `(*its batch, n, *own)`, where `own` is the shape of one entity's share.

    A row may be shaped `(n, *own)`, or `(height, length, *own)` for a grid, or be flat.

    Args:
        values: One array of a mask.
        n: The number of entities.
        batch: The batch shape of the network's output.
        flat_shapes: From each width that an entity's share may have in a flat row, to the share's shape.

    Returns:
        The reshaped array, and its batch shape, which broadcasts against `batch`.
    """
    if tuple(values.shape[: len(batch)]) == tuple(batch):
        own = _own_shape(tuple(values.shape[len(batch) :]), n, flat_shapes)
        if own is not None:
            return values.reshape(*batch, n, *own), tuple(batch)

    # The array lacks some of the batch's dimensions, or has more.
    readings: list[_Reading] = []
    for batch_dims in range(values.dim()):
        its_batch = tuple(values.shape[:batch_dims])
        row = tuple(values.shape[batch_dims:])
        own = _own_shape(row, n, flat_shapes)
        if own is not None and broadcast(its_batch, batch) is not None:
            readings.append(_Reading(its_batch, own, is_flat=len(row) == 1))
    if not readings:
        raise ValueError(
            f"A mask of shape {tuple(values.shape)} does not fit {n} entities and a batch of {tuple(batch)}. Each "
            f"row's must be shaped ({n}, width), or (height, length, width) for a grid, or be that flattened."
        )

    best = readings[0]
    for reading in readings[1:]:  # in a tie, the one with more batch dimensions
        if _doubts(reading, batch, flat_shapes) <= _doubts(best, batch, flat_shapes):
            best = reading
    return values.reshape(*best.batch, n, *best.own), best.batch


def _own_shape(row: Shape, n: int, flat_shapes: Mapping[int, Shape]) -> Shape | None:
    """The shape of one entity's share of a row, or None if the row does not hold `n` entities."""
    if len(row) == 1 and row[0] % n == 0:
        width = int(row[0]) // n  # under torch.jit.trace a size is a tensor, which is no key of a dict
        if width in flat_shapes:
            return flat_shapes[width]
    for entity_dims in reversed(range(len(row))):
        if math.prod(row[:entity_dims]) == n:
            return row[entity_dims:]
    return None


def _doubts(reading: _Reading, batch: Shape, widths: Collection[int]) -> int:
    """Ranks the readings of an ambiguous shape. The lowest is taken."""
    in_order_of_weight = [
        broadcast(reading.batch, batch) != torch.Size(batch),  # it would enlarge the batch
        1 in reading.own[1:-1],  # it takes rows and the dimension of a lone entity for that entity's share
        math.prod(reading.own) not in widths,
        reading.is_flat,
        len(reading.batch) != len(batch),
    ]
    rank = 0
    for doubt in in_order_of_weight:
        rank = 2 * rank + int(doubt)
    return rank
