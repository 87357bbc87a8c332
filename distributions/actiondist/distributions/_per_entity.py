"""One distribution for each entity that is active."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl

from actiondist._tensors import Action, can_check
from actiondist.distributions._actions import batch_of, map_like, ranges_of, where_else_example
from actiondist.distributions._categorical import DiscreteDistribution
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._foreign import complete
from actiondist.masks._flags import map_tensors


class PerEntity(ActionDistribution):
    """Independent entities. Those that are idle add exactly 0 to everything, and hold a placeholder in an action.

    Attributes:
        active: A flag for each entity, `(..., n)`.
    """

    _index: Tensor | None
    _policy: Any

    def __init__(self, head: Any, rows: Tensor, active: Tensor) -> None:
        """`rows` has the final logits of the active entities. Where shapes may not depend on values, it has all."""
        self.head, self.rows, self.active = head, rows, active
        self._index = active.reshape(-1).nonzero().squeeze(-1) if can_check(rows) else None
        if self._index is not None and not len(self._index):  # torch's own distributions fail on an empty batch
            self.rows = rows = (head.head.padding_logits(rows) + rows[:0].sum()).expand(active.numel(), -1)
            self._index = None
        self._policy = complete(head.head.distribution(rows))
        self._batch_shape, self._event_shape = active.shape[:-1], active.shape[-1:] + self._policy.event_shape

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head, "rows": self.rows, "active": self.active}

    @property
    def logits(self) -> Tensor:
        """The final logits: each entity's side by side, and -inf for one that is idle."""
        return self._spread(self.rows, self.rows.new_full(self.rows.shape[-1:], -math.inf)).flatten(-2)

    @property
    def probs(self) -> Any:
        """Each entity's, `(..., n, width)`, and zeros for one that is idle."""
        return map_tensors(lambda probs: self._spread(probs, probs.new_zeros(probs.shape[1:])), self._policy.probs)

    @property
    def support(self) -> constraints.Constraint:
        inner = self.head.head
        if (ranges := ranges_of(inner.distribution(inner.padding_logits(self.rows)))) is None:
            raise NotImplementedError
        bounds = torch.tensor([(each[0], each[-1]) for each in ranges], device=self.rows.device)
        low, high = (each.reshape(self._event_shape[1:]) for each in bounds.unbind(-1))
        return constraints.independent(constraints.integer_interval(low, high), len(self._event_shape))

    @property
    def mode(self) -> Action:
        return map_like(self._spread, self._policy.mode, self.head._example)

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        return map_like(self._spread, self._policy.sample(torch.Size(sample_shape)), self.head._example)

    def log_prob(self, value: Action) -> Tensor:
        """Takes actions `(..., n, *shape)`, or with all entities flat in one dimension."""
        action, batch = self._read(value)
        samples = batch[: len(batch) - len(self._batch_shape)]
        if batch[len(samples) :] != self._batch_shape:
            return self.expand(batch).log_prob(action)
        return self._total(self._policy.log_prob(self._select(action, samples)))

    def along(self, action: Action) -> PerEntity:
        action, batch = self._read(action)
        if isinstance(self._policy, DiscreteDistribution):  # which has closed forms
            return self
        followed = self.__copy__() if batch == self._batch_shape else self.expand(batch)
        followed._policy = followed._policy.along(followed._select(action, torch.Size()))
        return followed

    def entropy(self) -> Tensor:
        return self._total(self._policy.entropy())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> PerEntity:
        expanded: PerEntity = self.head.distribution(self.logits.expand(*batch_shape, -1))
        return expanded

    def log_count(self) -> Tensor:
        return self._total(self._policy.log_count())

    def _read(self, value: Action) -> tuple[Action, torch.Size]:
        action = self.head._by_entity(value)
        return action, torch.broadcast_shapes(batch_of(action, self.head._example)[:-1], self._batch_shape)

    def _select(self, action: Action, samples: torch.Size) -> Action:
        """The actions of the entities that `rows` has."""
        example = self.head._example

        def select(values: Tensor, one: Tensor) -> Tensor:
            rows = values.to(self.rows.device).expand(*samples, *self.active.shape, *one.shape)
            rows = rows.reshape(*samples, self.active.numel(), *one.shape)
            return rows if self._index is None else rows.index_select(len(samples), self._index)

        action = map_like(select, action, example)
        return where_else_example(self.active.reshape(-1), action, example) if self._index is None else action

    def _spread(self, rows: Tensor, idle: Tensor) -> Tensor:
        """From `(*samples, rows, *shape)` to `(*samples, *batch, n, *shape)`, where `idle` has that shape."""
        dim, idle = rows.dim() - idle.dim() - 1, idle.to(rows)
        if self._index is None:
            every = torch.where(self.active.reshape(-1, *[1] * idle.dim()), rows, idle)
        else:
            every = idle.expand(*rows.shape[:dim], self.active.numel(), *idle.shape).index_copy(dim, self._index, rows)
        return torch.unflatten(every, dim, self.active.shape)

    def _total(self, values: Tensor) -> Tensor:
        return self._spread(values, values.new_zeros(())).sum(-1)


def _kl(p: PerEntity, q: PerEntity) -> Tensor:
    if p.active.shape[-1] != q.active.shape[-1]:
        raise ValueError(f"KL needs the same entities, not {p.active.shape[-1]} and {q.active.shape[-1]}.")
    differs = (p.active != q.active).any(-1)  # being idle is an outcome too, which an active entity never has
    if p.active.shape != q.active.shape or (can_check(differs) and differs.any()):
        both = (p.active & q.active).unsqueeze(-1)
        logits = [torch.unflatten(each.logits, -1, (both.shape[-2], -1)) for each in (p, q)]
        p, q = (p.head.distribution(torch.where(both, each, -math.inf).flatten(-2)) for each in logits)
    return torch.where(differs, math.inf, p._total(kl_divergence(p._policy, q._policy)))


register_kl(PerEntity, PerEntity)(_kl)
