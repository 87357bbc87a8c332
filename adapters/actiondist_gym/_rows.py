"""A batch with one dimension, in which some rows may not count."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gymnasium import Space
from torch import Tensor

from actiondist import InvalidInput, NoLegalAction
from actiondist.authoring import ArrayLike, as_tensor, can_check
from actiondist.heads._padding import with_stand_ins
from actiondist_gym._spaces import map_leaves
from actiondist_gym._types import Observation

OnError = Callable[[ValueError], object]


class Rows(NamedTuple):
    """The input of one call of a `Decoder`.

    Attributes:
        scores: The network's output, `(rows, width)`.
        obs: Tensors `(rows, ...)`. A row that does not count holds a copy of one that does.
        live: A bool for each row, which is False if it does not count. None means that all count.
    """

    scores: Tensor
    obs: Observation
    live: Tensor | None = None

    def only(self, flags: Tensor) -> Rows:
        """The same rows, of which only these still count. The others get a stand-in, for the user's functions."""
        if self.live is not None:
            flags = flags & self.live
        if can_check(flags) and flags.all():
            return self
        return Rows(self.scores, with_stand_ins(self.obs, flags), flags)

    def that_count(self, flags: Tensor) -> Tensor:
        """A flag for each row, cleared in those that do not count."""
        if self.live is None:
            return flags
        return flags & self.live

    def none_count(self) -> bool:
        return self.live is not None and can_check(self.live) and not self.live.any()


def flatten_observation(obs: Observation, observation_space: Space[Any], scores: Tensor) -> Observation:
    """The observation as tensors with one batch dimension. `scores` gives its batch shape and the device."""
    batch = scores.shape[:-1]

    def flatten(value: ArrayLike, space: Space[Any]) -> Tensor:
        values = as_tensor(value, scores.device)
        row = values.shape[len(batch) :]
        is_scalar = not space.shape
        # Some frameworks give a Discrete a last dimension of 1.
        row_fits = row.numel() == 1 if is_scalar else len(row) > 0
        if values.shape[: len(batch)] != batch or not row_fits:
            raise ValueError(
                f"A part of the observation has the shape {tuple(values.shape)}, which does not fit {space} and "
                f"the network's batch of {tuple(batch)}."
            )
        if is_scalar:
            return values.reshape(-1)
        if len(batch) == 1:
            return values
        return values.reshape(-1, *row)

    return map_leaves(flatten, obs, observation_space)


def flatten_live(live: ArrayLike, scores: Tensor) -> Tensor:
    """A bool for each row. Dimensions of size 1 aside, `live` must be flat or shaped like the batch of `scores`."""
    flags = as_tensor(live, scores.device).bool()
    batch = scores.shape[:-1]
    is_flat = flags.shape == (math.prod(batch),)
    if not is_flat and [size for size in flags.shape if size != 1] != [size for size in batch if size != 1]:
        raise ValueError(f"live must have the network's batch shape, {tuple(batch)}, not {tuple(flags.shape)}.")
    return flags.reshape(-1)


def compute_rows(compute: Callable[[Rows], Tensor], rows: Rows, on_error: OnError | None) -> Tensor:
    """`compute(rows)`. With `on_error`, which gets the first error, it is repeated without the rows that one names."""
    is_first_error = True
    while True:
        try:
            with with_advice():
                return compute(rows)
        except (NoLegalAction, InvalidInput) as error:
            is_faulty = error.rows
            if on_error is None or is_faulty is None:
                raise
            if is_faulty.shape != rows.scores.shape[:1] or not rows.that_count(is_faulty).any():
                raise
            if is_first_error:
                on_error(error)
            is_first_error = False
            rows = rows.only(~is_faulty)


@contextlib.contextmanager
def with_advice() -> Iterator[None]:
    try:
        yield
    except NoLegalAction as error:
        error._add_context(
            before="The mask leaves no legal action on a live step, or forbids the forced one. ",
            after=" actiondist_gym.CheckMask finds the step. An adapter has no on_empty of its own: pass it a head, as "
            "in head=CategoricalHead(n, on_empty='uniform').",
        )
        raise
