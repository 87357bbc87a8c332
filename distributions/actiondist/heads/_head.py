"""What a head is."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from actiondist._nested import parts_in
from actiondist._stored import Stored
from actiondist._tensors import is_eager
from actiondist._types import Action, ActionLike, ArrayLike, Mask, ParsedMask
from actiondist._waits import wait_once, with_checks_in_place
from actiondist.heads._spec import HeadSpec, KeyPath, find_example, find_spec, with_known_ranges
from actiondist.masks._flags import as_values, shape_of
from actiondist.masks._functions import is_function
from actiondist.masks._legal_indices import LegalIndices
from actiondist.masks._parsed import LIMIT_KEYS, Limits, flags_in, is_blank

if TYPE_CHECKING:
    assignable_property = property
else:

    class assignable_property:
        """A property that an instance may replace by assignment, as a head from before it existed may do."""

        def __init__(self, getter: Callable[[object], object]) -> None:
            self.getter = getter
            self.__doc__ = getter.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return self.getter(instance)


class Head(Stored, nn.Module):
    """Turns a network's output into a distribution over actions, in two stages.

    A head is `param_size`, `logits` and `distribution`. The other members have defaults, which suit most heads.
    Containers and adapters know a head by these public members alone.

    Attributes:
        param_size: How wide the network's output must be.
        follows_paths: True if final logits can hold only one action's path, as later choices need weights. Then
            `forward` gives the whole policy, `policy.along(action).logits` are that action's final logits, and
            `logits` gives those of a drawn one.
    """

    param_size: int
    follows_paths = False

    _derived: ClassVar[tuple[str, ...]] = ("_found_spec", "_found_example")
    _found_spec: HeadSpec | None = None
    _found_example: Action | None = None

    def forward(self, params: Tensor, mask: Mask = None) -> Distribution:
        """`distribution(logits(params, mask))`. Override those two and not this: frameworks call them separately."""
        return wait_once(lambda: self.distribution(self.logits(params, mask)), params)

    @abc.abstractmethod
    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The final logits `(..., width)` for the network's output `(..., param_size)`.

        They carry everything that depends on weights or on the state, in a layout that only this head
        needs to know. A mask of None allows every action.

        Raises:
            NoLegalAction: If a row is infeasible.
            InvalidInput: If a row's input is faulty.
        """

    @abc.abstractmethod
    def distribution(self, logits: Tensor) -> Distribution:
        """The distribution that final logits describe. It uses no weights, so stored logits rebuild a policy."""

    @assignable_property
    def spec(self) -> HeadSpec:
        """The head's description. By default it is found by trying the head, once.

        To declare a field, override this property with `dataclasses.replace(super().spec, ...)`.
        """
        if self._found_spec is None:
            knows_when_empty = overrides(self, Head, "is_empty")
            spec = with_checks_in_place(lambda: find_spec(self, knows_when_empty, self._limits_of_parts()))
            self._found_spec = with_known_ranges(spec, self._ranges_of_parts())
        return self._found_spec

    @assignable_property
    def has_greedy_mode(self) -> bool:
        """Whether `mode` makes one choice after another, and so need not be the most probable action.

        By default it does if the head follows paths, or holds a head whose mode is greedy.
        """
        inner_heads = [module for module in self.modules() if isinstance(module, Head) and module is not self]
        return self.follows_paths or any(head.has_greedy_mode for head in inner_heads)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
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

    def read_mask(self, mask: Mask, params: Tensor) -> ParsedMask:
        """The mask as tensors that start with the batch dimensions, in a form that `logits` takes.

        Reading the result again changes nothing. Its type says what it is: a tensor of flags, `LegalIndices`,
        `Limits`, or a dict or tuple with a mask for each part.

        By default a tensor's last dimension is its own, and so are any others that come after the batch's. A dict with
        no keys but `legal`, `low`, `high` and `costs` is `Limits`, unless the action has parts of those names.
        """
        parsed = _with_batch(mask, params)
        has_limit_keys = isinstance(parsed, dict) and all([key in ("legal", *LIMIT_KEYS) for key in parsed])
        if not has_limit_keys:
            return parsed
        entries: dict[Any, Any] = parts_in(parsed)
        if self._found_example is None:  # not `spec.example`, since finding the spec reads masks
            self._found_example = find_example(self)
        if entries.keys() <= parts_in(self._found_example).keys():
            return parsed
        return Limits(entries)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The infeasible rows, found without raising. By default, those whose mask is all zeros.

        A row with faulty input is invalid and not empty, so that it is never silently masked.
        """
        all_banned = params.isneginf().all(-1)
        return all_banned | is_blank(self.read_mask(mask, params), all_banned)

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which the mask switches this head off, if it is an entity's head or an optional part.

        By default, those whose flags are all zeros, unless the head has an action under that mask.
        """
        parsed = self.read_mask(mask, params)
        blank = is_blank(parsed, params[..., 0])
        if is_eager(params) and spec_of(self).mask != "other":  # a shortcut: such flags allow nothing if all are 0
            return blank
        # Zeros in all the flags of parts or limits say that it is off, even if that allows an empty subset.
        if isinstance(parsed, (dict, tuple)) and all([flags.dtype == torch.bool for flags in flags_in(parsed)]):
            return blank
        return blank & self.is_empty(params, parsed)

    def padding_logits(self, like: Tensor) -> Tensor:
        """Final logits `(width,)` of any valid policy, for rows that do not count. They have the dtype of `like`."""
        with torch.no_grad():
            return self.logits(like.new_zeros(1, self.param_size), None)[0]

    def declare_mask(self, example: Mask) -> None:
        """Tells the head the form of its masks, where their shape could be read in two ways. By default it is ignored.

        Args:
            example: One row's mask, without batch dimensions, that holds the highest values that may occur.
        """

    def _ranges_of_parts(self) -> list[range | None]:
        """For a container, `spec.ranges` as its parts declare them."""
        return []

    def _limits_of_parts(self) -> list[KeyPath]:
        """For a container, the keys that lead to each limit that its parts declare."""
        return []


def overrides(head: Head, base: type, *methods: str) -> bool:
    """Whether a subclass or this instance has its own version of one of these methods of `base`."""
    for name in methods:  # noqa: SIM110 (this runs on every step)
        if name in head.__dict__ or getattr(type(head), name) is not getattr(base, name):
            return True
    return False


def spec_of(head: Head) -> HeadSpec:
    """`head.spec`, or the default if the head uses that name for something else."""
    spec: object = head.spec
    if isinstance(spec, HeadSpec):
        return spec
    default: HeadSpec = vars(Head)["spec"].__get__(head)
    return default


def _with_batch(mask: Mask, params: Tensor) -> ParsedMask:
    """Expands each array in a mask to the batch, knowing nothing of its meaning."""
    if mask is None or is_function(mask):
        return mask
    if isinstance(mask, Mapping):
        return {key: _with_batch(part, params) for key, part in mask.items()}
    if isinstance(mask, LegalIndices):
        return LegalIndices(_array_with_batch(mask.indices.to(params.device), params))
    if isinstance(mask, tuple) and not _is_one_row(mask):
        return tuple([_with_batch(part, params) for part in mask])
    return _array_with_batch(as_values(mask, params.device), params)


def _array_with_batch(values: Tensor, params: Tensor) -> Tensor:
    batch = params.shape[:-1]
    row = values.shape[-1:]
    if values.dim() > len(batch):
        row = values.shape[len(batch) :]
    return values.expand(torch.broadcast_shapes(values.shape, batch + row))


def _is_one_row(mask: tuple[Mask, ...]) -> bool:
    """Whether a tuple holds numbers, and not a mask for each part."""
    holds_masks = any([part is None or isinstance(part, (Mapping, LegalIndices)) for part in mask])
    return not holds_masks and len(shape_of(mask)) <= 1
