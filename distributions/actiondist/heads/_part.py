"""One part of an autoregressive action: what its head says of itself, and the layers that go with it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from actiondist._stored import Stored
from actiondist._tensors import Action, constant
from actiondist.distributions._actions import flatten, ranges_of, size_of
from actiondist.distributions._composite import Composite, Condition
from actiondist.distributions._foreign import complete
from actiondist.heads._head import Head, zero_params
from actiondist.heads._spec import find_example


class Part:
    """Found by trying the head, so that a user's own is a part like any other.

    Attributes:
        example: One action, which also is the placeholder where the part does not apply.
        values: The values of a single discrete choice; None for any other action.
        takes_flags: Whether its mask is a flag for each of those, so that dead ends can be taken out of it.
        given: The earlier parts that pick a row of its mask.
        condition: Its entry in `only_if`.
        requires: For it to apply, the values that each part in the chain of conditions must have.
    """

    def __init__(self, head: Head) -> None:
        logits = head.padding_logits(zero_params(head))
        policy, self.width, self.example = complete(head.distribution(logits)), len(logits), find_example(head)
        self.ranges = _element_ranges(policy, self.example)
        is_choice = isinstance(self.example, Tensor) and not self.example.dim()
        self.values = self.ranges[0] if is_choice else None
        self.takes_flags = self.values is not None and _takes_flags(head, self.values)
        self.given: tuple[Hashable, ...] = ()
        self.condition: Condition | None = None
        self.requires: dict[Hashable, set[int]] = {}
        self.center, self.scale = [0.0] * len(self.ranges), [1.0] * len(self.ranges)
        if self.ranges[0] is None and isinstance(self.example, Tensor):
            with contextlib.suppress(NotImplementedError):
                self.center, self.scale = policy.mean.flatten().tolist(), policy.stddev.flatten().tolist()

    @property
    def size(self) -> int:
        return len(self.values or ())

    def index(self, action: Tensor) -> Tensor:
        start = self.values.start if self.values else 0
        return action.long() - start if start else action.long()


def _element_ranges(policy: Any, example: Action) -> list[range | None]:
    if isinstance(policy, Composite):
        return [each for key, part in policy.parts.items() for each in _element_ranges(part, example[key])]
    ranges = ranges_of(policy)
    return [None] * size_of(example) if ranges is None else [*ranges]


def _takes_flags(head: Head, values: range) -> bool:
    params = zero_params(head, 1)
    flags = (torch.arange(len(values), device=params.device) % 2 == 0).unsqueeze(0)
    with contextlib.suppress(ValueError, RuntimeError, TypeError, IndexError), torch.no_grad():
        actions = torch.tensor(values, device=params.device).unsqueeze(-1)
        legal, free = (head(params, mask).log_prob(actions).isfinite().T for mask in (flags, None))
        return torch.equal(legal, flags & free)
    return False


class ChoiceEmbedding(Stored, nn.Module):
    """A vector for an action: a learned one for each discrete element, and a linear map of the others."""

    _discrete: tuple[int, ...]
    _offsets: tuple[int, ...]
    _continuous: tuple[int, ...]

    def __init__(self, ranges: list[range | None], center: list[float], scale: list[float], size: int) -> None:
        super().__init__()
        self.ranges, self.center, self.scale, self.size = ranges, center, scale, size
        known = [each for each in ranges if each is not None]
        starts = [0, *itertools.accumulate(map(len, known))]
        self._discrete = tuple(i for i, each in enumerate(ranges) if each is not None)
        self._offsets = tuple(start - each.start for start, each in zip(starts, known, strict=False))
        self._continuous = tuple(i for i, each in enumerate(ranges) if each is None)
        self.table = nn.Embedding(starts[-1], size) if known else None
        self.linear = nn.Linear(len(self._continuous), size, bias=False) if self._continuous else None
        if self.table is not None:  # so that their sum has a variance of 1
            self.table.weight.data.div_(len(known) ** 0.5)

    def _arguments(self) -> dict[str, Any]:
        return {"ranges": self.ranges, "center": self.center, "scale": self.scale, "size": self.size}

    def forward(self, action: Action, part: Part, like: Tensor) -> Tensor:
        total: Any = 0
        if part.values is not None and self.table is not None:
            total = self.table(part.index(action))
        elif self.table is not None:
            elements = flatten(action, part.example, torch.long).index_select(-1, constant(self._discrete, like))
            total = self.table(elements + constant(self._offsets, like)).sum(-2)
        if self.linear is not None:
            center, scale = (constant(tuple(each), like, like.dtype) for each in (self.center, self.scale))
            values = (flatten(action, part.example, like.dtype) - center) / scale
            total = total + self.linear(
                values.index_select(-1, constant(self._continuous, like)).to(self.linear.weight)
            )
        embedded: Tensor = total
        return embedded
