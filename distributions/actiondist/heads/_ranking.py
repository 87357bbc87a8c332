"""The head for distinct items in order."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from actiondist._checks import NoLegalAction, first_true, name_row
from actiondist._tensors import Mask, as_scores, as_sizes, can_check
from actiondist.distributions._masking import final_logits
from actiondist.distributions._ranking import Ranking
from actiondist.heads._discrete import for_each_row
from actiondist.heads._head import Head
from actiondist.masks._forms import MaskForm


class RankingHead(Head):
    """`k` distinct items of `n`, in order (Plackett-Luce). Actions are `(..., k)`, and the mask is a flag per item.

    The entropy has no closed form. It is estimated along one ranking, with the right mean and the right mean gradient.

    Args:
        n: The number of items, which is also `param_size`.
        k: The number of places.

    Examples:
        >>> RankingHead(4, 2)(torch.tensor([1.0, 4.0, 2.0, 3.0]), mask=[1, 0, 1, 1]).mode
        tensor([3, 2])
    """

    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        self.n, self.k = as_sizes([n, k], "[n, k]")
        self.param_size = self.n
        if k > n:
            raise ValueError(f"A ranking of {k} distinct items needs at least that many, but n is {n}.")

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n, "k": self.k}

    def extra_repr(self) -> str:
        return f"n={self.n}, k={self.k}"

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The scores, with -inf where illegal."""
        params = as_scores(params, self.n, "params")
        return self._enough(final_logits(params, self.read_mask(mask, params), (self.n,), "raise", True))

    def distribution(self, logits: Tensor) -> Ranking:
        return Ranking(self._enough(as_scores(logits, self.n)).clone(), self.k)

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        if mask is None:
            return None
        return for_each_row(MaskForm("choice", (self.n,)).read(mask, params.shape[:-1], params.device), params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        legal = params != -math.inf
        return (legal if mask is None else legal & self.read_mask(mask, params)).sum(-1) < self.k

    def _enough(self, logits: Tensor) -> Tensor:
        if can_check(logits):
            legal = self.n - torch.count_nonzero(logits.isneginf(), -1)
            if (legal < self.k).any():
                row = first_true(legal < self.k)
                raise NoLegalAction(
                    f"No legal action in {name_row(row)}: a ranking needs {self.k} legal items, and it has "
                    f"{int(legal[tuple(row)])}. Add items that stand for an empty place."
                )
        return logits
