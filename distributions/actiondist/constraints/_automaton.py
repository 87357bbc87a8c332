"""What a constraint is: an automaton that reads an action one axis at a time."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any, ClassVar

from actiondist._stored import Stored
from actiondist._tensors import brief
from actiondist._types import Sizes

# A state is the user's own value, of any hashable type.
Step = Callable[[Any, int, int], Hashable | None]
Accept = Callable[[Any], object]


class Constraint(Stored):
    """A rule that some actions keep to. It does not know the action's sizes until a head compiles it."""

    # What to do instead if its graph is too large.
    _if_too_large: ClassVar[str]

    @abc.abstractmethod
    def _automaton(self, nvec: Sizes) -> Automaton:
        """The rule for actions of these sizes. It raises `ValueError` if it does not fit them."""


class Automaton(Constraint):
    """Any rule that can be checked by reading the axes in order, with a small memory: a finite-state machine.

    The head calls the functions only while it is built, once for each state that can occur. So they must depend on
    nothing but their arguments. Keep in the state only what later axes need to know.

    Args:
        step: `step(state, axis, value)` gives the next state, which may be anything hashable, or None if that value is
            illegal there. Only None means illegal: False and 0 are states.
        starts: The states that the action may begin in. A mask picks one for each row, and by default it is the first.
        accept: `accept(state)` says whether the action may end in that state. By default it may end in any.

    Examples:
        >>> def at_most_three_nights(nights, day, shift):
        ...     if shift != 2:
        ...         return 0
        ...     return nights + 1 if nights < 3 else None
        >>> rule = Automaton(at_most_three_nights, starts=range(4))
    """

    _if_too_large = (
        "Keep less information in its state, or mask one axis at a time with an AutoregressiveHead, which takes "
        "functions as masks."
    )

    def __init__(self, step: Step, *, starts: Iterable[Hashable] = (0,), accept: Accept | None = None) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function step(state, axis, value), not {brief(step)}.")
        if accept is not None and not callable(accept):
            raise TypeError(
                f"accept must be a function accept(state), not {brief(accept)}. For a set of final states, pass "
                "`lambda state: state in final_states`."
            )
        self.step = step
        self.starts = as_starts(starts)
        self.accept = accept

    def _automaton(self, nvec: Sizes) -> Automaton:
        return self


def as_starts(starts: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """The start states as a tuple, in which a mask's index can pick."""
    refusal = f"starts must be a sequence of hashable states, such as (0,), not {brief(starts)}."
    if hasattr(starts, "tolist"):  # a tensor is hashed by its identity
        starts = starts.tolist()
    if not isinstance(starts, Iterable) or isinstance(starts, (str, Set)):
        raise ValueError(refusal)
    states = tuple(starts)
    try:
        hash(states)
    except TypeError:
        raise ValueError(refusal) from None
    if not states:
        raise ValueError(refusal)
    if None in states:
        raise ValueError("None means illegal, so it cannot be a start. For 'nothing yet', use a value such as -1.")
    return states
