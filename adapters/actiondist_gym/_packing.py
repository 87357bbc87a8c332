"""Tensors of a nested action side by side in one, and back."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from actiondist import InvalidInput
from actiondist._errors import first_true
from actiondist._nested import map_tensors, tensors_in
from actiondist._stored import Stored
from actiondist._tensors import constant
from actiondist.authoring import Action, ActionLike, as_tensor, can_check
from actiondist.distributions._actions import flatten, size_of, unflatten


class Packing(Stored):
    """Each part is flattened in row-major order, and the parts follow each other depth first.

    Attributes:
        example: One nested action, whose parts are in the order in which they are packed.
        shape: The shape of a packed action.
        dtype: Its dtype.
    """

    _derived = ("_is_integer",)

    def __init__(self, example: Action, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.example = example
        self.shape = shape
        self.dtype = dtype
        parts = tensors_in(example)
        self._is_integer = tuple(not part.is_floating_point() for part in parts for _ in range(part.numel()))

    def _arguments(self) -> dict[str, Any]:
        return {"example": self.example, "shape": self.shape, "dtype": self.dtype}

    def pack(self, action: ActionLike) -> Tensor:
        """From a nested action with any batch shape to `(..., *shape)`."""
        return self._in_shape(flatten(action, self.example, self.dtype))

    def arrange(self, values: Action) -> Tensor:
        """As `pack`, for a flag or a number about each element, whose dtype is kept."""
        dtype = functools.reduce(torch.promote_types, [part.dtype for part in tensors_in(values)])
        return self._in_shape(flatten(values, self.example, dtype))

    def unpack(self, action: ActionLike) -> Action:
        """The inverse of `pack`. A fraction in an integer part raises `InvalidInput`."""
        values = as_tensor(action)
        batch = values.shape[: max(values.dim() - len(self.shape), 0)]
        if values.shape != (*batch, *self.shape):
            raise ValueError(f"Actions of shape {tuple(values.shape)} do not end in the shape {self.shape}.")
        flat = values.reshape((*batch, math.prod(self.shape)))
        if flat.is_floating_point():
            self._check_whole(flat)
        elif not all(self._is_integer):
            flat = flat.float()
        # In int64, since a narrower dtype could wrap a value that is out of range into it.
        return unflatten(flat, map_tensors(_widened, self.example))

    def order_of(self, example: Action) -> list[int]:
        """For each packed element, its number depth first in `example`, which has the same parts in any order."""
        numbers = unflatten(torch.arange(size_of(example), device="cpu"), map_tensors(Tensor.long, example))
        return flatten(numbers, self.example, torch.long).tolist()

    def _in_shape(self, flat: Tensor) -> Tensor:
        return flat.reshape((*flat.shape[:-1], *self.shape))

    def _check_whole(self, flat: Tensor) -> None:
        if not can_check(flat):
            return
        is_fraction = (flat.frac() != 0) & constant(self._is_integer, flat, torch.bool)  # or is not finite
        if is_fraction.any():
            *row, axis = first_true(is_fraction)
            raise InvalidInput(
                f"Action {flat[(*row, axis)].item():g} in {{row}}, axis {axis} is of a discrete part, so it must be a "
                "whole number. Switch off any rescaling of actions.",
                row=row,
            )


def _widened(part: Tensor) -> Tensor:
    if part.is_floating_point():
        return part
    return part.long()
