"""Masks as `Head.read_mask` gives them. Their type says what they are, so nobody but their head reads their keys.

    a tensor         flags, or values of the head's own
    LegalIndices     the legal actions of each row
    Limits           numbers that bound the action, and perhaps flags
    a dict or tuple  a mask for each part

Every tensor in them starts with the batch dimensions.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from actiondist._stored import StoredByName
from actiondist._tensors import is_eager
from actiondist.masks._legal_indices import LegalIndices

if TYPE_CHECKING:
    from actiondist._types import ParsedMask

# The keys that mark a mask as one of limits, even if its head does not say so.
LIMIT_KEYS = ("low", "high", "costs")
# All the keys under which our heads take numbers. A wrapper that has no head to ask goes by these.
NUMBER_KEYS = frozenset([*LIMIT_KEYS, "total", "forced"])


class Limits(dict[str, Tensor], metaclass=StoredByName):
    """A mask of limits, as `Head.read_mask` returns it: a dict from names such as `low` and `high` to tensors.

    Only the entry `legal`, if there is one, holds flags. In the others 0 is a number like any other, and never
    switches a part off. Users pass plain dicts; a head's author returns this, as a plain dict would mean parts.
    """


def flags_in(mask: ParsedMask) -> list[Tensor]:
    """The tensors in which 0 means illegal. Indices give a flag for each entry, which is False for padding."""
    if isinstance(mask, Tensor):
        return [mask]
    if isinstance(mask, LegalIndices):
        return [mask.indices >= 0]
    if isinstance(mask, Limits):
        return flags_in(mask.get("legal"))
    if isinstance(mask, Mapping):
        return flags_in(tuple(mask.values()))
    if isinstance(mask, tuple):
        return [flags for part in mask for flags in flags_in(part)]
    return []


def has_parts(mask: ParsedMask) -> bool:
    return isinstance(mask, (Mapping, tuple)) and not isinstance(mask, Limits)


def is_blank(mask: ParsedMask, like: Tensor) -> Tensor:
    """The rows whose mask has flags, none of which is set. `like` has the batch's shape and device."""
    all_flags = flags_in(mask)
    if not all_flags:
        return torch.zeros_like(like, dtype=torch.bool)
    blank = torch.ones_like(like, dtype=torch.bool)
    for flags in all_flags:
        flat = flags.unsqueeze(-1).flatten(like.dim())
        blank = blank & ~any_flag(flat.bool())
    return blank


def blank_out(mask: ParsedMask, rows: Tensor) -> ParsedMask:
    """The mask with every flag cleared in these rows. `rows` is shaped like the batch."""
    if isinstance(mask, Tensor):
        is_blanked = for_each_entry(rows, mask)
        if mask.dtype == torch.bool:
            return mask & ~is_blanked
        return mask.masked_fill(is_blanked, 0)
    if isinstance(mask, LegalIndices):
        return LegalIndices(torch.where(for_each_entry(rows, mask.indices), -1, mask.indices))
    if isinstance(mask, Limits):
        cleared = Limits(mask)
        if "legal" in mask:
            cleared["legal"] = cast(Tensor, blank_out(mask["legal"], rows))
        return cleared
    if isinstance(mask, Mapping):
        return {key: blank_out(part, rows) for key, part in mask.items()}
    if isinstance(mask, tuple):
        return tuple([blank_out(part, rows) for part in mask])
    return mask


def for_each_entry(rows: Tensor, values: Tensor) -> Tensor:
    """A view of `rows`, shaped `batch`, that broadcasts against `values`, shaped `(*batch, ...)`."""
    return rows.reshape((*rows.shape, *[1] * (values.dim() - rows.dim())))


def select_flags(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` for bools, which onnxruntime lacks."""
    return (condition & if_true) | (~condition & if_false)


def any_flag(flags: Tensor) -> Tensor:
    """`flags.any(-1)`, which on a CPU is not vectorised."""
    if is_eager(flags) and flags.numel():
        return flags.view(torch.uint8).amax(-1) != 0
    return flags.any(-1)
