"""Reading every form of a discrete action's mask into one form: flat bool flags, True where legal.

An action with axes of sizes `nvec` takes these masks for one row:

    per axis      (sum(nvec),)      the axes side by side
                  (len(nvec), n)    the axes stacked, if all have n values
                  a tuple           one mask for each axis
    over tuples   nvec              a flag for each combination of values
                  (prod(nvec),)     the same, flattened in row-major order

The last dimensions of a mask say which form it has. If two forms fit, the declared one wins, and otherwise the one
that leaves as many leading dimensions as the batch has. The size of the batch is never used.

Some shapes are both per axis and over tuples. `is_ambiguous` finds them, and `_is_over_tuples` decides them.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from actiondist._tensors import brief, broadcast
from actiondist._types import Mask, Shape, Sizes
from actiondist._waits import has_fault
from actiondist.masks._flags import as_flags, as_values, join, over_tuples, shape_of
from actiondist.masks._legal_indices import LegalIndices, legal_slots, spread

# How to read a mask with one entry per bit. "may_be_set": 0 forces the bit off and 1 leaves it free.
# "gymnasium": 0 forces it off, 1 forces it on and 2 leaves it free.
Bits = Literal["may_be_set", "gymnasium"]
# What is known about the masks in advance: the shape of one row, or that a tuple holds one mask per axis.
Declared = Shape | Literal["per axis"] | None

GYMNASIUM_BITS = (
    "This MultiBinary mask holds a 2, so it looks like Gymnasium's form, where 1 forces a bit on and 2 "
    "leaves it free. Here 1 leaves a bit free. To read it as Gymnasium does, declare the mask's space with "
    "an upper bound of 2: mask_space=Box(0, 2, shape, np.int8)."
)


def needs_reading(mask: Mask, logits: Tensor, width: int | None = None) -> bool:
    """False if `MaskForm.read` can be skipped: there is no mask, or it is already flags that match the logits.

    Args:
        mask: Any mask.
        logits: Shaped `(..., n)`.
        width: The number of flags in a row, if that is not `n`.
    """
    if not isinstance(mask, Tensor):
        return mask is not None
    shape: Sequence[int] = logits.shape
    if width is not None:
        shape = (*shape[:-1], width)
    # Rank first, so that a symbolic batch size under export is compared only with itself.
    same_shape = mask.dim() == len(shape) and mask.shape == shape
    return mask.dtype != torch.bool or not same_shape or mask.device != logits.device


class MaskForm(NamedTuple):
    """The masks that fit one discrete action.

    Attributes:
        kind: What has a flag: each value of one choice, each value of each axis, or each tuple of values.
        sizes: The number of values on each axis.
        grid: The action's shape, if a space lays the axes out in several dimensions or as bits.
        bits: Set if the axes are bits, so that a mask may have one entry per bit.
        declared: One row's shape, or "per axis" for a tuple of masks, if the mask's space is known.
    """

    kind: Literal["choice", "axes", "tuples"]
    sizes: Sizes
    grid: Shape = ()
    bits: Bits | None = None
    declared: Declared = None

    def softmaxes(self) -> Sizes:
        """The size of each softmax over the flat flags. Every softmax needs a flag that is set."""
        if self.kind == "tuples":
            return (math.prod(self.sizes),)
        return self.sizes

    def read(self, mask: Mask, batch: Sequence[int], device: torch.device | None = None, check: bool = True) -> Tensor:
        """Reads a mask of any accepted form.

        Args:
            mask: An array, a sequence with a mask for each axis, or `LegalIndices`.
            batch: The batch shape of the logits.
            device: Where the result goes.
            check: Whether to check the values. Shapes are always checked.

        Returns:
            Bool flags `(..., sum(softmaxes))`, whose leading dimensions broadcast with `batch`.
        """
        if isinstance(mask, LegalIndices):
            return self._read_indices(mask, batch, device, check)
        if isinstance(mask, (tuple, list)) and self.kind != "choice":
            axes = self._split_into_axes(mask)
            if axes:
                return self._read_axes(axes, batch, device, check)
        return self._read_array(as_values(mask, device), batch, check)

    def per_tuple(self, flags: Tensor) -> Tensor:
        """From the result of `read` to a flag for each tuple, `(..., prod(sizes))` in row-major order."""
        if self.kind == "tuples":
            return flags
        return over_tuples(flags, self.sizes, torch.logical_and)

    # Lists of legal actions

    def _read_indices(
        self, mask: LegalIndices, batch: Sequence[int], device: torch.device | None, check: bool
    ) -> Tensor:
        softmaxes = self.softmaxes()
        if self.bits:  # the indices list the bits that may be set
            num_choices = len(self.sizes)
        elif len(softmaxes) == 1:
            num_choices = softmaxes[0]
        else:
            raise ValueError(
                f"LegalIndices list the actions of one choice, and {brief(self.sizes)} are independent axes. Pass a "
                "tuple with one for each axis, or use a JointHead."
            )
        slots = legal_slots(mask, num_choices, batch, device, check)
        flags = spread(slots >= 0, slots, num_choices, False).contiguous()
        if self.bits:
            return _flags_of_bits(torch.ones_like(flags), flags)
        return flags

    # Arrays

    def _read_array(self, values: Tensor, batch: Sequence[int], check: bool) -> Tensor:
        row = self._row_shape(values.shape, batch)
        if row is None or broadcast(values.shape[: -len(row)], batch) is None:
            raise ValueError(self._misfit_message(values.shape, batch))
        values = values.flatten(-len(row))
        if self.bits and row == self.grid:
            return self._read_bits(values, check)
        return as_flags(values, check=check)

    def _read_bits(self, values: Tensor, check: bool) -> Tensor:
        """From an entry per bit, `(..., bits)`, to two flags per bit."""
        if self.bits == "gymnasium":
            is_free = values == 2
            must_be_set = as_flags(values.masked_fill(is_free, 0), check=check)
            return _flags_of_bits(~must_be_set, must_be_set | is_free)
        if check and values.dtype != torch.bool and has_fault(values == 2):
            raise ValueError(GYMNASIUM_BITS)
        may_be_set = as_flags(values, check=check)
        return _flags_of_bits(torch.ones_like(may_be_set), may_be_set)

    def _accepted_rows(self) -> list[Shape]:
        """The shapes that one row's mask may have as an array, in order of preference."""
        if self.kind == "tuples":
            return _rows_over_tuples(self.sizes)
        if self.kind == "choice":
            rows: list[Shape] = [(sum(self.sizes),)]
        else:
            rows = _rows_per_axis(self.sizes, self.grid)
        if self.bits:  # which have no masks over tuples
            return [*rows, self.grid]
        if len(self.sizes) > 1 and self.sizes in rows:  # that shape is over tuples: see `_is_over_tuples`
            rows.remove(self.sizes)
        return rows

    def _fitting_rows(self, shape: Sequence[int]) -> list[Shape]:
        return [row for row in self._accepted_rows() if _ends_in(shape, row)]

    def _row_shape(self, shape: Sequence[int], batch: Sequence[int]) -> Shape | None:
        """The last dimensions of `shape` that make up one row, or None if no accepted form fits."""
        rows = self._fitting_rows(shape)
        if not rows:
            return None
        if len(rows) == 1:
            return rows[0]

        flat = (sum(self.softmaxes()),)
        if self.declared in rows:
            # The flat form stays possible, because `force` returns it.
            rows = [row for row in rows if row in (self.declared, flat)]

        # With nvec (1, 3), a mask shaped (B, 1, 3) also ends in the flat form, but its 1 is an axis.
        shaped_rows = [row for row in rows if row != flat]
        may_have_unit_axes = self.kind == "tuples" or self.bits is not None
        if may_have_unit_axes and shaped_rows and flat in rows and shape[:-1] != batch:
            rows = shaped_rows

        # Prefer a mask for each row of the batch, and then one mask that all rows share.
        for num_batch_dims in (len(batch), 0):
            for row in rows:
                if len(shape) - len(row) == num_batch_dims:
                    return row
        return rows[0]

    def _misfit_message(self, shape: Sequence[int], batch: Sequence[int]) -> str:
        width = sum(self.softmaxes())
        message = (
            f"A mask of shape {tuple(shape)} does not fit logits of shape {(*batch, width)}: it needs a last "
            f"dimension of {width} and batch dimensions that broadcast."
        )
        if isinstance(self.declared, tuple) and not _ends_in(shape, self.declared):
            return f"{message} The mask's space declares the shape {brief(self.declared)} for each row."
        if self.kind == "axes":
            return (
                f"{message} Or pass a tuple with one mask per axis. A mask over tuples needs JointHead or "
                "JointCategorical."
            )
        if self.kind == "tuples":
            return f"{message} Or end it in {brief(self.sizes)}, with the axes in the order of nvec."
        return message

    # Tuples and lists, which hold either a mask for each axis or the rows of an array

    def _read_axes(
        self, axes: Sequence[Mask], batch: Sequence[int], device: torch.device | None, check: bool
    ) -> Tensor:
        flags = join([self._read_axis(axis, mask, batch, device, check) for axis, mask in enumerate(axes)])
        if self.kind == "tuples":
            return over_tuples(flags, self.sizes, torch.logical_and)
        return flags

    def _read_axis(
        self, axis: int, mask: Mask, batch: Sequence[int], device: torch.device | None, check: bool
    ) -> Tensor:
        size = self.sizes[axis]
        if mask is None:
            mask = [True] * size
        try:
            return MaskForm("choice", (size,)).read(mask, batch, device, check)
        except ValueError as error:
            raise ValueError(f"{error} This is the mask of axis {axis}.") from None

    def _split_into_axes(self, mask: Sequence[Mask]) -> Sequence[Mask] | None:
        """The mask of each axis, or None if the sequence stands for an array."""
        axes = mask
        if len(self.grid) > 1 and _nests_like(mask, self.grid):  # as Gymnasium's sample() takes them
            axes = _unnest(mask, levels=len(self.grid) - 1)
        if len(axes) != len(self.sizes):
            return None

        if any([part is None or isinstance(part, LegalIndices) for part in axes]):
            return axes  # an array holds neither
        shapes = [shape_of(part) for part in axes]
        if len(set(shapes)) > 1:
            return axes  # an array is not ragged
        if [shape[-1:] for shape in shapes] != [(size,) for size in self.sizes]:
            return None

        if self._holds_axes(mask, axes[0]):
            return axes
        return None

    def _holds_axes(self, mask: Sequence[Mask], first: Mask) -> bool:
        """Decides a rectangular sequence whose items fit the axes. `first` would be the mask of axis 0."""
        shape = shape_of(mask)
        is_batched = len(shape_of(first)) > 1
        if isinstance(self.declared, tuple) and self.declared[-1:] == shape[-1:]:
            return not is_batched and not _ends_in(shape, self.declared)
        if not self._fitting_rows(shape):
            return True
        if self.declared == "per axis":
            is_tuple_per_row = is_batched and isinstance(first, tuple)
            if not is_tuple_per_row:
                return True
        return self._holds_axes_by_type(mask, first, is_batched)

    def _holds_axes_by_type(self, mask: Sequence[Mask], first: Mask, is_batched: bool) -> bool:
        """Decides a sequence that fits both ways: a tuple holds axes, and nested lists are an array.

        It raises, or warns, if the types are mixed so that either could be meant.
        """
        is_tuple = isinstance(mask, tuple)
        holds_tuples = isinstance(first, tuple)
        holds_arrays = not isinstance(first, (list, tuple))
        has_plain_axes = self.kind == "axes" and not self.bits

        if len(self.sizes) == 1:  # both readings give the same flags
            return has_plain_axes and (is_tuple or holds_arrays)
        if self.kind == "tuples" and is_tuple:
            raise ValueError(
                f"With axes {brief(self.sizes)} this tuple could be one mask per axis or the rows of a mask over "
                "tuples. For a mask over tuples pass an array; for one mask per axis use MultiCategoricalHead."
            )
        is_tuple_of_bits = is_tuple and self.bits is not None
        if not is_batched and not is_tuple_of_bits:
            return has_plain_axes
        if self.kind == "tuples" and shape_of(first)[0] != len(self.sizes):
            return False  # as masks per axis they would not fit the same batch

        doubt = (
            f"With axes {brief(self.sizes)} this {type(mask).__name__} could hold a mask for each row or for each "
            "axis. Stack the rows into one array, pass the axes as a tuple of tensors, or give head_for a mask_space."
        )
        is_tuple_of_tuples = is_tuple and holds_tuples
        is_list_of_arrays = not is_tuple and holds_arrays
        if is_tuple_of_tuples or is_list_of_arrays:
            raise ValueError(doubt)
        if not isinstance(first, (Tensor, tuple)):
            item = "axis" if is_tuple else "row"
            warnings.warn(f"{doubt} It is read as one for each {item}.", stacklevel=2)
        return is_tuple


def declared_by(example: Mask) -> Declared:
    """What one row's mask says about the flags of all masks. A single number or None says nothing."""
    if isinstance(example, Mapping):
        example = example.get("legal")
    if isinstance(example, tuple):
        return "per axis"
    return shape_of(example) or None


# Per axis, or over tuples?


def form_for_grid(nvec: Sizes, grid: Shape, bits: Bits | None, declared: Declared) -> MaskForm:
    """The form of the masks for an action of shape `grid`. It is per axis, unless `declared` is a shape over tuples.

    Raises:
        ValueError: If the declared shape fits neither form, or is flat and fits both.
    """
    if not grid:
        return MaskForm("choice", nvec, declared=declared)
    per_axis = MaskForm("axes", nvec, grid, bits, declared)
    if bits or len(nvec) == 1 or not isinstance(declared, tuple):
        return per_axis
    if _is_over_tuples(nvec, declared):
        return per_axis._replace(kind="tuples")
    if declared not in _rows_per_axis(nvec, grid):
        raise ValueError(
            f"A mask of shape {declared} does not fit the axes {brief(nvec)}. It must be {(sum(nvec),)} for a mask per "
            f"axis, or {brief(nvec)} or that flattened for a mask over tuples. For a mask over only some of the axes, "
            "pass an AutoregressiveHead, and name the earlier of those axes in its `given`. For a mask over agents and "
            "tasks, pass a MatchingHead."
        )
    return per_axis


def is_ambiguous(nvec: Sizes, row: Shape) -> bool:
    """Whether one row's mask of this shape could be per axis as well as over tuples.

    That is so for a flat mask if `sum(nvec) == prod(nvec)`, as with (2, 2) or (1, 2, 3), and for a mask of shape
    (2, 2) if `nvec` is (2, 2). With one axis, both readings are the same.
    """
    return len(nvec) > 1 and row in _rows_per_axis(nvec, ()) and row in _rows_over_tuples(nvec)


def _is_over_tuples(nvec: Sizes, row: Shape) -> bool:
    """The rule for ambiguous shapes: a mask shaped like `nvec` is over tuples, and a flat one is refused."""
    if row == nvec:
        return True
    if is_ambiguous(nvec, row):
        raise ValueError(
            f"With axes {nvec}, a mask of {row[0]} entries could be per axis or over tuples. Shape it {nvec} "
            "for tuples or give a Tuple of masks for the axes, or pass a JointHead or MultiCategoricalHead as the head."
        )
    return row in _rows_over_tuples(nvec)


def _rows_over_tuples(nvec: Sizes) -> list[Shape]:
    return [nvec, (math.prod(nvec),)]


def _rows_per_axis(nvec: Sizes, grid: Shape) -> list[Shape]:
    rows: list[Shape] = [(sum(nvec),)]
    can_stack = min(nvec) == max(nvec)
    if can_stack:
        rows.append((len(nvec), nvec[0]))
    if can_stack and len(grid) > 1:
        rows.append((*grid, nvec[0]))
    return rows


def _flags_of_bits(may_be_clear: Tensor, may_be_set: Tensor) -> Tensor:
    """Interleaves two tensors `(..., bits)` into the flags `(..., 2 * bits)` of the values 0 and 1."""
    return torch.stack([may_be_clear, may_be_set], -1).flatten(-2)


def _ends_in(shape: Sequence[int], row: Shape) -> bool:
    if len(shape) < len(row):
        return False
    # From the back, stopping at the first mismatch, so that a symbolic batch size under export is not compared.
    for back in range(1, len(row) + 1):  # noqa: SIM110 (older versions of torch.compile take no generator)
        if shape[-back] != row[-back]:
            return False
    return True


def _nests_like(mask: Mask, grid: Shape) -> bool:
    """Whether nested sequences have the shape `grid`, with one axis's mask at each position. Only the first is seen."""
    if not grid:
        return mask is None or len(shape_of(mask)) > 0
    if not isinstance(mask, (tuple, list)) or len(mask) != grid[0]:
        return False
    return _nests_like(mask[0], grid[1:])


def _unnest(nested: Sequence[Mask], levels: int) -> Sequence[Mask]:
    """Flattens the outer levels of nested sequences, in row-major order."""
    for _ in range(levels):
        rows = cast(Sequence[Sequence[Mask]], nested)
        nested = [item for row in rows for item in row]
    return nested
