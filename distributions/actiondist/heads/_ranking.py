"""The head for distinct items in order.

This module uses public names only, as a user's would.
"""

from __future__ import annotations

import dataclasses
import math
import operator

import torch
from torch import Tensor

from actiondist import Head, HeadSpec, InvalidInput, NoLegalAction
from actiondist.authoring import Mask, as_scores, can_check, has_fault, read_flags
from actiondist.distributions._ranking import Ranking


class RankingHead(Head):
    """`k` distinct items of `n`, in order (Plackett-Luce). Actions are `(..., k)`, and the mask is a flag per item.

    The entropy has no closed form. It is estimated along one ranking, without bias in the value or the gradient.

    Args:
        n: The number of items, which is also `param_size`.
        k: The number of places.
        validate_args: False skips the checks on values.

    Examples:
        >>> RankingHead(4, 2)(torch.tensor([1.0, 4.0, 2.0, 3.0]), mask=[1, 0, 1, 1]).mode
        tensor([3, 2])
    """

    _validate = True  # for a pickle from before `validate_args`

    def __init__(self, n: int, k: int, *, validate_args: bool | None = None) -> None:
        super().__init__()
        if not all(hasattr(size, "__index__") and size >= 1 for size in (n, k)):
            raise ValueError(f"n and k must be positive integers, not {n!r} and {k!r}.")
        if k > n:
            raise ValueError(f"A ranking of {k} distinct items needs at least that many, but n is {n}.")
        self.n = operator.index(n)
        self.k = operator.index(k)
        self.param_size = self.n
        self._validate = validate_args is not False

    def extra_repr(self) -> str:
        return f"n={self.n}, k={self.k}"

    @property
    def spec(self) -> HeadSpec:
        return dataclasses.replace(super().spec, on_empty="raise")

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores, with -inf where illegal."""
        logits = self._masked_scores(params, mask)
        self._check(logits)
        return logits

    def distribution(self, logits: Tensor) -> Ranking:
        logits = as_scores(logits, self.n)
        self._check(logits)
        return Ranking(logits.clone(), self.k, validate=self._validate)

    def read_mask(self, mask: Mask, params: Tensor) -> Tensor | None:
        if mask is None:
            return None
        return read_flags(mask, self.n, params, check=self._validate)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self._num_legal(self._masked_scores(params, mask)) < self.k

    def _masked_scores(self, params: Tensor, mask: Mask) -> Tensor:
        params = as_scores(params, self.n, "params")
        flags = self.read_mask(mask, params)
        if flags is None:
            return params.clone()
        return torch.where(~flags, -math.inf, params)  # `~` copies them, so the caller may edit theirs

    def _num_legal(self, logits: Tensor) -> Tensor:
        return self.n - torch.count_nonzero(logits.isneginf(), -1)

    def _check(self, logits: Tensor) -> None:
        if not self._validate or not can_check(logits):
            return
        logits = logits.detach()
        if has_fault(~(logits.amax(-1) < math.inf)):
            *row, item = map(int, (logits.isnan() | logits.isposinf()).nonzero()[0])
            value = "NaN" if logits[(*row, item)].isnan() else "+inf"
            raise InvalidInput(
                f"The logit of a legal action is {value} in {{row}}, axis 0, slot {item}. The network has probably "
                "diverged: check the observations for NaN, and lower the learning rate.",
                row=row,
            )
        num_legal = self._num_legal(logits)
        has_too_few = num_legal < self.k
        if has_fault(has_too_few):
            raise NoLegalAction(
                f"No legal action in {{row}}: a ranking needs {self.k} legal items, and it has "
                f"{int(num_legal[has_too_few][0])}. Add dummy items that stand for an empty place.",
                rows=has_too_few,
            )
