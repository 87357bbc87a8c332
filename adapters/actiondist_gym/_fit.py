"""Fitting a head to an environment's spaces, by what the head says of itself."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.distributions import Distribution

from actiondist import Head
from actiondist._errors import in_part
from actiondist._nested import map_tensors, parts_in, tensors_in
from actiondist._random import private_rng
from actiondist._tensors import brief
from actiondist._types import ParsedMask
from actiondist.authoring import Action
from actiondist.distributions._actions import size_of
from actiondist.heads._adopted import as_head
from actiondist.heads._head import spec_of
from actiondist.heads._spec import zero_params
from actiondist_gym._flat_head import FlatHead
from actiondist_gym._grid_head import GridHead
from actiondist_gym._mask_forms import bits_of, example_mask
from actiondist_gym._packed_spaces import MAX_EXACT, PackedSpace, unpacked_space
from actiondist_gym._packing import Packing
from actiondist_gym._recoded import RecodedHead
from actiondist_gym._spaces import Grid, is_continuous, map_leaves, parts_of, torch_dtype

_SAMPLES = 256  # of a distribution that does not state its support


def fit(candidate: object, action_space: Space[Any], mask_space: Space[Any] | None = None) -> Head:
    """The head in the action space's own coordinates, told the form of its masks.

    Raises:
        ValueError: If its actions or its masks are not those of the spaces.
    """
    head = as_head(candidate)
    params = zero_params(head, 1)
    if params.is_meta:
        return head
    with torch.device(params.device):  # whatever the default device is
        _check_has_a_row_per_input(head, params)
        head = _with_actions_of(head, params, action_space)
        if mask_space is not None:
            head.declare_mask(example_mask(mask_space))
            _check_masks(head, params, action_space, mask_space)
    return head


def _with_actions_of(head: Head, params: Tensor, space: Space[Any]) -> Head:
    """The head, or a wrapper of it, whose actions have the space's form. Raises if they are not the space's."""
    if _is_for_unpacked(head, space):
        unpacked = unpacked_space(space)
        head = _with_actions_of(head, params, unpacked)
        in_order_of_space = map_leaves(lambda part, _: part, spec_of(head).example, unpacked)
        return FlatHead(head, Packing(in_order_of_space, space.shape or (), torch_dtype(space)))

    if _has_parts(head) and parts_of(space) is None:
        head = _side_by_side(head, space)
    elif _needs_coordinates(head, space):
        head = GridHead(head, Grid.of(space), bits_of(space, None))
    _check_actions(head, params, space)
    return head


def _has_parts(head: Head) -> bool:
    return not isinstance(spec_of(head).example, Tensor)


def _is_for_unpacked(head: Head, space: Space[Any]) -> bool:
    """Whether the space is that of `PackActions`, and the head was written for the environment underneath."""
    if not isinstance(space, PackedSpace) or isinstance(head, FlatHead):
        return False
    return _has_parts(head) or parts_of(space.unpacked) is None


def _side_by_side(head: Head, space: Space[Any]) -> FlatHead:
    """A head with parts on a space that is one array, in the order of the head."""
    example = spec_of(head).example
    shape = space.shape or ()
    parts = tensors_in(example)
    # In a space of several dimensions a part must be whole rows, or it could lie across them unnoticed.
    fills_rows = len(shape) <= 1 or all(shape[1:] in (part.shape, part.shape[1:]) for part in parts)
    if not shape or size_of(example) != math.prod(shape) or not fills_rows:
        shapes = map_tensors(lambda part: list(part.shape), example)
        raise _misfit(space, f"parts of the shapes {brief(shapes)}, which would lie side by side")

    flat = FlatHead(head, Packing(example, shape, torch_dtype(space)), bits_of(space, None))
    if isinstance(space, spaces.Box) and is_continuous(space):
        _check_box_holds(spec_of(flat).ranges, space)
    return flat


def _check_box_holds(ranges: Sequence[range | None], box: spaces.Box) -> None:
    """A discrete element needs an axis with its own range, or the parts are probably in another order than meant."""
    max_exact = min(2 / torch.finfo(torch_dtype(box)).eps, MAX_EXACT)
    for axis, (values, low, high) in enumerate(zip(ranges, box.low.ravel(), box.high.ravel(), strict=True)):
        if values is None:
            continue
        is_exact = max(-values[0], values[-1]) <= max_exact
        if not is_exact or (low, high) != (values[0], values[-1]):
            raise _misfit(box, f"the whole numbers {values[0]} to {values[-1]} on axis {axis}")


def _any_policy(head: Head, params: Tensor) -> Distribution:
    """A policy with a batch of one row."""
    return head.distribution(head.padding_logits(params).unsqueeze(0))


def _check_has_a_row_per_input(head: Head, params: Tensor) -> None:
    policy: object = _any_policy(head, params)
    if not isinstance(policy, Distribution) or policy.batch_shape != (1,):
        raise ValueError(
            "A head must give a torch Distribution with one log-probability for each row, but for one row this one "
            f"gives {policy!r}. Wrap independent dimensions in torch.distributions.Independent."
        )


def _needs_coordinates(head: Head, space: Space[Any]) -> bool:
    """Whether the head has the space's axes, and may differ from it in their start, shape or dtype."""
    is_fitted_already = isinstance(head, RecodedHead)
    if is_fitted_already or parts_of(space) is not None or is_continuous(space):
        return False
    grid = Grid.of(space)
    spec = spec_of(head)
    if not isinstance(spec.example, Tensor) or list(spec.ranges) != [range(n) for n in grid.nvec]:
        return False
    return not grid.is_plain or spec.example.shape != grid.shape


# Actions


def _check_actions(head: Head, params: Tensor, space: Space[Any]) -> None:
    @functools.cache
    def draw() -> Action:
        count = 1 if head.follows_paths else _SAMPLES  # its final logits hold one action
        with private_rng():
            return _any_policy(head, params).sample(torch.Size([count]))

    spec = spec_of(head)
    _check_part(spec.example, iter(spec.ranges), draw, space)


def _check_part(example: Action, ranges: Iterator[range | None], draw: Callable[[], Action], space: Space[Any]) -> None:
    """Checks one part of the action, or all of it.

    Args:
        example: The part's share of `spec.example`.
        ranges: What is left of `spec.ranges`. This takes one for each of the part's elements.
        draw: Gives samples of the part, for where its ranges are unknown.
        space: The part's space.
    """
    if isinstance(example, Tensor):
        own_ranges = list(itertools.islice(ranges, example.numel()))
        if not _array_fits(example, own_ranges, draw, space):
            raise _misfit(space, _describe_array(example, own_ranges))
        return

    parts = parts_in(example)
    subspaces = parts_of(space) or {}
    is_dict = isinstance(example, Mapping)
    if parts.keys() != subspaces.keys() or is_dict != isinstance(space, spaces.Dict):
        raise _misfit(space, f"a {type(example).__name__} with the parts {brief(list(parts))}")
    for key, part in parts.items():
        in_part(key, _check_part, part, ranges, functools.partial(_draw_part, draw, key), subspaces[key])


def _draw_part(draw: Callable[[], Action], key: object) -> Action:
    part: Action = parts_in(draw())[key]
    return part


def _array_fits(example: Tensor, ranges: list[range | None], draw: Callable[[], Action], space: Space[Any]) -> bool:
    if example.shape != space.shape:
        return False
    if is_continuous(space):
        return example.is_floating_point()  # an action is clipped on its way to the environment
    grid = Grid.of(space)
    if None not in ranges:
        return ranges == grid.ranges()
    axes = grid.to_axes(draw()).cpu()
    is_in_range = (axes >= 0) & (axes < torch.tensor(grid.nvec, device="cpu")) & (axes % 1 == 0)
    return bool(is_in_range.all())


def _describe_array(example: Tensor, ranges: list[range | None]) -> str:
    shape = tuple(example.shape)
    if None in ranges:
        return f"{example.dtype} values of shape {shape}"
    return f"whole numbers of shape {shape}, in {brief(ranges)}"


def _misfit(space: Space[Any], given: str) -> ValueError:
    return ValueError(
        f"The head does not give actions of {space}: it gives {given}. Build the head with the sizes of the action "
        "space."
    )


# Masks


def _check_masks(head: Head, params: Tensor, action_space: Space[Any], mask_space: Space[Any]) -> None:
    """Has the head read one row of ones, which raises if their shape is not one that it takes."""
    ones = map_leaves(lambda _, leaf: torch.ones(1, *(leaf.shape or ()), device="cpu"), None, mask_space)
    mask = head.read_mask(ones, params)
    if spec_of(head).on_empty == "unchecked":
        return
    if head.is_empty(params, mask).shape != (1,):  # so some of the mask's own dimensions were taken for a batch
        raise ValueError(
            f"A mask from {mask_space} does not fit {action_space} and its head, because it has dimensions that the "
            f"head would take for a batch.{_wanted_shape(mask)}"
        )


def _wanted_shape(parsed: ParsedMask) -> str:
    if not isinstance(parsed, Tensor):
        return " Give one step's mask, without a batch dimension."
    return f" Give one step's mask the shape {tuple(parsed.shape[-1:])}."
