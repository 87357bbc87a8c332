"""The three categorical distributions: one choice, independent axes, and one softmax over tuples.

They read the user's arguments and translate between actions and the slots of a softmax. `_masking` builds that
softmax from the scores and the mask, and `_softmax` has the mathematics.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints, register_kl

from actiondist import _tuning
from actiondist._checks import check_actions
from actiondist._tensors import as_on_empty, as_scores, as_sizes, as_tensor, brief, broadcast, can_check, constant
from actiondist._torch_private import was_given_probs
from actiondist._types import ActionLike, ArrayLike, Mask, OnEmpty, Sizes
from actiondist.distributions import _steering
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._known_samples import is_known_sample, note_sample
from actiondist.distributions._masking import dense_softmax, listed_softmax, masked_softmax
from actiondist.distributions._softmax import Softmax
from actiondist.distributions._targets import check_target, may_be_faulty, read_target
from actiondist.masks._forms import MaskForm, needs_reading
from actiondist.masks._legal_indices import LegalIndices, legal_slots

_Self = TypeVar("_Self", bound="DiscreteDistribution")
_NO_SHAPE = torch.Size()


class DiscreteDistribution(ActionDistribution):
    """A distribution over actions that stand for the slots of a masked softmax, or of one softmax per axis.

    Args:
        scores: Unnormalised log-probabilities `(..., slots)`, in float32 or float64.
        mask: In any form that `form` accepts.
        form: The action's axes, and what a slot stands for.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.
    """

    # Format 1 stored the last two.
    _derived: ClassVar[tuple[str, ...]] = ("_softmax", "_sizes", "_layout", "_blocks")

    def __init__(
        self, scores: Tensor, mask: Mask, form: MaskForm, on_empty: OnEmpty, validate_args: bool | None
    ) -> None:
        # Distribution.__init__ is not called, because it would consult torch's global validation switch.
        check = validate_args is not False
        on_empty = as_on_empty(on_empty)
        sizes = form.softmaxes()

        if isinstance(mask, LegalIndices) and len(sizes) == 1:
            slots = legal_slots(mask, sizes[0], scores.shape[:-1], scores.device, check)
            scores, slots = _with_same_batch(scores, slots)
            softmax = listed_softmax(scores, slots, on_empty, check)
        else:
            scores, flags = _with_flags(scores, mask, form, check)
            softmax = masked_softmax(scores, flags, sizes, on_empty, check)

        self._set_up(softmax, form, scores.shape[:-1], check)

    def _set_up(self, softmax: Softmax, form: MaskForm, batch_shape: torch.Size, check: bool) -> None:
        self.nvec = form.sizes
        self._sizes = form.softmaxes()  # the number of slots in each softmax
        self._softmax = softmax
        self._batch_shape = batch_shape
        self._event_shape = _NO_SHAPE if form.kind == "choice" else torch.Size([len(form.sizes)])
        self._validate_args = check

    def _arguments(self) -> dict[str, Any]:
        arguments = {"logits": self.logits, "validate_args": self._validate_args}
        if self._event_shape:
            arguments["nvec"] = self.nvec
        return arguments

    @property
    def logits(self) -> Tensor:
        """Normalised log-probabilities, shaped like the input, -inf where illegal."""
        return self._softmax.logits().contiguous()

    @property
    def probs(self) -> Tensor:
        """Probabilities, shaped like the input, 0 where illegal."""
        return self._softmax.probs().contiguous()

    @property
    def mode(self) -> Tensor:
        """The most probable action."""
        return self._to_actions(self._softmax.mode())

    @property
    def support(self) -> constraints.Constraint:
        highest = torch.tensor(self.nvec, device=self._like.device) - 1
        each_axis: constraints.Constraint = constraints.integer_interval(0, highest.reshape(self._event_shape))
        if self._event_shape:
            return constraints.independent(each_axis, 1)
        return each_axis

    def sample(self, sample_shape: Sequence[int] = _NO_SHAPE) -> Tensor:
        """Draws legal actions, shaped `sample_shape + batch_shape + event_shape`."""
        actions = self._to_actions(self._softmax.sample(sample_shape))
        note_sample(actions, self.nvec)
        return actions

    def log_prob(self, value: ActionLike) -> Tensor:
        """The log-probability of whole actions; exactly -inf for an illegal one."""
        actions = as_tensor(value, self._like.device)
        if actions.shape != self._batch_shape + self._event_shape:
            actions, batch = self._broadcast(actions)
            if batch != self._batch_shape:
                return self.expand(batch).log_prob(actions)

        if self._is_indexed_by_actions() and _tuning.range_check_by_gather(actions):
            log_prob = self._log_prob_if_in_range(actions)
            if log_prob is not None:
                return log_prob
        return self._softmax.log_prob(self._to_choices(self._checked(actions)))

    def entropy(self) -> Tensor:
        """The entropy of the whole action, over what is legal."""
        return self._softmax.entropy()

    def cross_entropy(self, target: ArrayLike) -> Tensor:
        """The loss for a target distribution, such as the visit counts of a search: `-sum(t log p)` in each row.

        `t` is the target divided by its sum in each softmax, so on each axis if the axes are independent. A softmax
        whose target is all zeros adds 0 to the loss and to its gradient.

        Args:
            target: Counts or probabilities, shaped like `probs`. Its batch dimensions broadcast.

        Raises:
            InvalidInput: If the target has mass on an illegal action, or is negative, infinite or NaN.

        Examples:
            >>> MaskedCategorical(torch.zeros(2, 3), mask=[1, 0, 1]).cross_entropy([[30, 0, 10], [0, 0, 0]])
            tensor([0.6931, 0.0000])
        """
        weights = read_target(target, self._batch_shape, sum(self._sizes), self._like)
        if weights.shape[:-1] != self._batch_shape:
            return self.expand(weights.shape[:-1]).cross_entropy(weights)
        cross_entropy = self._softmax.cross_entropy(weights)
        if self._validate_args and can_check(cross_entropy) and may_be_faulty(weights, cross_entropy):
            check_target(weights, self.logits, self._sizes)
        return cross_entropy

    def log_count(self) -> Tensor:
        return self._softmax.log_count()

    def expand(self: _Self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> _Self:
        return self._with_logits(self.logits.expand(*batch_shape, -1))

    def top_k(self: _Self, k: int) -> _Self:
        """The policy over the `k` most probable legal actions: on each axis, if the axes are independent.

        Examples:
            >>> MaskedCategorical([3.0, 2.0, 1.0, 0.0], mask=[0, 1, 1, 1]).top_k(2).probs
            tensor([0.0000, 0.7311, 0.2689, 0.0000])
        """
        return self._with_logits(self._softmax.map_logits(lambda logp: _steering.top_k(logp, k)))

    def top_p(self: _Self, p: float) -> _Self:
        """The policy over the fewest legal actions whose probabilities add up to at least `p`, per independent axis."""
        return self._with_logits(self._softmax.map_logits(lambda logp: _steering.top_p(logp, p)))

    def epsilon_greedy(self: _Self, epsilon: float | Tensor) -> _Self:
        """A random legal action with probability `epsilon`, or else one of the best, on each independent axis.

        Args:
            epsilon: One number, or one per row. It may be learned.
        """
        per_row = _steering.read_epsilon(epsilon, self._batch_shape, self._like)
        return self._with_logits(self._softmax.map_logits(lambda logp: _steering.epsilon_greedy(logp, per_row)))

    def marginal(self, axis: int) -> MaskedCategorical:
        """The distribution of one axis alone."""
        num_axes = len(self.nvec)
        if not hasattr(axis, "__index__") or not -num_axes <= axis < num_axes:
            raise ValueError(f"axis must be from 0 to {num_axes - 1}, not {axis!r}.")
        return MaskedCategorical(self._marginal_logits(axis % num_axes), validate_args=self._validate_args)

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Tensor:
        """A Gumbel-softmax sample, which has a gradient. It is shaped like `probs`, and 0 where illegal.

        Args:
            temperature: The lower, the nearer the soft sample is to one-hot.
            hard: Whether to give an exact one-hot sample of the policy, with the soft one's gradient.
        """
        sample = self._softmax.map_logits(lambda logp: _steering.relaxed_sample(logp, temperature, hard))
        return sample.contiguous()

    # What a subclass may change. By default, an action is the slot that was chosen on each axis.

    def _to_actions(self, choices: Tensor) -> Tensor:
        return choices

    def _to_choices(self, actions: Tensor) -> Tensor:
        return actions

    def _is_indexed_by_actions(self) -> bool:
        """Whether an action out of range is always a choice out of range for the softmax."""
        return True

    def _marginal_logits(self, axis: int) -> Tensor:
        return self.logits.narrow(-1, sum(self.nvec[:axis]), self.nvec[axis])

    # Helpers

    @property
    def _like(self) -> Tensor:
        """A tensor with the policy's dtype and device."""
        return self._softmax.blocks[0].logp

    def _undefined_moment(self) -> Tensor:
        return self._like.new_full(self._batch_shape + self._event_shape, math.nan)

    def _with_logits(self: _Self, logits: Tensor) -> _Self:
        """A policy over the same actions. The logits are known to be sound, so they are not checked."""
        other = self.__copy__()
        other._softmax = masked_softmax(logits, None, self._sizes, "raise", check=False)
        other._batch_shape = logits.shape[:-1]
        return other

    def _broadcast(self, actions: Tensor) -> tuple[Tensor, torch.Size]:
        """The actions broadcast against this batch, and the batch shape that results, without sample dimensions."""
        expected = self._batch_shape + self._event_shape
        shape = broadcast(actions.shape, expected)
        has_every_axis = not self._event_shape or actions.shape[-1:] == self._event_shape
        if shape is None or not has_every_axis:
            raise ValueError(f"Actions of shape {tuple(actions.shape)} do not fit the shape {tuple(expected)}.")
        start = len(shape) - len(expected)
        return actions.expand(shape), shape[start : start + len(self._batch_shape)]

    def _log_prob_if_in_range(self, actions: Tensor) -> Tensor | None:
        """The log-probability with no pass over the actions, or None if one of them may be out of range."""
        try:
            log_prob = self._softmax.log_prob(self._to_choices(actions))
        except RuntimeError:  # on a CPU, `gather` checks its indices
            return None
        if self._softmax.is_rectangular or not can_check(actions):
            return log_prob
        # In a padded or sparse softmax, a choice out of range has -inf, as an illegal one has.
        if log_prob.detach().sum().item() == -math.inf:
            return None
        return log_prob

    def _checked(self, actions: Tensor) -> Tensor:
        """The actions as integers. It raises for one that is out of range."""
        if not self._validate_args or is_known_sample(actions, self.nvec):
            return actions.long()
        if self._event_shape:
            return check_actions(actions, self.nvec)
        return check_actions(actions.unsqueeze(-1), self.nvec).squeeze(-1)


def _with_flags(scores: Tensor, mask: Mask, form: MaskForm, check: bool) -> tuple[Tensor, Tensor | None]:
    """Reads the mask as flags. The scores are expanded if the mask has batch dimensions that they lack."""
    if mask is None:
        return scores, None
    if isinstance(mask, Tensor) and not needs_reading(mask, scores):
        return scores, mask
    return _with_same_batch(scores, form.read(mask, scores.shape[:-1], scores.device, check))


def _with_same_batch(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if mask.dim() == scores.dim() and mask.shape[:-1] == scores.shape[:-1]:
        return scores, mask
    batch = torch.broadcast_shapes(scores.shape[:-1], mask.shape[:-1])
    return scores.expand(*batch, -1), mask.expand(*batch, -1)


class MaskedCategorical(DiscreteDistribution):
    """One choice among `n` actions, some of which may be illegal.

    Args:
        logits: Unnormalised log-probabilities `(..., n)`. -inf means illegal.
        mask: True or 1 where legal. It broadcasts over the batch dimensions. Or `LegalIndices`.
        on_empty: What a row with nothing legal does: `"raise"`, or become `"uniform"` with zero
            gradient, which suits padding and final observations.
        validate_args: False skips the checks on values. They are on otherwise, whatever torch's
            global switch says.

    Examples:
        >>> MaskedCategorical(torch.zeros(3), mask=[1, 0, 1]).probs
        tensor([0.5000, 0.0000, 0.5000])
    """

    has_enumerate_support = True

    def __init__(
        self, logits: ArrayLike, mask: Mask = None, *, on_empty: OnEmpty = "raise", validate_args: bool | None = None
    ) -> None:
        scores = as_scores(logits)
        n = scores.shape[-1]
        if not isinstance(n, (int, torch.SymInt)):  # `torch.jit.trace` gives sizes as tensors
            n = int(n)
        super().__init__(scores, mask, MaskForm("choice", (n,)), on_empty, validate_args)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All `n` actions, illegal ones included, along a new first dimension."""
        values = torch.arange(self.nvec[0], device=self._like.device)
        values = values.view(-1, *[1] * len(self._batch_shape))
        if expand:
            return values.expand(-1, *self._batch_shape)
        return values


def categorical_of(softmax: Softmax, n: int, batch_shape: torch.Size, validate: bool) -> MaskedCategorical:
    """The distribution over the `n` slots of a softmax that has been built and checked already."""
    policy = MaskedCategorical.__new__(MaskedCategorical)
    policy._set_up(softmax, MaskForm("choice", (n,)), batch_shape, validate)
    return policy


class MultiCategorical(DiscreteDistribution):
    """An independent choice on each of several axes. Actions are `(..., len(nvec))`.

    Args:
        logits: The logits of the axes side by side, `(..., sum(nvec))`.
        nvec: The number of values on each axis.
        mask: Flat like the logits, a tuple with a mask per axis, or stacked `(..., axes, size)`.
        on_empty: As for `MaskedCategorical`, axis by axis.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> MultiCategorical(torch.zeros(5), (3, 2), mask=[[1, 0, 1], [0, 1]]).probs
        tensor([0.5000, 0.0000, 0.5000, 0.0000, 1.0000])
    """

    def __init__(
        self,
        logits: ArrayLike,
        nvec: Sequence[int],
        mask: Mask = None,
        *,
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        sizes = as_sizes(nvec)
        scores = as_scores(logits, sum(sizes))
        super().__init__(scores, mask, MaskForm("axes", sizes), on_empty, validate_args)

    # The choices of a single softmax have no dimension for the axes.

    def _to_actions(self, choices: Tensor) -> Tensor:
        if len(self.nvec) == 1:
            return choices.unsqueeze(-1)
        return choices

    def _to_choices(self, actions: Tensor) -> Tensor:
        if len(self.nvec) == 1:
            return actions.squeeze(-1)
        return actions


class JointCategorical(DiscreteDistribution):
    """One softmax over all tuples, so that any set of tuples can be legal. Actions are `(..., len(nvec))`.

    Args:
        logits: A logit per tuple in row-major order, `(..., prod(nvec))`.
        nvec: The number of values on each axis.
        mask: Flat like the logits, shaped `(..., *nvec)`, or `LegalIndices`.
        on_empty: As for `MaskedCategorical`.
        validate_args: As for `MaskedCategorical`.

    Examples:
        >>> JointCategorical(torch.zeros(6), (2, 3), mask=[[0, 0, 0], [0, 0, 1]]).sample()
        tensor([1, 2])
    """

    def __init__(
        self,
        logits: ArrayLike,
        nvec: Sequence[int],
        mask: Mask = None,
        *,
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        sizes = as_sizes(nvec)
        scores = as_scores(logits, math.prod(sizes))
        super().__init__(scores, mask, MaskForm("tuples", sizes), on_empty, validate_args)

    def _to_actions(self, choices: Tensor) -> Tensor:
        return unravel(choices, self.nvec)

    def _to_choices(self, actions: Tensor) -> Tensor:
        return ravel(actions, self.nvec)

    def _is_indexed_by_actions(self) -> bool:
        return False  # with axes (3, 4), the action (0, 4) has the index of (1, 0)

    def _marginal_logits(self, axis: int) -> Tensor:
        return _steering.marginal(self.logits, self.nvec, axis)


def _strides(sizes: Sizes, like: Tensor) -> Tensor:
    return constant(tuple([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]), like)


def ravel(tuples: Tensor, sizes: Sizes) -> Tensor:
    """The row-major index `(...)` of each tuple `(..., axes)`."""
    return (tuples * _strides(sizes, tuples)).sum(-1)


def unravel(index: Tensor, sizes: Sizes) -> Tensor:
    """The inverse of `ravel`."""
    return index.unsqueeze(-1) // _strides(sizes, index) % constant(sizes, index)


def _kl(p: DiscreteDistribution, q: DiscreteDistribution) -> Tensor:
    batch = broadcast(p.batch_shape, q.batch_shape)
    if p.nvec != q.nvec or batch is None:
        raise ValueError(
            f"KL needs the same actions and batches that broadcast, but p has sizes {brief(p.nvec)} and batch "
            f"{tuple(p.batch_shape)}, and q has sizes {brief(q.nvec)} and batch {tuple(q.batch_shape)}."
        )
    if p.batch_shape == q.batch_shape and p._softmax.is_aligned_with(q._softmax):
        return p._softmax.kl(q._softmax)
    dense_p = dense_softmax(p.logits.expand(*batch, -1), p._sizes, tuned=False)
    dense_q = dense_softmax(q.logits.expand(*batch, -1), q._sizes, tuned=False)
    return dense_p.kl(dense_q)


for _family in (MaskedCategorical, MultiCategorical, JointCategorical):
    register_kl(_family, _family)(_kl)


def from_torch(categorical: Categorical) -> MaskedCategorical:
    """The same distribution as torch's, in which a probability of 0 is an illegal action."""
    if not was_given_probs(categorical):
        return MaskedCategorical(categorical.logits)
    # Its own `logits` are of clamped probabilities, which would make every action possible.
    is_possible = categorical.probs > 0
    return MaskedCategorical(torch.where(is_possible, categorical.probs, 1.0).log(), is_possible)


register_kl(MaskedCategorical, Categorical)(lambda p, q: _kl(p, from_torch(q)))
register_kl(Categorical, MaskedCategorical)(lambda p, q: _kl(from_torch(p), q))
