"""What a head is."""

from __future__ import annotations

import abc
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from actiondist._stored import PACKAGES, Stored, StoredByName
from actiondist._tensors import Action, Mask
from actiondist.distributions._foreign import complete
from actiondist.masks._flags import as_values, map_tensors, shape_of
from actiondist.masks._limits import flags_in


class Head(nn.Module, metaclass=StoredByName):
    """Turns a network's output into a distribution over actions, in two stages.

    A head is `param_size`, `logits` and `distribution`. The other methods have defaults, which suit most heads.

    Attributes:
        param_size: How wide the network's output must be.
        follows_paths: True if final logits can hold only one action's path, as later choices need weights. Then
            `forward` gives the whole policy, `policy.along(action).logits` are that action's final logits, and
            `logits` gives those of a drawn one.
    """

    param_size: int
    follows_paths = False

    def forward(self, params: Tensor, mask: Mask = None) -> Any:
        """Both stages. To change a head, override one of those: frameworks that store logits call them apart."""
        return self.distribution(self.logits(params, mask))

    @abc.abstractmethod
    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The final logits `(..., width)` for the network's output `(..., param_size)`.

        They carry everything that depends on weights or on the state, in a layout that only this head
        needs to know. A mask of None allows every action.
        """

    @abc.abstractmethod
    def distribution(self, logits: Tensor) -> Any:
        """The distribution that final logits describe. It uses no weights, so stored logits rebuild a policy."""

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        """A mask that leaves only `action` legal in the rows `where`, and keeps the other rows.

        A forced row has log-probability, entropy, KL and gradient 0, so an on-policy learner
        stays on-policy. By default a head cannot be forced.

        Args:
            mask: The mask to narrow, or None.
            action: One action for all rows, or one per row.
            where: A bool per row.

        Raises:
            ValueError: If `mask` forbids the action in a forced row.
        """
        raise ValueError(f"{type(self).__name__} cannot be forced. Give it a method force(mask, action, where).")

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        """The mask as tensors that start with the batch dimensions, in a form that `logits` takes.

        By default a tensor's last dimension is its own, and so are any others that come after the batch's.
        """
        if isinstance(mask, Mapping):
            return {key: Head.read_mask(self, part, params) for key, part in mask.items()}
        if isinstance(mask, tuple) and len(shape_of(mask)) > 1:
            return tuple([Head.read_mask(self, part, params) for part in mask])
        if mask is None or callable(mask):
            return mask
        values, batch = as_values(mask, params.device), params.shape[:-1]
        own = values.shape[len(batch) :] if values.dim() > len(batch) else values.shape[-1:]
        return values.expand(torch.broadcast_shapes(values.shape, batch + own))

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which nothing is legal, found without raising. By default, those whose mask is all zeros."""
        banned = params.isneginf().all(-1)
        return banned | is_blank(self.read_mask(mask, params), banned)

    def padding_logits(self, like: Tensor) -> Tensor:
        """Final logits `(width,)` of any valid policy, for rows that do not count. They have the dtype of `like`."""
        with torch.no_grad():
            return self.logits(like.new_zeros(1, self.param_size), None)[0]

    def _overrides(self, base: type, *methods: str) -> bool:
        """Whether a subclass or this instance has its own version of one of these methods of `base`."""
        for name in methods:  # noqa: SIM110 (this runs on every step)
            if name in self.__dict__ or getattr(type(self), name) is not getattr(base, name):
                return True
        return False


def is_blank(mask: Mask, rows: Tensor) -> Tensor:
    """Which rows of a mask from `read_mask` hold no flag that is set. `rows` is shaped like the batch."""
    parts = flags_in(mask)
    blank = torch.full_like(rows, len(parts) > 0, dtype=torch.bool)
    for part in parts:
        blank = blank & ~part.bool().unsqueeze(-1).flatten(rows.dim()).any(-1)
    return blank


def is_head(candidate: object) -> bool:
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in ("logits", "distribution"))


def as_head(candidate: Any) -> Head:
    """A `Head` for anything that has the three things."""
    if not is_head(candidate) or not hasattr(getattr(candidate, "param_size", None), "__index__"):
        raise TypeError(f"A head must be an instance with param_size, logits and distribution, unlike {candidate!r}.")
    if (
        isinstance(candidate, Stored)
        and getattr(getattr(candidate, "forward", None), "__module__", "").split(".")[0] not in PACKAGES
    ):
        warnings.warn(
            f"{type(candidate).__name__} overrides forward, which CompositeHead and RLlib never call. Override logits "
            "or distribution instead.",
            stacklevel=3,
        )
    return candidate if isinstance(candidate, Head) else AdoptedHead(candidate)


def as_part(candidate: Any) -> Head:
    """`as_head`, for a head within one that has closed forms."""
    head = as_head(candidate)
    if head.follows_paths:
        raise ValueError(
            f"{type(candidate).__name__} can be a part only of an AutoregressiveHead. Put the other parts in that too."
        )
    return head


class AdoptedHead(Stored, Head):
    """Gives the defaults to a head that does not inherit them."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head, self.param_size = head, operator.index(head.param_size)
        if not isinstance(head, nn.Module):  # whatever it learns must still be trained and saved
            for name, value in getattr(head, "__dict__", {}).items():
                if isinstance(value, (nn.Module, nn.Parameter)):
                    setattr(self, f"its_{name}", value)
        self.follows_paths = getattr(head, "follows_paths", False)

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head}

    def forward(self, params: Tensor, mask: Mask = None) -> Any:
        return self.head(params, mask) if self.follows_paths else super().forward(params, mask)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        logits: Tensor = self.head.logits(params, mask)
        return logits

    def distribution(self, logits: Tensor) -> Any:
        return self.head.distribution(logits)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        return getattr(self.head, "force", super().force)(mask, action, where)

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        return getattr(self.head, "read_mask", super().read_mask)(mask, params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return getattr(self.head, "is_empty", super().is_empty)(params, mask)

    def padding_logits(self, like: Tensor) -> Tensor:
        return getattr(self.head, "padding_logits", super().padding_logits)(like)


def zero_params(head: Head, *batch: int) -> Tensor:
    """A network's output to try a head on, where its weights are and in their dtype."""
    weight = next((w for w in (*head.parameters(), *head.buffers()) if w.is_floating_point()), None)
    like = torch.empty(0, device="cpu") if weight is None else weight.detach()
    return like.new_zeros(*batch, head.param_size)


def example_action(head: Head) -> Action:
    """One of a head's actions, on the CPU, and the same one each time."""
    policy = complete(head.distribution(head.padding_logits(zero_params(head))))
    try:
        action = policy.mode
    except NotImplementedError:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            action = policy.sample()
    return map_tensors(lambda values: values.detach().cpu(), action)
