"""Verifies a roster and adds up its penalty, in plain Python that shares nothing with the heads."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from roster_file import Instance, Roster


def verified_penalty(instance: Instance, roster: Roster) -> int:
    """The weight of the requests that are not met, and of each nurse under or over a shift's cover.

    Raises:
        ValueError: If the roster breaks a hard rule.
    """
    for nurse in instance.contracts:
        for rule in broken_rules(instance, nurse, roster[nurse]):
            raise ValueError(f"The roster of {nurse} breaks the rule on {rule}.")

    penalty = 0
    for request in instance.requests:
        is_worked = roster[request.nurse][request.day] == request.shift
        if is_worked != request.is_wanted:
            penalty += request.weight
    on_duty = Counter((day, shift) for nurse in instance.contracts for day, shift in enumerate(roster[nurse]))
    for day_and_shift, cover in instance.cover.items():
        surplus = on_duty[day_and_shift] - cover.wanted
        penalty += cover.weight_over * max(surplus, 0) + cover.weight_under * max(-surplus, 0)
    return penalty


def broken_rules(instance: Instance, nurse: str, shifts: list[str | None]) -> Iterator[str]:
    """The hard rules that one nurse's shifts break."""
    contract = instance.contracts[nurse]
    worked = {day: shift for day, shift in enumerate(shifts) if shift is not None}
    if len(shifts) != instance.days:
        yield "the horizon"
    if worked.keys() & instance.days_off[nurse]:
        yield "days off"
    if any(worked.get(day + 1) in instance.shifts[shift].cannot_be_followed_by for day, shift in worked.items()):
        yield "successions"
    if any(shifts.count(shift) > most for shift, most in contract.max_shifts):
        yield "shift types"
    minutes = sum(instance.shifts[shift].minutes for shift in worked.values())
    if not contract.min_minutes <= minutes <= contract.max_minutes:
        yield "minutes"
    if len({day // 7 for day in worked if day % 7 >= 5}) > contract.max_weekends:
        yield "weekends"

    runs = [(is_work, len(list(days))) for is_work, days in itertools.groupby(range(len(shifts)), worked.__contains__)]
    if any(is_work and length > contract.max_working_run for is_work, length in runs):
        yield "the longest run of work"
    inner_runs = runs[1:-1]
    if any(is_work and length < contract.min_working_run for is_work, length in inner_runs):
        yield "the shortest run of work"
    if any(not is_work and length < contract.min_rest_run for is_work, length in inner_runs):
        yield "the shortest rest"
