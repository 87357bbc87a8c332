"""A discrete head that speaks a space's own coordinates: its start, shape, dtype and forms of mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints, kl_divergence, register_kl

from actiondist import Head, LegalIndices, MaskedCategorical
from actiondist._tensors import Action, Mask, as_tensor
from actiondist.distributions._categorical import DiscreteDistribution
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._foreign import complete
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import zero_params
from actiondist.masks._forms import Bits, Declared
from actiondist_gym._spaces import Grid


class GridDistribution(ActionDistribution):
    """A discrete policy whose actions have a space's start, shape and dtype. `logits` and `probs` stay flat."""

    def __init__(self, base: Distribution, grid: Grid) -> None:
        self.base = complete(base)
        self.grid, self.nvec = grid, grid.nvec
        self._batch_shape, self._event_shape = base.batch_shape, torch.Size(grid.shape)
        self.has_enumerate_support = base.has_enumerate_support

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid}

    @property
    def _is_joint(self) -> bool:
        return getattr(self.base, "_is_joint", False)

    @property
    def logits(self) -> Tensor:
        return cast(Tensor, cast(Any, self.base).logits)

    @property
    def probs(self) -> Tensor:
        return cast(Tensor, cast(Any, self.base).probs)

    @property
    def mode(self) -> Tensor:
        return self._outward(self.base.mode)

    @property
    def support(self) -> constraints.Constraint:
        low = torch.tensor(self.grid.start, device=getattr(getattr(self.base, "logits", None), "device", None))
        high = low + low.new_tensor(self.nvec) - 1
        each = constraints.integer_interval(low.view(self.grid.shape), high.view(self.grid.shape))
        return constraints.independent(each, len(self.grid.shape)) if self.grid.shape else each

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._outward(self.base.sample(torch.Size(sample_shape)))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._outward(self.base.enumerate_support(expand))

    def log_prob(self, value: Action) -> Tensor:
        return self.base.log_prob(_inward(value, self.grid, self.base.event_shape))

    def along(self, action: Action) -> GridDistribution:
        return GridDistribution(self.base.along(_inward(action, self.grid, self.base.event_shape)), self.grid)

    def entropy(self) -> Tensor:
        return self.base.entropy()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> GridDistribution:
        return GridDistribution(self.base.expand(torch.Size(batch_shape)), self.grid)

    def top_k(self, k: int) -> GridDistribution:
        return GridDistribution(self._categorical().top_k(k), self.grid)

    def top_p(self, p: float) -> GridDistribution:
        return GridDistribution(self._categorical().top_p(p), self.grid)

    def epsilon_greedy(self, epsilon: float | Tensor) -> GridDistribution:
        return GridDistribution(self._categorical().epsilon_greedy(epsilon), self.grid)

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Tensor:
        return self._categorical().relaxed_sample(temperature, hard=hard)

    def marginal(self, axis: int) -> Distribution:
        """The axes are numbered in row-major order. One that does not start at 0 keeps its values."""
        choice, start = self._categorical().marginal(axis), self.grid.start[axis]
        return GridDistribution(choice, Grid((), choice.nvec, [start], torch.int64)) if start else choice

    def _categorical(self) -> DiscreteDistribution:
        if not isinstance(self.base, DiscreteDistribution):
            raise ValueError(f"Only a categorical policy can be edited, and this one is a {type(self.base).__name__}.")
        return self.base

    def log_count(self) -> Tensor:
        return self.base.log_count()

    def _on_a_path(self) -> ActionDistribution:
        return self.base._on_a_path()

    def _outward(self, action: Tensor) -> Tensor:
        return self.grid.from_axes(action.unsqueeze(-1).flatten(-1 - len(self.base.event_shape)))


def _inward(action: Action, grid: Grid, event: torch.Size) -> Tensor:
    axes = grid.to_axes(action)
    return axes.reshape(axes.shape[:-1] + event)


def _kl(p: Distribution, q: Distribution) -> Tensor:
    starts = [each.grid.start if isinstance(each, GridDistribution) else [0] for each in (p, q)]
    if starts[0] != starts[1]:
        raise ValueError(
            f"KL needs the same actions, but those of p start at {starts[0]} and those of q at {starts[1]}."
        )
    return kl_divergence(*[each.base if isinstance(each, GridDistribution) else each for each in (p, q)])


for _other in (GridDistribution, MaskedCategorical, Categorical):
    register_kl(GridDistribution, _other)(_kl)
    register_kl(_other, GridDistribution)(_kl)


class GridHead(Head):
    """`base` gives the same axes in row-major order, counting from 0."""

    _event: torch.Size

    def __init__(self, base: Head, grid: Grid, bits: Bits | None = None) -> None:
        super().__init__()
        self.base, self.grid, self.nvec, self.param_size = base, grid, grid.nvec, base.param_size
        self._bits, self.follows_paths = bits, base.follows_paths
        self._event = base.distribution(base.padding_logits(zero_params(base))).event_shape
        self._declared_mask: Declared = None

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid, "bits": self._bits}

    def forward(self, params: Tensor, mask: Mask = None) -> GridDistribution:
        params = as_tensor(params)
        return GridDistribution(self.base(params, self._base_mask(mask, params)), self.grid)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_tensor(params)
        return self.base.logits(params, self._base_mask(mask, params))

    def distribution(self, logits: Tensor) -> GridDistribution:
        return GridDistribution(self.base.distribution(logits), self.grid)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        action, where = _inward(action, self.grid, self._event), as_tensor(where)
        return self.base.force(self._base_mask(mask, where.unsqueeze(-1)), action, where)

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        return self.base.read_mask(self._base_mask(mask, params), params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self.base.is_empty(params, self._base_mask(mask, params))

    def padding_logits(self, like: Tensor) -> Tensor:
        return self.base.padding_logits(like)

    def _base_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None or not isinstance(self.base, DiscreteHead):  # any other head has masks of its own
            return mask
        if isinstance(mask, LegalIndices) and not self._bits:
            return mask
        form, shape = self.base._form, self.grid.shape
        kind = "axes" if form.kind == "choice" and shape else form.kind
        form = form._replace(kind=kind, grid=shape, bits=self._bits, declared=self._declared_mask)
        return form.read(mask, params.shape[:-1], params.device, self.base._validate)
