"""What each machine's time is worth, if the work that is left were shared out as evenly as it can be."""

from __future__ import annotations

from typing import Any

import numpy as np


def balance(prices: Any, durations: Any, free: Any, unit: float) -> tuple[Any, Any]:
    """One round of a market: the operations lean to their cheapest machines, and those that end early get cheaper.

    `durations` is by operation and machine, and `free` is when each machine can start. Gives the new prices, and the
    load of each machine.
    """
    costs = durations * prices + 1e-9  # a duration may be 0
    shares = (costs.min(1, keepdims=True) / costs) ** 6
    load = (shares / shares.sum(1, keepdims=True) * np.where(shares > 0, durations, 0)).sum(0)
    early = (free + load).max() - (free + load)
    prices = prices * np.exp(-0.25 * early / (load.max() + unit))  # a larger step swings if operations are alike
    return np.maximum(prices / prices.max(), 0.05), load  # from 0 a price could never rise again


def priced_bound(prices: Any, durations: Any, free: Any) -> float:
    """At any prices, no schedule ends sooner: the last machine ends no earlier than their weighted mean."""
    return float(((durations * prices).min(1).sum() + free @ prices) / prices.sum())
