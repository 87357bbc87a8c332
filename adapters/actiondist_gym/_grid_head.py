"""A discrete head in a space's own coordinates: its start, shape, dtype and forms of mask."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from actiondist import Head, HeadSpec, LegalIndices
from actiondist._types import ParsedMask
from actiondist.authoring import ActionLike, ArrayLike, Mask, as_tensor
from actiondist.heads._head import spec_of
from actiondist.masks._forms import Bits, Declared, MaskForm, declared_by
from actiondist_gym._grid_distribution import GridDistribution, from_space, to_space
from actiondist_gym._mask_forms import bits_of
from actiondist_gym._spaces import Grid


class GridHead(Head):
    """Translates actions, and masks of flags, between a space and a head.

    Args:
        base: A head with the space's axes in row-major order, counting from 0.
        grid: The space.
        bits: For a MultiBinary, how to read a mask with one entry per bit.
    """

    _derived = ("_base_spec", "_event_shape", "_event")  # format 1 stored the last

    def __init__(self, base: Head, grid: Grid, bits: Bits | None = None) -> None:
        super().__init__()
        self.base = base
        self.grid = grid
        self.nvec = grid.nvec
        self.param_size = base.param_size
        self.follows_paths = base.follows_paths
        self._bits = bits
        self._declared_mask: Declared = None
        self._base_spec = spec_of(base)
        self._event_shape = as_tensor(self._base_spec.example).shape

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid, "bits": self._bits}

    @property
    def spec(self) -> HeadSpec:
        example = to_space(self._base_spec.example, self.grid, self._event_shape)
        return dataclasses.replace(self._base_spec, example=example, ranges=tuple(self.grid.ranges()))

    def forward(self, params: Tensor, mask: Mask = None) -> GridDistribution:
        params = as_tensor(params)
        return GridDistribution(self.base(params, self._base_mask(mask, params)), self.grid)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_tensor(params)
        return self.base.logits(params, self._base_mask(mask, params))

    def distribution(self, logits: Tensor) -> GridDistribution:
        return GridDistribution(self.base.distribution(logits), self.grid)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        where = as_tensor(where)
        base_mask = self._base_mask(mask, where.unsqueeze(-1))
        return self.base.force(base_mask, from_space(action, self.grid, self._event_shape), where)

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        return self.base.read_mask(self._base_mask(mask, params), params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self.base.is_empty(params, self._base_mask(mask, params))

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self.base.is_idle(params, self._base_mask(mask, params))

    def padding_logits(self, like: Tensor) -> Tensor:
        return self.base.padding_logits(like)

    def declare_mask(self, example: Mask) -> None:
        if self._base_spec.mask == "other":
            self.base.declare_mask(example)
            return
        self._declared_mask = declared_by(example)
        if self._bits is not None:
            self._bits = bits_of(self.grid, example)

    def _base_mask(self, mask: Mask, params: Tensor) -> Mask:
        """Flags in any of the space's forms become flat flags. Any other mask is the base's own business."""
        spec = self._base_spec
        if mask is None or isinstance(mask, Mapping) or spec.mask == "other":
            return mask
        if isinstance(mask, LegalIndices) and self._bits is None:
            return mask

        form = MaskForm("axes", self.nvec, self.grid.shape, self._bits, self._declared_mask)
        if spec.mask == "tuples":
            form = form._replace(kind="tuples")
        elif not self.grid.shape:
            form = form._replace(kind="choice")
        return form.read(mask, params.shape[:-1], params.device).to(spec.mask_dtype)
