"""A flexible job shop: each job is a chain of operations, and each operation can run on several machines."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Operation = dict[int, int]  # machine -> duration

# The size of the largest shop for training.
MOST_MACHINES = 10
MOST_JOBS = 15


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
    """A shop of this size, in which an operation can run on 1 to 3 machines and takes 1 to 20 units of time."""
    random = np.random.RandomState(seed)  # whose stream NumPy keeps the same across versions

    def random_operation() -> Operation:
        able_machines = random.choice(machines, random.randint(1, 4), replace=False)
        return {int(machine): int(random.randint(1, 21)) for machine in able_machines}

    def random_job() -> list[Operation]:
        return [random_operation() for _ in range(operations)]

    return Shop(machines, [random_job() for _ in range(jobs)])


def random_shop(random: np.random.Generator) -> Shop:
    """A shop for training, of any size up to the largest. Some machines are more in demand than others."""
    machines = random.integers(4, MOST_MACHINES + 1)
    jobs = random.integers(8, MOST_JOBS + 1)
    max_able_machines = random.integers(2, min(machines, 6) + 1)
    max_duration = random.choice([7, 10, 20])
    min_operations, max_operations = sorted(random.integers(3, 10, 2))
    log_demand = random.uniform(0, 1) * random.normal(size=machines)

    def random_operation() -> Operation:
        # The Gumbel top-k trick draws distinct machines, in proportion to their demand.
        ranked_machines = np.argsort(log_demand + random.gumbel(size=machines))
        count = random.integers(1, max_able_machines + 1)
        durations = random.integers(1, max_duration + 1, count)
        return dict(zip(ranked_machines[-count:].tolist(), durations.tolist(), strict=True))

    def random_job() -> list[Operation]:
        length = random.integers(min_operations, max_operations + 1)
        return [random_operation() for _ in range(length)]

    return Shop(int(machines), [random_job() for _ in range(jobs)])


def makespan_of(schedule: list[Task]) -> int:
    """The time at which the last operation ends."""
    return max(task.end for task in schedule)


def verified_makespan(shop: Shop, schedule: list[Task]) -> int:
    """Checks a schedule against the shop alone, sharing no code with the environment that made it."""
    by_job = sorted(schedule, key=lambda task: (task.job, task.operation))
    by_machine = sorted(schedule, key=lambda task: (task.machine, task.start, task.end))

    required = [(job, index) for job, operations in enumerate(shop.jobs) for index in range(len(operations))]
    if [(task.job, task.operation) for task in by_job] != required:
        raise ValueError("The schedule does not hold each operation exactly once.")

    for task in schedule:
        duration = shop.jobs[task.job][task.operation].get(task.machine)
        if task.start < 0 or duration != task.end - task.start:
            raise ValueError(f"{task} is on the wrong machine or has the wrong duration.")

    for first, second in itertools.pairwise(by_job):
        if first.job == second.job and second.start < first.end:
            raise ValueError(f"{second} starts before {first} ends.")

    for first, second in itertools.pairwise(by_machine):
        if first.machine == second.machine and second.start < first.end:
            raise ValueError(f"{first} and {second} overlap on one machine.")

    return makespan_of(schedule)
