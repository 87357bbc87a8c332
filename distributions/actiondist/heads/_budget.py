"""The heads for choices whose costs must add up to within a limit."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._errors import InvalidInput, NoLegalAction, first_true
from actiondist._tensors import as_on_empty, as_scores, as_sizes, as_tensor, brief, can_check, constant
from actiondist._types import ActionLike, ArrayLike, Mask, OnEmpty, Shape, Sizes
from actiondist.distributions._budget import Budget, check_budget, check_scores, has_legal_action
from actiondist.heads._axis_transforms import AxisTransforms, Transforms, as_transforms, needs_axes
from actiondist.heads._categorical import MultiCategoricalHead
from actiondist.heads._head import Head, overrides
from actiondist.heads._spec import HeadSpec, KeyPath
from actiondist.masks._flags import join
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import check_whole_numbers, for_each_value, is_not_whole, read_totals
from actiondist.masks._parsed import LIMIT_KEYS, Limits, is_blank, select_flags

Total = int | tuple[int, int]

MAX_TOTAL = 10_000


class LimitedHead(Head):
    """Independent axes, conditioned on the total of their costs. A subset has an axis of two values for each item.

    A row is invalid if a limit or cost is not a whole number, or a limit is outside the head's. The exception is a
    row that its flags switch off: it is padding, whose numbers may be anything.
    """

    _derived = ("_form", "_costs", "_total", "_on_empty")

    def __init__(
        self, form: MaskForm, total: Total, costs: ArrayLike | None, transforms: AxisTransforms, on_empty: OnEmpty
    ) -> None:
        super().__init__()
        self.nvec = form.sizes
        self.param_size = sum(transforms.sizes)
        self.transforms = transforms
        self._form = form
        self._total = _as_total(total)
        self._on_empty = as_on_empty(on_empty)
        self._costs = _as_costs(costs, self.nvec)
        if self._is_infeasible(self._uniform_logits(torch.zeros((), device="cpu"))):
            raise ValueError(f"No action of the sizes {brief(self.nvec)} has costs that add up to {total}.")

    def _arguments(self) -> dict[str, object]:
        return {"transforms": self.transforms.as_given(), "on_empty": self._on_empty}

    @property
    def spec(self) -> HeadSpec:
        limit_shapes: dict[KeyPath, Shape] = {("low",): (1,), ("high",): (1,), ("costs",): (self.param_size,)}
        return dataclasses.replace(super().spec, limit_shapes=limit_shapes, on_empty=self._on_empty)

    def forward(self, params: Tensor, mask: Mask = None) -> Distribution:
        if self._on_empty == "uniform" or overrides(self, LimitedHead, "logits", "distribution"):
            return super().forward(params, mask)
        # The distribution finds infeasible rows and faulty scores at no cost, so `logits` need not look for them.
        return self.distribution(self._valid_logits(params, mask))

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores after the transforms, -inf where illegal, and then the costs and the two limits."""
        logits = self._valid_logits(params, mask)
        if self._on_empty == "raise":
            check_budget(logits, self.nvec, self._total[1])
            return logits
        is_infeasible = self._is_infeasible(logits).unsqueeze(-1)
        logits = torch.where(is_infeasible, self._uniform_logits(logits), logits)
        check_scores(logits, self.nvec)
        return logits

    def distribution(self, logits: Tensor) -> Budget:
        logits = as_scores(logits, 2 * len(self._costs) + 2)
        return Budget(logits.clone(), self.nvec, self._total[1], is_subset=self._form.bits is not None)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Limits:
        only_action = as_tensor(MultiCategoricalHead(self.nvec).force(None, action, where))
        is_forced = as_tensor(where, only_action.device).bool()
        limits = self._read(mask, only_action)
        zeros = torch.zeros(self.param_size, device=only_action.device).expand(*only_action.shape[:-1], -1)
        was_empty = self.is_empty(zeros, limits)

        flags = only_action
        if "legal" in limits:
            # Leaving an item out gets a flag too, except in a row that is switched off: that must stay all zeros.
            is_off = was_empty & is_blank(limits, was_empty)
            flags = flags & self._value_flags(limits) & ~is_off.unsqueeze(-1)
        forced = Limits(limits)
        forced["legal"] = flags.expand(*was_empty.shape, -1)

        if self._on_empty == "uniform":  # an empty row is as if it had no mask, and it may be padding
            forced = self._with_own_limits(forced, only_action, rows=is_forced & was_empty)
            is_forced = is_forced & ~was_empty

        if not can_check(flags) or not is_forced.any():
            return forced
        is_illegal = is_forced & self.is_empty(zeros, forced)
        if is_illegal.any():
            raise NoLegalAction(
                "The forced action is illegal in {row}. Force it only where the mask and the limits allow it.",
                rows=is_illegal,
            )
        return forced

    def read_mask(self, mask: Mask, params: Tensor) -> Limits | None:
        if mask is None:
            return None
        if not isinstance(mask, Mapping):
            mask = {"legal": mask}
        return read_totals(mask, self._form, params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_scores(params, self.param_size, "params")
        limits = self._read(mask, params)
        is_infeasible = self._is_infeasible(self._unchecked_logits(params, limits))
        if not _has_numbers(limits):
            return is_infeasible
        return is_infeasible & ~self._is_invalid(limits, is_infeasible)

    def padding_logits(self, like: Tensor) -> Tensor:
        if overrides(self, LimitedHead, "logits"):
            return super().padding_logits(like)
        return self._uniform_logits(like)

    def _read(self, mask: Mask, params: Tensor) -> Limits:
        limits = self.read_mask(mask, params)
        if limits is None:
            return Limits()
        return limits

    def _value_flags(self, limits: Limits) -> Tensor:
        return for_each_value(limits["legal"], self._form, if_left_out=1)

    def _with_own_limits(self, limits: Limits, flags: Tensor, rows: Tensor) -> Limits:
        """In these rows, replaces the mask by `flags` and the head's own costs and limits."""
        low, high = self._total
        costs = constant(self._costs, flags)
        if "costs" in limits and limits["costs"].shape[-1] != len(costs):  # one for each item
            costs = costs[1::2]
        own_numbers: dict[str, Tensor | int] = {"low": low, "high": high, "costs": costs}
        rows = rows.unsqueeze(-1)
        replaced = Limits(legal=select_flags(rows, flags, limits["legal"]))
        for key, own in own_numbers.items():
            if key in limits:
                replaced[key] = torch.where(rows, own, limits[key])
        return replaced

    # Final logits

    def _uniform_logits(self, like: Tensor) -> Tensor:
        scores = (0,) * len(self._costs)
        return constant(scores + self._costs + self._total, like, like.dtype).clone()

    def _valid_logits(self, params: Tensor, mask: Mask) -> Tensor:
        """Final logits under a mask that is valid in every row. Some rows may still be infeasible."""
        params = as_scores(params, self.param_size, "params")
        limits = self._read(mask, params)
        logits = self._unchecked_logits(params, limits)
        if _has_numbers(limits) and can_check(logits) and self._has_faulty_number(limits).any():
            self._check_limits(limits, self._is_invalid(limits, self._is_infeasible(logits)))
        return logits

    def _unchecked_logits(self, params: Tensor, limits: Limits) -> Tensor:
        scores = for_each_value(self.transforms(params), self._form, if_left_out=0.0)
        if "legal" in limits:
            flags = self._value_flags(limits).clone()  # the backward pass reads it, and the caller may edit theirs
            scores = torch.where(flags, scores, -math.inf)

        own_numbers = constant(self._costs + self._total, scores, scores.dtype)
        if not _has_numbers(limits):
            return torch.cat([scores, own_numbers.expand(*scores.shape[:-1], -1)], -1)
        costs, low, high = own_numbers.split([len(self._costs), 1, 1])
        if "costs" in limits:
            costs = for_each_value(limits["costs"].detach().to(scores), self._form, if_left_out=0.0)
        # Clamping changes no valid row. It keeps the others within the trellis, where they cannot raise.
        if "low" in limits:
            low = limits["low"].detach().to(scores).nan_to_num().clamp(*self._total)
        if "high" in limits:
            high = limits["high"].detach().to(scores).nan_to_num().clamp(*self._total)
        return join([scores, costs, low, high])

    # Infeasible and invalid rows

    def _is_infeasible(self, logits: Tensor) -> Tensor:
        return ~has_legal_action(logits, self.nvec, self._total[1])

    def _is_invalid(self, limits: Limits, is_infeasible: Tensor) -> Tensor:
        is_off = is_infeasible & is_blank(limits, is_infeasible)
        return self._has_faulty_number(limits) & ~is_off

    def _has_faulty_number(self, limits: Limits) -> Tensor:
        lowest, highest = self._total
        faults = [is_not_whole(limits[key]) for key in LIMIT_KEYS if key in limits]
        for key in ("low", "high"):
            if key in limits:
                limit = limits[key].squeeze(-1).float()  # a narrow integer could not hold the head's limits
                faults.append((limit < lowest) | (limit > highest))
        return torch.stack(faults).any(0)

    def _check_limits(self, limits: Limits, is_invalid: Tensor) -> None:
        if not is_invalid.any():
            return
        check_whole_numbers(limits, is_invalid)
        row = tuple(first_true(is_invalid))
        low, high = self._total
        if "low" in limits:
            low = int(limits["low"][row])
        if "high" in limits:
            high = int(limits["high"][row])
        raise InvalidInput(
            f"No legal action in {{row}}: its limits, {low} to {high}, are not within the head's, {self._total[0]} to "
            f"{self._total[1]}. Give the head the widest limits that can occur.",
            rows=is_invalid,
        )


def _has_numbers(limits: Limits) -> bool:
    """Whether the mask has limits or costs, and not just flags."""
    return any([key in limits for key in LIMIT_KEYS])


def _as_total(total: Total) -> tuple[int, int]:
    refusal = f"The limit must be a whole number, 0 or more, or a pair (low, high) of them, not {total!r}."
    pair = total if isinstance(total, Sequence) else (total, total)
    try:
        low, high = map(operator.index, pair)
    except (TypeError, ValueError):
        raise ValueError(refusal) from None
    if not 0 <= low <= high:
        raise ValueError(refusal)
    if high > MAX_TOTAL:
        raise ValueError(
            f"The limit may be at most {MAX_TOTAL:,}, not {high:,}, as time and memory grow with it. Use coarser "
            "units: divide the costs and the limit by the same number, and round the costs up."
        )
    return low, high


def _as_costs(costs: ArrayLike | None, nvec: Sizes) -> tuple[int, ...]:
    """The cost of each value of each axis, flat. By default a value costs itself."""
    if costs is None:
        return tuple([value for size in nvec for value in range(size)])
    given = np.asarray(costs)
    if given.shape != (sum(nvec),) or (given < 0).any() or (given % 1 != 0).any():
        raise ValueError(f"costs must be {sum(nvec)} whole numbers, 0 or more, one per slot, not {brief(costs)}.")
    return tuple(given.astype(int).tolist())


class BudgetHead(LimitedHead):
    """A value on each axis, such that their costs add up to `total`. Actions are `(..., len(nvec))`.

    Each legal action has a probability proportional to `exp` of the sum of its scores, so zeros are uniform over them
    and no axis is favoured. The mask is flags as for `MultiCategoricalHead`, or a dict with any of `legal` (those
    flags), `low` and `high` (one per row, within the head's) and `costs`.

    Args:
        nvec: The number of values on each axis. `param_size` is their sum.
        total: A number or `(low, high)`, at most 10,000.
        costs: A whole number, 0 or more, for each slot, flat like the scores. By default a value costs itself.
        transforms: Applied to every axis, or a dict from an axis's number to its own.
        on_empty: What a row in which no action fits does: `"raise"`, or become `"uniform"` as if it had no mask.
            A limit that is outside the head's, or is not a whole number, raises `InvalidInput` in both cases.

    Examples:
        >>> BudgetHead((3, 3), 2)(torch.zeros(6)).probs
        tensor([0.3333, 0.3333, 0.3333, 0.3333, 0.3333, 0.3333])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        total: Total,
        *,
        costs: ArrayLike | None = None,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
    ) -> None:
        sizes = as_sizes(nvec)
        axis_transforms = AxisTransforms(as_transforms(transforms), sizes)
        super().__init__(MaskForm("axes", sizes), total, costs, axis_transforms, on_empty)

    def _arguments(self) -> dict[str, object]:
        return {"nvec": self.nvec, "total": self._total, "costs": self._costs, **super()._arguments()}

    def extra_repr(self) -> str:
        return f"nvec={brief(self.nvec)}, total={self._total}"


class SubsetHead(LimitedHead):
    """`k` of `n` items, in no order. An action is `n` bits, and `probs` is the chance that each item is in it.

    Each legal subset has a probability proportional to `exp` of the sum of its items' scores. The mask is a flag per
    item, where 0 keeps it out, or a dict as for `BudgetHead`. There, `costs` has one per item, and the limit is then
    on their sum.

    Args:
        n: The number of items, which is also `param_size`.
        k: A number or `(low, high)`.
        transforms: Applied to the items' scores together.
        on_empty: As for `BudgetHead`.

    Examples:
        >>> SubsetHead(4, 2)(torch.tensor([1.0, 4.0, 2.0, 3.0]), mask=[1, 0, 1, 1]).mode
        tensor([0, 0, 1, 1])
    """

    def __init__(self, n: int, k: Total, *, transforms: Transforms = (), on_empty: OnEmpty = "raise") -> None:
        (n,) = as_sizes([n], "[n]")
        transforms = as_transforms(transforms)
        if needs_axes(transforms):
            raise ValueError("Items have no order for Ordinal to act on. For counts that have, use BudgetHead.")
        form = MaskForm("axes", sizes=(2,) * n, grid=(n,), bits="may_be_set", declared=(n,))
        super().__init__(form, k, None, AxisTransforms(transforms, (n,)), on_empty)

    def _arguments(self) -> dict[str, object]:
        return {"n": len(self.nvec), "k": self._total, **super()._arguments()}

    def extra_repr(self) -> str:
        return f"n={len(self.nvec)}, k={self._total}"
