"""Taking in any object that has the three things of a head, whether or not it inherits from `Head`."""

from __future__ import annotations

import operator
import warnings
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from actiondist._types import ActionLike, ArrayLike, Mask, ParsedMask
from actiondist.heads._head import Head
from actiondist.heads._spec import HeadSpec, find_spec


def is_head(candidate: object) -> bool:
    has_both_stages = hasattr(candidate, "logits") and hasattr(candidate, "distribution")
    return has_both_stages and not isinstance(candidate, type)


def as_head(candidate: object) -> Head:
    """A `Head` for anything that has `param_size`, `logits` and `distribution`."""
    has_size = hasattr(getattr(candidate, "param_size", None), "__index__")
    if not is_head(candidate) or not has_size:
        raise TypeError(f"A head must be an instance with param_size, logits and distribution, unlike {candidate!r}.")
    if not isinstance(candidate, Head):
        return AdoptedHead(candidate)
    if _overrides_only_forward(candidate):
        warnings.warn(
            f"{type(candidate).__name__} overrides forward, which CompositeHead and RLlib never call. Override logits "
            "or distribution instead.",
            stacklevel=3,
        )
    return candidate


def _overrides_only_forward(head: Head) -> bool:
    """Whether it inherits both stages from a complete head, and replaces `forward`."""
    for members in (vars(head), *map(vars, type(head).__mro__)):
        if "logits" in members or "distribution" in members:
            return False
        if "forward" in members:
            return True
    return False


class AdoptedHead(Head):
    """Forwards to a head that does not inherit from `Head`, and gives the defaults for what that lacks."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head
        self.param_size = operator.index(head.param_size)
        self.follows_paths = getattr(head, "follows_paths", False)
        if not isinstance(head, nn.Module):  # whatever it learns must still be trained and saved
            for name, value in getattr(head, "__dict__", {}).items():
                if isinstance(value, (nn.Module, nn.Parameter)):
                    setattr(self, f"its_{name}", value)

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head}

    @property
    def spec(self) -> HeadSpec:
        own = getattr(self.head, "spec", None)
        if isinstance(own, HeadSpec):
            return own
        if self._found_spec is None:
            self._found_spec = find_spec(self, knows_when_empty=hasattr(self.head, "is_empty"))
        return self._found_spec

    @property
    def has_greedy_mode(self) -> bool:
        return getattr(self.head, "has_greedy_mode", super().has_greedy_mode)

    def forward(self, params: Tensor, mask: Mask = None) -> Distribution:
        if not self.follows_paths:
            return super().forward(params, mask)
        policy: Distribution = self.head(params, mask)
        return policy

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        logits: Tensor = self.head.logits(params, mask)
        return logits

    def distribution(self, logits: Tensor) -> Distribution:
        policy: Distribution = self.head.distribution(logits)
        return policy

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        return getattr(self.head, "force", super().force)(mask, action, where)

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        return getattr(self.head, "read_mask", super().read_mask)(mask, params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return getattr(self.head, "is_empty", super().is_empty)(params, mask)

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        return getattr(self.head, "is_idle", super().is_idle)(params, mask)

    def padding_logits(self, like: Tensor) -> Tensor:
        return getattr(self.head, "padding_logits", super().padding_logits)(like)

    def declare_mask(self, example: Mask) -> None:
        getattr(self.head, "declare_mask", super().declare_mask)(example)


def as_part(candidate: object) -> Head:
    """`as_head`, for a head within one that has closed forms."""
    head = as_head(candidate)
    if head.follows_paths:
        raise ValueError(
            f"{type(candidate).__name__} can be a part only of an AutoregressiveHead. Put the other parts in that too."
        )
    return head
