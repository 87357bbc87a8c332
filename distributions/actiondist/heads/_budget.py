"""The heads for choices whose costs must add up to within a limit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._errors import NoLegalAction
from actiondist._tensors import as_on_empty, as_scores, as_size, as_sizes, as_tensor, brief, constant
from actiondist._types import ActionLike, ArrayLike, Mask, OnEmpty, ParsedMask, Shape
from actiondist._waits import can_read_now, has_fault, should_check, wait_once
from actiondist.distributions._budget import Budget, Limit, check_budget, has_legal_action
from actiondist.distributions._graph_distribution import check_scores
from actiondist.heads._axis_transforms import AxisTransforms, Transforms, as_transforms, needs_axes
from actiondist.heads._categorical import MultiCategoricalHead
from actiondist.heads._head import Head, overrides
from actiondist.heads._resources import Costs, Totals, as_resources
from actiondist.heads._spec import HeadSpec, KeyPath
from actiondist.masks._flags import join
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import for_each_value
from actiondist.masks._parsed import is_blank, select_flags
from actiondist.masks._totals import TotalsMask, read_resources

_Value = TypeVar("_Value")


class LimitedHead(Head):
    """Independent axes, conditioned on the total of their costs. A subset has an axis of two values for each item.

    A row is invalid if a limit or cost is not a whole number, or a limit is outside the head's. The exception is a
    row that its flags switch off: it is padding, whose numbers may be anything.
    """

    # Format 1 stored the last two.
    _derived = ("_form", "_resources", "_names", "_limit", "_own_numbers", "_on_empty", "_validate", "_costs", "_total")

    def __init__(
        self,
        form: MaskForm,
        total: Totals,
        costs: Costs,
        transforms: AxisTransforms,
        on_empty: OnEmpty,
        validate_args: bool | None,
    ) -> None:
        super().__init__()
        self.nvec = form.sizes
        self.param_size = sum(transforms.sizes)
        self.transforms = transforms
        self._form = form
        self._on_empty = as_on_empty(on_empty)
        self._validate = validate_args is not False
        self._resources = as_resources(total, costs, self.nvec)
        self._names = tuple(resource.name for resource in self._resources)
        self._limit: Limit = self._by_name([resource.high for resource in self._resources])
        self._own_numbers = tuple(number for resource in self._resources for number in resource.own_numbers())
        if self._is_infeasible(self._uniform_logits(torch.zeros((), device="cpu"))):
            raise ValueError(
                f"No action of the sizes {brief(self.nvec)} has costs that add up to {total}. If the costs come with "
                "the mask, give the head a lower limit of 0, and pass 'low' in the mask too."
            )

    def _arguments(self) -> dict[str, object]:
        return {"transforms": self.transforms.as_given(), "on_empty": self._on_empty, "validate_args": self._validate}

    @property
    def spec(self) -> HeadSpec:
        limit_shapes: dict[KeyPath, Shape] = {}
        for name in self._names:
            path = () if name is None else (name,)
            limit_shapes |= {(*path, "low"): (1,), (*path, "high"): (1,), (*path, "costs"): (self.param_size,)}
        return dataclasses.replace(super().spec, limit_shapes=limit_shapes, on_empty=self._on_empty)

    def forward(self, params: Tensor, mask: Mask = None) -> Distribution:
        if self._on_empty == "uniform" or overrides(self, LimitedHead, "logits", "distribution"):
            return super().forward(params, mask)
        # The distribution finds infeasible rows and faulty scores at no cost, so `logits` need not look for them.
        return wait_once(lambda: self.distribution(self._valid_logits(params, mask)), params, self._validate)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores after the transforms, -inf where illegal, and then each resource's costs and two limits."""
        logits = self._valid_logits(params, mask)
        if self._on_empty == "uniform":
            is_infeasible = self._is_infeasible(logits).unsqueeze(-1)
            logits = torch.where(is_infeasible, self._uniform_logits(logits), logits)
            if self._validate:
                check_scores(logits, self.nvec)
        elif self._validate:
            check_budget(logits, self.nvec, self._limit)
        return logits

    def distribution(self, logits: Tensor) -> Budget:
        logits = as_scores(logits, sum(self.nvec) + len(self._own_numbers))
        is_subset = self._form.bits is not None
        return Budget(logits.clone(), self.nvec, self._limit, is_subset, self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> ParsedMask:
        only_action = as_tensor(
            MultiCategoricalHead(self.nvec, validate_args=self._validate).force(None, action, where)
        )
        is_forced = as_tensor(where, only_action.device).bool()
        given = self._read(mask, only_action)
        zeros = torch.zeros(self.param_size, device=only_action.device).expand(*only_action.shape[:-1], -1)
        was_empty = self.is_empty(zeros, given.as_mask())

        flags = only_action
        if given.flags is not None:
            # Leaving an item out gets a flag too, except in a row that is switched off: that must stay all zeros.
            is_off = was_empty & is_blank(given.flags, was_empty)
            flags = flags & self._value_flags(given.flags) & ~is_off.unsqueeze(-1)
        flags = flags.expand(*was_empty.shape, -1)

        numbers = given.numbers
        if self._on_empty == "uniform":  # an empty row is as if it had no mask, and it may be padding
            is_unmasked = is_forced & was_empty
            flags = select_flags(is_unmasked.unsqueeze(-1), only_action, flags)
            numbers = {each.name: each.reset(numbers[each.name], is_unmasked) for each in self._resources}
            is_forced = is_forced & ~was_empty
        forced = TotalsMask(flags, numbers).as_mask()

        if not self._validate or not should_check(flags) or (can_read_now(flags) and not is_forced.any()):
            return forced
        is_illegal = is_forced & self.is_empty(zeros, forced)
        if has_fault(is_illegal):
            raise NoLegalAction(
                "The forced action is illegal in {row}. Force it only where the mask and the limits allow it.",
                rows=is_illegal,
            )
        return forced

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        if mask is None:
            return None
        return wait_once(
            lambda: read_resources(mask, self._names, self._form, params), params, self._validate
        ).as_mask()

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_scores(params, self.param_size, "params")
        given = self._read(mask, params)
        is_infeasible = self._is_infeasible(self._unchecked_logits(params, given))
        if not given.has_numbers():
            return is_infeasible
        return is_infeasible & ~self._is_invalid(given, is_infeasible)

    def padding_logits(self, like: Tensor) -> Tensor:
        if overrides(self, LimitedHead, "logits"):
            return super().padding_logits(like)
        return self._uniform_logits(like)

    def _read(self, mask: Mask, params: Tensor) -> TotalsMask:
        return TotalsMask.of(self.read_mask(mask, params), self._names)  # a subclass may take another form of mask

    def _value_flags(self, flags: Tensor) -> Tensor:
        return for_each_value(flags, self._form, if_left_out=1)

    def _by_name(self, values: list[_Value]) -> _Value | dict[Hashable, _Value]:
        """A value for each resource, in the form of the head's arguments."""
        if self._names == (None,):
            return values[0]
        return dict(zip(self._names, values, strict=True))

    def _totals(self) -> Totals:
        return self._by_name([(resource.low, resource.high) for resource in self._resources])

    # Final logits

    def _uniform_logits(self, like: Tensor) -> Tensor:
        scores = (0,) * sum(self.nvec)
        return constant(scores + self._own_numbers, like, like.dtype).clone()

    def _valid_logits(self, params: Tensor, mask: Mask) -> Tensor:
        """Final logits under a mask that is valid in every row. Some rows may still be infeasible."""
        params = as_scores(params, self.param_size, "params")
        given = self._read(mask, params)
        logits = self._unchecked_logits(params, given)
        if not (self._validate and given.has_numbers() and should_check(logits)):
            return logits
        if can_read_now(logits) and not self._has_faulty_number(given).any():
            return logits
        is_invalid = self._is_invalid(given, self._is_infeasible(logits))
        if has_fault(is_invalid):
            for resource in self._resources:
                resource.check(given.numbers[resource.name], is_invalid)
        return logits

    def _unchecked_logits(self, params: Tensor, given: TotalsMask) -> Tensor:
        scores = for_each_value(self.transforms(params), self._form, if_left_out=0.0)
        if given.flags is not None:
            flags = self._value_flags(given.flags).clone()  # the backward pass reads it, and the caller may edit theirs
            scores = torch.where(flags, scores, -math.inf)

        if not given.has_numbers():
            own_numbers = constant(self._own_numbers, scores, scores.dtype)
            return torch.cat([scores, own_numbers.expand(*scores.shape[:-1], -1)], -1)
        columns = [scores]
        for resource in self._resources:
            columns += resource.numbers(given.numbers[resource.name], self._form, scores)
        return join(columns)

    # Infeasible and invalid rows

    def _is_infeasible(self, logits: Tensor) -> Tensor:
        return ~has_legal_action(logits, self.nvec, self._limit)

    def _is_invalid(self, given: TotalsMask, is_infeasible: Tensor) -> Tensor:
        is_off = is_infeasible & is_blank(given.flags, is_infeasible)
        return self._has_faulty_number(given) & ~is_off

    def _has_faulty_number(self, given: TotalsMask) -> Tensor:
        faults = []
        for resource in self._resources:
            faults += resource.faults(given.numbers[resource.name])
        return torch.stack(faults).any(0)


class BudgetHead(LimitedHead):
    """A value on each axis, such that their costs add up to `total`. Actions are `(..., len(nvec))`.

    Each legal action has a probability proportional to `exp` of the sum of its scores, so zeros are uniform over them
    and no axis is favoured. The mask is flags as for `MultiCategoricalHead`, or a dict with any of `legal` (those
    flags), `low` and `high` (one per row, within the head's) and `costs`. For several resources those three go under
    each one's name: `{"legal": flags, "weight": {"costs": ..., "high": ...}, "volume": {...}}`.

    Args:
        nvec: The number of values on each axis. `param_size` is their sum.
        total: A number or `(low, high)`, at most 10,000. For several resources, a dict from a name to that of each.
        costs: A whole number, 0 or more, for each slot, flat like the scores. By default a value costs itself.
            For several resources, a dict by name.
        transforms: Applied to every axis, or a dict from an axis's number to its own.
        on_empty: What a row in which no action fits does: `"raise"`, or become `"uniform"` as if it had no mask.
            A limit that is outside the head's, or is not a whole number, raises `InvalidInput` in both cases.
        validate_args: False skips the checks on values. A row in which no action fits then gives an illegal one.

    Examples:
        >>> BudgetHead((3, 3), 2)(torch.zeros(6)).probs
        tensor([0.3333, 0.3333, 0.3333, 0.3333, 0.3333, 0.3333])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        total: Totals,
        *,
        costs: Costs = None,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        sizes = as_sizes(nvec)
        axis_transforms = AxisTransforms(as_transforms(transforms), sizes)
        super().__init__(MaskForm("axes", sizes), total, costs, axis_transforms, on_empty, validate_args)

    def _arguments(self) -> dict[str, object]:
        costs = self._by_name([resource.costs for resource in self._resources])
        return {"nvec": self.nvec, "total": self._totals(), "costs": costs, **super()._arguments()}

    def extra_repr(self) -> str:
        return f"nvec={brief(self.nvec)}, total={self._totals()}"


class SubsetHead(LimitedHead):
    """`k` of `n` items, in no order. An action is `n` bits, and `probs` is the chance that each item is in it.

    Each legal subset has a probability proportional to `exp` of the sum of its items' scores. The mask is a flag per
    item, where 0 keeps it out, or a dict as for `BudgetHead`. There, `costs` has one per item, and the limit is then
    on their sum.

    Args:
        n: The number of items, which is also `param_size`.
        k: A number or `(low, high)`. For several resources, such as weight and volume, a dict from a name to that.
        transforms: Applied to the items' scores together.
        on_empty: As for `BudgetHead`.
        validate_args: As for `BudgetHead`.

    Examples:
        >>> SubsetHead(4, 2)(torch.tensor([1.0, 4.0, 2.0, 3.0]), mask=[1, 0, 1, 1]).mode
        tensor([0, 0, 1, 1])
    """

    def __init__(
        self,
        n: int,
        k: Totals,
        *,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        n = as_size(n, "n")
        transforms = as_transforms(transforms)
        if needs_axes(transforms):
            raise ValueError(
                "The items of a subset have no order for Ordinal to act on. For ordered counts, use BudgetHead."
            )
        form = MaskForm("axes", sizes=(2,) * n, grid=(n,), bits="may_be_set", declared=(n,))
        super().__init__(form, k, None, AxisTransforms(transforms, (n,)), on_empty, validate_args)

    def _arguments(self) -> dict[str, object]:
        return {"n": len(self.nvec), "k": self._totals(), **super()._arguments()}

    def extra_repr(self) -> str:
        return f"n={len(self.nvec)}, k={self._totals()}"
