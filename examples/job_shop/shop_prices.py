"""A price for each machine's time, found by sharing out the remaining work as evenly as possible.

The prices are the Lagrange multipliers of the load-balancing relaxation of the shop. They give the network a feature,
and the environment a lower bound on the makespan.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_SHARPNESS = 6  # how strongly an operation prefers its cheapest machine
_STEP = 0.25  # with a larger one the prices oscillate if the operations are alike
_MIN_PRICE = 0.05  # from 0 a price could never rise again


def balance(prices: Floats, durations: Floats, free: Floats, unit: float) -> tuple[Floats, Floats]:
    """One update of the prices: operations move to their cheapest machines, and machines that end early get cheaper.

    Args:
        prices: The price of each machine's time, `(machines,)`. The highest is 1.
        durations: Of the remaining operations, `(operations, machines)`, with inf where a machine cannot run one.
        free: The time from which each machine is free, `(machines,)`.
        unit: The duration of a typical operation.

    Returns:
        The new prices, and the work that each machine got at the old ones. Both are `(machines,)`.
    """
    costs = durations * prices + 1e-9  # a duration may be 0
    preferences = (costs.min(1, keepdims=True) / costs) ** _SHARPNESS
    shares = preferences / preferences.sum(1, keepdims=True)
    finite_durations = np.where(preferences > 0, durations, 0)
    load = (shares * finite_durations).sum(0)

    ends = free + load
    earliness = ends.max() - ends
    prices = prices * np.exp(-_STEP * earliness / (load.max() + unit))
    return np.maximum(prices / prices.max(), _MIN_PRICE), load


def priced_bound(prices: Floats, durations: Floats, free: Floats) -> float:
    """A lower bound on the makespan that holds at any prices. The arguments are those of `balance`.

    The last machine ends no earlier than the mean of all machines' ends, weighted by price. That mean is least if each
    operation goes to its cheapest machine.
    """
    least_cost = (durations * prices).min(1).sum()
    return float((least_cost + free @ prices) / prices.sum())
