"""A head with parts on a space that is one array: the parts lie side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from actiondist import Head, HeadSpec
from actiondist._nested import map_tensors, parts_in
from actiondist._types import ParsedMask
from actiondist.authoring import Action, ActionLike, ArrayLike, Mask, as_tensor
from actiondist.heads._spec import zero_params
from actiondist.masks._flags import shape_of
from actiondist.masks._forms import Bits, Declared, MaskForm, declared_by
from actiondist_gym._mask_forms import bits_declared_by
from actiondist_gym._packing import Packing
from actiondist_gym._recoded import RecodedDistribution, RecodedHead


class FlatDistribution(RecodedDistribution):
    """A policy with parts whose actions are one array. `probs` and the target of `cross_entropy` stay nested.

    Attributes:
        base: The policy over nested actions.
    """

    def __init__(self, base: Distribution, packing: Packing) -> None:
        super().__init__(base, packing.shape)
        self._packing = packing

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "packing": self._packing}

    def marginal(self, axis: Hashable) -> Distribution:
        """As for the policy over nested actions, which takes the key of a part."""
        marginal: Distribution = self._method_of_base("marginal")(axis)
        return marginal

    def _to_space(self, action: Action) -> Tensor:
        return self._packing.pack(action)

    def _from_space(self, action: ActionLike) -> Action:
        return self._packing.unpack(action)

    def _arranged(self, values: Action) -> Tensor:
        return self._packing.arrange(values)


@register_kl(FlatDistribution, FlatDistribution)
def _kl(p: FlatDistribution, q: FlatDistribution) -> Tensor:
    return kl_divergence(p.base, q.base)


class FlatHead(RecodedHead):
    """Packs a head's actions into one array.

    A mask that nests goes to the head as it is. One array of flags, for the values of the discrete elements side by
    side, is dealt out to the parts.

    Args:
        base: Any head.
        packing: Where each part of its actions goes.
        bits: For a MultiBinary, how to read a mask with one entry per bit.
    """

    _derived = ("_ranges",)

    def __init__(self, base: Head, packing: Packing, bits: Bits | None = None) -> None:
        super().__init__(base)
        self._packing = packing
        self._bits = bits
        self._declared_mask: Declared = None
        self._ranges = [self._base_spec.ranges[element] for element in packing.order_of(self._base_spec.example)]

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "packing": self._packing, "bits": self._bits}

    @property
    def spec(self) -> HeadSpec:
        example = self._packing.pack(self._base_spec.example)
        return dataclasses.replace(self._base_spec, example=example, ranges=tuple(self._ranges))

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        """The action may be packed, or be one of the head's own, which may leave parts out."""
        where = as_tensor(where)
        if self._is_packed(action):
            is_forced = where.bool().reshape((*where.shape, *[1] * len(self._packing.shape)))
            # The other rows may hold anything.
            action = self._packing.unpack(as_tensor(action, where.device).masked_fill(~is_forced, 0))
        return self.base.force(self._base_mask(mask, where.unsqueeze(-1)), action, where)

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        return self.base.read_mask(self._base_mask(mask, params), params)

    def declare_mask(self, example: Mask) -> None:
        if not self._is_flat_flags(example):
            self.base.declare_mask(example)
            return
        self._declared_mask = declared_by(example)
        if self._bits is not None:
            self._bits = bits_declared_by(example)
        self._check_flat_flags()

    def _recoded(self, policy: Distribution) -> FlatDistribution:
        return FlatDistribution(policy, self._packing)

    def _is_packed(self, action: ActionLike) -> bool:
        example = self._packing.example
        if isinstance(example, Tensor):
            return shape_of(action)[-example.dim() :] != example.shape
        is_tuple_of_parts = isinstance(action, tuple) and isinstance(example, tuple)
        return not is_tuple_of_parts and not isinstance(action, Mapping)

    # One array of flags

    def _is_flat_flags(self, mask: Mask) -> bool:
        has_parts = not isinstance(self._packing.example, Tensor)
        is_list_of_numbers = isinstance(mask, list) and len(shape_of(mask)) == 1 and None not in mask
        return has_parts and (isinstance(mask, (Tensor, np.ndarray)) or is_list_of_numbers)

    def _base_mask(self, mask: Mask, params: Tensor) -> Mask:
        if not self._is_flat_flags(mask):
            return mask
        flags = self._form_of_flat_flags().read(mask, params.shape[:-1], params.device)
        return self._split_by_part(flags)

    def _form_of_flat_flags(self) -> MaskForm:
        """They have an axis for each discrete element, and none for a continuous one."""
        sizes = tuple([len(values) for values in self._ranges if values is not None])
        if not sizes:
            keys = list(parts_in(self._packing.example))
            raise ValueError(f"The mask must nest as the head does, with the parts {keys}.")
        grid = self._packing.shape
        if len(sizes) < len(self._ranges):
            grid = (len(sizes),)
        return MaskForm("axes", sizes, grid, self._bits, self._declared_mask)

    def _split_by_part(self, flags: Tensor) -> Mask:
        """Each part's slice of the flags `(..., width)`, nested as the action is. A continuous part gets None."""
        element = 0
        start = 0

        def take_next(part: Tensor) -> Tensor | None:
            nonlocal element, start
            own_ranges = self._ranges[element : element + part.numel()]
            width = sum([len(values) for values in own_ranges if values is not None])
            own_flags = flags.narrow(-1, start, width)
            element += part.numel()
            start += width
            if width == 0:
                return None
            return own_flags

        return map_tensors(take_next, self._packing.example)

    @torch.no_grad()
    def _check_flat_flags(self) -> None:
        """Raises unless flags that allow one value of each element make that action certain.

        A part with another kind of mask, such as one over tuples, may have the same width and yet another meaning.
        """
        ranges = [values for values in self._ranges if values is not None]
        if len(ranges) < len(self._ranges):
            return  # a density would not tell
        params = zero_params(self, 1)
        action = self(params).mode
        chosen = action.flatten().tolist()
        flags = [value == own for own, values in zip(chosen, ranges, strict=True) for value in values]
        if not self(params, torch.tensor([flags])).log_prob(action).abs() < 1e-4:
            raise ValueError(
                "A mask that is one array is split among the parts, with a flag for each value of each axis, but a "
                "part of the head reads its flags in another way. Use mask_fn to build a mask that nests as the head "
                "does."
            )
