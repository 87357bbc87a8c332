"""The distribution over nested actions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from actiondist._checks import in_part
from actiondist._tensors import Action, as_tensor, constant
from actiondist.distributions._distribution import ActionDistribution, is_continuous
from actiondist.distributions._foreign import complete
from actiondist.masks._flags import join


class Condition(NamedTuple):
    """A part applies only when `parent` applies and takes one of `values`."""

    parent: Hashable
    values: tuple[int, ...]

    def holds(self, action: Tensor) -> Tensor:
        # A table with False at both ends, so that the cost does not grow with the number of values.
        before, wanted = min(self.values) - 1, set(self.values)
        table = tuple([value in wanted for value in range(before, max(self.values) + 2)])
        index = (action.long() - before).clamp(0, len(table) - 1)
        return constant(table, action, torch.bool).index_select(0, index.reshape(-1)).reshape(index.shape)

    def can_hold(self, parent: Distribution) -> Tensor:
        """The rows in which the parent's distribution allows one of the values."""
        values = parent.enumerate_support()
        return (self.holds(values) & ~parent.log_prob(values).isneginf()).any(0)


def by_part(value: Any, keys: Sequence[Hashable], name: str) -> dict[Hashable, Any]:
    """A nested action or mask as a dict, without the parts that it leaves out."""
    if isinstance(value, (tuple, list)) and list(keys) == list(range(len(value))):
        value = dict(enumerate(value))
    if value is not None and (not isinstance(value, Mapping) or any(key not in keys for key in value)):
        got = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
        raise ValueError(f"The {name} must nest as the head does, with the parts {list(keys)}, but it {got}.")
    return {key: part for key, part in (value or {}).items() if part is not None}


class Composite(ActionDistribution):
    """A distribution for each part of an action. `CompositeHead` builds it.

    Attributes:
        parts: From each key, or each position in a tuple, to the part's distribution where it applies.
        logits: The final logits that it was built from.
    """

    _parts: dict[Hashable, Any]
    _is_tuple: bool
    _switches: dict[Hashable, Tensor]
    _conditions: dict[Hashable, Condition]

    def __init__(
        self,
        logits: Tensor,
        parts: dict[Hashable, Any],
        is_tuple: bool,
        switches: dict[Hashable, Tensor],
        conditions: Mapping[Hashable, tuple[Hashable, tuple[int, ...]]],
    ) -> None:
        self.logits, self.parts = logits, parts
        self._parts = {key: complete(part) for key, part in parts.items()}
        self._is_tuple, self._switches = is_tuple, switches
        self._conditions = {key: Condition(*condition) for key, condition in conditions.items()}
        self._batch_shape, self._event_shape = logits.shape[:-1], torch.Size()

    def _arguments(self) -> dict[str, Any]:
        conditions = {key: tuple(condition) for key, condition in self._conditions.items()}
        switches = {"is_tuple": self._is_tuple, "switches": self._switches, "conditions": conditions}
        return {"logits": self.logits, "parts": self.parts, **switches}

    @property
    def probs(self) -> Any:
        """Each part's probabilities, nested as the action is; None for a continuous part."""
        return self._nest({key: getattr(part, "probs", None) for key, part in self.parts.items()})

    @property
    def mode(self) -> Action:
        """The most probable action. A continuous part is at its mean, and sways no discrete choice."""
        return self._nest(self._best()[0])

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        """Draws actions. A part that does not apply holds a placeholder from its range."""
        action = {key: part.sample(torch.Size(sample_shape)) for key, part in self._parts.items()}
        return self._nest(self._with_placeholders(action)[0])

    def log_prob(self, value: Action) -> Tensor:
        """The log-probability of the parts that apply, whatever the others hold."""
        action = by_part(value, list(self._parts), "action")
        if len(action) < len(self._parts):
            raise ValueError(f"The action needs all the parts {list(self._parts)}, not {list(action)}.")
        action, applies = self._with_placeholders(action)
        total = self.logits.new_zeros(())
        for key, part in self._parts.items():
            logp = in_part(key, part.log_prob, action[key])
            total = total + (torch.where(applies[key], logp, 0.0) if key in applies else logp)
        return total

    def entropy(self) -> Tensor:
        """Each part's entropy, weighted by the chance that the part applies."""
        chances, _ = self._chances()
        terms: list[Tensor] = [chances[key] * part.entropy() for key, part in self._parts.items()]
        return functools.reduce(torch.add, terms)

    def along(self, action: Action) -> Composite:
        """A conditional part is left as it is: where it did not apply, the action says nothing of it."""
        given, followed = by_part(action, list(self._parts), "action"), self.__copy__()
        free = [key for key in given if key not in self._conditions and key not in self._switches]
        followed._parts = {key: part.along(given[key]) if key in free else part for key, part in self._parts.items()}
        return self if all([followed._parts[key] is self._parts[key] for key in free]) else followed

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Composite:
        parts = {key: part.expand(torch.Size(batch_shape)) for key, part in self.parts.items()}
        switches = {key: on.expand(tuple(batch_shape)) for key, on in self._switches.items()}
        logits = self.logits.expand(*batch_shape, -1)
        return Composite(logits, parts, self._is_tuple, switches, self._conditions)

    def top_k(self, k: int) -> Composite:
        """As for `MaskedCategorical`, part by part. All parts must be categorical."""
        return self._edited(lambda part: part.top_k(k))

    def top_p(self, p: float) -> Composite:
        """As for `MaskedCategorical`, part by part."""
        return self._edited(lambda part: part.top_p(p))

    def epsilon_greedy(self, epsilon: float | Tensor) -> Composite:
        """As for `MaskedCategorical`, part by part."""
        return self._edited(lambda part: part.epsilon_greedy(epsilon))

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Any:
        """As for `MaskedCategorical`, and nested as `probs` is."""
        return self._nest(self._for_each(lambda part: part.relaxed_sample(temperature, hard=hard)))

    def marginal(self, axis: Hashable) -> Any:
        """The distribution of the part with this key, which must always apply."""
        always = [key for key in self.parts if key not in self._conditions and key not in self._switches]
        if axis not in always:
            raise ValueError(f"The parts that always apply are {always}, not {axis!r}. For the others, see parts.")
        return self.parts[axis]

    def _for_each(self, edit: Callable[[Any], Any]) -> dict[Hashable, Any]:
        if others := [key for key, part in self.parts.items() if not hasattr(part, "relaxed_sample")]:
            raise ValueError(f"The part {others[0]!r} is not categorical. Edit the others one by one, from parts.")
        return {key: in_part(key, edit, part) for key, part in self.parts.items()}

    def _edited(self, edit: Callable[[Any], Any]) -> Composite:
        parts = self._for_each(edit)
        logits = join([part.logits.where(self._is_on(key).unsqueeze(-1), -math.inf) for key, part in parts.items()])
        return Composite(logits, parts, self._is_tuple, self._switches, self._conditions)

    def log_count(self) -> Tensor:
        counts: dict[Hashable, Tensor] = {}
        for key, part in reversed(self._parts.items()):
            count = part.log_count().to(self.logits.device)
            if children := [child for child, condition in self._conditions.items() if condition.parent == key]:
                values, logp = self._choices(key)
                ways = [torch.where(self._conditions[c].holds(values), counts.pop(c), 0.0) for c in children]
                count = functools.reduce(torch.add, ways).where(logp > -math.inf, -math.inf).logsumexp(0)
            counts[key] = torch.where(self._is_on(key), count, 0.0)
        return functools.reduce(torch.add, counts.values())

    def _nest(self, values: dict[Hashable, Any]) -> Any:
        return tuple(values.values()) if self._is_tuple else values

    def _is_on(self, key: Hashable) -> Tensor:
        return self._switches.get(key, self.logits.new_ones((), dtype=torch.bool))

    def _with_placeholders(self, given: dict[Hashable, Any]) -> tuple[dict[Hashable, Any], dict[Hashable, Tensor]]:
        """The action with a placeholder wherever a part does not apply, and the rows in which parts do."""
        action: dict[Hashable, Any] = {}
        applies = dict(self._switches)
        for key, part in self._parts.items():
            action[key] = given[key]
            if key in self._conditions:
                parent = self._conditions[key].parent
                chosen = as_tensor(action[parent], self.logits.device)
                applies[key] = self._is_on(key) & self._conditions[key].holds(chosen)
                applies[key] = applies[key] & applies[parent] if parent in applies else applies[key]
            if key in applies:
                action[key] = in_part(key, _where, applies[key], action[key], part)
        return action, applies

    def _choices(self, key: Hashable) -> tuple[Tensor, Tensor]:
        """Every value of a deciding part and its log-probability, along a new first dimension."""
        values = self._parts[key].enumerate_support()
        return values, self._parts[key].log_prob(values)

    def _chances(self) -> tuple[dict[Hashable, Tensor], dict[Hashable, Tensor]]:
        """The chance that each part applies, and, as that may underflow, whether its condition can hold."""
        chances = {key: self._is_on(key).to(self.logits.dtype) for key in self._parts}
        reachable = dict.fromkeys(self._parts, self.logits.new_ones((), dtype=torch.bool))
        for key, condition in self._conditions.items():
            parent = condition.parent
            values, logp = self._choices(parent)
            chosen = condition.holds(values)
            chances[key] = chances[key] * chances[parent] * (logp.exp() * chosen).sum(0)
            reachable[key] = reachable[parent] & self._is_on(parent) & (chosen & ~logp.isneginf()).any(0)
        return chances, reachable

    def _best(self) -> tuple[dict[Hashable, Any], Tensor]:
        """The mode and its log-probability, found from the last part back, as in the Viterbi algorithm."""
        action: dict[Hashable, Any] = {}
        best: dict[Hashable, Tensor] = {}
        for key, part in reversed(self._parts.items()):
            children = [child for child, condition in self._conditions.items() if condition.parent == key]
            if children:
                values, logp = self._choices(key)
                for child in children:
                    logp = logp + torch.where(self._conditions[child].holds(values), best.pop(child), 0.0)
                logp, index = logp.max(0)
                action[key] = values.gather(0, index.unsqueeze(0)).squeeze(0)
            elif isinstance(part, Composite):
                modes, logp = part._best()
                action[key] = part._nest(modes)
            else:
                action[key] = part.mode
                continuous = is_continuous(part, action[key])
                logp = self.logits.new_zeros(self.batch_shape) if continuous else part.log_prob(action[key])
            best[key] = torch.where(self._is_on(key), logp, 0.0)
        return self._with_placeholders(action)[0], torch.stack(list(best.values())).sum(0)


def _where(applies: Tensor, value: Any, part: Any) -> Any:
    """`value` in the rows where it applies, and the modes of the part's leaves elsewhere."""
    if isinstance(part, Composite):
        values = by_part(value, list(part._parts), "action")
        return part._nest({key: _where(applies, values[key], part._parts[key]) for key in values})
    return _select(applies, value, part.mode, len(part.batch_shape))


def _select(applies: Tensor, value: Any, placeholder: Any, batch_dims: int) -> Any:
    if isinstance(placeholder, Mapping):
        return {key: _select(applies, value[key], each, batch_dims) for key, each in placeholder.items()}
    if isinstance(placeholder, tuple):
        return tuple([_select(applies, value[key], each, batch_dims) for key, each in enumerate(placeholder)])
    value, event = as_tensor(value, applies.device), placeholder.shape[batch_dims:]
    if event and value.shape[-len(event) :] != event:  # which `where` would broadcast
        raise ValueError(f"Actions of shape {tuple(value.shape)} do not end in the shape {tuple(event)}.")
    return torch.where(applies.reshape((*applies.shape, *[1] * len(event))), value, placeholder.detach())


def _kl(p: Composite, q: Composite) -> Tensor:
    if p._parts.keys() != q._parts.keys() or p._conditions != q._conditions:
        raise ValueError(f"KL needs the same parts and conditions, not {list(p._parts)} and {list(q._parts)}.")
    chances, reachable = p._chances()
    total, forbidden = p.logits.new_zeros(()), p.logits.new_zeros((), dtype=torch.bool)
    for key in p._parts:
        kl = in_part(key, kl_divergence, p._parts[key], q._parts[key])
        total = total + chances[key] * kl.masked_fill(kl.isinf(), 0.0)
        # Being switched off is an outcome too, which a part that is switched on never has.
        clash = (p._is_on(key) & kl.isinf()) | (p._is_on(key) != q._is_on(key))
        forbidden = forbidden | (reachable[key] & clash)
    return torch.where(forbidden, math.inf, total)


register_kl(Composite, Composite)(_kl)
