"""Reads the nurse rostering instances of schedulingbenchmarks.org/nrp (Curtois and Qu 2014).

A file is a series of sections, each a line `SECTION_NAME` and then rows of fields separated by commas.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

# The number of fields in a row of each section. A row of days off has a nurse and then any number of days.
NUM_FIELDS = {
    "SECTION_HORIZON": 1,
    "SECTION_SHIFTS": 3,
    "SECTION_STAFF": 8,
    "SECTION_DAYS_OFF": None,
    "SECTION_SHIFT_ON_REQUESTS": 4,
    "SECTION_SHIFT_OFF_REQUESTS": 4,
    "SECTION_COVER": 5,
}
MAX_NUMBER = 10**9
MAX_DAYS = 1000


@dataclass(frozen=True)
class Shift:
    minutes: int
    cannot_be_followed_by: frozenset[str]


@dataclass(frozen=True)
class Contract:
    """A nurse's hard rules. `max_shifts` pairs a shift's name with the most that may be worked of it."""

    max_shifts: tuple[tuple[str, int], ...]
    max_minutes: int
    min_minutes: int
    max_working_run: int
    min_working_run: int
    min_rest_run: int
    max_weekends: int


@dataclass(frozen=True)
class Request:
    nurse: str
    day: int
    shift: str
    weight: int
    is_wanted: bool


@dataclass(frozen=True)
class Cover:
    wanted: int
    weight_under: int
    weight_over: int


@dataclass(frozen=True)
class Instance:
    """Day 0 is a Monday. `cover` is by day and shift."""

    days: int
    shifts: dict[str, Shift]
    contracts: dict[str, Contract]
    days_off: dict[str, set[int]]
    requests: list[Request]
    cover: dict[tuple[int, str], Cover]


# Each nurse's shift on each day, or None for a day off.
Roster = dict[str, list[str | None]]


class RosterFileError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class _Row:
    """One line of a section. Its methods check a field, and give the line if it is faulty."""

    line: int
    fields: list[str]

    def number(self, text: str, lowest: int = 0, highest: int = MAX_NUMBER) -> int:
        try:
            number = int(text)
        except ValueError:
            raise RosterFileError(self.line, f"{text[:40]!r} is not a whole number.") from None
        if not lowest <= number <= highest:
            raise RosterFileError(self.line, f"{text[:40]} is not from {lowest} to {highest}.")
        return number

    def known(self, name: str, names: Collection[str], kind: str) -> str:
        if name not in names:
            raise RosterFileError(self.line, f"there is no {kind} {name[:40]!r}.")
        return name

    def check_is_new(self, key: object, earlier: Collection[object]) -> None:
        if key == "":
            raise RosterFileError(self.line, "a name is empty.")
        if key in earlier:
            raise RosterFileError(self.line, f"{key!r} is given twice.")


def read_instance(path: Path) -> Instance:
    sections = _read_sections(path.read_text("utf-8-sig", errors="replace"))
    horizon, *others = sections["SECTION_HORIZON"]
    if others:
        raise RosterFileError(others[0].line, "the horizon is one number.")
    days = horizon.number(horizon.fields[0], 1, MAX_DAYS)
    shifts = _read_shifts(sections["SECTION_SHIFTS"])
    contracts = _read_contracts(sections["SECTION_STAFF"], shifts)

    days_off: dict[str, set[int]] = {nurse: set() for nurse in contracts}
    for row in sections["SECTION_DAYS_OFF"]:
        nurse = row.known(row.fields[0], contracts, "nurse")
        days_off[nurse] |= {row.number(day, highest=days - 1) for day in row.fields[1:] if day}

    requests = []
    for section, is_wanted in (("SECTION_SHIFT_ON_REQUESTS", True), ("SECTION_SHIFT_OFF_REQUESTS", False)):
        for row in sections[section]:
            nurse = row.known(row.fields[0], contracts, "nurse")
            day = row.number(row.fields[1], highest=days - 1)
            shift = row.known(row.fields[2], shifts, "shift")
            requests.append(Request(nurse, day, shift, row.number(row.fields[3]), is_wanted))

    cover: dict[tuple[int, str], Cover] = {}
    for row in sections["SECTION_COVER"]:
        day = row.number(row.fields[0], highest=days - 1)
        shift = row.known(row.fields[1], shifts, "shift")
        row.check_is_new((day, shift), cover)
        cover[day, shift] = Cover(*map(row.number, row.fields[2:]))
    _check_cover_is_whole(cover, days, shifts, last_line=sections["SECTION_COVER"][-1].line)
    return Instance(days, shifts, contracts, days_off, requests, cover)


def _read_sections(text: str) -> dict[str, list[_Row]]:
    sections: dict[str, list[_Row]] = {}
    section = None
    lines = text.split("\n")
    for line, content in enumerate(lines, 1):
        content = content.partition("#")[0].strip()
        if not content:
            continue
        row = _Row(line, [field.strip() for field in content.split(",")])
        if content.startswith("SECTION_"):
            section = row.known(content, NUM_FIELDS, "section")
            row.check_is_new(section, sections)
            sections[section] = []
        elif section is None:
            raise RosterFileError(line, f"expected SECTION_HORIZON, in a UTF-8 text file, not {content[:40]!r}.")
        elif NUM_FIELDS[section] not in (None, len(row.fields)):
            raise RosterFileError(line, f"a row of {section} has {NUM_FIELDS[section]} fields, not {len(row.fields)}.")
        else:
            sections[section].append(row)

    for section in ("SECTION_HORIZON", "SECTION_SHIFTS", "SECTION_STAFF", "SECTION_COVER"):
        if not sections.get(section):
            raise RosterFileError(len(lines), f"the file ends without any row of {section}.")
    return {section: sections.get(section, []) for section in NUM_FIELDS}


def _read_shifts(rows: list[_Row]) -> dict[str, Shift]:
    names = [row.fields[0] for row in rows]
    shifts: dict[str, Shift] = {}
    for row in rows:
        name, minutes, followers = row.fields
        row.check_is_new(name, shifts)
        banned = frozenset(row.known(follower, names, "shift") for follower in _split_list(followers))
        shifts[name] = Shift(row.number(minutes), banned)
    return shifts


def _read_contracts(rows: list[_Row], shifts: Collection[str]) -> dict[str, Contract]:
    contracts: dict[str, Contract] = {}
    for row in rows:
        nurse, limits, *numbers = row.fields
        row.check_is_new(nurse, contracts)
        max_shifts: dict[str, int] = {}
        for limit in _split_list(limits):
            shift, _, most = map(str.strip, limit.partition("="))
            row.check_is_new(row.known(shift, shifts, "shift"), max_shifts)
            max_shifts[shift] = row.number(most)
        contracts[nurse] = Contract(tuple(max_shifts.items()), *map(row.number, numbers))
    return contracts


def _split_list(field: str) -> list[str]:
    return [item.strip() for item in field.split("|") if item.strip()]


def _check_cover_is_whole(
    cover: Collection[tuple[int, str]], days: int, shifts: Collection[str], last_line: int
) -> None:
    """A file that was cut short would otherwise give a smaller problem, in silence."""
    for day in range(days):
        for shift in shifts:
            if (day, shift) not in cover:
                raise RosterFileError(last_line, f"SECTION_COVER ends without a row for day {day}, shift {shift!r}.")
