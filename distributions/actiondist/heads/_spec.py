"""How a head describes itself, and the one place where that is found out by trying the head."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from actiondist._errors import RowError
from actiondist._nested import map_tensors, parts_in
from actiondist._random import private_rng
from actiondist._stored import StoredByName
from actiondist._types import Action, Mask, Shape
from actiondist.distributions._actions import ranges_of, size_of
from actiondist.distributions._foreign import as_policy
from actiondist.masks._parsed import LIMIT_KEYS, Limits

if TYPE_CHECKING:
    from actiondist.heads._head import Head

MaskKind = Literal["values", "tuples", "other"]
WhenEmpty = Literal["raise", "uniform", "unchecked"]
KeyPath = tuple[Hashable, ...]

_FLAG_DTYPES = (torch.bool, torch.int8, torch.float32)
_DRAWS = 16  # among which to find an action other than the mode


@dataclasses.dataclass(frozen=True, eq=False)
class HeadSpec(metaclass=StoredByName):
    """All that containers and adapters know about a head, beside its methods.

    Attributes:
        example: One action, on the CPU and without batch dimensions. It gives the structure, shapes and dtypes of all.
        ranges: For each element of an action, depth first, the whole numbers that it may be. None stands for an
            element that is continuous, or whose range is unknown.
        logit_size: The width of the final logits.
        mask: `"values"` if the mask may be a flag for each value of each element, side by side, `"tuples"` if it may
            be a flag for each whole action in row-major order, and else `"other"`.
        mask_dtype: The dtype in which the head takes such flags.
        limit_shapes: From the keys that lead to a limit in the mask, such as `("high",)`, to its shape in one row.
        on_empty: What `logits` does in a row that `is_empty`: `"raise"`, become `"uniform"`, or go on `"unchecked"`,
            in which case adapters check the mask, the row and the logits for it.
        is_listable: Whether Q-learning may keep a value for each action of the space.
    """

    example: Action
    ranges: tuple[range | None, ...]
    logit_size: int
    mask: MaskKind = "other"
    mask_dtype: torch.dtype = torch.bool
    limit_shapes: Mapping[KeyPath, Shape] = dataclasses.field(default_factory=dict)
    on_empty: WhenEmpty = "unchecked"
    is_listable: bool = True

    @property
    def values(self) -> range | None:
        """The values of an action that is a single discrete choice, and None for any other action."""
        if isinstance(self.example, Tensor) and self.example.dim() == 0:
            return self.ranges[0]
        return None


def zero_params(head: Head, *batch: int) -> Tensor:
    """A network's output to try a head on, where its weights are and in their dtype."""
    for weight in (*head.parameters(), *head.buffers()):
        if weight.is_floating_point():
            return weight.detach().new_zeros(*batch, head.param_size)
    return torch.zeros(*batch, head.param_size, device="cpu")


def find_example(head: Head) -> Action:
    """One of a head's actions, on the CPU, and the same one each time."""
    with _trial(head):
        policy = as_policy(head.distribution(head.padding_logits(zero_params(head))))
        return map_tensors(_to_cpu, _typical_action(policy))


def find_spec(head: Head, knows_when_empty: bool, declared_limits: Sequence[KeyPath] = ()) -> HeadSpec:
    """Describes a head by trying it on one row. It never gets a mask that allows nothing.

    Args:
        head: Any head.
        knows_when_empty: Whether it has an `is_empty` of its own. If not, it is taken to check nothing.
        declared_limits: The keys that lead to the limits of its parts, which may have any names.
    """
    example = find_example(head)
    with _trial(head):
        logits = head.padding_logits(zero_params(head))
        policy = as_policy(head.distribution(logits))
        spec = HeadSpec(
            example=example,
            ranges=tuple(_element_ranges(policy, example)),
            logit_size=len(logits),
            limit_shapes=_limit_shapes(head, example, declared_limits),
            is_listable=policy.is_listable and not head.follows_paths,
        )
        if knows_when_empty:
            spec = dataclasses.replace(spec, on_empty=_when_empty(head))
        spec = _with_mask_kind(head, spec)
        if spec.on_empty == "raise" and _takes_fractions_for_flags(head, spec):
            spec = dataclasses.replace(spec, on_empty="unchecked")
        return spec


def with_known_ranges(spec: HeadSpec, ranges: Sequence[range | None]) -> HeadSpec:
    """Fills in the ranges that trying a container did not show, from those that its parts declare."""
    if len(ranges) != len(spec.ranges):  # it has no parts, or is a subclass with other actions
        return spec
    known = [found or declared for found, declared in zip(spec.ranges, ranges, strict=True)]
    return dataclasses.replace(spec, ranges=tuple(known))


@contextlib.contextmanager
def _trial(head: Head) -> Iterator[None]:
    """Trying a head leaves no trace, in the random stream or in its running statistics."""
    before = [(buffer, buffer.clone()) for buffer in head.buffers() if not buffer.is_meta]
    try:
        with torch.no_grad(), private_rng(), torch.device(zero_params(head).device):
            yield
    finally:
        for buffer, values in before:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)


def _to_cpu(values: Tensor) -> Tensor:
    if values.is_meta:
        return torch.zeros_like(values, device="cpu")
    return values.detach().cpu()


def _typical_action(policy: Distribution) -> Tensor:
    try:
        return policy.mode
    except NotImplementedError:
        return policy.sample()


def _element_ranges(policy: Distribution, example: Action) -> list[range | None]:
    examples = parts_in(example)
    parts = getattr(policy, "parts", None)
    if examples and isinstance(parts, Mapping) and parts.keys() == examples.keys():
        return [values for key, part in parts.items() for values in _element_ranges(part, examples[key])]
    ranges = ranges_of(policy)
    if ranges is None:
        return [None] * size_of(example)
    return [*ranges]


# Flags


def _with_mask_kind(head: Head, spec: HeadSpec) -> HeadSpec:
    """A head takes a kind of flags if a mask that allows just one action makes that action certain."""
    ranges = [values for values in spec.ranges if values is not None]
    has_known_values = isinstance(spec.example, Tensor) and len(ranges) == len(spec.ranges)
    if not (has_known_values and spec.is_listable):
        return spec

    kinds: list[MaskKind] = ["values"]
    if len(ranges) > 1 and math.prod(map(len, ranges)) <= spec.logit_size:  # final logits must hold the mask
        kinds.append("tuples")
    for dtype in _FLAG_DTYPES:
        for kind in kinds:
            # A head may refuse a mask that is not its kind with any exception at all.
            with contextlib.suppress(Exception):
                if _obeys(head, kind, dtype, ranges):
                    return dataclasses.replace(spec, mask=kind, mask_dtype=dtype)
    return spec


def _obeys(head: Head, kind: MaskKind, dtype: torch.dtype, ranges: list[range]) -> bool:
    params = zero_params(head, 1)
    for action in _two_actions(head, params):
        flags = _flags_of(action, kind, ranges).to(params.device, dtype)
        policy = head.distribution(head.logits(params, head.read_mask(flags, params)))
        if not policy.log_prob(action).abs() < 1e-4:
            return False
    return True


def _takes_fractions_for_flags(head: Head, spec: HeadSpec) -> bool:
    """Such a head would not notice that a mask has been normalised."""
    if spec.mask == "other":
        return False
    sizes = [len(values or ()) for values in spec.ranges]
    width = sum(sizes) if spec.mask == "values" else math.prod(sizes)
    params = zero_params(head, 1)
    try:
        head.logits(params, params.new_full((1, width), 0.5))
    except Exception:
        return False
    return True


def _two_actions(head: Head, params: Tensor) -> list[Tensor]:
    """Two that the head allows without a mask, each shaped `(1, ...)`, or one if no other is found."""
    policy = as_policy(head.distribution(head.logits(params, None)))
    first = _typical_action(policy)
    for other in policy.sample(torch.Size([_DRAWS])):
        if not torch.equal(other, first):
            return [first, other]
    return [first]


def _flags_of(action: Tensor, kind: MaskKind, ranges: list[range]) -> Tensor:
    """The mask `(1, width)` that allows nothing but this action."""
    slots = [int(value) - values.start for value, values in zip(action.flatten().tolist(), ranges, strict=True)]
    if kind == "tuples":
        flags = torch.zeros([len(values) for values in ranges])
        flags[tuple(slots)] = 1
        return flags.reshape(1, -1)
    axes = [nn.functional.one_hot(torch.tensor(slot), len(values)) for slot, values in zip(slots, ranges, strict=True)]
    return torch.cat(axes).unsqueeze(0)


# Limits


def _limit_shapes(head: Head, example: Action, declared: Sequence[KeyPath]) -> dict[KeyPath, Shape]:
    """Offers each part a plain number for each kind of limit, and sees to which shape `read_mask` expands it."""
    usual = [(*path, name) for path in _paths_in(example) for name in LIMIT_KEYS]
    shapes: dict[KeyPath, Shape] = {}
    params = zero_params(head, 1)
    for *path, name in dict.fromkeys([*usual, *declared]):
        mask: Mask = {name: 1}
        for key in reversed(path):
            mask = {key: mask}
        with contextlib.suppress(Exception):
            parsed: Any = head.read_mask(mask, params)
            for key in path:
                parsed = parsed[key]
            is_limit = isinstance(parsed, Limits)
            if is_limit:
                shapes[(*path, name)] = tuple(parsed[name].shape[1:])
    return shapes


def _paths_in(example: Action) -> list[KeyPath]:
    """The keys that lead to each part, at any depth. The empty path is the action itself."""
    paths: list[KeyPath] = [()]
    for key, part in parts_in(example).items():
        paths += [(key, *path) for path in _paths_in(part)]
    return paths


# Empty rows


def _when_empty(head: Head) -> WhenEmpty:
    """Goes by a row whose scores are all -inf."""
    banned = zero_params(head, 1) - math.inf
    if _refuses(head, banned):
        return "raise"
    with contextlib.suppress(Exception):
        stays_finite = head.logits(banned, None).isfinite().all()
        # A head that squashes its scores stays finite too, so it must also be seen to check its input.
        if stays_finite and head.is_empty(banned, None).all() and _refuses(head, banned * math.nan):
            return "uniform"
    return "unchecked"


def _refuses(head: Head, params: Tensor) -> bool:
    try:
        head.logits(params, None)
    except Exception as error:
        return isinstance(error, RowError)
    return False
