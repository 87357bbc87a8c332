"""Compiling a head's constraints into one graph, with errors that name the constraint at fault."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from actiondist._tensors import brief
from actiondist._types import Sizes
from actiondist.constraints._automaton import Constraint
from actiondist.constraints._layers import Layers, TooLarge, explore, intersect, minimise, unconstrained
from actiondist.distributions.graphs._table_graph import DEAD, TransitionTables

Constraints = Iterable[Constraint] | Mapping[Any, Constraint]


def compile_constraints(constraints: Constraints, nvec: Sizes) -> tuple[TransitionTables, dict[Hashable, int]]:
    """Compiles each constraint alone, and intersects them one at a time, minimising after each step.

    Returns:
        The graph, and the number of starts of each constraint by its name. In a list, a name is a position. The
        graph's `starts` has the combinations of those in row-major order.
    """
    graph = unconstrained(nvec)
    num_starts: dict[Hashable, int] = {}
    for name, constraint in _by_name(constraints).items():
        subject = f"Constraint {name!r} ({type(constraint).__name__})"
        alone = _compile_alone(constraint, nvec, subject)
        _check_has_action(alone, f"{subject} leaves no legal action")

        earlier = brief(list(num_starts))
        try:
            graph = minimise(intersect(graph, alone))
        except TooLarge as error:
            raise ValueError(
                f"{subject} makes the graph too large, together with {earlier}: it has {error}. List first the "
                f"constraints that forbid the most. {constraint._if_too_large}"
            ) from None
        _check_has_action(graph, f"{subject} contradicts {earlier}: together they leave no legal action")
        num_starts[name] = len(alone.starts)
    return TransitionTables(graph.successors, graph.starts), num_starts


def _by_name(constraints: Constraints) -> dict[Hashable, Constraint]:
    if isinstance(constraints, Mapping):
        named = dict(constraints)
    elif isinstance(constraints, Iterable):
        named = dict(enumerate(constraints))
    else:
        raise TypeError(f"constraints must be a list or a dict, even of one, not {brief(constraints)}.")
    for name, constraint in named.items():
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"Constraint {name!r} is {brief(constraint)}, but must be a Sum, AllDifferent, Forbid or Automaton "
                "from actiondist.constraints. Wrap a function step(state, axis, value) in Automaton."
            )
    return named


def _compile_alone(constraint: Constraint, nvec: Sizes, subject: str) -> Layers:
    try:
        return minimise(explore(constraint._automaton(nvec), nvec))
    except TooLarge as error:
        raise ValueError(f"{subject} makes the graph too large: it has {error}. {constraint._if_too_large}") from None
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error.__cause__


def _check_has_action(graph: Layers, complaint: str) -> None:
    """A head must have a policy without a mask, so the first starts must leave an action."""
    if graph.starts[0] != DEAD:
        return
    if (graph.starts == DEAD).all():
        raise ValueError(f"{complaint}. Loosen it, or check it against the action's sizes.")
    raise ValueError(
        f"{complaint} from the first of the starts, which is the default. Put a start that has legal actions first."
    )
