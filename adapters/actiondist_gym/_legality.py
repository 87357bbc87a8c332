"""Judging one action by one mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray

from actiondist._checks import check_actions, check_not_empty, in_part
from actiondist._tensors import Action, Mask
from actiondist.distributions._composite import Composite, by_part
from actiondist.masks._flags import as_flags
from actiondist.masks._limits import read_bounds, read_totals
from actiondist_gym._mask_forms import form_for
from actiondist_gym._spaces import Grid, is_continuous, parts_of

_CPU = torch.device("cpu")


class IllegalAction(ValueError):
    """The mask was read, and it forbids the action."""


class Legality:
    """Reads masks as the head from `head_for` would, from the spaces alone."""

    def __init__(self, action_space: Space[Any], mask_space: Space[Any] | None) -> None:
        parts, masks = parts_of(action_space), parts_of(mask_space) or {}
        self._parts: dict[Any, Legality] = {
            key: in_part(key, Legality, part, masks.get(key)) for key, part in (parts or {}).items()
        }
        self._shape = action_space.shape or ()
        self._is_discrete = parts is None and not is_continuous(action_space)
        if self._is_discrete:
            flags = masks.get("legal") if isinstance(mask_space, spaces.Dict) else mask_space
            self._grid, self._form = Grid.of(action_space), form_for(action_space, flags)
            self._starts = np.cumsum([0, *self._form.softmaxes()[:-1]])

    def check(self, mask: Mask, action: Action = None, *, allow_empty: bool = False) -> None:
        """Raises, naming the part and the axis, if the mask is empty or forbids the action.

        With `allow_empty`, a part or an axis that has an empty mask is taken not to apply.
        """
        if self._parts:
            keys = list(self._parts)
            masks, actions = by_part(mask, keys, "mask"), by_part(action, keys, "action")
            for key, part in self._parts.items():
                in_part(key, lambda: part.check(masks.get(key), actions.get(key), allow_empty=allow_empty))  # noqa: B023
        elif isinstance(mask, Mapping):
            self._check_limits(mask, action, allow_empty)
        elif self._is_discrete:
            self._check_axes(mask, action, allow_empty)
        elif mask is not None:
            as_flags(mask)  # a switch, which forbids nothing

    def _check_limits(self, mask: Mapping[str, Any], action: Action, allow_empty: bool) -> None:
        """Those that the mask gives. Only a head knows its own."""
        if not self._is_discrete:
            limits = read_bounds(mask, self._shape, torch.zeros(1))
        else:
            limits = read_totals(mask, self._form, torch.zeros(1))
            self._check_axes(mask.get("legal"), action, allow_empty)
        low, high = (limits[key].numpy() if key in limits else end for key, end in (("low", -np.inf), ("high", np.inf)))
        if not np.all(low <= high):
            raise ValueError(f"No legal action: the lower limit {low} is above the upper, {high}.")
        if action is None:
            return
        value = np.asarray(action)
        if self._is_discrete:
            slots = self._slots(action)
            value = limits["costs"].numpy()[self._starts + slots].sum() if "costs" in limits else slots.sum()
        rounded = [np.asarray(each, np.float32) for each in (low, value, high)]  # as a float32 network gives it
        if not np.all((rounded[0] <= rounded[1]) & (rounded[1] <= rounded[2])):
            total = f"its costs add up to {value}, " if self._is_discrete else ""
            raise IllegalAction(f"The action {np.asarray(action).tolist()} is illegal: {total}outside {low} to {high}.")

    def _check_axes(self, mask: Mask, action: Action, allow_empty: bool) -> None:
        form = self._form
        flags = np.ones(sum(form.softmaxes()), bool) if mask is None else form.read(mask, (), _CPU).numpy()
        if flags.ndim != 1:
            raise ValueError(f"A mask of shape {np.shape(mask)} does not fit one action.")
        legal = np.zeros(len(self._starts), bool) if action is None else flags[self._starts + self._slots(action)]
        if legal.all():
            return
        empty = ~np.logical_or.reduceat(flags, self._starts)
        if not allow_empty:
            check_not_empty(torch.from_numpy(empty))
        if action is not None and not (legal | empty).all():
            where = "" if form.kind == "tuples" else f" on axis {(legal | empty).argmin()}"
            raise IllegalAction(f"The action {np.asarray(action).tolist()} is illegal{where}.")

    def _slots(self, action: Action) -> NDArray[Any]:
        values, grid = np.asarray(action), self._grid
        if values.size != len(grid.nvec):
            raise ValueError(f"The action {values.tolist()} does not have the shape {grid.shape}.")
        axes = values.ravel() - np.array(grid.start)
        if ((axes < 0) | (axes >= grid.nvec) | (axes % 1 != 0)).any():
            check_actions(torch.from_numpy(axes), grid.nvec)
        slots = axes.astype(int)
        return np.array([np.ravel_multi_index(tuple(slots), grid.nvec)]) if self._form.kind == "tuples" else slots


def check_allowed(policy: Any, action: Action) -> None:
    """Raises, naming the part, unless a distribution allows the single action."""
    if policy.log_prob(action).isfinite():
        return
    if isinstance(policy, Composite):
        values, applies = policy._with_placeholders(by_part(action, list(policy.parts), "action"))
        for key, part in policy._parts.items():
            if applies.get(key, True):
                in_part(key, check_allowed, part, values[key])
    base, where = getattr(policy, "base", policy), ""
    if not getattr(base, "_is_joint", True):
        chosen = np.ravel(action) if base is policy else policy.grid.to_axes(action)
        legal = [axis[int(value)].isfinite() for axis, value in zip(base.logits.split(base.nvec), chosen, strict=True)]
        where = f" on axis {legal.index(False)}"
    raise ValueError(f"The action {np.asarray(action).tolist()} is illegal{where}.")
