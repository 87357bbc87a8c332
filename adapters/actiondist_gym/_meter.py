"""How much choice a policy had, and how much of it was used."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist import ActionDistribution, MaskedCategorical
from actiondist._nested import map_tensors, tensors_in
from actiondist._random import private_rng
from actiondist.authoring import Action, can_check
from actiondist.distributions._foreign import as_policy
from actiondist_gym._table import first_best
from actiondist_gym._types import Observation

# How much may wait to be counted.
_MAX_STEPS = 256
_MAX_ELEMENTS = 2**19

_MAX_LOG_COUNT = math.log(sys.float_info.max) - 30  # which leaves room for a sum


@dataclasses.dataclass(frozen=True)
class Totals:
    """Sums over rows, so that those of several workers can be added.

    Attributes:
        rows: The number of rows.
        forced: Those with a single legal action.
        counted: Those whose legal actions can be counted, unlike continuous ones.
        legal: The sum of those counts.
        chosen: The counted rows that had a choice.
        entropy: The sum of their entropies, each as a share of the highest that its legal actions allow.
    """

    rows: float = 0
    forced: float = 0
    counted: float = 0
    legal: float = 0
    chosen: float = 0
    entropy: float = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(**{name: total + getattr(other, name) for name, total in vars(self).items()})

    def metrics(self) -> dict[str, float]:
        """The means. One that is not defined is left out."""
        means = {}
        if self.rows and self.counted == self.rows:
            means["legal_actions"] = self.legal / self.rows
        if self.rows:
            means["forced_fraction"] = self.forced / self.rows
        if self.chosen:
            means["normalized_entropy"] = self.entropy / self.chosen
        return means


class Meter:
    """Counts the steps that a policy acts on. They are kept and counted in bulk, so that a step costs no arithmetic.

    Args:
        check: Gets the policy of each such bulk with a sample of it, and may raise.
    """

    def __init__(self, check: Callable[[ActionDistribution, Action], None] | None = None) -> None:
        self._check = check
        self._totals = Totals()
        self._policy_of: Callable[..., Distribution] | None = None
        self._waiting: list[tuple[Tensor, tuple[Observation, ...]]] = []  # each step's live rows and inputs
        self._waiting_elements = 0
        self._seed = 0

    def add(self, policy_of: Callable[..., Distribution], *inputs: Observation, live: Tensor | None = None) -> None:
        """Counts the `live` rows of `policy_of(*inputs)`. The inputs have one batch dimension, and must not change."""
        if not can_check(inputs[0]) and not torch.compiler.is_dynamo_compiling():
            return  # an export or a trace, which takes no step, and whose tensors may hold no values
        if live is None:
            live = inputs[0].new_ones(len(inputs[0]), dtype=torch.bool)
        self._policy_of = policy_of
        self._waiting.append((live.bool(), inputs))
        self._waiting_elements += sum([tensor.numel() for tensor in tensors_in(inputs)])
        if len(self._waiting) >= _MAX_STEPS or self._waiting_elements >= _MAX_ELEMENTS:
            self._count_waiting()

    def add_q_values(self, q: Tensor, epsilon: float, *, live: Tensor | None = None) -> None:
        """The same for an epsilon-greedy policy, whose Q-values are -inf where illegal."""
        self.add(_EpsilonGreedy, q, q.new_full(q.shape[:1], epsilon), live=live)

    def read(self, *, exact: bool = True) -> Totals:
        """The totals since `clear`. Unless `exact`, a few of the latest steps may be missing."""
        if exact or len(self._waiting) >= _MAX_STEPS // 4:
            self._count_waiting()
        return self._totals

    def clear(self) -> None:
        """Starts a new count. Steps that `read` has not yet included go into it."""
        self._totals = Totals()

    @torch.no_grad()
    def _count_waiting(self) -> None:
        steps = self._waiting
        self._waiting = []
        self._waiting_elements = 0
        if not steps or self._policy_of is None:
            return
        live, inputs = map_tensors(lambda *each_step: torch.cat(each_step), *steps)
        if not live.any():
            return
        if not live.all():
            inputs = map_tensors(lambda values: values[live], inputs)

        self._seed += 1
        with private_rng(self._seed):  # drawing here must not change the training
            policy = as_policy(self._policy_of(*inputs))
            action = policy.sample()
            if self._check is not None:
                self._check(policy, action)
            # If the count and the entropy are estimates, they must be of the same path.
            self._totals += _totals_of(policy.along(action))


def _totals_of(policy: ActionDistribution) -> Totals:
    log_count = policy.log_count().double()
    is_counted = log_count.isfinite()
    has_choice = is_counted & (log_count > 1e-6)
    counts = log_count[is_counted].clamp_max(_MAX_LOG_COUNT).exp().round()
    entropy = 0.0
    if has_choice.any():
        entropy = float((policy.entropy() / log_count)[has_choice].sum())
    return Totals(
        rows=float(len(log_count)),
        forced=float((is_counted & ~has_choice).sum()),
        counted=float(is_counted.sum()),
        legal=float(counts.sum()),
        chosen=float(has_choice.sum()),
        entropy=entropy,
    )


class _EpsilonGreedy(ActionDistribution):
    """DQN's policy. It counts all legal actions, although with an epsilon of 0 it takes only one."""

    def __init__(self, q: Tensor, epsilon: Tensor) -> None:
        self._legal = MaskedCategorical(first_best(q))
        self._policy = self._legal.epsilon_greedy(epsilon)
        super().__init__(self._policy.batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._policy.sample(sample_shape)

    def entropy(self) -> Tensor:
        return self._policy.entropy()

    def log_count(self) -> Tensor:
        return self._legal.log_count()
