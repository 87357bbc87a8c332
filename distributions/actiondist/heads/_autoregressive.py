"""The head for choices that depend on earlier choices.

    _path_parts    the parts, and which depends on which
    _path_masks    parsing the mask
    _legal_paths   pruning its dead ends, and each step's mask
    _steps         a `Walk`, whose steps each mask a part's scores and choose

`AutoregressiveHead._walk` puts these together, and everything that the policy computes is a walk.
"""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from actiondist._errors import in_part
from actiondist._nested import map_tensors
from actiondist._tensors import as_scores, as_size, as_sizes, can_check, on_device_of
from actiondist._types import Action, ActionLike, ArrayLike, Mask, Sizes
from actiondist._waits import wait_once
from actiondist.distributions._actions import batch_of, choose, flatten, read_action, size_of, unflatten
from actiondist.distributions._autoregressive import Autoregressive
from actiondist.distributions._path import Nesting, Path, Step, unnest
from actiondist.heads._adopted import as_head, is_head
from actiondist.heads._categorical import CategoricalHead
from actiondist.heads._choice_embedding import ChoiceEmbedding
from actiondist.heads._composite import CompositeHead
from actiondist.heads._head import Head, assignable_property, overrides
from actiondist.heads._legal_paths import LegalPaths
from actiondist.heads._parts import HeadLike, OnlyIf, check_keys, when_parts_are_empty, zero_scores
from actiondist.heads._path_masks import FORCED, Forced, read_path_mask
from actiondist.heads._path_parts import Part, link_parts
from actiondist.heads._spec import HeadSpec, KeyPath, WhenEmpty
from actiondist.heads._steps import Walk, where_part_applies
from actiondist.masks._flags import as_flags

Scorer = Callable[[Tensor, dict[Any, Any]], Tensor]


class AutoregressiveHead(Head):
    """Chooses the parts of an action in order, each scored from the earlier choices and masked by them.

    It costs the sum of the parts' sizes. Calling it gives the whole policy. Its final logits hold one path:
    `policy.along(action).logits` for a given action, and `head.logits` for one that it draws.

    The mask is a dict or tuple with an entry for any of the parts: that part's own kind of mask, a table as `given`
    says, or a function `mask(chosen)`. With `nvec`, it may also be one grid shaped `nvec`. A value that leads only to
    dead ends is itself illegal, except under a function, where a dead end is an error.

    When parts compete for something scarce, it favours the earlier ones. `ConstrainedHead` does not.

    Args:
        parts: `nvec`, for an action that is a tensor and has numbered parts, or a dict or tuple of heads.
        context_size: The width of the network's output, which is `param_size`.
        given: `{part: earlier}` makes that part's mask a table `(..., earlier's values, width)`. A tuple of earlier
            parts gives it a dimension for each.
        scorers: `{part: module}`, where `module(context, chosen)` gives that part's `params` and `chosen` is a dict
            of the earlier choices. By default a linear layer reads `tanh` of the context plus their embeddings.
        only_if: `{part: (earlier, values)}`, as for `CompositeHead`.
        validate_args: False skips the checks on values, in the parts too.

    Examples:
        >>> head = AutoregressiveHead((2, 3), 8, given={1: 0})
        >>> head(torch.randn(8), {1: [[0, 0, 0], [0, 0, 1]]}).sample()  # the first row is a dead end
        tensor([1, 2])
    """

    follows_paths = True

    _derived = ("_nesting", "_nvec", "_parts", "_own_scorers", "_validate")

    def __init__(
        self,
        parts: Sequence[int] | Mapping[Any, HeadLike] | Sequence[HeadLike],
        context_size: int = 64,
        *,
        given: Mapping[Any, Any] | None = None,
        scorers: Mapping[Any, Scorer] | None = None,
        only_if: OnlyIf | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__()
        self.param_size = as_size(context_size, "context_size")
        self._nesting, self._nvec, heads = _read_parts(parts)
        self.heads = nn.ModuleList(heads.values())
        self._own_scorers: dict[Hashable, Scorer] = dict(scorers or {})
        check_keys(self._own_scorers, list(heads))
        self._parts = link_parts(heads, given, only_if)
        self._validate = validate_args is not False
        self._add_layers()

        if overrides(self, AutoregressiveHead, "logits") and not overrides(self, AutoregressiveHead, "forward"):
            warnings.warn(
                f"{type(self).__name__} overrides logits, which a sampler calls and a learner does not, so they would "
                "see different policies. Change the scores in `scorers`, or in a part's head, instead.",
                stacklevel=2,
            )

    def _arguments(self) -> dict[str, Any]:
        heads = {key: part.head for key, part in self._parts.items()}
        return {
            "parts": self._nvec or (heads if self._nesting == "dict" else tuple(heads.values())),
            "context_size": self.param_size,
            "given": {key: part.given for key, part in self._parts.items()},
            "scorers": self._own_scorers,
            "only_if": {key: tuple(part.condition) for key, part in self._parts.items() if part.condition},
            "validate_args": self._validate,
        }

    def extra_repr(self) -> str:
        return f"parts={list(self._nvec or self._parts)}"

    @assignable_property
    def spec(self) -> HeadSpec:
        return dataclasses.replace(super().spec, on_empty=self._on_empty())

    def forward(self, params: Tensor, mask: Mask = None) -> Autoregressive:
        """The whole policy, for the context `params`."""
        context = as_scores(params, self.param_size, "params")
        return wait_once(lambda: Autoregressive(self, context, mask), context, self._validate)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The final logits along a path drawn from the policy: each part's, and then the path itself."""
        return wait_once(lambda: self.forward(params, mask)._draw_path().logits, params)

    def distribution(self, logits: Tensor) -> Path:
        return wait_once(lambda: self._path_of(logits), logits, self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Mask:
        """Like `Head.force`. The action may leave its last parts out, and the policy then chooses those."""
        where = as_flags(where, name="condition")
        keys = list(self._parts)
        choices = unnest(action, keys, self._nesting, whole=False)
        if set(choices) != set(keys[: len(choices)]):
            raise ValueError(f"Only the first parts can be forced, and {list(choices)} are not the first of {keys}.")

        forced: Forced = {"action": {}, "where": where}
        for key in keys[: len(choices)]:
            example = self._parts[key].spec.example
            choice = in_part(key, choose, where, choices[key], example)
            if where.dim() > 0 and batch_of(choice, example) != where.shape:
                raise ValueError(f"The forced {key!r} does not fit a condition of shape {tuple(where.shape)}.")
            forced["action"][key] = choice
            forced["where"] = forced["where"] & torch.ones(batch_of(choice, example), dtype=torch.bool).to(where.device)

        # What is legal at a step is known only on the way, so the choices are kept in the mask until then.
        context = zero_scores(self, forced["where"].shape, where.device)
        parsed = self.read_mask(mask, context) or {}
        parsed[FORCED] = (*parsed.get(FORCED, ()), forced)
        if self._validate and can_check(where) and where.any():
            self._try_forced(Autoregressive(self, context, parsed), forced)
        return parsed

    def read_mask(self, mask: Mask, params: Tensor) -> dict[Hashable, Any] | None:
        if mask is None:
            return None
        return read_path_mask(mask, self._parts, self._nvec, params)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows in which every path is a dead end. If all parts become uniform, those in which all are empty."""
        legal = self._legal_paths(self.read_mask(mask, params), params)
        if self._on_empty() == "uniform":
            return legal.all_parts_are_empty()
        return ~legal.has_action()

    def padding_logits(self, like: Tensor) -> Tensor:
        parts = self._parts.values()
        logits = [part.head.padding_logits(like) for part in parts]
        examples = [map_tensors(lambda one: on_device_of(one, like), part.spec.example) for part in parts]
        path = [flatten(example, example, like.dtype) for example in examples]
        return torch.cat(logits + path)

    def declare_mask(self, example: Mask) -> None:
        if not isinstance(example, (Mapping, tuple)):
            return
        for key, part_example in unnest(example, list(self._parts), "dict", whole=False).items():
            part = self._parts[key]
            if not part.given:
                in_part(key, part.head.declare_mask, part_example)

    def _path_of(self, logits: Tensor) -> Path:
        parts = list(self._parts.values())
        logit_sizes = [part.spec.logit_size for part in parts]
        action_sizes = [size_of(part.spec.example) for part in parts]
        sizes = logit_sizes + action_sizes
        pieces = torch.split(as_scores(logits, sum(sizes)), sizes, -1)

        steps: dict[Hashable, Step] = {}
        for part, part_logits, flat_choice in zip(parts, pieces[: len(parts)], pieces[len(parts) :], strict=True):
            policy = in_part(part.key, part.head.distribution, part_logits)
            choice = unflatten(flat_choice.detach().clone(), part.spec.example)
            steps[part.key] = Step(part_logits, policy, choice, where_part_applies(part, steps))
        return Path(steps, self._nesting, self._validate)

    def _ranges_of_parts(self) -> list[range | None]:
        return [values for part in self._parts.values() for values in part.spec.ranges]

    def _limits_of_parts(self) -> list[KeyPath]:
        return [(key, *path) for key, part in self._parts.items() for path in part.spec.limit_shapes]

    def _on_empty(self) -> WhenEmpty:
        return when_parts_are_empty([part.spec for part in self._parts.values()])

    def _legal_paths(self, mask: dict[Hashable, Any] | None, context: Tensor) -> LegalPaths:
        return LegalPaths(mask, self._parts, context)

    # Walking along a path

    def _walk(self, context: Tensor, legal: LegalPaths, action: ActionLike = None, greedy: bool = False) -> Path:
        """The policy along one path: that of `action`, or else the greedy one, or else one that is drawn."""
        choices: dict[Hashable, Action] = {}
        if action is not None:
            choices, context = self._read_action(action, context)

        live = None if legal.live is None else legal.live.expand(context.shape[:-1])
        walk = Walk(legal, live)
        state = context  # plus the embeddings of the choices so far
        for position, (key, part) in enumerate(self._parts.items()):
            params = in_part(key, self._score, position, part, context, state, walk.chosen)
            step = in_part(key, walk.take_step, part, params, choices.get(key), greedy)
            state = self._with_choice(state, position, part, walk.chosen[key], step.applies)
        return Path(walk.steps, self._nesting, self._validate)

    def _try_forced(self, policy: Autoregressive, forced: Forced) -> None:
        """Takes the forced steps, so that an illegal choice is an error in `force`, as it is with any head."""
        batch = policy.batch_shape
        walk = Walk(policy._legal, live=forced["where"].expand(batch))
        for key in forced["action"]:
            part = self._parts[key]
            params = zero_scores(part.head, batch, policy.context.device)
            with torch.no_grad():
                in_part(key, walk.take_step, part, params, greedy=True)

    def _read_action(self, action: ActionLike, context: Tensor) -> tuple[dict[Hashable, Action], Tensor]:
        """A copy of each part's choice, and the context, broadcast against each other."""
        unread = unnest(action, list(self._parts), self._nesting)
        batch = context.shape[:-1]
        choices: dict[Hashable, Action] = {}
        for key, part in self._parts.items():
            choices[key] = in_part(key, read_action, unread[key], part.spec.example, context.device)
            batch = torch.broadcast_shapes(batch, batch_of(choices[key], part.spec.example))

        def copy_for_batch(one: Tensor, values: Tensor) -> Tensor:
            if one.is_floating_point():
                values = values.to(context.dtype)
            return values.expand(batch + one.shape).clone()

        for key, part in self._parts.items():
            choices[key] = map_tensors(copy_for_batch, part.spec.example, choices[key])
        return choices, context.expand(*batch, -1)

    # Scoring

    def _add_layers(self) -> None:
        """They are keyed by position, as a ModuleDict would refuse a name such as "type". No layer goes unused."""
        self.scorers = nn.ModuleDict()
        self.embeddings = nn.ModuleDict()
        keys = list(self._parts)
        for position, part in enumerate(self._parts.values()):
            own_scorer = self._own_scorers.get(part.key)
            if own_scorer is None:
                self.scorers[str(position)] = _near_uniform_layer(self.param_size, part.head.param_size)
            elif isinstance(own_scorer, nn.Module):
                self.scorers[str(position)] = own_scorer

            is_read_later = any([later not in self._own_scorers for later in keys[position + 1 :]])
            if is_read_later:
                self.embeddings[str(position)] = ChoiceEmbedding.for_head(part.head, part.spec, self.param_size)

    def _score(
        self, position: int, part: Part, context: Tensor, state: Tensor, chosen: dict[Hashable, Action]
    ) -> Tensor:
        """The part's `params`. The user's scorer reads the context and the choices, and the default one the state."""
        own_scorer = self._own_scorers.get(part.key)
        if own_scorer is not None:
            params = own_scorer(context, dict(chosen))
        else:
            layer = self.scorers[str(position)]
            params = layer(state.tanh().to(layer.weight.dtype))  # type: ignore[arg-type]

        expected = (*context.shape[:-1], part.head.param_size)
        found = getattr(params, "shape", params)
        if not isinstance(params, Tensor) or found != expected:
            raise ValueError(f"Its scorer must return the shape {expected}, not {found}.")
        return params

    def _with_choice(self, state: Tensor, position: int, part: Part, choice: Action, applies: Tensor | None) -> Tensor:
        """The state after a step. A part that does not apply has no effect on later parts."""
        if str(position) not in self.embeddings:
            return state
        embedding: Tensor = self.embeddings[str(position)](choice, part.spec.example, state)
        if applies is not None:
            embedding = embedding * applies.unsqueeze(-1)
        return state + embedding


def _read_parts(parts: Any) -> tuple[Nesting, Sizes | None, dict[Hashable, Head]]:
    """How the action nests, `nvec` if the parts were given as that, and each part's head."""
    is_nvec = not isinstance(parts, Mapping) and all([isinstance(n, numbers.Integral) for n in parts])
    if is_nvec or not len(parts):
        nvec = as_sizes(parts, "parts")
        return "tensor", nvec, {axis: CategoricalHead(n) for axis, n in enumerate(nvec)}

    heads: dict[Hashable, Head] = {}
    for key, head in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
        heads[key] = as_head(head) if is_head(head) else CompositeHead(head)
    if isinstance(parts, Mapping):
        return "dict", None, heads
    return "tuple", None, heads


def _near_uniform_layer(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    layer.weight.data.mul_(0.1)
    layer.bias.data.zero_()
    return layer
