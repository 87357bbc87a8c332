"""The parts of an autoregressive action, and how they depend on each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from actiondist.distributions._conditions import Condition
from actiondist.heads._head import Head, spec_of
from actiondist.heads._parts import OnlyIf, check_keys, read_conditions
from actiondist.heads._spec import HeadSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One step of an autoregressive head.

    Attributes:
        key: Its name, or its position.
        head: Its head.
        spec: That head's description.
        given: The earlier parts whose choices pick a row of its mask.
        condition: Its entry in `only_if`.
        requires: For it to apply, the values that each part in its chain of conditions must have.
        values: Its values if it is a single discrete choice, and else none.
    """

    key: Hashable
    head: Head
    spec: HeadSpec
    given: tuple[Hashable, ...]
    condition: Condition | None
    requires: dict[Hashable, set[int]]
    values: range

    @property
    def takes_flags(self) -> bool:
        """Whether its mask is a flag for each of `values`, so that dead ends can be taken out of it."""
        return len(self.values) > 0 and self.spec.mask == "values"

    def under(self, mask: object) -> Part:
        """The part as it is under this mask. Limits are no flags, even if its head takes those too."""
        if not self.takes_flags or not isinstance(mask, Mapping):
            return self
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, mask="other"))

    def index_of(self, choice: Tensor) -> Tensor:
        """The position of a choice among `values`."""
        if self.values.start == 0:
            return choice.long()
        return choice.long() - self.values.start


def link_parts(
    heads: Mapping[Hashable, Head], given: Mapping[Any, Any] | None, only_if: OnlyIf | None
) -> dict[Hashable, Part]:
    """Checks the arguments `given` and `only_if` of an `AutoregressiveHead`, and files them by part."""
    given = given or {}
    check_keys(given, list(heads))
    conditions = read_conditions(only_if, heads)
    parts: dict[Hashable, Part] = {}
    for key, head in heads.items():
        condition = conditions.get(key)
        requires: dict[Hashable, set[int]] = {}
        if condition is not None:
            requires = {**parts[condition.parent].requires, condition.parent: set(condition.values)}
        parents = _read_given(key, given.get(key, ()), requires, earlier=parts)
        spec = spec_of(head)
        parts[key] = Part(key, head, spec, parents, condition, requires, spec.values or range(0))
    return parts


def _read_given(
    key: Hashable, given: Any, requires: dict[Hashable, set[int]], earlier: dict[Hashable, Part]
) -> tuple[Hashable, ...]:
    """One entry of `given`, which is a key or a sequence of keys, as a tuple of keys."""
    is_sequence = isinstance(given, (tuple, list)) and given not in list(earlier)  # a key may be a tuple too
    parents = tuple(given) if is_sequence else (given,)
    if list(parents) != [other for other in earlier if other in parents]:
        raise ValueError(f"{key!r} can be given only parts that come before it, in their order, unlike {given!r}.")

    for parent in parents:
        if not earlier[parent].values:
            raise ValueError(f"{key!r} can be given only a single discrete choice, and {parent!r} is not one.")
        for ancestor, values in earlier[parent].requires.items():
            if ancestor not in requires or not requires[ancestor] <= values:
                raise ValueError(
                    f"{key!r} is given {parent!r}, so it may apply only where that does. Add it to only_if."
                )
    return parents
