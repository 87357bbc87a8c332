"""The head for nested actions."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actiondist._checks import in_part
from actiondist._tensors import Action, Mask, as_scores, as_tensor, can_check
from actiondist.distributions._composite import Composite, Condition, by_part
from actiondist.heads._adopted import as_part, is_head
from actiondist.heads._head import Head, is_blank, zero_params
from actiondist.heads._padding import live_logits
from actiondist.masks._flags import as_flags, join


class CompositeHead(Head):
    """A dict or tuple of heads. Actions and masks nest the same way, and a mask may leave parts out.

    The parts take consecutive slices of the network's output, in the order given. A part that does not
    apply adds nothing to the log-probability, entropy, KL or gradient.

    Args:
        heads: A dict or tuple of heads, or of further dicts and tuples.
        only_if: `{part: (earlier_part, values)}` makes `part` apply only when `earlier_part`, a single
            discrete choice, takes one of `values`.
        optional: The parts that are switched off in any row where their whole mask is zero.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> head = CompositeHead(
        ...     {"kind": CategoricalHead(2), "target": CategoricalHead(4)}, only_if={"target": ("kind", [1])}
        ... )
        >>> policy = head(torch.zeros(6), {"target": [1, 1, 0, 0]})
        >>> policy.log_prob({"kind": [0, 1], "target": [0, 0]}).exp()
        tensor([0.5000, 0.2500])
    """

    _keys: tuple[Hashable, ...]
    _is_tuple: bool
    _optional: tuple[Hashable, ...]
    _conditions: dict[Hashable, Condition]
    _widths: list[int]  # of each part's final logits

    def __init__(
        self,
        heads: Mapping[Any, Any] | Sequence[Any],
        *,
        only_if: Mapping[Any, tuple[Any, Any]] | None = None,
        optional: Collection[Any] = (),
    ) -> None:
        super().__init__()
        if not isinstance(heads, (Mapping, tuple, list)) or not heads:
            raise TypeError(f"Expected a head, or a non-empty dict or tuple of heads, not {heads!r}.")
        self._is_tuple = not isinstance(heads, Mapping)
        given = dict(heads if isinstance(heads, Mapping) else enumerate(heads))
        self._keys = tuple(given)
        # Not a ModuleDict, which refuses keys such as "type".
        self.heads = nn.ModuleList(as_part(h) if is_head(h) else CompositeHead(h) for h in given.values())
        parts, only_if = self._parts(), only_if or {}
        self._optional = (optional,) if isinstance(optional, str) else tuple(optional)
        for key in (*only_if, *self._optional):
            if key not in parts:
                raise ValueError(f"{key!r} is not one of the parts {list(parts)}.")
        self._conditions = {key: condition_on(parts, key, *only_if[key]) for key in parts if key in only_if}
        self.param_size = sum(head.param_size for head in parts.values())
        self._widths = [len(head.padding_logits(zero_params(head))) for head in parts.values()]

    def _arguments(self) -> dict[str, Any]:
        only_if = {key: tuple(condition) for key, condition in self._conditions.items()}
        return {"heads": self._nest(self._parts()), "only_if": only_if, "optional": self._optional}

    def extra_repr(self) -> str:
        return f"parts={list(self._keys)}"

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The parts' final logits side by side. Those of a part that is switched off are all -inf."""
        return join(list(self._logits_and_gaps(params, mask, strict=True)[0].values()))

    def distribution(self, logits: Tensor) -> Composite:
        logits = as_scores(logits, sum(self._widths))
        parts, switches = {}, {}
        for key, piece in zip(self._keys, torch.split(logits, self._widths, -1), strict=True):
            parts[key], on = self._part_and_switch(key, piece)
            if on is not None:
                switches[key] = on
        return Composite(logits, parts, self._is_tuple, switches, self._conditions)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        """As for any head. The action may leave parts out, and those that do not apply may hold anything."""
        heads, masks = self._parts(), by_part(mask, self._keys, "mask")
        where, forced = as_flags(where, name="condition"), by_part(action, self._keys, "forced action")
        applies: dict[Hashable, Tensor] = {}
        for key in [key for key in heads if key in forced]:
            head, rows, condition = heads[key], where, self._conditions.get(key)
            if condition is not None and condition.parent in forced:
                rows = applies[condition.parent] & condition.holds(as_tensor(forced[condition.parent], where.device))
            if key in masks and (key in self._optional or condition is not None):
                params = zero_params(head).to(where.device).expand(*where.shape, -1)
                # An empty mask stays so. If the part can apply, `logits` reports it.
                rows = rows & ~in_part(key, head.is_empty, params, masks[key])
            applies[key] = rows
            masks[key] = in_part(key, head.force, masks.get(key), forced[key], rows)
        return self._nest(masks)

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None:
            return None
        heads, pieces, masks = self._parts(), self._split(params), by_part(mask, self._keys, "mask")
        return self._nest({key: in_part(key, heads[key].read_mask, part, pieces[key]) for key, part in masks.items()})

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        gaps = self._logits_and_gaps(params, mask, strict=False)[1]
        return join([gap.unsqueeze(-1) for gap in gaps]).any(-1)

    def padding_logits(self, like: Tensor) -> Tensor:
        if self._overrides(CompositeHead, "logits"):
            return super().padding_logits(like)
        return torch.cat([head.padding_logits(like) for head in self._parts().values()])

    def _parts(self) -> dict[Hashable, Any]:
        return dict(zip(self._keys, self.heads, strict=True))

    def _nest(self, values: dict[Hashable, Any]) -> Any:
        return tuple([values.get(key) for key in self._keys]) if self._is_tuple else values

    def _split(self, params: Tensor) -> dict[Hashable, Tensor]:
        widths = [head.param_size for head in self._parts().values()]
        return dict(zip(self._keys, torch.split(as_scores(params, sum(widths), "params"), widths, -1), strict=True))

    def _part_and_switch(self, key: Hashable, logits: Tensor) -> tuple[Any, Tensor | None]:
        head, on = self._parts()[key], None
        if key in self._optional:
            on = ~logits.isneginf().all(-1)
            logits = torch.where(on.unsqueeze(-1), logits, head.padding_logits(logits))
        return in_part(key, head.distribution, logits), on

    def _logits_and_gaps(self, params: Tensor, mask: Mask, strict: bool) -> tuple[dict[Hashable, Tensor], list[Tensor]]:
        """Each part's final logits, and the rows in which it can apply but has nothing legal.

        If `strict`, the part gets those rows, to raise as it would alone.
        """
        heads, masks = self._parts(), by_part(mask, self._keys, "mask")
        logits: dict[Hashable, Tensor] = {}
        gaps = []
        for key, piece in self._split(params).items():
            head, own = heads[key], masks.get(key)
            if strict and key not in self._optional and key not in self._conditions:
                logits[key] = in_part(key, head.logits, piece, own)
                continue
            empty = in_part(key, head.is_empty, piece, own)
            piece = piece.expand(*empty.shape, -1)
            own = head.read_mask(own, piece)
            off = is_blank(own if key in self._optional else None, empty)
            off = off if isinstance(head, CompositeHead) else off & empty  # to some heads, zeros are a valid mask
            idle = off
            if key in self._conditions and (not can_check(empty) or empty.any()):
                idle = idle | (empty & ~self._can_apply(key, logits))
                piece = piece.expand(*idle.shape, -1)
                own = head.read_mask(own, piece)
            gaps.append(empty & ~idle)
            part = in_part(key, live_logits, head, piece, own, ~idle if strict else ~(idle | empty))
            logits[key] = torch.where(off.unsqueeze(-1), -math.inf, part) if key in self._optional else part
        return logits, gaps

    def _can_apply(self, key: Hashable, logits: dict[Hashable, Tensor]) -> Tensor:
        condition = self._conditions[key]
        parent, on = self._part_and_switch(condition.parent, logits[condition.parent].detach())
        rows = condition.can_hold(parent) if on is None else condition.can_hold(parent) & on
        return rows & self._can_apply(condition.parent, logits) if condition.parent in self._conditions else rows


def condition_on(heads: dict[Hashable, Any], key: Hashable, parent: Hashable, values: Any) -> Condition:
    if parent not in list(heads)[: list(heads).index(key)]:
        raise ValueError(f"{key!r} can depend only on a part that comes before it, and {parent!r} does not.")
    head = heads[parent]
    choice = head.distribution(head.padding_logits(zero_params(head)))
    if not choice.has_enumerate_support or choice.event_shape:
        raise ValueError(f"{key!r} can depend only on a single discrete choice, and {parent!r} is not one.")
    wanted = np.ravel(sorted(values) if isinstance(values, (set, frozenset)) else values).tolist()
    support = choice.enumerate_support()
    possible = wanted if support.is_meta else support.tolist()
    if not wanted or not set(wanted) <= set(possible):
        raise ValueError(f"{parent!r} takes the values {possible[0]} to {possible[-1]}, not {values!r}.")
    return Condition(parent, tuple(map(int, wanted)))
