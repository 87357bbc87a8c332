"""The head for actions under any constraints that combine.

Beside its own distribution and compiler, this module uses public names only, as a user's would.
"""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from actiondist import Head, HeadSpec, InvalidInput, Limits, MultiCategoricalHead, NoLegalAction
from actiondist.authoring import (
    ActionLike,
    ArrayLike,
    Mask,
    as_scores,
    as_tensor,
    can_check,
    has_fault,
    read_bounds,
    read_flags,
)
from actiondist.constraints._compile import Constraints, compile_constraints
from actiondist.distributions._constrained import Constrained, check_constrained, has_legal_action
from actiondist.distributions._graph_distribution import check_scores

if TYPE_CHECKING:
    from actiondist._types import OnEmpty, ParsedMask
    from actiondist.heads._axis_transforms import Transforms


class _Given(NamedTuple):
    """What a mask gives, with all the batch dimensions.

    Attributes:
        flags: Bools `(..., sum(nvec))`, or None.
        starts: An index `(...)` for each constraint that has one. It may be faulty.
        is_dict: Whether the mask was a dict.
    """

    flags: Tensor | None
    starts: dict[Any, Tensor]
    is_dict: bool

    def as_mask(self) -> ParsedMask:
        if not self.is_dict:
            return self.flags
        mask: dict[Hashable, ParsedMask] = {}
        if self.flags is not None:
            mask["legal"] = self.flags
        if self.starts:
            # As limits, so that 0 is not taken for a flag, and with a dimension of their own, as containers expect.
            mask["start"] = Limits({name: index.unsqueeze(-1) for name, index in self.starts.items()})
        return mask


class ConstrainedHead(Head):
    """A value on each axis, such that all the constraints hold. Actions are `(..., len(nvec))`.

    Each legal action has a probability proportional to `exp` of the sum of its scores, so zeros are uniform over them.
    The constraints are compiled into a graph when the head is built. It keeps that graph and not their functions.

    The mask is flags as for `MultiCategoricalHead`, or a dict with any of `legal`, those flags, and `start`. That is a
    dict from a constraint's name to an index for each row, which picks from its `starts`.

    Args:
        nvec: The number of values on each axis. `param_size` is their sum.
        constraints: A list or a dict of those in `actiondist.constraints`. In a list, a name is a position.
        transforms: Applied to every axis, or a dict from an axis's number to its own.
        on_empty: What a row with no legal action does: `"raise"`, or become `"uniform"` as if it had no mask. An index
            that is not one of the starts raises `InvalidInput` in both cases.
        validate_args: False skips the checks on values. A row with no legal action then gives an illegal one.

    Raises:
        ValueError: If the constraints contradict each other, or their graph has more than 2,000,000 edges.

    Examples:
        >>> from actiondist.constraints import AllDifferent, Sum
        >>> head = ConstrainedHead([4, 4], [AllDifferent(), Sum([0, 1, 2, 3] * 2, high=2)])
        >>> head(torch.zeros(8)).probs
        tensor([0.5000, 0.2500, 0.2500, 0.0000, 0.5000, 0.2500, 0.2500, 0.0000])
    """

    def __init__(
        self,
        nvec: Sequence[int],
        constraints: Constraints,
        *,
        transforms: Transforms = (),
        on_empty: OnEmpty = "raise",
        validate_args: bool | None = None,
    ) -> None:
        super().__init__()
        # The same axes without the constraints check the arguments, and know how to transform, read flags and force.
        free_axes = MultiCategoricalHead(nvec, transforms=transforms, on_empty=on_empty)
        self.nvec = free_axes.nvec
        self.param_size = free_axes.param_size
        self.transforms = free_axes.transforms
        # Pickles hold the rest by these names.
        self._free_axes = MultiCategoricalHead(self.nvec, validate_args=validate_args)
        self._tables, self._num_starts = compile_constraints(constraints, self.nvec)
        self._on_empty = on_empty
        self._validate = validate_args is not False

    def extra_repr(self) -> str:
        names = reprlib.repr(list(self._num_starts))
        return f"nvec={reprlib.repr(self.nvec)}, constraints={names}, edges={self._tables.num_edges}"

    @property
    def spec(self) -> HeadSpec:
        limit_shapes: dict[tuple[Hashable, ...], tuple[int, ...]] = {("start", name): (1,) for name in self._num_starts}
        return dataclasses.replace(super().spec, limit_shapes=limit_shapes, on_empty=self._on_empty)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores after the transforms, -inf where the flags forbid them, and then one number for the starts."""
        params = as_scores(params, self.param_size, "params")
        given = self._read(mask, params)
        logits = self._unchecked_logits(params, given)
        if self._validate and given.starts and can_check(logits):
            self._check_starts(given)
        if self._on_empty == "uniform":
            logits = torch.where(has_legal_action(logits, self._tables).unsqueeze(-1), logits, 0.0)
            if self._validate:
                check_scores(logits, self.nvec)
        elif self._validate:
            check_constrained(logits, self._tables)
        return logits

    def distribution(self, logits: Tensor) -> Constrained:
        is_rounded = isinstance(logits, Tensor) and logits.is_floating_point() and logits.element_size() <= 2
        if is_rounded and self._tables.num_starts > 2 / torch.finfo(logits.dtype).eps:
            raise ValueError(
                f"Final logits in {logits.dtype} cannot tell {self._tables.num_starts} starts apart. Store them in "
                "float32, as `logits` gives them."
            )
        logits = as_scores(logits, self.param_size + 1)
        return Constrained(logits.clone(), self._tables, self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        """Like `Head.force`. An action that breaks a constraint cannot be forced."""
        only_action = as_tensor(self._free_axes.force(None, action, where))
        is_forced = as_tensor(where, only_action.device).bool()
        zeros = torch.zeros_like(only_action, dtype=torch.float32)
        given = self._read(mask, zeros)
        flags = only_action
        if given.flags is not None:
            flags = flags & given.flags
        starts = given.starts

        if self._on_empty == "uniform":  # an empty row is as if it had no mask, and it may be padding
            is_unmasked = is_forced & self._is_empty(zeros, given)
            flags = flags | (only_action & is_unmasked.unsqueeze(-1))
            starts = {name: index.masked_fill(is_unmasked, 0) for name, index in starts.items()}
            is_forced = is_forced & ~is_unmasked
        forced = _with_one_batch(_Given(flags, starts, given.is_dict), zeros)

        forces_nothing = flags.is_cpu and can_check(flags) and not is_forced.any()
        if self._validate and can_check(flags) and not forces_nothing:
            is_illegal = is_forced & self._is_empty(zeros, forced)
            if has_fault(is_illegal):
                raise NoLegalAction(
                    "The forced action is illegal in {row}. Force it only where the mask and the constraints allow it.",
                    rows=is_illegal,
                )
        return forced.as_mask()

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        return self._read(mask, params).as_mask()

    def declare_mask(self, example: Mask) -> None:
        self._free_axes.declare_mask(example)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_scores(params, self.param_size, "params")
        return self._is_empty(params, self._read(mask, params))

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows whose flags are all zeros."""
        given = self._read(mask, params)
        if given.flags is None:
            return torch.zeros_like(params[..., 0], dtype=torch.bool)
        return ~given.flags.any(-1)

    def padding_logits(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.param_size + 1)

    # Reading masks

    def _read(self, mask: Mask, params: Tensor) -> _Given:
        if not isinstance(mask, Mapping):
            return _Given(self._read_flags(mask, params), {}, is_dict=False)
        entries = dict(mask)  # iterating over a TensorDict would give its rows
        if any([key not in ("legal", "start") for key in entries]):
            raise ValueError(
                f"The mask must be flags, or a dict with any of 'legal' and 'start', but has the keys {list(entries)}."
            )
        flags = self._read_flags(entries.get("legal"), params)
        starts = self._read_starts(entries.get("start"), params)
        return _with_one_batch(_Given(flags, starts, is_dict=True), params)

    def _read_flags(self, mask: Mask, params: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if isinstance(mask, Mapping):
            raise ValueError(f"The mask's 'legal' must be flags, but it is a dict with the keys {list(dict(mask))}.")
        flags = self._free_axes.read_mask(mask, params)
        if isinstance(flags, Tensor):
            return flags
        return read_flags(flags, self.param_size, params, check=self._validate)  # the indices of a single axis

    def _read_starts(self, starts: Mask, params: Tensor) -> dict[Any, Tensor]:
        if starts is None:
            return {}
        if not isinstance(starts, Mapping) or any([name not in self._num_starts for name in dict(starts)]):
            raise ValueError(
                f"The mask's 'start' must be a dict from any of the constraints' names, {list(self._num_starts)}, to "
                f"an index, unlike {reprlib.repr(starts)}."
            )
        indices = {}
        for name, index in dict(starts).items():
            if index is None:
                continue
            try:
                indices[name] = _read_index(index, params, was_read=isinstance(starts, Limits))
            except (TypeError, ValueError, RuntimeError) as error:
                raise ValueError(
                    f"The start of {name!r} must be an index into its starts: one for all rows, or one for each row of "
                    f"the batch {tuple(params.shape[:-1])}. It is {reprlib.repr(index)}."
                ) from error
        return indices

    # Final logits, and the rows that have none

    def _unchecked_logits(self, params: Tensor, given: _Given) -> Tensor:
        scores = self.transforms(params)
        if given.flags is not None:
            scores = torch.where(~given.flags, -math.inf, scores)  # `~` copies them, so the caller may edit theirs

        # The indices are the digits of one number. Clamping changes no valid row, and keeps the others from raising.
        start_index = torch.zeros_like(scores[..., 0])
        place_value = 1
        for name, num_starts in reversed(list(self._num_starts.items())):
            if name in given.starts:
                index = given.starts[name].detach().to(scores).nan_to_num().clamp(0, num_starts - 1)
                start_index = start_index + place_value * index
            place_value *= num_starts
        scores = scores.expand(*start_index.shape, -1)
        return torch.cat([scores, start_index.unsqueeze(-1)], -1)

    def _is_empty(self, params: Tensor, given: _Given) -> Tensor:
        is_empty = ~has_legal_action(self._unchecked_logits(params, given), self._tables)
        for is_invalid in self._invalid_starts(given).values():
            is_empty = is_empty & ~is_invalid
        return is_empty

    def _invalid_starts(self, given: _Given) -> dict[Hashable, Tensor]:
        """For each index, the rows in which it picks no start. A row whose flags are all zeros may hold anything."""
        invalid = {}
        for name, index in given.starts.items():
            if not index.is_floating_point():
                index = index.float()  # a narrow integer could not hold the number of starts
            is_invalid = index != index.floor().clamp(0, self._num_starts[name] - 1)
            if given.flags is not None:
                is_invalid = is_invalid & given.flags.any(-1)
            invalid[name] = is_invalid
        return invalid

    def _check_starts(self, given: _Given) -> None:
        by_name = self._invalid_starts(given)
        rows = torch.stack(list(by_name.values())).any(0)
        if not has_fault(rows):
            return
        row = tuple(map(int, rows.nonzero()[0]))
        name = next(name for name, is_invalid in by_name.items() if is_invalid[row])
        raise InvalidInput(
            f"The start of {name!r} is {given.starts[name][row].item()} in {{row}}, but must be an index into its "
            f"starts, from 0 to {self._num_starts[name] - 1}. Give the constraint every start that can occur, and keep "
            "the index out of any observation filter.",
            rows=rows,
        )


def _read_index(index: Mask, params: Tensor, was_read: bool) -> Tensor:
    """One number for each row, `(...)`, which may be given in any shape that a limit may."""
    if was_read:
        return read_bounds({"low": index}, (1,), params)["low"].squeeze(-1)
    return read_bounds({"low": index}, (), params)["low"]


def _with_one_batch(given: _Given, params: Tensor) -> _Given:
    """Expands all entries to one batch shape, which is larger than that of `params` if some entry's is."""
    batches = [index.shape for index in given.starts.values()]
    if given.flags is not None:
        batches.append(given.flags.shape[:-1])
    try:
        batch = torch.broadcast_shapes(params.shape[:-1], *batches)
    except RuntimeError:
        raise ValueError(f"The mask's entries have batch shapes that do not broadcast: {batches}.") from None
    starts = {name: index.expand(batch) for name, index in given.starts.items()}
    if given.flags is None:
        return given._replace(starts=starts)
    return given._replace(flags=given.flags.expand(*batch, -1), starts=starts)
