"""The heads for choices whose costs must add up to within a limit."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actiondist._checks import NoLegalAction, check_logits, first_true, name_row
from actiondist._tensors import (
    Action,
    Mask,
    OnEmpty,
    Sizes,
    as_on_empty,
    as_scores,
    as_sizes,
    brief,
    can_check,
    constant,
)
from actiondist.distributions._budget import Budget, by_axis, nothing_fits
from actiondist.heads._axis_transforms import AxisTransforms, Transforms, as_transforms, needs_axes
from actiondist.heads._categorical import MultiCategoricalHead
from actiondist.heads._head import Head
from actiondist.masks._flags import join, shape_of
from actiondist.masks._forms import MaskForm
from actiondist.masks._limits import Total, read_totals

MAX_TOTAL = 10_000


class LimitedHead(Head):
    """Independent axes, conditioned on the total of their costs."""

    _form: MaskForm
    _costs: tuple[int, ...]
    _total: tuple[int, int]
    _on_empty: OnEmpty

    def __init__(self, form: MaskForm, total: Total, costs: Any, transforms: AxisTransforms, on_empty: OnEmpty) -> None:
        super().__init__()
        self.nvec, self.param_size, self.transforms = form.sizes, sum(transforms.sizes), transforms
        self._form, self._total, self._on_empty = form, _as_total(total), as_on_empty(on_empty)
        given = np.asarray([value for n in self.nvec for value in range(n)] if costs is None else costs)
        if given.shape != (sum(self.nvec),) or (given < 0).any() or (given % 1 != 0).any():
            raise ValueError(
                f"costs must be {sum(self.nvec)} whole numbers, 0 or more, one per slot, not {brief(costs)}."
            )
        self._costs = tuple(given.astype(int).tolist())
        if self._cannot_fit(self._uniform(torch.zeros((), device="cpu"))):
            raise ValueError(f"No action of the sizes {brief(self.nvec)} has costs that add up to {total}.")

    def _arguments(self) -> dict[str, Any]:
        return {"transforms": self.transforms.as_given(), "on_empty": self._on_empty}

    def forward(self, params: Tensor, mask: Mask = None) -> Any:
        has_limits = isinstance(mask, Mapping) and any(key != "legal" for key in mask)
        if has_limits or self._overrides(LimitedHead, "logits", "distribution"):
            return super().forward(params, mask)
        # The same, but it sees whether anything fits only once, as it builds the distribution.
        policy = self._budget(self._unchecked(params, mask), check=False)
        is_sound = policy._is_sound() if can_check(policy.logits) else self._on_empty == "raise"
        return policy if is_sound else super().forward(params, mask)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores after the transforms, -inf where illegal, and then the costs and the two limits."""
        logits = self._unchecked(params, mask)
        if self._on_empty == "uniform":
            logits = torch.where(self._cannot_fit(logits).unsqueeze(-1), self._uniform(logits), logits)
        if not can_check(logits):
            return logits
        if not logits.detach().amax(-1).lt(math.inf).all():
            check_logits(logits[..., : len(self._costs)], self.nvec)
        if self._on_empty == "raise" and (empty := self._cannot_fit(logits)).any():
            row = first_true(empty)
            low, high = logits[tuple(row)][-2:].tolist()
            if low < self._total[0] or high > self._total[1]:
                raise NoLegalAction(
                    f"No legal action in {name_row(row)}: its limits, {low:.0f} to {high:.0f}, are not within the "
                    f"head's, {self._total[0]} to {self._total[1]}. Give the head the widest limits that can occur."
                )
            raise nothing_fits(row, low, high)
        return logits

    def distribution(self, logits: Tensor) -> Budget:
        return self._budget(as_scores(logits, 2 * len(self._costs) + 2), check=True)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        only = MultiCategoricalHead(self.nvec).force(None, action, where)
        where = torch.as_tensor(where, device=only.device).bool()
        mask = self.read_mask({} if mask is None else mask, only)
        forced = {**mask, "legal": self._slot_flags(mask["legal"]) & only if "legal" in mask else only}
        if can_check(only) and where.any():
            zeros = torch.zeros(self.param_size, device=only.device).expand(*only.shape[:-1], -1)
            clash = where & self.is_empty(zeros, forced)
            if (clash := clash & ~self.is_empty(zeros, mask) if self._on_empty == "uniform" else clash).any():
                raise NoLegalAction(
                    f"The forced action is illegal in {name_row(first_true(clash))}. Force it only where the mask "
                    "and the limits allow it."
                )
        return forced

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None:
            return None
        mask = mask if isinstance(mask, Mapping) else {"legal": mask}
        read = read_totals(mask, self._form, params)
        if self._form.bits and "legal" in read and shape_of(mask["legal"])[-1:] in (self._form.grid, ()):
            read["legal"] = read["legal"][..., 1::2]  # still a flag per item, so that zeros stay zeros
        return read

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self._cannot_fit(self._unchecked(params, mask))

    def padding_logits(self, like: Tensor) -> Tensor:
        return super().padding_logits(like) if self._overrides(LimitedHead, "logits") else self._uniform(like)

    def _slot_flags(self, legal: Tensor) -> Tensor:
        return self._form.read(legal, legal.shape[:-1])

    def _uniform(self, like: Tensor) -> Tensor:
        return constant((0,) * len(self._costs) + self._costs + self._total, like, like.dtype).clone()

    def _budget(self, logits: Tensor, check: bool) -> Budget:
        return Budget(logits, self.nvec, self._total[1], self._form.bits is not None, check)

    def _unchecked(self, params: Tensor, mask: Mask) -> Tensor:
        params = as_scores(params, self.param_size, "params")
        mask, scores = self.read_mask(mask, params) or {}, self.transforms(params)
        if self._form.bits:  # an item that is left out scores 0
            scores = torch.stack([torch.zeros_like(scores), scores], -1).flatten(-2)
        if "legal" in mask:
            scores = torch.where(self._slot_flags(mask["legal"]).clone(), scores, -math.inf)
        if all(key == "legal" for key in mask):
            rest = constant(self._costs + self._total, scores, scores.dtype)
            return torch.cat([scores, rest.expand(*scores.shape[:-1], -1)], -1)
        own = {"costs": self._costs, "low": self._total[:1], "high": self._total[1:]}
        return join(
            [scores, *[mask[k].to(scores) if k in mask else constant(own[k], scores, scores.dtype) for k in own]]
        )

    def _cannot_fit(self, logits: Tensor) -> Tensor:
        scores, costs, low, high = logits.detach().split([len(self._costs), len(self._costs), 1, 1], -1)
        low, high, legal = low.squeeze(-1), high.squeeze(-1), scores != -math.inf
        outside: Tensor = (low < self._total[0]) | (high > self._total[1])
        if can_check(logits):  # the cheapest and the dearest action usually settle it
            least = -by_axis(torch.where(legal, -costs, -math.inf), self.nvec).amax(-1)
            most = by_axis(torch.where(legal, costs, -math.inf), self.nvec).amax(-1)
            fails: Tensor = outside | (low > high) | (least.sum(-1) > high) | (most.sum(-1) < low)
            if (fails | (least.sum(-1) >= low) | (most - least <= (high - low + 1).unsqueeze(-1)).all(-1)).all():
                return fails
            ranks = constant(tuple([value for n in self.nvec for value in range(n)]), costs, costs.dtype)
            if (costs == ranks).all() and (fails | (legal.sum(-1) == (most - least + 1).sum(-1))).all():  # no gaps
                return fails
        plain = torch.cat([torch.where(legal, 0.0, scores), logits.detach()[..., len(self._costs) :]], -1)
        return outside | ~self._budget(plain, check=False)._is_possible()


def _as_total(total: Total) -> tuple[int, int]:
    try:
        low, high = map(operator.index, total if isinstance(total, Sequence) else (total, total))
    except (TypeError, ValueError):
        low, high = 0, -1
    if not 0 <= low <= high:
        raise ValueError(f"The limit must be a whole number, 0 or more, or a pair (low, high) of them, not {total!r}.")
    if high > MAX_TOTAL:
        raise ValueError(
            f"The limit may be at most {MAX_TOTAL:,}, not {high:,}, as time and memory grow with it. Use coarser "
            "units: divide the costs and the limit by the same number, and round the costs up."
        )
    return low, high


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

    Examples:
        >>> BudgetHead((3, 3), 2)(torch.zeros(6)).probs
        tensor([0.3333, 0.3333, 0.3333, 0.3333, 0.3333, 0.3333])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        total: Total,
        *,
        costs: Any = None,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
    ) -> None:
        sizes: Sizes = as_sizes(nvec)
        super().__init__(
            MaskForm("axes", sizes), total, costs, AxisTransforms(as_transforms(transforms), sizes), on_empty
        )

    def _arguments(self) -> dict[str, Any]:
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
        items, transforms = as_sizes([n], "[n]"), as_transforms(transforms)
        if needs_axes(transforms):
            raise ValueError("Items have no order for Ordinal to act on. For counts that have, use BudgetHead.")
        form = MaskForm("axes", (2,) * items[0], items, "may_be_set", items)
        super().__init__(form, k, None, AxisTransforms(transforms, items), on_empty)

    def _arguments(self) -> dict[str, Any]:
        return {"n": len(self.nvec), "k": self._total, **super()._arguments()}

    def extra_repr(self) -> str:
        return f"n={len(self.nvec)}, k={self._total}"
