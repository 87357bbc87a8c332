"""A discrete head in a space's own coordinates: its start, shape, dtype and forms of mask."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from actiondist import Head, HeadSpec, LegalIndices, Limits
from actiondist._types import ParsedMask
from actiondist.authoring import ActionLike, ArrayLike, Mask, as_tensor, read_bounds
from actiondist.masks._forms import Bits, Declared, MaskForm, declared_by
from actiondist.masks._ranges import RANGE_KEYS
from actiondist_gym._grid_distribution import GridDistribution, from_space, to_space
from actiondist_gym._mask_forms import FLAGS_KEY, bits_declared_by
from actiondist_gym._recoded import RecodedHead
from actiondist_gym._spaces import Grid


class GridHead(RecodedHead):
    """Translates actions, masks of flags and limits on each axis between a space and a head.

    Args:
        base: A head with the space's axes in row-major order, counting from 0.
        grid: The space.
        bits: For a MultiBinary, how to read a mask with one entry per bit.
    """

    _derived = ("_event_shape", "_limits_each_axis", "_event")  # format 1 stored the last

    def __init__(self, base: Head, grid: Grid, bits: Bits | None = None) -> None:
        super().__init__(base)
        self.grid = grid
        self.nvec = grid.nvec
        self._bits = bits
        self._declared_mask: Declared = None
        self._event_shape = as_tensor(self._base_spec.example).shape
        # Such limits are values of the action, and so have its coordinates. A limit on a total has none.
        limit_shapes = dict(self._base_spec.limit_shapes)
        self._limits_each_axis = limit_shapes == {(key,): self._event_shape for key in RANGE_KEYS}

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid, "bits": self._bits}

    @property
    def spec(self) -> HeadSpec:
        example = to_space(self._base_spec.example, self.grid, self._event_shape)
        spec = dataclasses.replace(self._base_spec, example=example, ranges=tuple(self.grid.ranges()))
        if not self._limits_each_axis:
            return spec
        return dataclasses.replace(spec, limit_shapes={(key,): self.grid.shape for key in RANGE_KEYS})

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        where = as_tensor(where)
        base_mask = self._base_mask(mask, where.unsqueeze(-1))
        forced = self.base.force(base_mask, from_space(action, self.grid, self._event_shape), where)
        if isinstance(forced, Limits):
            return self._limits_in_space(forced)
        return forced

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        parsed = self.base.read_mask(self._base_mask(mask, params), params)
        if isinstance(parsed, Limits):
            return self._limits_in_space(parsed)
        return parsed

    def declare_mask(self, example: Mask) -> None:
        if self._base_spec.mask == "other":
            self.base.declare_mask(example)
            return
        self._declared_mask = declared_by(example)
        if self._bits is not None:
            self._bits = bits_declared_by(example)

    def _recoded(self, policy: Distribution) -> GridDistribution:
        return GridDistribution(policy, self.grid)

    def _base_mask(self, mask: Mask, params: Tensor) -> Mask:
        """Flags in any of the space's forms become flat flags. An unknown kind of mask is the base's own business."""
        if isinstance(mask, Mapping):
            return self._base_limits(mask, params)
        spec = self._base_spec
        if mask is None or spec.mask == "other":
            return mask
        if isinstance(mask, LegalIndices) and self._bits is None:
            return mask

        form = MaskForm("axes", self.nvec, self.grid.shape, self._bits, self._declared_mask)
        if spec.mask == "tuples":
            form = form._replace(kind="tuples")
        elif not self.grid.shape:
            form = form._replace(kind="choice")
        return form.read(mask, params.shape[:-1], params.device).to(spec.mask_dtype)

    def _base_limits(self, mask: Mapping[str, Mask], params: Tensor) -> Mask:
        if not self._limits_each_axis:
            return mask
        translated = dict(mask)
        bounds = {key: mask[key] for key in RANGE_KEYS if key in mask}
        for key, limit in read_bounds(bounds, self.grid.shape, params).items():
            translated[key] = from_space(limit, self.grid, self._event_shape)
        if FLAGS_KEY in mask:
            translated[FLAGS_KEY] = self._base_mask(mask[FLAGS_KEY], params)
        return translated

    def _limits_in_space(self, limits: Limits) -> Limits:
        """The inverse of `_base_limits`, so that what the head returns can be passed to it again."""
        if not self._limits_each_axis:
            return limits
        translated = Limits(limits)
        for key in RANGE_KEYS:
            if key in limits:  # it keeps its dtype, as it may lie beyond what the space's can hold
                grid = Grid(self.grid.shape, self.nvec, self.grid.start, limits[key].dtype)
                translated[key] = to_space(limits[key], grid, self._event_shape)
        return translated
