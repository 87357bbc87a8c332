"""The checks that a `Decoder` makes for a head, so that no head takes an illegal action in silence."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from gymnasium import Space, spaces
from gymnasium.wrappers import RescaleAction
from torch import Tensor

from actiondist import ActionDistribution, Head, NoLegalAction
from actiondist._nested import map_tensors, tensors_in
from actiondist.authoring import Action, Mask, can_check
from actiondist.heads._padding import refuse_empty_rows
from actiondist_gym._layers import every_layer
from actiondist_gym._rows import Rows
from actiondist_gym._spaces import clip_to_box, is_continuous, map_leaves
from actiondist_gym._spread_masks import keys_of_mask


def check_within_space(mask: Tensor, space: Space[Any]) -> None:
    """Refuses one array of a mask that has left its space, as a normalised one has."""
    if mask.dtype == torch.bool or not can_check(mask):
        return
    is_outside = torch.zeros_like(mask, dtype=torch.bool)
    if isinstance(space, spaces.Box):
        is_outside = (mask < float(space.low.min())) | (mask > float(space.high.max()))
    if isinstance(space, spaces.MultiBinary):
        is_outside = (mask < 0) | (mask > 1)
    if mask.is_floating_point() and not is_continuous(space):
        is_outside = is_outside | (mask != mask.round())
    if is_outside.any():
        raise ValueError(
            f"The mask holds {mask[is_outside][0].item()}, which is outside its space, {space}. The usual cause is an "
            "observation filter or normalisation that also changed the mask: exclude the mask from it."
        )


def check_not_empty(head: Head, rows: Rows, mask: Mask) -> None:
    """Refuses the rows that have no legal action, before the head is run on them."""
    if can_check(rows.scores):
        refuse_empty_rows(rows.that_count(head.is_empty(rows.scores.detach(), mask)))


def check_policy(policy: ActionDistribution) -> None:
    """Refuses the rows in which a distribution is NaN, as torch's is if one of its axes has nothing legal."""
    is_nan = policy.entropy().isnan()
    if is_nan.any():
        raise NoLegalAction("The head's distribution is NaN in {row}.", rows=is_nan)


def check_clipping(policy: ActionDistribution, action: Action, space: Space[Any]) -> None:
    """Refuses an action that is legal only until it is clipped to its Box, as shares of a total are."""
    clipped_action = map_leaves(clip_to_box, action, space)
    changes = map_tensors(torch.ne, action, clipped_action)
    was_clipped = any(is_changed.any() for is_changed in tensors_in(changes))
    if was_clipped and policy.log_prob(clipped_action).isneginf().any():
        raise ValueError(
            f"The head gives actions outside {space}, and clipping them to it makes them illegal. The head does not "
            "know the Box: put its bounds in the mask as 'low' and 'high', or widen it."
        )


def warn_of_rescaled_actions(env: object, mask_key: str | None, has_mask_fn: bool) -> None:
    """Warns of a `RescaleAction`, which changes an action's units and leaves those of the mask's limits alone.

    A mask that is added outside that wrapper is taken to be in the new units. One from `mask_fn` may be in either.
    """
    for layer in every_layer(env):
        if not isinstance(layer, RescaleAction) or layer.action_space == layer.env.action_space:
            continue
        inner_mask_keys = keys_of_mask(layer.env.observation_space, mask_key)
        if inner_mask_keys or has_mask_fn:
            warnings.warn(
                "RescaleAction changes each action after the policy has applied the mask, so limits in the "
                "environment's own units do not hold. Remove it: a head already has the scale of its Box.",
                stacklevel=3,
            )
            return
