"""Layered graphs as NumPy tables: building one from an automaton, intersecting two, and minimising one.

These are multi-valued decision diagrams (Bergman et al. 2016, "Decision Diagrams for Optimization").
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actiondist._tensors import brief
from actiondist._types import Sizes
from actiondist.constraints._automaton import Automaton
from actiondist.distributions.graphs._table_graph import DEAD, FINAL, Table

# Both count a graph before it is minimised. They bound the time and the memory that a refusal takes.
MAX_EDGES = 2_000_000
MAX_TABLE_ENTRIES = 20_000_000  # a state and a value, whether that is an edge or illegal


class TooLarge(Exception):
    """A graph has outgrown a limit. The message says which, and where."""


class Layers(NamedTuple):
    """A layered graph. In every layer state 0 is dead, and in the last one state 1 is final.

    Attributes:
        starts: The first state for each combination of the constraints' starts, in row-major order.
        successors: For each axis, the state that each value leads to from each state, `(states, values)`.
    """

    starts: Table
    successors: list[Table]


class _Size:
    """Counts a graph as it grows, and raises `TooLarge` in time."""

    def __init__(self) -> None:
        self._edges = 0
        self._entries = 0

    def add(self, axis: int, edges: int = 0, entries: int = 0) -> None:
        self._edges += edges
        self._entries += entries
        if self._edges > MAX_EDGES:
            raise TooLarge(f"more than {MAX_EDGES:,} edges by axis {axis}")
        if self._entries > MAX_TABLE_ENTRIES:
            raise TooLarge(f"more than {MAX_TABLE_ENTRIES:,} pairs of a state and a value by axis {axis}")


def unconstrained(nvec: Sizes) -> Layers:
    """The graph of all actions, which has one live state in each layer."""
    successors = [np.array([[DEAD] * size, [FINAL] * size], np.int32) for size in nvec]
    return Layers(np.array([FINAL], np.int32), successors)


def explore(automaton: Automaton, nvec: Sizes) -> Layers:
    """Runs an automaton's `step` breadth first, from all its starts.

    Raises:
        ValueError: If one of its functions fails. That exception is the cause.
        TooLarge: As soon as the graph is.
    """
    size = _Size()
    stepper = _Stepper(automaton)
    numbers: dict[Hashable, int] = {None: DEAD}  # of the states of one layer
    starts = [numbers.setdefault(state, len(numbers)) for state in automaton.starts]
    successors = []
    for axis, num_values in enumerate(nvec):
        states = list(numbers)[1:]
        size.add(axis, entries=len(states) * num_values)
        numbers = {None: DEAD}
        entries = [DEAD] * num_values
        for state in states:
            row = stepper.successors_of(state, axis, num_values, numbers)
            size.add(axis, edges=num_values - row.count(DEAD))
            entries += row
        successors.append(np.array(entries, np.int32).reshape(-1, num_values))

    forbids_nothing = automaton.accept is None and all(table[1:].all() for table in successors)
    if _false_seems_to_mean_illegal(stepper, forbids_nothing):
        warnings.warn(
            "An Automaton's step returns False, which is a state like any other: return None for a value that is "
            "illegal. If False is meant as a state, return 0 in its place.",
            stacklevel=5,
        )
    outcomes = [DEAD] + [_outcome(automaton, state) for state in list(numbers)[1:]]
    successors[-1] = np.array(outcomes, np.int32)[successors[-1]]
    return Layers(np.array(starts, np.int32), successors)


class _Stepper:
    """Calls a user's `step`, and says where it failed.

    Attributes:
        bools: The bools that it has returned.
        gave_other_state: Whether it has returned a state that is neither a bool nor equal to False.
    """

    def __init__(self, automaton: Automaton) -> None:
        self._step = automaton.step
        self.bools: set[bool] = set()
        self.gave_other_state = False

    def successors_of(self, state: Hashable, axis: int, num_values: int, numbers: dict[Hashable, int]) -> list[int]:
        """The number of the state that each value leads to. A state that is new is added to `numbers`."""
        row = []
        for value in range(num_values):
            try:
                next_state = self._step(state, axis, value)
            except Exception as error:
                raise ValueError(
                    f"Its step raised {error!r} at axis {axis}, state {brief(state)}, value {value}."
                ) from error
            try:
                row.append(numbers.setdefault(next_state, len(numbers)))
            except TypeError:
                raise ValueError(
                    f"Its step gave {brief(next_state)} at axis {axis}, state {brief(state)}, value {value}. A state "
                    "must be hashable: use a tuple in place of a list or an array, and a frozenset in place of a set."
                ) from None
            if isinstance(next_state, (bool, np.bool_)):
                self.bools.add(bool(next_state))
            elif not self.gave_other_state:
                self.gave_other_state = next_state not in {None, 0}
        return row


def _false_seems_to_mean_illegal(stepper: _Stepper, forbids_nothing: bool) -> bool:
    """Whether a step probably returned False where its author meant None."""
    if False not in stepper.bools:
        return False
    if forbids_nothing:  # nobody writes a rule that allows everything
        return True
    # If the state were really a bool, it would sometimes be True. Here False stands alone among other kinds of state.
    return True not in stepper.bools and stepper.gave_other_state


def _outcome(automaton: Automaton, last_state: Hashable) -> int:
    try:
        is_accepted = automaton.accept is None or bool(automaton.accept(last_state))
    except Exception as error:
        raise ValueError(f"Its accept raised {error!r} for the state {brief(last_state)}.") from error
    return FINAL if is_accepted else DEAD


def intersect(first: Layers, second: Layers) -> Layers:
    """The product graph, whose paths are legal in both. A state of it is a pair of theirs.

    Raises:
        TooLarge: As soon as the product is.
    """
    size = _Size()
    size.add(0, edges=first.starts.size * second.starts.size)
    first_states, second_states, starts = _number_pairs(first.starts[:, np.newaxis], second.starts)
    successors = []
    for axis, (first_table, second_table) in enumerate(zip(first.successors, second.successors, strict=True)):
        size.add(axis, entries=len(first_states) * first_table.shape[1])
        first_next = first_table[first_states]
        second_next = second_table[second_states]
        size.add(axis, edges=int(np.count_nonzero((first_next != DEAD) & (second_next != DEAD))))
        first_states, second_states, table = _number_pairs(first_next, second_next)
        successors.append(table)
    return Layers(starts.ravel(), successors)


def _number_pairs(first: Table, second: Table) -> tuple[NDArray[np.int64], NDArray[np.int64], Table]:
    """Numbers the distinct pairs of states in two arrays that broadcast. A pair is dead if either state is.

    Returns:
        The first and the second state of each numbered pair, and the number of each pair that was given.
    """
    is_live = (first != DEAD) & (second != DEAD)
    base = int(second.max()) + 1
    codes = first.astype(np.int64) * base + second
    live_codes, live_numbers = np.unique(codes[is_live], return_inverse=True)
    numbers = np.full(codes.shape, DEAD, np.int32)
    numbers[is_live] = live_numbers + 1
    first_states, second_states = np.divmod(np.append(DEAD, live_codes), base)
    return first_states, second_states, numbers


def minimise(layers: Layers) -> Layers:
    """Merges the states that have the same future, from the last layer back.

    A dead end has the future of the dead state, so it is dropped too. The row of zeros sorts first and stays state 0.
    """
    merged = np.array([DEAD, FINAL], np.int32)  # the new number of each state of the next layer
    successors = []
    for table in reversed(layers.successors):
        distinct_rows, row_numbers = np.unique(merged[table], axis=0, return_inverse=True)
        successors.append(distinct_rows)
        merged = row_numbers.ravel().astype(np.int32)
    return Layers(merged[layers.starts], successors[::-1])
