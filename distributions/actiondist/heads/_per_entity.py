"""The head for an action of each unit, or of each cell of a grid."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from actiondist._checks import name_row
from actiondist._tensors import Action, Mask, as_scores, as_sizes, as_tensor, broadcast, can_check, is_eager
from actiondist.distributions._actions import map_like
from actiondist.distributions._per_entity import PerEntity
from actiondist.heads._adopted import as_part, is_head
from actiondist.heads._budget import LimitedHead
from actiondist.heads._composite import CompositeHead
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import Head, zero_params
from actiondist.heads._padding import check_rows, live_logits
from actiondist.heads._spec import find_example
from actiondist.masks._flags import as_flags, as_values, map_tensors
from actiondist.masks._legal_indices import LegalIndices
from actiondist.masks._limits import flags_in
from actiondist.masks._tables import any_flag


class PerEntityHead(Head):
    """The same head for each of `n` entities. Actions are `(..., n, *shape)`, where `shape` is the head's.

    The mask is `(..., n, width)`, `(..., height, length, width)` for a grid, or flat. An entity whose mask is all zeros
    is idle: it adds exactly 0 to everything, and is not computed.

    Args:
        head: One entity's head. If an active entity may have an empty axis, as in microRTS, give it
            `on_empty="uniform"`.
        n: The number of entities. The network's output holds theirs one after another.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> PerEntityHead(CategoricalHead(2), 3)(torch.zeros(6), [[1, 1], [0, 0], [0, 1]]).entropy().exp()
        tensor(2.)
    """

    _width: int
    _narrow: tuple[int, ...]
    _example: Action

    def __init__(self, head: Any, n: int) -> None:
        super().__init__()
        self.head, (self.n,) = as_part(head) if is_head(head) else CompositeHead(head), as_sizes([n], "[n]")
        self.param_size = self.n * self.head.param_size
        self._width, self._example = len(self.head.padding_logits(zero_params(self.head))), find_example(self.head)
        self._narrow = (1,) if isinstance(self.head, LimitedHead) and self.head.param_size != self.n else ()

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head, "n": self.n}

    def extra_repr(self) -> str:
        return f"n={self.n}"

    def forward(self, params: Tensor, mask: Mask = None) -> Any:
        if self._overrides(PerEntityHead, "logits", "distribution"):
            return super().forward(params, mask)
        return PerEntity(self, *self._active_rows(params, mask))  # the same, but it spares the idle entities' logits

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """Each entity's final logits side by side. Those of an idle one are all -inf."""
        return PerEntity(self, *self._active_rows(params, mask)).logits

    def distribution(self, logits: Tensor) -> PerEntity:
        every = torch.unflatten(as_scores(logits, self.n * self._width), -1, (self.n, self._width))
        active, rows = every.detach().amax(-1) != -math.inf, every.reshape(-1, self._width)
        if can_check(rows):
            return PerEntity(self, rows.index_select(0, active.reshape(-1).nonzero().squeeze(-1)), active)
        return PerEntity(self, torch.where(active.reshape(-1, 1), rows, self.head.padding_logits(rows)), active)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        """As for any head. An idle entity stays idle."""
        where = as_flags(where, name="condition").unsqueeze(-1)
        mask = self.read_mask(mask, where)
        return self.head.force(mask, self._by_entity(action), where & self._active(mask, where))

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if isinstance(mask, Mapping):
            return {key: self.read_mask(part, params) for key, part in mask.items()}
        if isinstance(mask, tuple):
            return tuple([self.read_mask(part, params) for part in mask])
        if mask is None:
            return None
        if isinstance(mask, LegalIndices):
            return self.head.read_mask(mask, params.new_zeros(()).expand(*params.shape[:-1], self.n, 1))
        values, batch = as_values(mask, params.device), params.shape[:-1]
        for leading in (len(batch), 0):
            own = self._own_shape(values.shape[leading:])
            if own is not None and broadcast(values.shape[:leading], batch) == batch:
                return values.reshape(*values.shape[:leading], self.n, *own).expand(*batch, self.n, *own)
        raise ValueError(
            f"A mask of shape {tuple(values.shape)} does not fit {self.n} entities and a batch of {tuple(batch)}. Each "
            f"row's must be shaped ({self.n}, width), or (height, length, width) for a grid, or be that flattened."
        )

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        mask = self.read_mask(mask, params)
        return (self.head.is_empty(torch.unflatten(params, -1, (self.n, -1)), mask) & self._active(mask, params)).any(
            -1
        )

    def padding_logits(self, like: Tensor) -> Tensor:
        return like.new_full((self.n * self._width,), -math.inf)

    def _own_shape(self, row: torch.Size) -> tuple[int, ...] | None:
        """The shape of one entity's mask within a row's."""
        if len(row) == 1:
            # The widths that a flat mask may have: as the final logits, as the scores, or one number for each entity.
            width, rest = divmod(row[0], self.n)
            return (width,) if not rest and width in (self._width, self.head.param_size, *self._narrow) else None
        fits = [dims for dims in range(1, len(row)) if math.prod(row[:dims]) == self.n]
        return tuple(row[fits[-1] :]) if fits else None

    def _by_entity(self, action: Action) -> Action:
        if isinstance(self._example, Tensor):
            action, shape = as_tensor(action), (self.n, *self._example.shape)
            if action.shape[-len(shape) :] != shape and action.shape[-1:] == (math.prod(shape),):
                action = torch.unflatten(action, -1, shape)
        return map_like(
            lambda values, _: values, action, map_tensors(lambda one: one.expand(self.n, *one.shape), self._example)
        )

    def _active(self, mask: Mask, params: Tensor) -> Tensor:
        parts = flags_in(mask)
        active = params.new_full((*params.shape[:-1], self.n), not parts, dtype=torch.bool)
        for part in parts:
            flat = part.flatten(active.dim())
            active = active | any_flag(flat if flat.element_size() == 1 and is_eager(flat) else flat != 0)
        if isinstance(self.head, (DiscreteHead, CompositeHead)):
            return active
        zeros = torch.zeros(self.head.param_size, device=params.device).expand(*active.shape, -1)
        return active | ~self.head.is_empty(zeros, mask)  # to some heads, zeros are a valid mask

    def _active_rows(self, params: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        params = as_scores(params, self.param_size, "params")
        mask = self.read_mask(mask, params)
        active, rows = self._active(mask, params), params.reshape(-1, self.head.param_size)
        mask = map_tensors(lambda part: part.flatten(0, active.dim() - 1), mask)
        if not can_check(rows):
            return live_logits(self.head, rows, self.head.read_mask(mask, rows), active.reshape(-1)), active
        index = active.reshape(-1).nonzero().squeeze(-1)
        try:
            mask = map_tensors(lambda part: part.index_select(0, index), mask)
            return check_rows(self.head, self.head.logits(rows.index_select(0, index), mask), index.shape), active
        except ValueError as error:

            def name_entity(match: re.Match[str]) -> str:
                *row, entity = active.nonzero()[int(match[1])].tolist()
                return f"{name_row(row)}, entity {entity}"

            error.args = (re.sub(r"\brow (\d+)", name_entity, str(error), count=1),)
            raise
