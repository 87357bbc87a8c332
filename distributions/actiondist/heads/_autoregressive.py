"""The head for choices that depend on earlier choices."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from actiondist._checks import NoLegalAction, first_true, in_part
from actiondist._tensors import Action, Mask, Sizes, as_scores, as_sizes, can_check
from actiondist.distributions._actions import batch_of, flatten, map_like, size_of, unflatten, where_else_example
from actiondist.distributions._composite import Condition
from actiondist.distributions._foreign import complete
from actiondist.distributions._paths import Autoregressive, Nesting, Path, Step, unnest
from actiondist.heads._adopted import as_head, is_head
from actiondist.heads._categorical import CategoricalHead
from actiondist.heads._composite import CompositeHead, condition_on
from actiondist.heads._head import Head, zero_params
from actiondist.heads._legal_paths import FORCED, LegalPaths, read_path_mask
from actiondist.heads._padding import live_logits
from actiondist.heads._part import ChoiceEmbedding, Part
from actiondist.masks._flags import as_flags, map_tensors

Scorer = Callable[[Tensor, dict[Any, Action]], Tensor]


class AutoregressiveHead(Head):
    """Chooses the parts of an action in order, each scored from the earlier choices and masked by them.

    It costs the sum of the parts' sizes. Calling it gives the whole policy. Its final logits hold one path:
    `policy.along(action).logits` for a given action, and `head.logits` for one that it draws.

    The mask is a dict or tuple with an entry for any of the parts: that part's own kind of mask, a table as `given`
    says, or a function `mask(chosen)`. With `nvec`, it may also be one grid shaped `nvec`. A value that leads only to
    dead ends is itself illegal, except under a function, where a dead end is an error.

    Args:
        parts: `nvec`, for an action that is a tensor and has numbered parts, or a dict or tuple of heads.
        context_size: The width of the network's output, which is `param_size`.
        given: `{part: earlier}` makes that part's mask a table `(..., earlier's values, width)`. A tuple of earlier
            parts gives it a dimension for each.
        scorers: `{part: module}`, where `module(context, chosen)` gives that part's `params` and `chosen` is a dict
            of the earlier choices. By default a linear layer reads `tanh` of the context plus their embeddings.
        only_if: `{part: (earlier, values)}`, as for `CompositeHead`.

    Examples:
        >>> head = AutoregressiveHead((2, 3), 8, given={1: 0})
        >>> head(torch.randn(8), {1: [[0, 0, 0], [0, 0, 1]]}).sample()  # the first row is a dead end
        tensor([1, 2])
    """

    follows_paths = True

    _keys: tuple[Hashable, ...]
    _nesting: Nesting
    _nvec: Sizes | None
    _parts: dict[Hashable, Part]
    _own_scorers: dict[Hashable, Scorer]

    def __init__(
        self,
        parts: Sequence[int] | Mapping[Any, Any] | Sequence[Any],
        context_size: int = 64,
        *,
        given: Mapping[Any, Any] | None = None,
        scorers: Mapping[Any, Scorer] | None = None,
        only_if: Mapping[Any, tuple[Any, Any]] | None = None,
    ) -> None:
        super().__init__()
        (self.param_size,), self._own_scorers = as_sizes([context_size], "[context_size]"), dict(scorers or {})
        counts = not isinstance(parts, Mapping) and all(isinstance(n, numbers.Integral) for n in parts)
        self._nvec = as_sizes(parts, "parts") if counts or not len(parts) else None
        self._nesting = "tensor" if self._nvec else "dict" if isinstance(parts, Mapping) else "tuple"
        parts = [CategoricalHead(n) for n in self._nvec] if self._nvec else parts
        heads: dict[Hashable, Any] = dict(parts if isinstance(parts, Mapping) else enumerate(parts))
        self._keys = tuple(heads)
        self.heads = nn.ModuleList(as_head(h) if is_head(h) else CompositeHead(h) for h in heads.values())
        self._parts = {key: Part(head) for key, head in self._heads().items()}
        if unknown := [key for key in (*(given or ()), *self._own_scorers, *(only_if or ())) if key not in heads]:
            raise ValueError(f"{unknown[0]!r} is not one of the parts {list(heads)}.")
        for key in self._keys:
            self._link(key, (given or {}).get(key, ()), (only_if or {}).get(key))
        self._add_layers()

    def _arguments(self) -> dict[str, Any]:
        heads, parts = self._heads(), self._parts.items()
        return {
            "parts": self._nvec or (heads if self._nesting == "dict" else tuple(heads.values())),
            "context_size": self.param_size,
            "given": {key: part.given for key, part in parts},
            "scorers": self._own_scorers,
            "only_if": {key: tuple(part.condition) for key, part in parts if part.condition},
        }

    def extra_repr(self) -> str:
        return f"parts={list(self._nvec or self._keys)}"

    def forward(self, params: Tensor, mask: Mask = None) -> Autoregressive:
        """The whole policy, for the context `params`."""
        return Autoregressive(self, as_scores(params, self.param_size, "params"), mask)

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The final logits along a path drawn from the policy."""
        return self.forward(params, mask)._fresh_path().logits

    def distribution(self, logits: Tensor) -> Path:
        parts = self._parts.values()
        widths = [part.width for part in parts] + [size_of(part.example) for part in parts]
        pieces = torch.split(as_scores(logits, sum(widths)), widths, -1)
        steps: dict[Hashable, Step] = {}
        for (key, head), scores, choice in zip(self._heads().items(), pieces, pieces[len(parts) :], strict=False):
            action = unflatten(choice.detach().clone(), self._parts[key].example)
            steps[key] = Step(scores, in_part(key, head.distribution, scores), action, self._applies(key, steps))
        return Path(steps, self._nesting)

    def force(self, mask: Mask, action: Action, where: Any) -> Mask:
        """As for any head. The action may leave its last parts out, and the policy then chooses those."""
        where, forced = as_flags(where, name="condition"), unnest(action, self._keys, self._nesting, whole=False)
        if list(self._keys[: len(forced)]) != [key for key in self._keys if key in forced]:
            raise ValueError(
                f"Only the first parts can be forced, and {list(forced)} are not the first of {list(self._keys)}."
            )
        context = zero_params(self).to(where.device).expand(*where.shape, -1)
        mask = self.read_mask(mask, context) or {}
        for key, value in forced.items():
            example = self._parts[key].example
            forced[key] = in_part(key, where_else_example, where, value, example)
            if batch_of(forced[key], example) != where.shape:
                raise ValueError(f"The forced {key!r} does not fit a condition of shape {tuple(where.shape)}.")
        mask = {**mask, FORCED: (*mask.get(FORCED, ()), {"action": forced, "where": where})}
        if can_check(where) and where.any():  # so that a clash is an error here, as with any head
            with torch.no_grad():
                policy = self.forward(context, mask)
                self._walk(policy.context, policy._legal, None, greedy=True, rehearsed=(len(forced), where))
        return mask

    def read_mask(self, mask: Mask, params: Tensor) -> Mask:
        return None if mask is None else read_path_mask(mask, self._heads(), self._parts, params, self._nvec)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return ~self._legal(self.read_mask(mask, params), params).possible

    def padding_logits(self, like: Tensor) -> Tensor:
        path = [flatten(part.example, part.example, like.dtype).to(like.device) for part in self._parts.values()]
        return torch.cat([head.padding_logits(like) for head in self._heads().values()] + path)

    def _heads(self) -> dict[Hashable, Any]:
        return dict(zip(self._keys, self.heads, strict=True))

    def _link(self, key: Hashable, given: Any, only_if: tuple[Any, Any] | None) -> None:
        part, earlier = self._parts[key], self._keys[: self._keys.index(key)]
        if only_if is not None:
            part.condition = condition = condition_on(self._heads(), key, *only_if)
            part.requires = {**self._parts[condition.parent].requires, condition.parent: set(condition.values)}
        part.given = tuple(given) if isinstance(given, (tuple, list)) and given not in earlier else (given,)
        if list(part.given) != [each for each in earlier if each in part.given]:
            raise ValueError(f"{key!r} can be given only parts that come before it, in their order, unlike {given!r}.")
        for each in part.given:
            if self._parts[each].values is None:
                raise ValueError(f"{key!r} can be given only a single discrete choice, and {each!r} is not one.")
            if not all(part.requires.get(k, {None}) <= values for k, values in self._parts[each].requires.items()):
                raise ValueError(f"{key!r} is given {each!r}, so it may apply only where that does. Add it to only_if.")

    def _add_layers(self) -> None:
        """Keyed by position, as a ModuleDict would refuse a name such as "type". No layer goes unused."""
        self.scorers, self.embeddings = nn.ModuleDict(), nn.ModuleDict()
        for i, (key, head) in enumerate(self._heads().items()):
            if isinstance(own := self._own_scorers.get(key), nn.Module):
                self.scorers[str(i)] = own
            elif own is None:
                self.scorers[str(i)] = layer = nn.Linear(self.param_size, head.param_size)
                layer.weight.data.mul_(0.1)  # start near uniform
                layer.bias.data.zero_()
            if any(later not in self._own_scorers for later in self._keys[i + 1 :]):
                part = self._parts[key]
                self.embeddings[str(i)] = ChoiceEmbedding(part.ranges, part.center, part.scale, self.param_size)

    def _legal(self, mask: Mask, context: Tensor) -> LegalPaths:
        return LegalPaths(mask, self._heads(), self._parts, context)

    def _applies(self, key: Hashable, steps: dict[Hashable, Step]) -> Tensor | None:
        condition: Condition | None = self._parts[key].condition
        if condition is None:
            return None
        parent = steps[condition.parent]
        holds = condition.holds(parent.action)
        return holds if parent.applies is None else holds & parent.applies

    def _walk(
        self,
        context: Tensor,
        legal: LegalPaths,
        action: Action,
        greedy: bool = False,
        rehearsed: tuple[int, Tensor] | None = None,
    ) -> Path:
        """Follows `action`, or else chooses. To try a forced action, it stops after so many parts in some rows."""
        count, alive = rehearsed or (len(self._keys), None)
        given: dict[Hashable, Action] = {}
        if action is not None:
            given, context = self._read_action(action, context)
        steps: dict[Hashable, Step] = {}
        state = context
        for i, (key, head) in enumerate(list(self._heads().items())[:count]):
            part, applies = self._parts[key], self._applies(key, steps)
            chosen = {each: step.action for each, step in steps.items()}
            if rehearsed:  # which needs no scores
                params = context.new_zeros(*context.shape[:-1], head.param_size)
            else:
                params = in_part(key, self._score, i, context, state, chosen)
            choice = given.get(key)
            if choice is not None and applies is not None:
                choice = where_else_example(applies, choice, part.example)
            logits = in_part(key, self._step_logits, key, params, legal, chosen, _both(alive, applies), choice, greedy)
            policy = complete(in_part(key, head.distribution, logits))
            if choice is None:
                choice = map_tensors(Tensor.detach, policy.mode if greedy else policy.sample())
                choice = choice if applies is None else where_else_example(applies, choice, part.example)
            steps[key] = step = Step(logits, policy, choice, applies)
            if given:  # nothing need be legal after an illegal choice
                possible = in_part(key, step.log_prob) > -torch.inf
                alive = alive if can_check(possible) and possible.all() else _both(alive, possible)
            if str(i) in self.embeddings and not rehearsed:
                embedded = self.embeddings[str(i)](choice, part, context)
                state = state + (embedded if applies is None else embedded * applies.unsqueeze(-1))
        return Path(steps, self._nesting)

    def _read_action(self, action: Action, context: Tensor) -> tuple[dict[Hashable, Action], Tensor]:
        """Each part's values and the context, broadcast against each other."""
        given, batch = unnest(action, self._keys, self._nesting), context.shape[:-1]
        for key, part in self._parts.items():
            given[key] = in_part(key, map_like, lambda values, _: values.to(context.device), given[key], part.example)
            batch = torch.broadcast_shapes(batch, batch_of(given[key], part.example))

        def spread(values: Tensor, one: Tensor) -> Tensor:
            values = values.to(context.dtype) if one.is_floating_point() else values
            return values.expand(batch + one.shape).clone()

        given = {key: map_like(spread, given[key], part.example) for key, part in self._parts.items()}
        return given, context.expand(*batch, -1)

    def _score(self, i: int, context: Tensor, state: Tensor, chosen: dict[Hashable, Action]) -> Tensor:
        own, width = self._own_scorers.get(self._keys[i]), self._heads()[self._keys[i]].param_size
        layer: Any = self.scorers[str(i)] if own is None else None
        params: Tensor = layer(state.tanh().to(layer.weight.dtype)) if own is None else own(context, dict(chosen))
        if getattr(params, "shape", None) != (*context.shape[:-1], width):
            got = getattr(params, "shape", params)
            raise ValueError(f"Its scorer must return the shape {(*context.shape[:-1], width)}, not {got}.")
        return params

    def _step_logits(
        self,
        key: Hashable,
        params: Tensor,
        legal: LegalPaths,
        chosen: dict[Hashable, Action],
        live: Tensor | None,
        choice: Action,
        greedy: bool,
    ) -> Tensor:
        head, mask = self._heads()[key], legal.step_mask(key, chosen, params)
        try:
            for force in legal.forced:
                if key in force["action"]:
                    rows = force["where"].expand(params.shape[:-1])
                    mask = head.read_mask(head.force(mask, force["action"][key], _both(rows, live)), params)
            return live_logits(head, params, mask, live, choice, greedy)
        except NoLegalAction as error:
            if chosen and (dead := _both(head.is_empty(params, mask), live)).any():
                path = map_tensors(lambda values: values[tuple(first_true(dead))].tolist(), chosen)
                error.args = (f"The path {path} is a dead end. {error}",)
            raise


def _both(first: Any, second: Any) -> Any:
    """None stands for all rows."""
    return first if second is None else second if first is None else first & second
