"""Reads the usual text format for flexible job shops.

The first line is `jobs machines`, perhaps with a third number, which is ignored. Each job then has a
line: its number of operations and, for each, a count followed by that many `machine duration` pairs.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from shop import Operation, Shop


class ShopFileError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_shop(path: Path) -> Shop:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    lines = [(number, line.partition("#")[0].split()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words]
    if not lines:
        raise ShopFileError(1, "the file is empty. It should start with the numbers of jobs and machines.")
    (top, header), *rows = lines
    if len(header) < 2 or not re.fullmatch(r"(\d+([.,]\d*)?)?", " ".join(header[2:])):
        raise ShopFileError(top, f"expected the numbers of jobs and machines, not {' '.join(header)[:40]!r}.")
    count, machines = _numbers(top, header[:2])
    if not count or not machines:
        raise ShopFileError(top, "a shop needs at least one job and one machine.")
    jobs = {number: _job(number, _numbers(number, words)) for number, words in rows}
    if len(jobs) != count:
        line = rows[count][0] if len(jobs) > count else lines[-1][0]
        raise ShopFileError(line, f"line {top} promises {count} jobs, one on each line, but there are {len(jobs)}.")
    first = _first_machine(jobs, machines)
    return Shop(machines, [[{m - first: time for m, time in op.items()} for op in job] for job in jobs.values()], first)


def _numbers(line: int, words: list[str]) -> list[int]:
    for word in words:
        if not re.fullmatch(r"\d{1,12}(\.0)?", word):  # so that sums stay exact as floats
            raise ShopFileError(line, f"{word[:40]!r} is not a whole number of 0 or more, with at most 12 digits.")
    return [int(word.removesuffix(".0")) for word in words]


def _job(line: int, numbers: list[int]) -> list[Operation]:
    count, *rest = numbers
    job: list[Operation] = []
    while len(job) < count:
        if not rest or len(rest) <= 2 * rest[0]:
            raise ShopFileError(line, f"the line ends inside operation {len(job) + 1} of {count}.")
        pairs, rest = rest[1 : 1 + 2 * rest[0]], rest[1 + 2 * rest[0] :]
        job.append(dict(zip(pairs[::2], pairs[1::2], strict=True)))
        if not pairs or 2 * len(job[-1]) != len(pairs):
            raise ShopFileError(line, f"operation {len(job)} must name at least one machine, and none twice.")
    if not job:
        raise ShopFileError(line, "a job needs at least one operation.")
    if rest:
        raise ShopFileError(line, f"the job has {count} operations, and {len(rest)} numbers are left after them.")
    return job


def _first_machine(jobs: dict[int, list[Operation]], machines: int) -> int:
    """0 or 1. If neither end of the range is used, both give the same problem."""
    lines = {machine: line for line, job in reversed(jobs.items()) for operation in job for machine in operation}
    if (highest := max(lines)) > machines:
        raise ShopFileError(lines[highest], f"there is no machine {highest} in a shop of {machines}.")
    if 0 in lines and machines in lines:
        raise ShopFileError(
            lines[machines],
            f"machine {machines} means that machines count from 1, but line {lines[0]} has a machine 0. Correct "
            "one of them, or the number of machines.",
        )
    return 0 if 0 in lines else 1
