"""One step along the path of an autoregressive action: from a part's scores to its final logits and its choice."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from actiondist._errors import NoLegalAction
from actiondist._nested import map_tensors
from actiondist._tensors import can_check
from actiondist._types import Action, ParsedMask
from actiondist.distributions._actions import choose
from actiondist.distributions._conditions import in_both
from actiondist.distributions._foreign import as_policy
from actiondist.distributions._path import Step
from actiondist.heads._legal_paths import LegalPaths
from actiondist.heads._padding import live_logits, refuse_empty_rows
from actiondist.heads._path_parts import Part


def where_part_applies(part: Part, earlier: dict[Hashable, Step]) -> Tensor | None:
    """The rows in which the part's condition holds after the earlier steps, or None if it has no condition."""
    if part.condition is None:
        return None
    parent = earlier[part.condition.parent]
    assert isinstance(parent.action, Tensor)
    return part.condition.holds(parent.action, parent.applies)


def choices_of(steps: dict[Hashable, Step]) -> dict[Hashable, Action]:
    return {key: step.action for key, step in steps.items()}


def take_step(
    part: Part,
    params: Tensor,
    legal: LegalPaths,
    earlier: dict[Hashable, Step],
    live: Tensor | None,
    choice: Action | None = None,
    greedy: bool = False,
) -> Step:
    """Masks a part's scores after the earlier steps, and follows a choice or makes one.

    Args:
        part: The part whose turn it is.
        params: Its scores.
        legal: The whole head's mask.
        earlier: The steps so far.
        live: The rows that count, or None for all.
        choice: The choice to follow. By default one is drawn.
        greedy: Whether to take the mode instead of drawing.
    """
    applies = where_part_applies(part, earlier)
    is_reached = live
    if applies is not None:
        live = in_both(applies, live)
        if choice is not None:
            choice = choose(applies, choice, part.spec.example)

    chosen = choices_of(earlier)
    mask = legal.step_mask(part.key, chosen, params)
    mask = _forced(mask, part, params, legal, live)
    try:
        _check_for_the_head(mask, part, params, live)
        logits = live_logits(part.head, params, mask, live, choice, greedy)
    except NoLegalAction as error:
        _name_dead_end(error, chosen, batch_dims=params.dim() - 1)
        raise
    if part.head.follows_paths and choice is not None and is_reached is not None:
        # Padding holds another path. After an illegal choice, the action must still have a log-probability: -inf.
        unmasked = live_logits(part.head, torch.zeros_like(params), None, None, choice)
        logits = torch.where(is_reached.unsqueeze(-1), logits, unmasked)

    policy = as_policy(part.head.distribution(logits))
    if choice is not None:
        return Step(logits, policy, choice, applies, policy.log_prob(choice))
    choice = map_tensors(Tensor.detach, policy.mode if greedy else policy.sample())
    if applies is not None:
        choice = choose(applies, choice, part.spec.example)
    return Step(logits, policy, choice, applies)


def _forced(mask: ParsedMask, part: Part, params: Tensor, legal: LegalPaths, live: Tensor | None) -> ParsedMask:
    for forced in legal.forced:
        if part.key in forced["action"]:
            rows = in_both(forced["where"].expand(params.shape[:-1]), live)
            narrowed = part.head.force(mask, forced["action"][part.key], rows)
            mask = part.head.read_mask(narrowed, params)
    return mask


def _check_for_the_head(mask: ParsedMask, part: Part, params: Tensor, live: Tensor | None) -> None:
    """A dead end must be an error even if the part's head checks nothing."""
    if part.spec.on_empty != "unchecked" or not can_check(params):
        return
    refuse_empty_rows(in_both(part.head.is_empty(params, mask), live))


def _name_dead_end(error: NoLegalAction, chosen: dict[Hashable, Action], batch_dims: int) -> None:
    row = error.row
    if chosen and row is not None and len(row) == batch_dims:
        path = map_tensors(lambda choice: choice[row].tolist(), chosen)
        error._add_context(before=f"The path {path} is a dead end. ")
