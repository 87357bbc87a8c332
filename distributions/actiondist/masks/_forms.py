"""Reading each form of mask into one: a flat bool tensor, True where legal.

A mask's last dimensions say which form it has. Where two forms fit, the declared one wins, and else the one
that leaves as many dimensions as the batch has. The batch's size never has a say.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from actiondist._tensors import Mask, Sizes, brief, broadcast, can_check
from actiondist.masks._flags import as_flags, as_values, join, over_tuples, shape_of
from actiondist.masks._legal_indices import LegalIndices, spread

Shape = tuple[int, ...]
Bits = Literal["may_be_set", "gymnasium"]  # how to read a mask with one entry per bit
Declared = Shape | Literal["per axis"] | None

GYMNASIUM_BITS = (
    "This MultiBinary mask holds a 2, so it looks like Gymnasium's form, where 1 forces a bit on and 2 "
    "leaves it free. Here 1 leaves a bit free. To read it as Gymnasium does, declare the mask's space with "
    "an upper bound of 2: mask_space=Box(0, 2, shape, np.int8)."
)


def needs_reading(mask: Mask, logits: Tensor, width: int | None = None) -> bool:
    """A quick way past `MaskForm.read`, for no mask or one that is already as it would return it."""
    if isinstance(mask, Tensor):
        shape = logits.shape if width is None else (*logits.shape[:-1], width)
        same_shape = mask.dim() == len(shape) and mask.shape == shape  # an export's batch meets only itself
        return mask.dtype != torch.bool or not same_shape or mask.device != logits.device
    return mask is not None


class MaskForm(NamedTuple):
    """The masks that fit one discrete action.

    Attributes:
        kind: A flag for each value of one choice, for each value of each axis, or for each tuple.
        sizes: The number of values on each axis.
        grid: The action's shape, if a space lays the axes out in several dimensions or as bits.
        bits: Set if the axes are bits.
        declared: One row's shape, or "per axis" for a tuple of masks, if the mask's space is known.
    """

    kind: Literal["choice", "axes", "tuples"]
    sizes: Sizes
    grid: Shape = ()
    bits: Bits | None = None
    declared: Declared = None

    def softmaxes(self) -> Sizes:
        """The runs of flags in each of which one must be set."""
        return (math.prod(self.sizes),) if self.kind == "tuples" else self.sizes

    def read(self, mask: Mask, batch: Sequence[int], device: torch.device | None = None, check: bool = True) -> Tensor:
        """The flags, shaped `(..., sum(softmaxes))`, with leading dimensions that broadcast with `batch`."""
        if isinstance(mask, LegalIndices):
            return self._from_indices(mask, batch, device, check)
        if isinstance(mask, (tuple, list)) and self.kind != "choice" and (axes := self._per_axis(mask)):
            flags = join([self._read_axis(axis, part, batch, device, check) for axis, part in enumerate(axes)])
            return over_tuples(flags, self.sizes, torch.logical_and) if self.kind == "tuples" else flags
        values = as_values(mask, device)
        row = self._row_shape(values.shape, batch)
        if row is None or broadcast(values.shape[: -len(row)], batch) is None:
            raise ValueError(self._misfit(values.shape, batch))
        values = values.flatten(-len(row))
        return self._from_bits(values) if self.bits and row == self.grid else as_flags(values, check=check)

    def _from_indices(self, mask: LegalIndices, batch: Sequence[int], device: Any, check: bool) -> Tensor:
        if len(self.softmaxes()) > 1 and not self.bits:
            raise ValueError(
                f"LegalIndices list the actions of one choice, and {brief(self.sizes)} are independent axes. Pass a "
                "tuple with one for each axis, or use a JointHead."
            )
        n = len(self.sizes) if self.bits else self.softmaxes()[0]  # of bits, they list those that may be set
        slots, _ = mask._slots(n, batch, device, check)
        flags = spread(slots >= 0, slots, n, False).contiguous()
        return torch.stack([torch.ones_like(flags), flags], -1).flatten(-2) if self.bits else flags

    def _rows(self) -> list[Shape]:
        """The shapes that one row's mask may have as an array."""
        sizes, flat = self.sizes, (sum(self.softmaxes()),)
        if self.kind == "tuples":
            return [sizes, flat]
        rows: list[Shape] = [flat]
        if self.kind == "axes" and min(sizes) == max(sizes):
            if sizes != (2, 2) or self.bits:  # which is how a mask over pairs is shaped
                rows.append((len(sizes), sizes[0]))
            if len(self.grid) > 1:
                rows.append((*self.grid, sizes[0]))
        return [*rows, self.grid] if self.bits else rows

    def _fitting_rows(self, shape: Sequence[int]) -> list[Shape]:
        return [row for row in self._rows() if _ends_in(shape, row)]

    def _row_shape(self, shape: Sequence[int], batch: Sequence[int]) -> Shape | None:
        rows, flat = self._fitting_rows(shape), (sum(self.softmaxes()),)
        if self.declared in rows:  # the flat form stays, since that is what `force` returns
            rows = [row for row in rows if row in (self.declared, flat)]
        if len(rows) > 1 and flat in rows and (self.kind == "tuples" or self.bits) and shape[:-1] != batch:
            rows = [row for row in rows if row != flat] or rows  # an axis of size 1 is no batch dimension
        if len(rows) > 1:
            for leading in (len(batch), 0):
                for row in rows:
                    if len(shape) - len(row) == leading:
                        return row
        return rows[0] if rows else None

    def _misfit(self, shape: Sequence[int], batch: Sequence[int]) -> str:
        width = sum(self.softmaxes())
        hint = {
            "choice": "",
            "axes": " Or pass a tuple with one mask per axis. A mask over tuples needs JointHead or JointCategorical.",
            "tuples": f" Or end it in {brief(self.sizes)}, with the axes in the order of nvec.",
        }[self.kind]
        if isinstance(self.declared, tuple) and not _ends_in(shape, self.declared):
            hint = f" The mask's space declares the shape {brief(self.declared)} for each row."
        return (
            f"A mask of shape {tuple(shape)} does not fit logits of shape {(*batch, width)}: it needs a last "
            f"dimension of {width} and batch dimensions that broadcast.{hint}"
        )

    def _read_axis(self, axis: int, mask: Mask, batch: Sequence[int], device: Any, check: bool) -> Tensor:
        size = self.sizes[axis]
        try:
            return MaskForm("choice", (size,)).read([True] * size if mask is None else mask, batch, device, check)
        except ValueError as error:
            raise ValueError(f"{error} This is the mask of axis {axis}.") from None

    def _per_axis(self, mask: Sequence[Mask]) -> Sequence[Mask] | None:
        """The mask of each axis, or None if the sequence stands for an array."""
        axes = mask
        if len(self.grid) > 1 and _nests_like(mask, self.grid):  # as Gymnasium's sample() wants them
            for _ in self.grid[1:]:
                axes = [part for row in axes for part in row]
        if len(axes) != len(self.sizes):
            return None
        shapes = [(n,) if part is None else shape_of(part) for part, n in zip(axes, self.sizes, strict=True)]
        if len(set(shapes)) > 1 or any([part is None or isinstance(part, LegalIndices) for part in axes]):
            return axes  # no array is ragged
        if [shape[-1:] for shape in shapes] != [(n,) for n in self.sizes]:
            return None
        shape, batched = shape_of(mask), len(shapes[0]) > 1
        if isinstance(self.declared, tuple) and self.declared[-1:] == shape[-1:]:
            return None if batched or _ends_in(shape, self.declared) else axes
        return axes if not self._fitting_rows(shape) or self._means_axes(mask, axes[0], batched) else None

    def _means_axes(self, mask: Sequence[Mask], first: Mask, batched: bool) -> bool:
        """For a sequence that fits both ways. A tuple holds axes, and nested lists are an array."""
        is_tuple, is_array = isinstance(mask, tuple), not isinstance(first, (list, tuple))
        if self.declared == "per axis" and not (batched and isinstance(first, tuple)):
            return True
        if len(self.sizes) == 1:  # both ways give the same flags
            return (is_tuple or is_array) and self.kind == "axes" and not self.bits
        if self.kind == "tuples" and is_tuple:
            raise ValueError(
                f"With axes {brief(self.sizes)} this tuple could be one mask per axis or the rows of a mask over "
                "tuples. For a mask over tuples pass an array; for one mask per axis use MultiCategoricalHead."
            )
        if not batched and not (self.bits and is_tuple):
            return self.kind == "axes" and not self.bits
        if self.kind == "tuples" and shape_of(first)[0] != len(self.sizes):
            return False  # as masks per axis they would not fit the same batch
        doubt = (
            f"With axes {brief(self.sizes)} this {type(mask).__name__} could hold a mask for each row or for each "
            "axis. Stack the rows into one array, pass the axes as a tuple of tensors, or give head_for a mask_space."
        )
        if (is_tuple and isinstance(first, tuple)) or (not is_tuple and is_array):
            raise ValueError(doubt)
        if not isinstance(first, (Tensor, tuple)):
            warnings.warn(f"{doubt} It is read as one for each {'axis' if is_tuple else 'row'}.", stacklevel=2)
        return is_tuple

    def _from_bits(self, values: Tensor) -> Tensor:
        if self.bits == "gymnasium":
            free = values == 2
            one = as_flags(values.masked_fill(free, 0))
            return torch.stack([~one, one | free], -1).flatten(-2)
        if can_check(values) and (values == 2).any():
            raise ValueError(GYMNASIUM_BITS)
        may_be_set = as_flags(values)
        return torch.stack([torch.ones_like(may_be_set), may_be_set], -1).flatten(-2)


def _ends_in(shape: Sequence[int], row: Shape) -> bool:
    """From the back, so that an export's symbolic batch size is not compared with anything."""
    return len(shape) >= len(row) and all(shape[-back] == row[-back] for back in range(1, len(row) + 1))


def _nests_like(mask: Mask, grid: Shape) -> bool:
    if not grid:
        return mask is None or len(shape_of(mask)) > 0
    return isinstance(mask, (tuple, list)) and len(mask) == grid[0] and _nests_like(mask[0], grid[1:])
