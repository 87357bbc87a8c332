"""A nurse's contract as a head. An axis is a day, on which 0 is a day off and the shifts count from 1."""

from __future__ import annotations

from actiondist import ConstrainedHead
from actiondist.constraints import Automaton, Sum
from roster_file import Contract, Instance

OFF = 0
SATURDAY = 5
SUNDAY = 6


def head_for_contract(contract: Contract, instance: Instance) -> ConstrainedHead:
    """Days off differ between nurses who share a contract, so those are left to the mask."""
    names = [None, *instance.shifts]
    rules: dict[str, Automaton | Sum] = {
        "successions": successions(instance),
        "runs": runs(contract),
        "weekends": weekends(contract.max_weekends),
    }
    # The tightest limits go first, which keeps the graph small on the way.
    for shift, most in sorted(contract.max_shifts, key=lambda limit: limit[1]):
        if most < instance.days:
            rules[f"{shift} shifts"] = Sum([int(name == shift) for name in names] * instance.days, high=most)
    minutes = [0, *(shift.minutes for shift in instance.shifts.values())]
    rules["minutes"] = Sum(minutes * instance.days, contract.min_minutes, contract.max_minutes)
    return ConstrainedHead([len(names)] * instance.days, rules)


def successions(instance: Instance) -> Automaton:
    """Some shifts may not follow one another. The state is the set of those that are ruled out today."""
    names = [None, *instance.shifts]
    banned_after = [frozenset(), *(shift.cannot_be_followed_by for shift in instance.shifts.values())]

    def step(banned: frozenset[str], day: int, value: int) -> frozenset[str] | None:
        if names[value] in banned:
            return None
        return banned_after[value]

    return Automaton(step, starts=[frozenset()])


def runs(contract: Contract) -> Automaton:
    """Limits the runs of working days and of days off. One that touches an end of the horizon may be too short."""

    def step(run: tuple[bool, int], day: int, value: int) -> tuple[bool, int] | None:
        was_working, length = run
        is_working = value != OFF
        if is_working != was_working:
            shortest = contract.min_working_run if was_working else contract.min_rest_run
            began_on_day_0 = length == day
            if length < shortest and not began_on_day_0:
                return None
            length = 0
        if is_working and length == contract.max_working_run:
            return None
        return is_working, length + 1

    return Automaton(step, starts=[(False, 0)])


def weekends(most: int) -> Automaton:
    """A weekend counts once if either of its days is worked."""

    def step(state: tuple[int, bool], day: int, value: int) -> tuple[int, bool] | None:
        count, worked_saturday = state
        is_working = value != OFF
        if is_working and day % 7 in (SATURDAY, SUNDAY) and not worked_saturday:
            count += 1
        if count > most:
            return None
        return count, is_working and day % 7 == SATURDAY

    return Automaton(step, starts=[(0, False)])
