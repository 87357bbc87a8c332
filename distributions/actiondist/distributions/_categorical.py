"""The three discrete distributions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributions import Categorical, constraints, register_kl

from actiondist._checks import check_actions
from actiondist._tensors import (
    Action,
    Mask,
    OnEmpty,
    Sizes,
    as_on_empty,
    as_scores,
    as_sizes,
    as_tensor,
    brief,
    broadcast,
    can_check,
    constant,
    is_eager,
    is_plain,
)
from actiondist.distributions import _softmax, _steering
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._layout import Layout
from actiondist.distributions._masking import axis_softmaxes
from actiondist.distributions._softmax import Softmax
from actiondist.distributions._sparse import SparseSoftmax
from actiondist.masks._forms import MaskForm, needs_reading
from actiondist.masks._legal_indices import LegalIndices

_Self = TypeVar("_Self", bound="DiscreteDistribution")
_NO_SHAPE = torch.Size()


class _Draw:
    """A distribution's last sample, whose range needs no check. `place` is where it is in a sparse softmax."""

    def __init__(self, action: Tensor, place: Tensor | None) -> None:
        # On a CPU it may be edited through NumPy, which leaves no trace. Elsewhere, comparing values is a wait.
        self._action, self.place = action.clone() if _softmax._is_tunable(action) else action, place
        self._version = None if self._action is not action else _version(action)

    def is_of(self, actions: Tensor) -> bool:
        if self._version is None:
            return actions.dtype == torch.long and is_eager(actions) and torch.equal(actions, self._action)
        return actions is self._action and _version(actions) == self._version


def _version(action: Tensor) -> int:
    return 0 if action.is_inference() else action._version


def _total(values: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, values)


class DiscreteDistribution(ActionDistribution):
    """A softmax for each of `sizes`, over slots that the subclasses give a meaning."""

    _derived = ("_sizes", "_layout", "_blocks", "_drawn")

    nvec: Sizes
    _is_joint = False
    _sizes: Sizes
    _layout: Layout | None
    _blocks: list[Softmax]
    _drawn: _Draw | None

    def _arguments(self) -> dict[str, Any]:
        sizes = {"nvec": self.nvec} if self._event_shape else {}
        return {"logits": self.logits, **sizes, "validate_args": self._validate_args}

    def _setup(
        self,
        logits: Tensor,
        mask: Mask,
        sizes: Sizes,
        event: torch.Size,
        on_empty: OnEmpty,
        check: bool,
        dense: bool = False,
    ) -> None:
        self._sizes, self._drawn = sizes, None
        self._batch_shape, self._layout, self._blocks = axis_softmaxes(
            logits, mask, sizes, as_on_empty(on_empty), check, dense
        )
        # Not Distribution.__init__: it would consult torch's global validation switch.
        self._event_shape, self._validate_args = event, check

    @property
    def logits(self) -> Tensor:
        """Normalised log-probabilities, shaped like the input, -inf where illegal."""
        return self._per_slot(lambda block: block.logits())

    @property
    def probs(self) -> Tensor:
        """Probabilities, shaped like the input, 0 where illegal."""
        return self._per_slot(lambda block: block.probs())

    @property
    def mode(self) -> Tensor:
        """The most probable action."""
        return self._action([block.mode() for block in self._blocks])

    @property
    def support(self) -> constraints.Constraint:
        highest = torch.tensor(self.nvec, device=self._blocks[0].logp.device) - 1
        each = constraints.integer_interval(0, highest.reshape(self._event_shape))
        return constraints.independent(each, 1) if self._event_shape else each

    def sample(self, sample_shape: Sequence[int] = _NO_SHAPE) -> Tensor:
        """Draws legal actions, shaped `sample_shape + batch_shape + event_shape`."""
        if isinstance(first := self._blocks[0], SparseSoftmax):
            choice, place = first.draw(sample_shape)
            action = self._action([choice])
        else:
            action, place = self._action([block.sample(sample_shape) for block in self._blocks]), None
        if (not first.tuned or self._is_joint or self._has_gaps()) and is_eager(action):  # or else no check is spared
            self._drawn = _Draw(action, place)
        return action

    def log_prob(self, value: Action) -> Tensor:
        """The log-probability of whole actions; exactly -inf for an illegal one."""
        layout, blocks = self._layout, self._blocks
        actions = as_tensor(value, blocks[0].logp.device)
        if actions.shape != self._batch_shape + self._event_shape:
            actions, batch = self._broadcast(actions)
            if batch != self._batch_shape:
                return self.expand(batch).log_prob(actions)
        drawn = None if torch.compiler.is_dynamo_compiling() else self._drawn
        is_ours = drawn is not None and drawn.is_of(actions)
        if is_ours and drawn and drawn.place is not None:
            return cast("SparseSoftmax", blocks[0]).log_prob_at(drawn.place)
        # On a CPU, an action out of range shows at no cost, unless it is part of a joint index: gather raises, or it
        # lands in padding or on no slot.
        shows = blocks[0].tuned and not self._is_joint and not actions.is_floating_point()
        if not (is_ours or shows):
            self._check_range(actions)
        choices = self._choices(actions if actions.dtype == torch.long else actions.long())
        try:
            if len(blocks) == 1 or layout is None:
                logp = blocks[0].log_prob(choices)
            else:
                logp = _total(map(Softmax.log_prob, blocks, layout.split_axes(choices)))
        except RuntimeError:
            self._check_range(actions)
            raise
        if shows and not is_ours and self._has_gaps() and can_check(logp) and not math.isfinite(logp.detach().sum()):
            self._check_range(actions)
        return logp

    def entropy(self) -> Tensor:
        """The entropy of the whole action, over what is legal."""
        return _total(map(Softmax.entropy, self._blocks))

    def expand(self: _Self, batch_shape: Sequence[int], _instance: Any = None) -> _Self:
        return self._with_logits(self.logits.expand(*batch_shape, -1))

    def top_k(self: _Self, k: int) -> _Self:
        """The policy over the `k` most probable legal actions: on each axis, if the axes are independent.

        Examples:
            >>> MaskedCategorical([3.0, 2.0, 1.0, 0.0], mask=[0, 1, 1, 1]).top_k(2).probs
            tensor([0.0000, 0.7311, 0.2689, 0.0000])
        """
        return self._with_logits(self._per_slot(lambda block: _steering.top_k(block.logits(), k)))

    def top_p(self: _Self, p: float) -> _Self:
        """The policy over the fewest legal actions whose probabilities add up to at least `p`, likewise."""
        return self._with_logits(self._per_slot(lambda block: _steering.top_p(block.logits(), p)))

    def epsilon_greedy(self: _Self, epsilon: float | Tensor) -> _Self:
        """Any legal action with the chance `epsilon`, and else the best, likewise. Ties share the greedy mass.

        Args:
            epsilon: One number, or one per row.
        """
        chance = _steering.read_epsilon(epsilon, self._batch_shape, self._blocks[0].logp)
        return self._with_logits(self._per_slot(lambda block: _steering.epsilon_greedy(block.logits(), chance)))

    def marginal(self, axis: int) -> MaskedCategorical:
        """The distribution of one axis alone."""
        if not hasattr(axis, "__index__") or not -len(self.nvec) <= axis < len(self.nvec):
            raise ValueError(f"axis must be from 0 to {len(self.nvec) - 1}, not {axis!r}.")
        axis %= len(self.nvec)
        if self._is_joint:
            logits = _steering.marginal(self.logits, self.nvec, axis)
        else:
            logits = self.logits.narrow(-1, sum(self.nvec[:axis]), self.nvec[axis])
        return MaskedCategorical(logits, validate_args=self._validate_args)

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Tensor:
        """A Gumbel-softmax sample, which has a gradient. It is shaped like `probs`, and 0 where illegal.

        Args:
            temperature: The lower, the nearer the soft sample is to one-hot.
            hard: Whether to give an exact one-hot sample of the policy, with the soft one's gradient.
        """
        return self._per_slot(lambda block: _steering.relaxed_sample(block.logits(), temperature, hard))

    def _has_gaps(self) -> bool:
        return self._layout.padded if self._layout else type(self._blocks[0]) is SparseSoftmax

    def log_count(self) -> Tensor:
        return _total(map(Softmax.log_count, self._blocks))

    def _with_logits(self: _Self, logits: Tensor, dense: bool = False) -> _Self:
        other = self.__copy__()
        other._setup(logits, None, self._sizes, self._event_shape, "raise", False, dense)
        other._validate_args = self._validate_args
        return other

    def _action(self, choices: list[Tensor]) -> Tensor:
        """The action that these choices, one tensor per block, stand for."""
        return choices[0]

    def _choices(self, actions: Tensor) -> Tensor:
        return actions

    def _per_slot(self, read: Callable[[Softmax], Tensor]) -> Tensor:
        layout, values = self._layout, [read(block) for block in self._blocks]
        return (layout.join(values) if layout else values[0]).contiguous()

    def _broadcast(self, actions: Tensor) -> tuple[Tensor, torch.Size]:
        """The actions broadcast against this batch, and the batch shape that results."""
        event, expected = self._event_shape, self._batch_shape + self._event_shape
        shape = broadcast(actions.shape, expected)
        if shape is None or (event and actions.shape[-1:] != event):
            raise ValueError(f"Actions of shape {tuple(actions.shape)} do not fit the shape {tuple(expected)}.")
        return actions.expand(shape), shape[len(shape) - len(expected) : len(shape) - len(event)]

    def _check_range(self, actions: Tensor) -> None:
        if self._validate_args and can_check(actions):
            check_actions(actions if self._event_shape else actions.unsqueeze(-1), self.nvec)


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
        self, logits: Any, mask: Mask = None, *, on_empty: OnEmpty = "raise", validate_args: bool | None = None
    ) -> None:
        logits, check = as_scores(logits), validate_args is not False
        shape = logits.shape
        self.nvec = (shape[-1],)
        if needs_reading(mask, logits) and not isinstance(mask, LegalIndices):
            mask = MaskForm("choice", self.nvec).read(mask, shape[:-1], logits.device, check)
        self._setup(logits, mask, self.nvec, _NO_SHAPE, on_empty, check)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All `n` actions, illegal ones included, along a new first dimension."""
        values = torch.arange(self.nvec[0], device=self._blocks[0].logp.device)
        values = values.view(-1, *[1] * len(self._batch_shape))
        return values.expand(-1, *self._batch_shape) if expand else values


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
        logits: Any,
        nvec: Sequence[int],
        mask: Mask = None,
        *,
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        self.nvec, check = as_sizes(nvec), validate_args is not False
        logits = as_scores(logits, sum(self.nvec))
        if needs_reading(mask, logits):
            mask = MaskForm("axes", self.nvec).read(mask, logits.shape[:-1], logits.device, check)
        self._setup(logits, mask, self.nvec, torch.Size([len(self.nvec)]), on_empty, check)

    def _action(self, choices: list[Tensor]) -> Tensor:
        if self._layout is None:
            return choices[0].unsqueeze(-1)
        return choices[0] if len(choices) == 1 else self._layout.join_axes(choices)

    def _choices(self, actions: Tensor) -> Tensor:
        return actions if self._layout else actions.squeeze(-1)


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

    _is_joint = True

    def __init__(
        self,
        logits: Any,
        nvec: Sequence[int],
        mask: Mask = None,
        *,
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        self.nvec, check = as_sizes(nvec), validate_args is not False
        tuples = math.prod(self.nvec)
        logits = as_scores(logits, tuples)
        if needs_reading(mask, logits) and not isinstance(mask, LegalIndices):
            mask = MaskForm("tuples", self.nvec).read(mask, logits.shape[:-1], logits.device, check)
        self._setup(logits, mask, (tuples,), torch.Size([len(self.nvec)]), on_empty, check)

    def _action(self, choices: list[Tensor]) -> Tensor:
        return unravel(choices[0], self.nvec)

    def _choices(self, actions: Tensor) -> Tensor:
        return ravel(actions, self.nvec)


def _strides(sizes: Sizes, like: Tensor) -> Tensor:
    return constant(tuple([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]), like)


def ravel(tuples: Tensor, sizes: Sizes) -> Tensor:
    """The row-major index of each tuple."""
    strides = _strides(sizes, tuples)
    is_quicker = tuples.dtype == torch.long and is_plain(tuples)  # only a CPU multiplies matrices of integers
    return tuples @ strides if is_quicker else (tuples * strides).sum(-1)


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
    if p.batch_shape != q.batch_shape or not p._blocks[0].is_like(q._blocks[0]):
        p, q = (each._with_logits(each.logits.expand(*batch, -1), dense=True) for each in (p, q))  # laid out alike
    return _total(map(Softmax.kl, p._blocks, q._blocks))


for _family in (MaskedCategorical, MultiCategorical, JointCategorical):
    register_kl(_family, _family)(_kl)


def from_torch(theirs: Categorical) -> MaskedCategorical:
    if theirs._param is not vars(theirs).get("probs"):
        return MaskedCategorical(theirs.logits)
    possible = theirs.probs > 0  # its own logits would make every action possible
    return MaskedCategorical(torch.where(possible, theirs.probs, 1.0).log(), possible)


register_kl(MaskedCategorical, Categorical)(lambda p, q: _kl(p, from_torch(q)))
register_kl(Categorical, MaskedCategorical)(lambda p, q: _kl(from_torch(p), q))
