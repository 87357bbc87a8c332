"""The distribution over the actions whose costs add up to within a limit.

Its final logits are `(..., 2 * sum(nvec) + 2)`: the score of each value, the cost of each value, and the two limits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from actiondist._checks import check_actions, check_logits
from actiondist._errors import NoLegalAction, first_true
from actiondist._tensors import as_tensor, brief, can_check, constant, is_eager, widest_float
from actiondist._types import ActionLike, Sizes
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._engines import Engine, fast_engine, general_engine
from actiondist.distributions._feasibility import any_legal_action, is_feasible
from actiondist.distributions._forward_backward import ForwardBackward
from actiondist.distributions._layout import Layout, layout_for
from actiondist.distributions._single_row import SingleRow
from actiondist.distributions._softmax import cut_gradient_at_illegal
from actiondist.distributions._trellis import Trellis
from actiondist.distributions._viterbi import best_action, best_score


class Budget(ActionDistribution):
    """Independent axes, conditioned on the total of their costs.

        p(a) = exp(sum over i of scores[i, a[i]]) / Z    if low <= sum over i of costs[i, a[i]] <= high, and else 0

    An engine gives `log Z`, the marginals and samples, and everything else follows from those.

    Args:
        logits: The final logits.
        nvec: The number of values on each axis.
        limit: A number that no row's upper limit exceeds.
        is_subset: Whether each axis is an item, which is either left out or taken.

    Attributes:
        logits: The final logits that it was built from.
    """

    is_listable = False
    _derived = ("_trellis", "_engine")

    def __init__(self, logits: Tensor, nvec: Sizes, limit: int, is_subset: bool = False) -> None:
        self.logits = logits
        self.nvec = nvec
        self.limit = limit
        self.is_subset = is_subset
        self._batch_shape = logits.shape[:-1]
        self._event_shape = torch.Size([len(nvec)])
        self._trellis = _normalised(_read_trellis(logits, nvec, limit))

        engine: Engine | None = fast_engine(self._trellis)
        if engine is None:
            check_budget(logits, nvec, limit)  # a fast engine would have proved the logits sound
            engine = ForwardBackward(self._trellis)
        self._engine = engine

    def _arguments(self) -> dict[str, object]:
        return {"logits": self.logits, "nvec": self.nvec, "limit": self.limit, "is_subset": self.is_subset}

    @property
    def support(self) -> constraints.Constraint:
        highest = constant(self.nvec, self.logits) - 1
        return constraints.independent(constraints.integer_interval(0, highest), 1)

    @property
    def probs(self) -> Tensor:
        """The probability of each value of each axis, flat. For a subset, the probability that each item is in it."""
        marginals = self._marginals()
        if self.is_subset:
            probs = marginals[..., 1]
        else:
            probs = _one_block(self.logits, self.nvec).join([marginals])
        return probs.to(self.logits.dtype, copy=True).reshape(*self._batch_shape, probs.shape[-1])

    @property
    def mode(self) -> Tensor:
        return best_action(self._trellis).reshape(self._batch_shape + self._event_shape)

    @property
    def placeholder(self) -> Tensor:
        """A legal action that is far cheaper to find than the mode."""
        return any_legal_action(self._trellis).reshape(self._batch_shape + self._event_shape)

    @property
    def mean(self) -> Tensor:
        """For a subset, `probs`, as for torch's Bernoulli. For a budget NaN, as for its Categorical."""
        if self.is_subset:
            return self.probs
        return self._undefined_moment()

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return (mean * (1 - mean)).clamp_min(0.0)  # rounding may take a certain item past 1

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self._batch_shape + self._event_shape
        if isinstance(self._engine, SingleRow) and not sample_shape and is_eager(self.logits):
            return self._engine.sample_once().view(shape)
        engine = general_engine(self._trellis, self._engine)
        return engine.sample(math.prod(sample_shape)).reshape(shape)

    def log_prob(self, value: ActionLike) -> Tensor:
        """Exactly -inf for an action that is masked, or whose total is outside the limits."""
        action = as_tensor(value, self.logits.device)
        if action.shape[-1:] != self._event_shape:
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in {len(self.nvec)} axes.")
        if can_check(action):
            check_actions(action, self.nvec)

        shape = torch.broadcast_shapes(action.shape[:-1], self._batch_shape)
        num_sample_dims = len(shape) - len(self._batch_shape)
        if shape[num_sample_dims:] != self._batch_shape:
            return self.expand(shape).log_prob(action)

        trellis = self._trellis
        rows, axes, _ = trellis.scores.shape
        num_samples = math.prod(shape[:num_sample_dims])
        action = action.to(torch.long, copy=True)  # the backward pass reads it, and the caller may edit theirs
        index = action.expand(*shape, -1).reshape(num_samples, rows, axes).permute(1, 2, 0)
        score = trellis.scores.gather(-1, index).sum(1).T  # (samples, rows)
        total = trellis.costs.gather(-1, index).sum(1).T

        is_within_limits = total.clamp(trellis.low, trellis.high) == total
        is_legal = is_within_limits & (score > -math.inf)
        log_prob = torch.where(is_legal, score - self._engine.log_partition, -math.inf)
        return log_prob.to(self.logits.dtype).reshape(shape)

    def entropy(self) -> Tensor:
        """`log Z - E[score]`."""
        entropy = self._engine.log_partition - self._expected_sum(self._trellis.scores)
        return entropy.to(self.logits.dtype).reshape(self._batch_shape)

    def log_count(self) -> Tensor:
        unweighted = self._trellis.unweighted()
        engine = fast_engine(unweighted) or ForwardBackward(unweighted)
        return engine.log_partition.reshape(self._batch_shape)

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> Budget:
        return Budget(self.logits.expand(*batch_shape, -1), self.nvec, self.limit, self.is_subset)

    def _undefined_moment(self) -> Tensor:
        return self.logits.new_full(self._batch_shape + self._event_shape, math.nan)

    def _marginals(self) -> Tensor:
        return general_engine(self._trellis, self._engine).marginals()

    def _expected_sum(self, values: Tensor) -> Tensor:
        """`E[sum over i of values[i, a[i]]]` in each row, for `values` shaped `(rows, axes, values)`."""
        finite_values = torch.where(values.isfinite(), values, 0.0)
        return (self._marginals() * finite_values).sum((1, 2))


def has_legal_action(logits: Tensor, nvec: Sizes, limit: int) -> Tensor:
    """Whether each row of final logits has a legal action. It raises for no value."""
    return is_feasible(_read_trellis(logits.detach(), nvec, limit)).reshape(logits.shape[:-1])


def check_scores(logits: Tensor, nvec: Sizes) -> None:
    """Refuses final logits in which a legal value has a score of NaN or +inf."""
    scores = logits.detach()[..., : sum(nvec)]
    if can_check(scores) and not (scores < math.inf).all():
        check_logits(scores, nvec)


def check_budget(logits: Tensor, nvec: Sizes, limit: int) -> None:
    """Refuses final logits that have a faulty score, or a row with no legal action."""
    if not can_check(logits):
        return
    check_scores(logits, nvec)
    is_infeasible = ~has_legal_action(logits, nvec, limit)
    if not is_infeasible.any():
        return
    row = logits.detach()[tuple(first_true(is_infeasible))]
    low = float(row[-2])
    high = float(row[-1])
    wanted = f"between {low:.0f} and {high:.0f}"
    if low == high:
        wanted = f"{low:.0f}"
    raise NoLegalAction(
        f"No legal action in {{row}}: no choice of legal values has costs that add up to {wanted}. Widen the "
        "limit or the mask, or build the head with on_empty='uniform' if such rows are padding or final observations.",
        rows=is_infeasible,
    )


def _one_block(like: Tensor, nvec: Sizes) -> Layout:
    """The layout from `(..., sum(nvec))` to `(..., axes, max(nvec))`, which pads with -inf."""
    all_axes = tuple(range(len(nvec)))
    return layout_for(like, nvec, (all_axes,))


def _read_trellis(logits: Tensor, nvec: Sizes, limit: int) -> Trellis:
    """The trellis of final logits, with their batch flattened into rows."""
    width = sum(nvec)
    flat_scores, flat_costs, limits = logits.reshape(-1, logits.shape[-1]).split([width, width, 2], -1)
    layout = _one_block(logits, nvec)

    costs = layout.split(flat_costs.detach())[0]
    costs = costs.nan_to_num().clamp(0, limit + 1).long()  # they serve as indices, even in an invalid row
    scores = layout.split(flat_scores.to(widest_float(logits), copy=True))[0]
    # Subtracted and not filled in, so that a NaN is noticed whatever the value costs.
    scores = torch.where(costs > limit, scores - math.inf, scores)
    low, high = limits.long().unbind(-1)
    return Trellis(cut_gradient_at_illegal(scores), costs, low, high.clamp_max(limit), limit)


def _normalised(trellis: Trellis) -> Trellis:
    """The same distribution, with a highest score of 0 on each axis."""
    highest = trellis.scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return trellis.with_scores(trellis.scores - highest)


def _kl(p: Budget, q: Budget) -> Tensor:
    """`E_p[score under p - score under q] - log Z_p + log Z_q`, or inf where `q` forbids an action that `p` allows."""
    if p.nvec != q.nvec:
        raise ValueError(f"KL needs the same actions, but p has sizes {brief(p.nvec)} and q has {brief(q.nvec)}.")
    if p.batch_shape != q.batch_shape:
        batch_shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
        p = p.expand(batch_shape)
        q = q.expand(batch_shape)
    score_gap = p._expected_sum(p._trellis.scores - q._trellis.scores)
    kl = score_gap - p._engine.log_partition + q._engine.log_partition
    kl = torch.where(_allows_more(p._trellis, q._trellis), math.inf, kl)
    return kl.to(p.logits.dtype).reshape(p.batch_shape)


def _allows_more(p: Trellis, q: Trellis) -> Tensor:
    """Whether some action is legal under `p` and illegal under `q`, `(rows,)`."""
    is_legal_under_p = p.scores > -math.inf
    is_banned_by_q = is_legal_under_p & q.scores.isneginf()
    if can_check(p.scores) and not is_banned_by_q.any() and _have_same_limits(p, q):  # as in a learner
        return torch.zeros_like(p.low, dtype=torch.bool)

    def highest_sum(values: Tensor) -> Tensor:
        """The most that `values` add up to along an action that is legal under `p`."""
        return best_score(p.with_scores(torch.where(is_legal_under_p, values.to(p.scores), -math.inf)))

    takes_banned_value = highest_sum(is_banned_by_q) > 0
    costs_too_much = highest_sum(q.costs) > q.high
    costs_too_little = -highest_sum(-q.costs) < q.low
    return takes_banned_value | costs_too_much | costs_too_little


def _have_same_limits(p: Trellis, q: Trellis) -> bool:
    return torch.equal(p.costs, q.costs) and torch.equal(p.low, q.low) and torch.equal(p.high, q.high)


register_kl(Budget, Budget)(_kl)
