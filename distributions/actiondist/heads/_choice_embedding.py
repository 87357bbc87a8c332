"""How the default scorers of an autoregressive head see the earlier choices."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from actiondist._random import private_rng
from actiondist._stored import Stored
from actiondist._tensors import constant
from actiondist._types import Action
from actiondist.distributions._actions import flatten
from actiondist.heads._head import Head
from actiondist.heads._spec import HeadSpec, zero_params

_SAMPLES = 1024  # from which to estimate a mean and a standard deviation


class ChoiceEmbedding(Stored, nn.Module):
    """A vector for an action: a learned one for each discrete element, and a linear map of the others.

        embedding = sum over discrete elements i of table[i, action[i]] + linear((continuous - center) / scale)

    Args:
        ranges: The values of each element, or None for a continuous one.
        center: A typical value of each element.
        scale: Its typical spread.
        size: The width of the vector.
        saves_scaling: Whether `center` and `scale` go in the `state_dict`, as another instance may have others.
    """

    scaling: Tensor | None

    _derived = ("_discrete", "_offsets", "_continuous")

    def __init__(
        self,
        ranges: list[range | None],
        center: list[float],
        scale: list[float],
        size: int,
        saves_scaling: bool = False,
    ) -> None:
        super().__init__()
        self.ranges = ranges
        self.center = center
        self.scale = scale
        self.size = size
        self._discrete = tuple([i for i, values in enumerate(ranges) if values is not None])
        self._continuous = tuple([i for i, values in enumerate(ranges) if values is None])

        # The discrete elements share one table, in which each has a block of rows.
        blocks = [values for values in ranges if values is not None]
        *first_rows, table_size = [0, *itertools.accumulate(map(len, blocks))]
        self._offsets = tuple([row - values.start for row, values in zip(first_rows, blocks, strict=True)])
        self.table = nn.Embedding(table_size, size) if blocks else None
        self.linear = nn.Linear(len(self._continuous), size, bias=False) if self._continuous else None
        if self.table is not None:  # so that their sum has a variance of 1
            self.table.weight.data.div_(len(blocks) ** 0.5)
        if saves_scaling:
            self.register_buffer("scaling", torch.tensor([center, scale]))

    @classmethod
    def for_head(cls, head: Head, spec: HeadSpec, size: int) -> ChoiceEmbedding:
        """Continuous actions are standardised by the head's own mean and standard deviation, at `params` of zero."""
        ranges = list(spec.ranges)
        if head.follows_paths and not isinstance(spec.example, Tensor):
            ranges = [None] * len(ranges)  # stored weights have a linear map for all elements of such a part
        center = [0.0] * len(ranges)
        scale = [1.0] * len(ranges)
        saves_scaling = False
        if ranges[0] is None and isinstance(spec.example, Tensor):
            policy = head.distribution(head.padding_logits(zero_params(head)))
            with contextlib.suppress(NotImplementedError):
                center, scale = policy.mean.flatten().tolist(), policy.stddev.flatten().tolist()
                saves_scaling = len(head.state_dict()) > 0  # its weights may have been drawn at random
            if any(math.isnan(moment) for moment in center + scale):  # it has no closed forms for them
                with private_rng(0):
                    samples = head(zero_params(head)).sample(torch.Size([_SAMPLES])).reshape(_SAMPLES, -1)
                spread = samples.std(0)
                center = samples.mean(0).tolist()
                scale = torch.where(spread > 0, spread, 1.0).tolist()
                saves_scaling = True
        return cls(ranges, center, scale, size, saves_scaling)

    def _arguments(self) -> dict[str, Any]:
        return {"ranges": self.ranges, "center": self.center, "scale": self.scale, "size": self.size}

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Format 2 did not store the scaling.
        scaling = getattr(self, "scaling", None)
        if scaling is not None:
            state_dict.setdefault(f"{prefix}scaling", scaling)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, action: Action, example: Action, like: Tensor) -> Tensor:
        """The vectors `(..., size)` for actions that nest like `example`, with the dtype of `like`."""
        if self.linear is None:
            return self._embed_discrete(action, example, like)
        if self.table is None:
            return self._embed_continuous(action, example, like)
        return self._embed_discrete(action, example, like) + self._embed_continuous(action, example, like)

    def _embed_discrete(self, action: Action, example: Action, like: Tensor) -> Tensor:
        assert self.table is not None
        if isinstance(action, Tensor) and isinstance(example, Tensor) and example.dim() == 0:  # a single choice
            vector: Tensor = self.table(action.long() + self._offsets[0])
            return vector
        elements = flatten(action, example, torch.long).index_select(-1, constant(self._discrete, like))
        vectors: Tensor = self.table(elements + constant(self._offsets, like))
        return vectors.sum(-2)

    def _embed_continuous(self, action: Action, example: Action, like: Tensor) -> Tensor:
        assert self.linear is not None
        scaling = getattr(self, "scaling", None)
        if scaling is None:
            scaling = constant((*self.center, *self.scale), like, like.dtype).view(2, -1)
        center, scale = scaling.unbind()
        standardised = (flatten(action, example, like.dtype) - center) / scale
        elements = standardised.index_select(-1, constant(self._continuous, like))
        vectors: Tensor = self.linear(elements.to(self.linear.weight))
        return vectors
