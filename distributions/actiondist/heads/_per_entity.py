"""The head for an action of each unit, or of each cell of a grid."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist._errors import RowError
from actiondist._nested import map_tensors, tensors_in
from actiondist._tensors import as_scores, as_size
from actiondist._types import ActionLike, ArrayLike, Mask, ParsedMask, Shape
from actiondist._waits import can_read_now, wait_once
from actiondist.distributions._actions import batch_of, read_entity_actions
from actiondist.distributions._per_entity import PerEntity, name_entity
from actiondist.heads._composite import as_part_or_composite, force_and_keep_idle
from actiondist.heads._head import Head, assignable_property, overrides, spec_of
from actiondist.heads._padding import live_logits
from actiondist.heads._parts import HeadLike, zero_scores
from actiondist.heads._spec import HeadSpec, KeyPath
from actiondist.masks._entities import split_entities
from actiondist.masks._flags import as_flags, as_values
from actiondist.masks._legal_indices import LegalIndices


class PerEntityHead(Head):
    """The same head for each of `n` entities. Actions are `(..., n, *shape)`, where `shape` is the head's.

    The mask is `(..., n, width)`, `(..., height, length, width)` for a grid, or flat. An entity whose mask is all zeros
    is idle: it adds exactly 0 to everything, and on a CPU it is not computed.

    Args:
        head: One entity's head. If an active entity may have an empty axis, as in microRTS, give it
            `on_empty="uniform"`.
        n: The number of entities. The network's output holds theirs one after another.
        validate_args: False skips the checks on values, in the entity's head too.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> PerEntityHead(CategoricalHead(2), 3)(torch.zeros(6), [[1, 1], [0, 0], [0, 1]]).entropy().exp()
        tensor(2.)
    """

    _derived = ("_entity_spec", "_validate")

    def __init__(self, head: HeadLike, n: int, *, validate_args: bool | None = None) -> None:
        super().__init__()
        self.head = as_part_or_composite(head)
        self.n = as_size(n, "n")
        self.param_size = self.n * self.head.param_size
        self._entity_spec = spec_of(self.head)
        self._validate = validate_args is not False

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head, "n": self.n, "validate_args": self._validate}

    def extra_repr(self) -> str:
        return f"n={self.n}"

    @assignable_property
    def spec(self) -> HeadSpec:
        return dataclasses.replace(super().spec, on_empty=self._entity_spec.on_empty)

    def forward(self, params: Tensor, mask: Mask = None) -> Distribution:
        if overrides(self, PerEntityHead, "logits", "distribution"):
            return super().forward(params, mask)
        # The same, but it spares the idle entities' logits.
        return wait_once(lambda: self._policy(params, mask), params, self._validate)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """Each entity's final logits side by side. Those of an idle one are all -inf."""
        return wait_once(lambda: self._policy(params, mask), params, self._validate).logits

    def distribution(self, logits: Tensor) -> PerEntity:
        return wait_once(lambda: self._distribution(logits), logits, self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        """As for any head. An idle entity stays idle."""
        where = as_flags(where, name="condition")
        actions = read_entity_actions(action, self._entity_spec.example, self.n)
        if where.dim() == 0:  # the actions then show the batch, without which a mask's shape may be ambiguous
            where = where.expand(batch_of(actions, self._entity_spec.example)[:-1])
        params, entity_mask = self._by_entity(zero_scores(self, where.shape, where.device), mask)
        is_idle = self.head.is_idle(params, entity_mask)
        return force_and_keep_idle(self.head, entity_mask, actions, where.unsqueeze(-1) & ~is_idle, is_idle)

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        """The mask of the entity's head, for a batch that has the entities as its last dimension."""
        _, entity_mask = self._by_entity(params, mask)
        return entity_mask

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which an active entity has nothing legal. If such entities become uniform, all must be so."""
        params, entity_mask = self._by_entity(params, mask)
        is_empty = self.head.is_empty(params, entity_mask) & ~self._idle_entities(params, entity_mask)
        if self._entity_spec.on_empty == "uniform":
            return is_empty.all(-1)
        return is_empty.any(-1)

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which all entities are idle."""
        return self._idle_entities(*self._by_entity(params, mask)).all(-1)

    def padding_logits(self, like: Tensor) -> Tensor:
        return like.new_full((self.n * self._entity_spec.logit_size,), -math.inf)

    def _ranges_of_parts(self) -> list[range | None]:
        """Each array of an action has all the entities, so its elements repeat before those of the next array."""
        entity_ranges = iter(self._entity_spec.ranges)
        ranges: list[range | None] = []
        for array in tensors_in(self._entity_spec.example):
            ranges += self.n * list(itertools.islice(entity_ranges, array.numel()))
        return ranges

    def _limits_of_parts(self) -> list[KeyPath]:
        return list(self._entity_spec.limit_shapes)

    def _distribution(self, logits: Tensor) -> PerEntity:
        width = self._entity_spec.logit_size
        by_entity = torch.unflatten(as_scores(logits, self.n * width), -1, (self.n, width))
        active = by_entity.detach().amax(-1) != -math.inf
        rows = by_entity.reshape(-1, width)
        if can_read_now(rows):
            rows = rows.index_select(0, active.reshape(-1).nonzero().squeeze(-1))
        else:
            rows = torch.where(active.reshape(-1, 1), rows, self.head.padding_logits(rows))
        return PerEntity(self, rows, active)

    def _policy(self, params: Tensor, mask: Mask) -> PerEntity:
        params, entity_mask = self._by_entity(as_scores(params, self.param_size, "params"), mask)
        active = ~self._idle_entities(params, entity_mask)

        rows = params.reshape(-1, self.head.param_size)
        row_mask = map_tensors(lambda values: values.flatten(0, active.dim() - 1), entity_mask)
        if not can_read_now(rows):
            return PerEntity(self, live_logits(self.head, rows, row_mask, active.reshape(-1)), active)

        index = active.reshape(-1).nonzero().squeeze(-1)
        rows = rows.index_select(0, index)
        row_mask = map_tensors(lambda values: values.index_select(0, index), row_mask)
        try:
            logits = live_logits(self.head, rows, row_mask, live=None)
        except RowError as error:
            name_entity(error, active)
            raise
        return PerEntity(self, logits, active)

    def _idle_entities(self, params: Tensor, entity_mask: ParsedMask) -> Tensor:
        """The mask alone decides. An entity whose scores ban everything is infeasible, and not idle."""
        return self.head.is_idle(zero_scores(self.head, params.shape[:-1], params.device), entity_mask)

    # Reading masks

    def _by_entity(self, params: Tensor, mask: Mask) -> tuple[Tensor, ParsedMask]:
        """The input for the entity's head: `params` as `(*batch, n, its param_size)`, and the mask as it reads it."""
        batch = tuple(params.shape[:-1])
        params = torch.unflatten(params, -1, (self.n, self.head.param_size))
        if mask is None:
            return params, None

        may_enlarge_batch = False

        def split(part: Mask, path: KeyPath) -> Mask:
            nonlocal may_enlarge_batch
            if isinstance(part, Mapping):
                return {key: split(each, (*path, key)) for key, each in part.items()}
            if isinstance(part, tuple):
                return tuple([split(each, (*path, key)) for key, each in enumerate(part)])
            if part is None:
                return None
            if isinstance(part, LegalIndices):  # whose shape is never ambiguous
                may_enlarge_batch |= part.indices.shape[:-1] != (*batch, self.n)
                return part
            values = as_values(part, params.device)
            if values.dim() == 0 and path in self._entity_spec.limit_shapes:  # one limit for all
                return values
            values, its_batch = split_entities(values, self.n, batch, self._flat_shapes(path))
            may_enlarge_batch |= its_batch != batch or values.dim() > len(batch) + 2
            own = values.shape[len(its_batch) :]
            return values.expand(*torch.broadcast_shapes(its_batch, batch), *own)

        mask = split(mask, ())
        try:
            if may_enlarge_batch:
                rows = self.head.is_empty(zero_scores(self.head, params.shape[:-1], params.device), mask)
                params = params.expand(*rows.shape, -1)
            return params, self.head.read_mask(mask, params)
        except RowError as error:
            name_entity(error, None)
            raise

    def _flat_shapes(self, path: KeyPath) -> dict[int, Shape]:
        """From each width that one entity may have in a flat array at this place in the mask, to its shape."""
        spec = self._entity_spec
        shapes: dict[int, Shape] = {width: (width,) for width in (spec.logit_size, self.head.param_size)}
        if path in spec.limit_shapes:
            limit_shape = spec.limit_shapes[path]
            shapes[math.prod(limit_shape)] = limit_shape
        elif all([values is None for values in spec.ranges]):  # a continuous action has one flag, for all its axes
            shapes[1] = (1,)
        return shapes
