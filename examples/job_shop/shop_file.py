"""Reads the usual text format for flexible job shops.

The first line is `jobs machines`, perhaps with a third number, which is ignored. Each job then has a
line: its number of operations and, for each, a count followed by that many `machine duration` pairs.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from shop import Operation, Shop

_WHOLE_NUMBER = r"\d{1,12}(\.0)?"  # few enough digits that sums stay exact as floats
_OPTIONAL_DECIMAL = r"(\d+([.,]\d*)?)?"


class ShopFileError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Line(NamedTuple):
    number: int
    words: list[str]


def read_shop(path: Path) -> Shop:
    """The shop in this file, with its machines counted from 0. A faulty file raises `ShopFileError`."""
    lines = _read_lines(path)
    if not lines:
        raise ShopFileError(1, "the file is empty. It should start with the numbers of jobs and machines.")
    header, *job_lines = lines

    num_jobs, num_machines = _parse_header(header)
    jobs_by_line = {line.number: _parse_job(line) for line in job_lines}
    if len(job_lines) != num_jobs:
        if len(job_lines) > num_jobs:
            faulty_line = job_lines[num_jobs]
        else:
            faulty_line = lines[-1]
        raise ShopFileError(
            faulty_line.number,
            f"line {header.number} promises {num_jobs} jobs, one on each line, but there are {len(job_lines)}.",
        )

    first_machine = _first_machine(jobs_by_line, num_machines)
    jobs = [_count_from_zero(job, first_machine) for job in jobs_by_line.values()]
    return Shop(num_machines, jobs, first_machine)


def _read_lines(path: Path) -> list[_Line]:
    """The lines that hold more than a comment."""
    data = path.read_bytes()
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"

    lines = []
    for number, text in enumerate(data.decode(encoding, errors="replace").splitlines(), 1):
        words = text.partition("#")[0].split()
        if words:
            lines.append(_Line(number, words))
    return lines


def _parse_header(line: _Line) -> tuple[int, int]:
    """The numbers of jobs and of machines."""
    rest = " ".join(line.words[2:])
    if len(line.words) < 2 or not re.fullmatch(_OPTIONAL_DECIMAL, rest):
        found = " ".join(line.words)[:40]
        raise ShopFileError(line.number, f"expected the numbers of jobs and machines, not {found!r}.")

    num_jobs, num_machines = [_parse_number(word, line) for word in line.words[:2]]
    if num_jobs == 0 or num_machines == 0:
        raise ShopFileError(line.number, "a shop needs at least one job and one machine.")
    return num_jobs, num_machines


def _parse_number(word: str, line: _Line) -> int:
    if not re.fullmatch(_WHOLE_NUMBER, word):
        raise ShopFileError(line.number, f"{word[:40]!r} is not a whole number of 0 or more, with at most 12 digits.")
    return int(word.removesuffix(".0"))


def _parse_job(line: _Line) -> list[Operation]:
    num_operations, *rest = [_parse_number(word, line) for word in line.words]
    if num_operations == 0:
        raise ShopFileError(line.number, "a job needs at least one operation.")

    job = []
    for position in range(1, num_operations + 1):
        if not rest or len(rest) < 1 + 2 * rest[0]:
            raise ShopFileError(line.number, f"the line ends inside operation {position} of {num_operations}.")
        num_machines = rest[0]
        end = 1 + 2 * num_machines
        operation = dict(zip(rest[1:end:2], rest[2:end:2], strict=True))
        if num_machines == 0 or len(operation) != num_machines:
            raise ShopFileError(line.number, f"operation {position} must name at least one machine, and none twice.")
        job.append(operation)
        rest = rest[end:]

    if rest:
        raise ShopFileError(
            line.number, f"the job has {num_operations} operations, and {len(rest)} numbers are left after them."
        )
    return job


def _first_machine(jobs_by_line: dict[int, list[Operation]], num_machines: int) -> int:
    """Whether the file counts its machines from 0 or 1. If neither end of the range is used, both give one problem."""
    first_line_of: dict[int, int] = {}
    for line, job in jobs_by_line.items():
        for operation in job:
            for machine in operation:
                first_line_of.setdefault(machine, line)

    highest = max(first_line_of)
    if highest > num_machines:
        raise ShopFileError(first_line_of[highest], f"there is no machine {highest} in a shop of {num_machines}.")
    if 0 not in first_line_of:
        return 1
    if highest == num_machines:
        raise ShopFileError(
            first_line_of[highest],
            f"machine {highest} means that machines count from 1, but line {first_line_of[0]} has a machine 0. "
            "Correct one of them, or the number of machines.",
        )
    return 0


def _count_from_zero(job: list[Operation], first_machine: int) -> list[Operation]:
    return [{machine - first_machine: duration for machine, duration in operation.items()} for operation in job]
