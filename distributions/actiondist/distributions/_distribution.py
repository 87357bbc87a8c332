"""What all our distributions share."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch.distributions import Distribution, constraints

from actiondist._stored import Stored
from actiondist._tensors import Action

_Self = TypeVar("_Self", bound="ActionDistribution")


class ActionDistribution(Stored, Distribution):
    arg_constraints: dict[str, constraints.Constraint] = {}

    _batch_shape: torch.Size
    _event_shape: torch.Size
    _validate_args: bool

    def __copy__(self: _Self) -> _Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__)
        return clone

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        # Immutable, so tensors can be shared; torch refuses to deep-copy one that is in a graph.
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"

    @property
    def deterministic_sample(self) -> Action:
        """The name under which TorchRL looks for the greedy action."""
        return self.mode
