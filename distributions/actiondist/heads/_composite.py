"""The head for nested actions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from actiondist._errors import InvalidInput, in_part
from actiondist._nested import by_part
from actiondist._tensors import as_scores, as_tensor
from actiondist._types import ActionLike, ArrayLike, Mask, ParsedMask
from actiondist._waits import can_read_now, wait_once
from actiondist.distributions._actions import batch_shown_by
from actiondist.distributions._composite import Composite
from actiondist.distributions._conditions import in_both
from actiondist.heads._adopted import as_part, is_head
from actiondist.heads._head import Head, assignable_property, overrides, spec_of
from actiondist.heads._padding import checked_logits, live_logits
from actiondist.heads._parts import HeadLike, OnlyIf, check_keys, read_conditions, when_parts_are_empty, zero_scores
from actiondist.heads._spec import HeadSpec, KeyPath
from actiondist.masks._flags import as_flags, join
from actiondist.masks._parsed import blank_out, flags_in

_Value = TypeVar("_Value")


class CompositeHead(Head):
    """A dict or tuple of heads, for nested and hybrid actions. Actions and masks nest as the heads do.

    A mask may leave parts out. The parts take consecutive slices of the network's output, in the order given. A part
    that does not apply adds nothing to the log-probability, entropy, KL or gradient.

    Args:
        heads: A dict or tuple of heads, or of further dicts and tuples.
        only_if: `{part: (earlier_part, values)}` makes `part` apply only when `earlier_part`, a single
            discrete choice, takes one of `values`.
        optional: The parts that are switched off in any row where their whole mask is zero.
        validate_args: False skips the checks on values, in the parts too.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> head = CompositeHead(
        ...     {"kind": CategoricalHead(2), "target": CategoricalHead(4)}, only_if={"target": ("kind", [1])}
        ... )
        >>> policy = head(torch.zeros(6), {"target": [1, 1, 0, 0]})
        >>> policy.log_prob({"kind": [0, 1], "target": [0, 0]}).exp()
        tensor([0.5000, 0.2500])
    """

    _derived = ("_keys", "_is_tuple", "_optional", "_conditions", "_specs", "_widths", "_validate")

    def __init__(
        self,
        heads: Mapping[Any, HeadLike] | Sequence[HeadLike],
        *,
        only_if: OnlyIf | None = None,
        optional: Collection[Any] = (),
        validate_args: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(heads, (Mapping, tuple, list)) or not heads:
            raise TypeError(f"Expected a head, or a non-empty dict or tuple of heads, not {heads!r}.")
        self._validate = validate_args is not False
        self._is_tuple = not isinstance(heads, Mapping)
        given: dict[Hashable, HeadLike] = dict(heads if isinstance(heads, Mapping) else enumerate(heads))
        self._keys = tuple(given)
        # Not a ModuleDict, which refuses keys such as "type".
        self.heads = nn.ModuleList([as_part_or_composite(head) for head in given.values()])
        parts = self._parts()

        self._conditions = read_conditions(only_if, parts)
        self._optional = (optional,) if isinstance(optional, str) else tuple(optional)
        check_keys(self._optional, self._keys)
        self._specs = {key: spec_of(head) for key, head in parts.items()}
        self._widths = [spec.logit_size for spec in self._specs.values()]
        self.param_size = sum([head.param_size for head in parts.values()])

    def _arguments(self) -> dict[str, Any]:
        only_if = {key: tuple(condition) for key, condition in self._conditions.items()}
        return {
            "heads": self._nest(self._parts()),
            "only_if": only_if,
            "optional": self._optional,
            "validate_args": self._validate,
        }

    def extra_repr(self) -> str:
        return f"parts={list(self._keys)}"

    @assignable_property
    def spec(self) -> HeadSpec:
        return dataclasses.replace(super().spec, on_empty=when_parts_are_empty(self._specs.values()))

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The parts' final logits side by side. Those of a part that is switched off are all -inf."""
        return wait_once(lambda: self._logits(params, mask), params, self._validate)

    def distribution(self, logits: Tensor) -> Composite:
        return wait_once(lambda: self._distribution(logits), logits, self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        """Like `Head.force`. The action may leave parts out, and those that do not apply may hold anything."""
        masks = by_part(mask, self._keys, "mask")
        where = as_flags(where, name="condition")
        forced = by_part(action, self._keys, "forced action")
        if where.dim() == 0:  # the actions then show the batch, without which a mask's shape may be ambiguous
            where = where.expand(batch_shown_by(forced, {key: spec.example for key, spec in self._specs.items()}))
        forced_rows: dict[Hashable, Tensor] = {}
        for key in self._keys:
            if key not in forced:
                continue
            rows = where
            condition = self._conditions.get(key)
            if condition is not None and condition.parent in forced:
                choice = as_tensor(forced[condition.parent], where.device)
                rows = condition.holds(choice, forced_rows[condition.parent])
            masks[key], forced_rows[key] = in_part(key, self._force_part, key, masks.get(key), forced[key], rows)
        return self._nest(masks)

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        if mask is None:
            return None
        heads = self._parts()
        scores = self._split(params)
        masks = by_part(mask, self._keys, "mask")
        return self._nest({key: in_part(key, heads[key].read_mask, masks[key], scores[key]) for key in masks})

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which a part can apply, has nothing legal, and does not become uniform.

        If all parts become uniform, they are the rows in which all do.
        """
        masks = by_part(mask, self._keys, "mask")
        parents = [condition.parent for condition in self._conditions.values()]
        parent_logits: dict[Hashable, Tensor] = {}
        infeasible: list[Tensor] = []
        made_uniform: list[Tensor] = []
        # A parent's head is run to see what it allows. Faulty scores are for `logits` to report, if the row counts.
        params = as_scores(params, self.param_size, "params").nan_to_num(0.0, 0.0, -math.inf)
        for key, scores in self._split(params).items():
            rows = in_part(key, self._sort_rows, key, scores, masks.get(key), parent_logits)
            is_empty = rows.is_empty & ~rows.is_skipped
            live = ~rows.is_skipped
            if self._specs[key].on_empty == "uniform":
                made_uniform.append(is_empty.unsqueeze(-1))
            else:
                infeasible.append(is_empty.unsqueeze(-1))
                live = live & ~is_empty
            if key in parents:
                parent_logits[key] = in_part(key, self._logits_of_part, key, rows, live, parent_logits)
        if infeasible:
            return join([*infeasible, *[torch.zeros_like(rows) for rows in made_uniform]]).any(-1)
        return join(made_uniform).all(-1)

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which some part has flags, and each such part is idle."""
        heads = self._parts()
        scores = self._split(params)
        masks = by_part(self.read_mask(mask, params), self._keys, "mask")
        is_idle: Tensor | None = None
        for key, part_mask in masks.items():
            if flags_in(part_mask):
                is_idle = in_both(in_part(key, heads[key].is_idle, scores[key], part_mask), is_idle)
        if is_idle is None:
            return torch.zeros_like(params[..., 0], dtype=torch.bool)
        return is_idle

    def padding_logits(self, like: Tensor) -> Tensor:
        if overrides(self, CompositeHead, "logits"):
            return super().padding_logits(like)
        return torch.cat([head.padding_logits(like) for head in self._parts().values()])

    def declare_mask(self, example: Mask) -> None:
        heads = self._parts()
        for key, part in by_part(example, self._keys, "mask").items():
            in_part(key, heads[key].declare_mask, part)

    def _logits(self, params: Tensor, mask: Mask) -> Tensor:
        heads = self._parts()
        masks = by_part(mask, self._keys, "mask")
        logits: dict[Hashable, Tensor] = {}
        for key, scores in self._split(params).items():
            if key in self._optional or key in self._conditions:
                rows = in_part(key, self._sort_rows, key, scores, masks.get(key), logits)
                logits[key] = in_part(key, self._logits_of_part, key, rows, ~rows.is_skipped, logits)
            else:
                logits[key] = in_part(key, checked_logits, heads[key], scores, masks.get(key))
        return join(list(logits.values()))

    def _distribution(self, logits: Tensor) -> Composite:
        logits = as_scores(logits, sum(self._widths))
        parts: dict[Hashable, Distribution] = {}
        switches: dict[Hashable, Tensor] = {}
        for key, part_logits in zip(self._keys, torch.split(logits, self._widths, -1), strict=True):
            parts[key], is_on = self._distribution_of_part(key, part_logits)
            if is_on is not None:
                switches[key] = is_on
        return Composite(logits, parts, self._is_tuple, switches, self._conditions, self._validate)

    def _parts(self) -> dict[Hashable, Head]:
        heads: list[Any] = list(self.heads)  # a ModuleList forgets its items' type
        return dict(zip(self._keys, heads, strict=True))

    def _ranges_of_parts(self) -> list[range | None]:
        return [values for spec in self._specs.values() for values in spec.ranges]

    def _limits_of_parts(self) -> list[KeyPath]:
        return [(key, *path) for key, spec in self._specs.items() for path in spec.limit_shapes]

    def _nest(self, values: Mapping[Hashable, _Value]) -> dict[Hashable, _Value | None] | tuple[_Value | None, ...]:
        if self._is_tuple:
            return tuple([values.get(key) for key in self._keys])
        return dict(values)

    def _split(self, params: Tensor) -> dict[Hashable, Tensor]:
        widths = [head.param_size for head in self._parts().values()]
        params = as_scores(params, sum(widths), "params")
        return dict(zip(self._keys, torch.split(params, widths, -1), strict=True))

    # Parts that do not always apply

    def _sort_rows(self, key: Hashable, params: Tensor, mask: Mask, earlier: dict[Hashable, Tensor]) -> _PartRows:
        """Finds the rows that a part must not be run on. `earlier` has the final logits of its ancestors."""
        head = self._parts()[key]
        is_empty = head.is_empty(params, mask)
        is_skipped = torch.zeros_like(is_empty)
        if key in self._conditions and (not can_read_now(is_empty) or is_empty.any()):
            is_skipped = is_empty & ~self._can_apply(key, earlier)

        params = params.expand(*is_skipped.shape, -1)  # the masks may have a larger batch
        mask = head.read_mask(mask, params)
        is_off = None
        if key in self._optional:
            is_off = head.is_idle(params, mask)
            is_skipped = is_skipped | is_off
        return _PartRows(params, mask, is_empty, is_off, is_skipped)

    def _logits_of_part(self, key: Hashable, rows: _PartRows, live: Tensor, earlier: dict[Hashable, Tensor]) -> Tensor:
        """A part's final logits, which are padding outside the `live` rows and -inf where it is switched off."""
        try:
            logits = live_logits(self._parts()[key], rows.params, rows.mask, live)
        except InvalidInput as error:
            # A mask may hold anything in a row in which its part cannot apply.
            if key not in self._conditions or error.rows is None:
                raise
            is_excused = live & error.rows & ~self._can_apply(key, earlier)
            if is_excused.shape != live.shape or not is_excused.any():
                raise
            return self._logits_of_part(key, rows, live & ~is_excused, earlier)
        if rows.is_off is None:
            return logits
        return torch.where(rows.is_off.unsqueeze(-1), -math.inf, logits)

    def _distribution_of_part(self, key: Hashable, logits: Tensor) -> tuple[Distribution, Tensor | None]:
        """A part's distribution and, if it is optional, the rows in which it is on."""
        head = self._parts()[key]
        is_on = None
        if key in self._optional:
            is_on = ~logits.isneginf().all(-1)
            logits = torch.where(is_on.unsqueeze(-1), logits, head.padding_logits(logits))
        return in_part(key, head.distribution, logits), is_on

    def _can_apply(self, key: Hashable, earlier: dict[Hashable, Tensor]) -> Tensor:
        """The rows in which some legal choices of its ancestors make a conditional part apply."""
        condition = self._conditions[key]
        parent, parent_is_on = self._distribution_of_part(condition.parent, earlier[condition.parent].detach())
        rows = in_both(condition.can_hold(parent), parent_is_on)
        if condition.parent in self._conditions:
            rows = rows & self._can_apply(condition.parent, earlier)
        return rows

    def _force_part(self, key: Hashable, mask: Mask, action: ActionLike, rows: Tensor) -> tuple[Mask, Tensor]:
        """A part's forced mask, and those of `rows` in which it was forced."""
        head = self._parts()[key]
        if mask is None or (key not in self._optional and key not in self._conditions):
            return head.force(mask, action, rows), rows

        is_empty = head.is_empty(zero_scores(head, rows.shape, rows.device), mask)
        if self._specs[key].on_empty != "uniform":
            rows = rows & ~is_empty  # an empty mask stays so, and `logits` reports it if the part can apply
        if key not in self._optional:
            return head.force(mask, action, rows), rows

        is_off = head.is_idle(zero_scores(head, is_empty.shape, rows.device), mask)
        rows = rows & ~is_off
        return force_and_keep_idle(head, mask, action, rows, is_off), rows


@dataclasses.dataclass(frozen=True)
class _PartRows:
    """A part's input, and a flag per row for each reason to have no action.

    Attributes:
        params: Its slice of the network's output.
        mask: Its parsed mask.
        is_empty: Nothing is legal.
        is_off: Its mask switches it off. None unless the part is optional.
        is_skipped: It is off, or it is empty where its condition cannot hold.
    """

    params: Tensor
    mask: ParsedMask
    is_empty: Tensor
    is_off: Tensor | None
    is_skipped: Tensor


def as_part_or_composite(head: Any) -> Head:
    """A dict or tuple of heads stands for a `CompositeHead` of them."""
    if is_head(head):
        return as_part(head)
    return CompositeHead(head)


def force_and_keep_idle(head: Head, mask: Mask, action: ActionLike, rows: Tensor, is_idle: Tensor) -> ParsedMask:
    """`head.force`, for a head that is switched off by a mask of zeros.

    Forcing adds flags for whatever had none, and those would switch the head on in the idle rows.
    """
    forced = head.force(mask, action, rows)
    batch = head.is_empty(zero_scores(head, rows.shape, rows.device), forced).shape  # an action may enlarge it
    parsed = head.read_mask(forced, zero_scores(head, batch, rows.device))
    return blank_out(parsed, is_idle.expand(batch))
