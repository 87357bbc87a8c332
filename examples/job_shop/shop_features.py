"""What the network sees of a partial schedule. Trained weights depend on the order of these features."""

from __future__ import annotations

import numpy as np

from shop_prices import Floats
from shop_state import ShopState

PAIR_FEATURES = 16
SUMMARY_FEATURES = 6


def pair_features(state: ShopState) -> Floats:
    """For the policy: `(legal pairs, PAIR_FEATURES)`, with the pairs in the order of `state.legal.nonzero()`.

    Each is `log(1 + x)` of a number that is 0 or more. The last is never 0, which tells a legal pair from padding.
    """
    machines, jobs = state.legal.nonzero()
    if len(jobs) == 0:
        return np.zeros((0, PAIR_FEATURES))

    start = state.start[machines, jobs]
    duration = state.duration[machines, jobs]
    costs = state.duration * state.prices[:, None]
    likely_ends = state.machine_free + state.load
    times = [
        start - start.min(),
        # How much worse this machine is than the job's best one.
        state.end[machines, jobs] - state.end.min(0)[jobs],
        duration - state.duration.min(0)[jobs],
        costs[machines, jobs] - costs.min(0)[jobs],
        duration,
        start - state.machine_free[machines],  # the machine's idle time
        # The slack of the job, of the machine and of the total work. What limits the shop has none.
        state.bound - state.job_bounds[jobs],
        state.bound - state.machine_bounds[machines],
        np.full(len(jobs), state.bound - state.work_bound),
        likely_ends.max() - likely_ends[machines],
    ]

    is_able = np.isfinite(state.duration)
    waiting_jobs = is_able.sum(1)
    able_machines = is_able.sum(0)
    others = [
        _share_of_highest(state.work_left)[jobs],
        _share_of_highest(state.operations_left)[jobs],
        _share_of_highest(state.load)[machines],
        _share_of_highest(waiting_jobs)[machines],
        state.prices[machines],
        able_machines[jobs],
    ]
    return np.log1p([*np.divide(times, state.unit), *others]).T


def summary_features(state: ShopState) -> Floats:
    """For the critic: `(SUMMARY_FEATURES,)`, the slack of each bound and the amount of work that is left."""
    likely_end = (state.machine_free + state.load).max()
    times = [
        state.bound - state.job_bounds.max(),
        state.bound - state.machine_bounds.max(),
        state.bound - state.work_bound,
        state.bound - state.job_free.min(),
        likely_end - state.machine_free.min(),
    ]
    operations_per_machine = state.operations_left.sum() / len(state.machine_free)
    return np.log1p([*np.divide(times, state.unit), operations_per_machine], dtype=np.float32)


def _share_of_highest(values: Floats) -> Floats:
    return values / (values.max() or 1)
