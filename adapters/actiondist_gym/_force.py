"""A rule that overrides the policy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from actiondist._stored import Stored
from actiondist.authoring import ActionLike, ArrayLike
from actiondist_gym._types import Observation


@dataclasses.dataclass(frozen=True)
class Force(Stored):
    """Takes `action` whenever `when(obs)` holds, in training and in evaluation alike.

    The action is forced by masking all others, so it is the one in the training batch, and those rows
    have no policy gradient. It is an error if the mask forbids it.

    Args:
        action: One action, or a function from the batched observation to an action per row. A nested
            action may leave parts out.
        when: A function from the batched observation, as tensors, to one bool per row. The learner asks it
            again, so its answer must depend on the observation alone.
    """

    action: ActionLike | Callable[[Observation], ActionLike]
    when: Callable[[Observation], ArrayLike]

    _derived = ()

    def __post_init__(self) -> None:
        if not callable(self.when):
            raise TypeError(f"Force(action, when) needs a function of the observation as when, not {self.when!r}.")

    def _arguments(self) -> dict[str, Any]:
        return {"action": self.action, "when": self.when}
