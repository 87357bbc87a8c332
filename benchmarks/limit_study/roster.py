"""A one-step task in which the action is a fortnight's roster, under rules like those of a nurse's contract."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from actiondist import ConstrainedHead, Head, MaskedCategorical, MultiCategoricalHead
from actiondist.constraints import Forbid, Sum

DAYS = 14
MIN_SHIFTS = 8
MAX_SHIFTS = 9
# The values that a day may have in a pattern.
OFF = (0,)
DAY = (1,)
NIGHT = (2,)
WORK = DAY + NIGHT
FORBIDDEN_PATTERNS = [
    (NIGHT, DAY),
    (NIGHT,) * 4,
    (WORK,) * 6,
    (OFF, WORK, OFF),
    (WORK, OFF, WORK),
]


def count_faults_so_far(rosters: Tensor) -> Tensor:
    """For the first days of rosters, `(..., days)`, the forbidden patterns and the shifts above the maximum."""
    faults = ((rosters > 0).sum(-1) - MAX_SHIFTS).clamp_min(0)
    for pattern in FORBIDDEN_PATTERNS:
        if rosters.shape[-1] < len(pattern):
            continue
        days = rosters.unfold(-1, len(pattern), 1).unbind(-1)
        matches = [(day >= values[0]) & (day <= values[-1]) for day, values in zip(days, pattern, strict=True)]
        faults = faults + functools.reduce(torch.logical_and, matches).sum(-1)
    return faults


def count_faults(rosters: Tensor) -> Tensor:
    return count_faults_so_far(rosters) + (MIN_SHIFTS - (rosters > 0).sum(-1)).clamp_min(0)


def each_next_day(rosters: Tensor) -> Tensor:
    """From `(rows, days)` to `(rows, 3, days + 1)`."""
    return torch.stack([pad(rosters, (0, 1), value=value) for value in range(3)], 1)


@functools.cache
def legal_rosters() -> Tensor:
    """All of them, `(count, DAYS)`, found without the head."""
    rosters = torch.zeros(1, 0, dtype=torch.long)
    for _ in range(DAYS):
        rosters = each_next_day(rosters).flatten(0, 1)
        rosters = rosters[count_faults_so_far(rosters) == 0]
    return rosters[count_faults(rosters) == 0]


class StepByStep:
    """The usual way: a softmax for each day, without the values that break a rule at once. It may meet a dead end."""

    def __init__(self, params: Tensor) -> None:
        self._scores = params.view(len(params), DAYS, 3)

    def sample(self) -> Tensor:
        return self._walk(MaskedCategorical.sample)

    @property
    def mode(self) -> Tensor:
        return self._walk(lambda choice: choice.mode)

    def log_prob(self, rosters: Tensor) -> Tensor:
        by_day = [self._choice_after(rosters[:, :day]).log_prob(rosters[:, day]) for day in range(DAYS)]
        return torch.stack(by_day).sum(0)

    def _walk(self, choose: Callable[[MaskedCategorical], Tensor]) -> Tensor:
        rosters = torch.zeros(len(self._scores), 0, dtype=torch.long)
        for _ in range(DAYS):
            rosters = torch.cat([rosters, choose(self._choice_after(rosters)).unsqueeze(1)], 1)
        return rosters

    def _choice_after(self, rosters: Tensor) -> MaskedCategorical:
        adds_no_fault = count_faults_so_far(each_next_day(rosters)) == count_faults_so_far(rosters).unsqueeze(1)
        return MaskedCategorical(self._scores[:, rosters.shape[1]], adds_no_fault, on_empty="uniform")


class StepByStepHead:
    param_size = 3 * DAYS

    def __call__(self, params: Tensor, mask: None) -> StepByStep:
        return StepByStep(params)


class Roster:
    """Each day's two shifts pay a random amount. An illegal roster cannot be repaired, and earns nothing."""

    methods = ("exact", "stepwise", "penalty")
    entities = DAYS
    features = 2

    def deal(self, rows: int) -> Tensor:
        return torch.rand(rows, DAYS, 2)

    def head(self, method: str) -> Head | StepByStepHead:
        if method == "stepwise":
            return StepByStepHead()
        if method == "penalty":
            return MultiCategoricalHead([3] * DAYS)
        patterns = [
            Forbid(range(first, first + len(pattern)), itertools.product(*pattern))
            for pattern in FORBIDDEN_PATTERNS
            for first in range(DAYS - len(pattern) + 1)
        ]
        return ConstrainedHead([3] * DAYS, [*patterns, Sum([0, 1, 1] * DAYS, MIN_SHIFTS, MAX_SHIFTS)])

    def mask(self, state: Tensor) -> None:
        return None

    def excess(self, state: Tensor, action: Tensor) -> Tensor:
        return count_faults(action).float()

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        return action

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        return (state * one_hot(action, 3)[..., 1:]).sum((1, 2))

    def optimum(self, state: Tensor) -> Tensor:
        shifts = one_hot(legal_rosters(), 3)[..., 1:].flatten(1).float()
        return torch.cat([(pay @ shifts.T).amax(-1) for pay in state.flatten(1).split(256)])
