"""How much choice a policy had, and how much of it was used."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from actiondist import MaskedCategorical
from actiondist.distributions._foreign import complete
from actiondist.masks._flags import map_tensors, tensors_in
from actiondist_gym._table import first_best

_MAX_STEPS, _MAX_ELEMENTS = 256, 2**19  # that may wait to be counted
_MAX_LOG_COUNT = math.log(sys.float_info.max) - 30  # which leaves room for a sum


@dataclasses.dataclass(frozen=True)
class Totals:
    """Sums over rows, so that those of several workers can be added."""

    rows: float = 0
    forced: float = 0
    counted: float = 0  # rows whose legal actions can be counted, unlike continuous ones
    legal: float = 0
    chosen: float = 0  # those of them that had a choice
    entropy: float = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(*[a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)])

    def metrics(self) -> dict[str, float]:
        """The means. One that is not defined is left out."""
        ratios = {
            "legal_actions": (self.legal, self.counted if self.counted == self.rows else 0),
            "forced_fraction": (self.forced, self.rows),
            "normalized_entropy": (self.entropy, self.chosen),
        }
        return {name: total / count for name, (total, count) in ratios.items() if count}


class Meter:
    """Counts the steps that a policy acts on. They are kept and counted in bulk, so that a step costs no arithmetic."""

    def __init__(self) -> None:
        self._totals, self._elements = Totals(), 0
        self._waiting: list[tuple[Any, ...]] = []
        self._policy_of: Callable[..., Any] | None = None

    def add(self, policy_of: Callable[..., Any], *inputs: Any, live: Tensor | None = None) -> None:
        """Counts the `live` rows of `policy_of(*inputs)`. The inputs have one batch dimension, and must not change."""
        self._policy_of, first = policy_of, inputs[0]
        self._waiting.append((first.new_ones(len(first), dtype=torch.bool) if live is None else live.bool(), *inputs))
        self._elements += sum([tensor.numel() for tensor in tensors_in(inputs)])
        if len(self._waiting) >= _MAX_STEPS or self._elements >= _MAX_ELEMENTS:
            self._count()

    def add_q_values(self, q: Tensor, epsilon: float, *, live: Tensor | None = None) -> None:
        """The same for an epsilon-greedy policy, whose Q-values are -inf where illegal."""
        self.add(_epsilon_greedy, q, q.new_full(q.shape[:1], epsilon), live=live)

    def read(self, *, exact: bool = True) -> Totals:
        """The totals since `clear`. Unless `exact`, a few of the latest steps may be missing."""
        if exact or len(self._waiting) >= _MAX_STEPS // 4:
            self._count()
        return self._totals

    def clear(self) -> None:
        self._totals = Totals()

    @torch.no_grad()
    def _count(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        if not waiting or self._policy_of is None:
            return
        live, *inputs = _joined(waiting)
        if not live.any():
            return
        with torch.random.fork_rng(devices=[]):  # an estimate may draw a sample, which must not change the training
            policy = complete(self._policy_of(*(inputs if live.all() else map_tensors(lambda v: v[live], inputs))))
            policy = policy._on_a_path()
            log_count = policy.log_count().double()
            counted, chosen = log_count.isfinite(), log_count.isfinite() & (log_count > 1e-6)
            entropy = (policy.entropy() / log_count)[chosen].sum() if chosen.any() else 0.0
        legal = log_count[counted].clamp_max(_MAX_LOG_COUNT).exp().round().sum()
        sums = len(log_count), (counted & ~chosen).sum(), counted.sum(), legal, chosen.sum(), entropy
        self._totals += Totals(*map(float, sums))


def _epsilon_greedy(q: Tensor, epsilon: Tensor) -> MaskedCategorical:
    policy = (legal := MaskedCategorical(first_best(q))).epsilon_greedy(epsilon)
    vars(policy)["log_count"] = legal.log_count  # an action that is never taken may still be legal
    return policy


def _joined(steps: list[Any]) -> Any:
    first = steps[0]
    if isinstance(first, Mapping):
        return {key: _joined([step[key] for step in steps]) for key in first}
    return tuple(map(_joined, map(list, zip(*steps, strict=True)))) if isinstance(first, tuple) else torch.cat(steps)
