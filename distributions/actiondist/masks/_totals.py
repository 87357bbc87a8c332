"""The mask of a subset or a budget, with one resource or several.

    one resource   {"legal": flags, "low": ..., "high": ..., "costs": ...}
    several        {"legal": flags, "weight": {"low": ..., "high": ..., "costs": ...}, "volume": {...}}

Every entry may be left out, and flags alone need no dict. The one resource that has no name is called None here.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from actiondist._nested import parts_in
from actiondist._types import Mask, ParsedMask
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import entries_of, read_totals, with_one_batch
from actiondist.masks._parsed import LIMIT_KEYS, Limits


class TotalsMask(NamedTuple):
    """What such a mask gives, in one form for both cases. The tensors are as `read_totals` gives them.

    Attributes:
        flags: The entry `legal`, or None.
        numbers: For every resource by name, its limits and costs. They may be none.
    """

    flags: Tensor | None
    numbers: dict[Hashable, Limits]

    @staticmethod
    def of(parsed: ParsedMask, names: Sequence[Hashable]) -> TotalsMask:
        """The inverse of `as_mask`."""
        entries: dict[Any, Any] = parts_in(parsed)
        flags = entries.pop("legal", None)
        if None in names:
            return TotalsMask(flags, {None: Limits(entries)})
        return TotalsMask(flags, {name: entries.get(name, Limits()) for name in names})

    def as_mask(self) -> ParsedMask:
        """The mask as `Head.read_mask` gives it."""
        flags: dict[Any, Tensor] = {}
        if self.flags is not None:
            flags["legal"] = self.flags
        if None in self.numbers:
            return Limits({**flags, **self.numbers[None]})
        given = {name: limits for name, limits in self.numbers.items() if len(limits) > 0}
        return {**flags, **given}

    def has_numbers(self) -> bool:
        """Whether the mask has limits or costs, and not just flags."""
        return any([len(limits) > 0 for limits in self.numbers.values()])


def read_resources(mask: Mask, names: Sequence[Hashable], form: MaskForm, params: Tensor) -> TotalsMask:
    """Reads the mask of a head whose resources have these names. It checks only keys and shapes."""
    if not isinstance(mask, Mapping):
        mask = {"legal": mask}
    if None in names:
        return TotalsMask.of(read_totals(mask, form, params), names)

    entries = entries_of(mask, ("legal", *names))
    by_path: dict[Any, Tensor] = {**read_totals({"legal": entries.pop("legal", None)}, form, params)}
    for name, given in entries.items():
        for key, values in _read_resource(name, given, form, params).items():
            by_path[name, key] = values

    by_path = dict(with_one_batch(Limits(by_path), params.shape[:-1], 1))
    flags = by_path.pop("legal", None)
    numbers = {name: Limits() for name in names}
    for name in entries:
        numbers[name] = Limits({key: by_path[name, key] for key in LIMIT_KEYS if (name, key) in by_path})
    return TotalsMask(flags, numbers)


def _read_resource(name: Hashable, given: Mask, form: MaskForm, params: Tensor) -> Limits:
    try:
        entries_of(given, LIMIT_KEYS)  # which refuses flags here
        return read_totals(given, form, params)
    except ValueError as error:
        raise ValueError(f"For the resource {name!r}: {error}") from None
