"""Checking the action that an environment is handed: by its mask, or by the policy that a head gives for that mask."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch.distributions import Distribution

from actiondist import Head, NoLegalAction
from actiondist._errors import in_part
from actiondist._nested import by_part
from actiondist.authoring import as_tensor
from actiondist.heads._spec import zero_params
from actiondist.masks._judge import ContinuousJudge, DiscreteJudge, IllegalAction
from actiondist_gym._mask_forms import flag_space_of, form_for
from actiondist_gym._packed_spaces import PackedSpace, unpack
from actiondist_gym._spaces import Grid, is_continuous, map_leaves, nest_like, parts_of
from actiondist_gym._types import EnvAction, EnvMask


class PartsJudge:
    """Judges each part of a Dict or Tuple action by its own mask. Errors name the part."""

    def __init__(self, judges: dict[Hashable, Judge]) -> None:
        self._judges = judges

    def check(self, mask: EnvMask, action: EnvAction = None, allow_empty: bool = False) -> None:
        """As `DiscreteJudge.check`."""
        keys = list(self._judges)
        masks = by_part(mask, keys, "mask")
        actions = by_part(action, keys, "action")
        for key, judge in self._judges.items():
            in_part(key, judge.check, masks.get(key), actions.get(key), allow_empty)


class PackedJudge:
    """Judges an action of `PackActions` by the mask of the environment underneath."""

    def __init__(self, space: PackedSpace, judge: Judge) -> None:
        self._space = space
        self._judge = judge

    def check(self, mask: EnvMask, action: EnvAction = None, allow_empty: bool = False) -> None:
        """As `DiscreteJudge.check`."""
        if action is not None:
            action = unpack(action, self._space)
        self._judge.check(mask, action, allow_empty)


Judge = DiscreteJudge | ContinuousJudge | PartsJudge | PackedJudge


def judge_for(action_space: Space[Any], mask_space: Space[Any] | None) -> Judge:
    """A judge that needs no head. It takes masks in the same form as the head from `head_for` does."""
    if isinstance(action_space, PackedSpace):
        return PackedJudge(action_space, judge_for(action_space.unpacked, mask_space))
    parts = parts_of(action_space)
    if parts is not None:
        masks = parts_of(mask_space) or {}
        return PartsJudge({key: in_part(key, judge_for, part, masks.get(key)) for key, part in parts.items()})
    if is_continuous(action_space):
        return ContinuousJudge(action_space.shape or ())
    form = form_for(action_space, flag_space_of(mask_space))
    return DiscreteJudge(form, Grid.of(action_space).start)


def policy_under(head: Head, mask: EnvMask, mask_space: Space[Any]) -> Distribution:
    """A policy that allows exactly the actions which `head` allows under one step's mask. Raises if there are none."""
    params = zero_params(head)
    tensors = map_leaves(lambda values, _: as_tensor(values), mask, mask_space)
    with torch.no_grad():
        # Any other head raises by itself. This one would meet the dead end only on drawing a path.
        if head.follows_paths and head.is_empty(params, tensors):
            raise NoLegalAction("No legal action: every path is a dead end.")
        policy: Distribution = head(params, tensors)
    return policy


def check_allowed(policy: Distribution, action: EnvAction, space: Space[Any]) -> None:
    """Raises `IllegalAction` if a policy with no batch dimensions gives the action probability 0.

    The error names the part and the axis as far as the policy's `parts` and `marginal` can tell.
    """
    if _allows(policy, action, space):
        return
    spaces = parts_of(space)
    if spaces is None:
        axis = _illegal_axis(policy, action)
        if axis is not None:
            raise IllegalAction.of(action, f" on axis {axis}")
    else:
        actions = by_part(action, list(spaces), "action")
        for key, part in _illegal_part(policy, actions, space).items():
            in_part(key, check_allowed, part, actions[key], spaces[key])
    raise IllegalAction.of(action)


def _allows(policy: Distribution, action: EnvAction, space: Space[Any]) -> bool:
    if parts_of(space) is None:  # torch's own distributions take only tensors
        action = as_tensor(action)
    return bool(policy.log_prob(action).isfinite())


def _illegal_part(
    policy: Distribution, actions: dict[Hashable, EnvAction], space: Space[Any]
) -> dict[Hashable, Distribution]:
    """The first part that applies and is illegal, as a dict of one item. It is empty if that cannot be told.

    A part that does not apply may hold any value, and only the whole policy knows which parts apply. So illegal values
    are replaced by legal ones until the policy allows the action. That goes from the last part to the first, because
    whether a part applies depends on earlier ones.
    """
    parts = getattr(policy, "parts", None)
    if not isinstance(parts, Mapping):
        return {}
    spaces = parts_of(space) or {}
    repaired = dict(actions)
    for key, part in reversed(list(parts.items())):
        with contextlib.suppress(ValueError):  # the value of an idle part may even be out of range
            if _allows(part, actions[key], spaces[key]):
                continue
        try:
            repaired[key] = part.mode
        except NotImplementedError:
            return {}
        if _allows(policy, nest_like(space, repaired), space):
            return {key: part}
    return {}


def _illegal_axis(policy: Any, action: EnvAction) -> int | None:
    """The first axis whose value is illegal, if the policy has a probability for each value of each axis."""
    values = np.ravel(action)
    try:
        marginals = [policy.marginal(axis) for axis in range(len(values))]
        is_per_axis = policy.probs.shape[-1] == sum(marginal.probs.shape[-1] for marginal in marginals)
    except (AttributeError, NotImplementedError, ValueError):  # not categorical
        return None
    if not is_per_axis:
        return None
    for axis, marginal in enumerate(marginals):
        if not marginal.log_prob(torch.tensor(values[axis])).isfinite():
            return axis
    return None
