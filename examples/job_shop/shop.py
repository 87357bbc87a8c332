"""A flexible job shop: each job is a chain of operations, and each operation can run on several machines."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Operation = dict[int, int]  # machine -> duration

MOST_MACHINES, MOST_JOBS = 10, 15  # in a shop for training


@dataclass(frozen=True)
class Shop:
    machines: int
    jobs: list[list[Operation]]
    first_machine: int = 0  # the number that the file gave machine 0


class Task(NamedTuple):
    """An operation with its place in a schedule."""

    job: int
    operation: int
    machine: int
    start: int
    end: int


def generate(machines: int = 12, jobs: int = 12, operations: int = 6, seed: int = 0) -> Shop:
    random = np.random.RandomState(seed)  # whose stream NumPy keeps the same across versions

    def operation() -> Operation:
        able = random.choice(machines, random.randint(1, 4), replace=False)
        return {int(machine): int(random.randint(1, 21)) for machine in able}

    return Shop(machines, [[operation() for _ in range(operations)] for _ in range(jobs)])


def random_shop(random: np.random.Generator) -> Shop:
    """One for training, of any size up to the largest. Some machines are more in demand than others."""
    machines, jobs = random.integers(4, MOST_MACHINES + 1), random.integers(8, MOST_JOBS + 1)
    options, longest = random.integers(2, min(machines, 6) + 1), random.choice([7, 10, 20])
    fewest, most = sorted(random.integers(3, 10, 2))
    demand = random.uniform(0, 1) * random.normal(size=machines)

    def operation() -> Operation:
        able = np.argsort(demand + random.gumbel(size=machines))[-random.integers(1, options + 1) :]
        return dict(zip(able.tolist(), random.integers(1, longest + 1, len(able)).tolist(), strict=True))

    return Shop(int(machines), [[operation() for _ in range(random.integers(fewest, most + 1))] for _ in range(jobs)])


def verified_makespan(shop: Shop, schedule: list[Task]) -> int:
    """Checks a schedule against the shop alone, sharing no code with the environment that made it."""
    wanted = [(job, index) for job, operations in enumerate(shop.jobs) for index in range(len(operations))]
    if sorted(task[:2] for task in schedule) != wanted:
        raise ValueError("The schedule does not hold each operation exactly once.")
    for task in schedule:
        if task.start < 0 or shop.jobs[task.job][task.operation].get(task.machine) != task.end - task.start:
            raise ValueError(f"{task} is on the wrong machine or has the wrong duration.")
    for first, second in itertools.pairwise(sorted(schedule)):
        if first.job == second.job and second.start < first.end:
            raise ValueError(f"{second} starts before {first} ends.")
    for first, second in itertools.pairwise(sorted(schedule, key=lambda task: task[2:])):
        if first.machine == second.machine and second.start < first.end:
            raise ValueError(f"{first} and {second} overlap on one machine.")
    return max(task.end for task in schedule)
