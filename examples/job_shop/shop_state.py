"""A partial schedule: which pairs may come next, and how soon the shop can finish."""

from __future__ import annotations

import numpy as np

from shop import Shop, Task
from shop_prices import Floats, balance, priced_bound

_FIRST_PRICE_UPDATES = 30  # after these, one update in each step keeps up


class ShopState:
    """Builds a schedule one operation at a time. A pair (machine, job) gives the job's next operation to the machine.

    Attributes:
        schedule: The operations that are placed so far.
        unit: The mean of the operations' shortest durations. Times are divided by it, to suit any shop.
        job_free, machine_free: The time from which each job and each machine is free.
        operations_left, work_left: For each job, its remaining operations and the sum of their shortest durations.
        duration, start, end: Of each pair, `(machines, jobs)`. Where the machine cannot do the job's next operation,
            the duration and the end are inf.
        legal: The pairs that may come next, `(machines, jobs)`.
        prices, load: For each machine, the price of its time and its share of the remaining work.
        job_bounds: For each job, the earliest time at which it can end.
        machine_bounds: For each machine, the earliest end of the operations that only it can do.
        work_bound: The time at which the shop would end if all work could be shared out evenly.
        bound: The best lower bound on the makespan so far. It never falls, and ends as the makespan.
    """

    def __init__(self, shop: Shop) -> None:
        self._durations = _duration_table(shop)
        self._lengths = np.array([len(job) for job in shop.jobs])
        self._next_operation = np.zeros(len(shop.jobs), int)

        is_able = np.isfinite(self._durations)
        shortest = np.nan_to_num(self._durations.min(-1), posinf=0)
        is_only_machine = is_able & (is_able.sum(-1, keepdims=True) == 1)
        self._work_from = _sum_to_end_of_job(shortest)
        self._fixed_load_from = _sum_to_end_of_job(np.where(is_only_machine, self._durations, 0))

        self.schedule: list[Task] = []
        self.unit = shortest.sum() / self._lengths.sum() or 1.0
        self.job_free = np.zeros(len(shop.jobs))
        self.machine_free = np.zeros(shop.machines)
        self.bound = 0.0

        self.prices = np.ones(shop.machines)
        remaining = self._remaining_durations()
        for _ in range(_FIRST_PRICE_UPDATES):
            self.prices, _ = balance(self.prices, remaining, self.machine_free, self.unit)

        self._update_pairs()
        self._update_bounds()

    @property
    def is_complete(self) -> bool:
        return not self.operations_left.any()

    def place(self, machine: int, job: int) -> None:
        """Gives the job's next operation to the machine, as early as both are free."""
        machines, jobs = self.legal.shape
        is_in_shop = 0 <= machine < machines and 0 <= job < jobs
        if not is_in_shop or not self.legal[machine, job]:
            raise ValueError(f"Machine {machine} may not take job {job} now.")

        start = int(self.start[machine, job])
        end = int(self.end[machine, job])
        self.schedule.append(Task(job, int(self._next_operation[job]), machine, start, end))
        self._next_operation[job] += 1
        self.job_free[job] = end
        self.machine_free[machine] = end

        self._update_pairs()
        self._update_bounds()

    def most_work_remaining(self) -> tuple[int, int]:
        """A dispatching rule: of the jobs that may start, the longest, on the machine that ends it first."""
        may_start = self.legal.any(0)
        job = np.where(may_start, self.work_left, -1).argmax()
        machine = np.where(self.legal[:, job], self.end[:, job], np.inf).argmin()
        return int(machine), int(job)

    def _update_pairs(self) -> None:
        self.operations_left = self._lengths - self._next_operation
        self.work_left = self._at_next_operation(self._work_from)
        self.duration = self._at_next_operation(self._durations).T
        self.start = np.maximum(self.machine_free[:, None], self.job_free)
        self.end = self.start + self.duration

        # Whatever would start after the earliest possible end can wait: an optimal schedule remains in reach.
        earliest_end = self.end.min()
        starts_in_time = (self.start < earliest_end) | (self.end == earliest_end)  # a duration may be 0
        self.legal = np.isfinite(self.duration) & starts_in_time

    def _update_bounds(self) -> None:
        remaining = self._remaining_durations()
        self.prices, self.load = balance(self.prices, remaining, self.machine_free, self.unit)

        self.job_bounds = self.job_free + self.work_left
        self.machine_bounds = self.machine_free + self._at_next_operation(self._fixed_load_from).sum(0)
        self.work_bound = priced_bound(np.ones_like(self.prices), remaining, self.machine_free)
        price_bound = priced_bound(self.prices, remaining, self.machine_free)
        self.bound = max(self.bound, self.job_bounds.max(), self.machine_bounds.max(), self.work_bound, price_bound)

    def _at_next_operation(self, table: Floats) -> Floats:
        """From `(jobs, operations, ...)` to `(jobs, ...)`."""
        return table[np.arange(len(table)), self._next_operation]

    def _remaining_durations(self) -> Floats:
        """Of the operations that are not placed yet, `(operations, machines)`."""
        positions = np.arange(self._durations.shape[1])
        is_remaining = (positions >= self._next_operation[:, None]) & (positions < self._lengths[:, None])
        return self._durations[is_remaining]


def _duration_table(shop: Shop) -> Floats:
    """Shaped `(jobs, longest job + 1, machines)`, with inf where a machine cannot, and after a job's end."""
    longest = max(len(job) for job in shop.jobs)
    table = np.full((len(shop.jobs), longest + 1, shop.machines), np.inf)
    for job, operations in enumerate(shop.jobs):
        for position, operation in enumerate(operations):
            for machine, duration in operation.items():
                table[job, position, machine] = duration
    return table


def _sum_to_end_of_job(table: Floats) -> Floats:
    """For each operation in `(jobs, operations, ...)`, the sum of its entry and those of the job's later ones."""
    return table[:, ::-1].cumsum(1)[:, ::-1]
