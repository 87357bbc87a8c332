"""The distributions of an `AutoregressiveHead`: the whole policy, and that policy along one path."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl

from actiondist._checks import first_true, in_part, name_row
from actiondist._stored import Stored
from actiondist._tensors import Action, Mask, as_tensor, can_check, is_eager
from actiondist.distributions._actions import flatten, ranges_of
from actiondist.distributions._composite import by_part
from actiondist.distributions._distribution import ActionDistribution, sum_along_path
from actiondist.distributions._foreign import complete
from actiondist.masks._flags import join, map_tensors

Nesting = Literal["tensor", "tuple", "dict"]


def nest(values: dict[Hashable, Any], nesting: Nesting) -> Action:
    if nesting == "dict":
        return values
    return tuple(values.values()) if nesting == "tuple" else torch.stack(list(values.values()), -1)


def unnest(action: Action, keys: Sequence[Hashable], nesting: Nesting, whole: bool = True) -> dict[Hashable, Any]:
    """The inverse of `nest`. Unless it must be `whole`, the action may leave its last parts out."""
    if nesting == "tensor" and not isinstance(action, dict):
        values = as_tensor(action)
        if not values.dim() or values.shape[-1] > len(keys) or (whole and values.shape[-1] < len(keys)):
            raise ValueError(f"Actions of shape {tuple(values.shape)} do not end in {len(keys)} parts.")
        return dict(enumerate(values.unbind(-1)))
    parts = by_part(dict(enumerate(action)) if isinstance(action, (tuple, list)) else action, keys, "action")
    if whole and len(parts) < len(keys):
        raise ValueError(f"The action needs all the parts {list(keys)}, not {list(parts)}.")
    return parts


class Step(Stored):
    """One part on a path: its final logits and their distribution, the choice, and the rows in which it applies."""

    _log_prob: Tensor | None

    def __init__(self, logits: Tensor, policy: Any, action: Action, applies: Tensor | None) -> None:
        self.logits, self.policy, self.action, self.applies = logits, complete(policy), action, applies
        self._log_prob = None

    def _arguments(self) -> dict[str, Any]:
        return {"logits": self.logits, "policy": self.policy, "action": self.action, "applies": self.applies}

    def counted(self, values: Tensor) -> Tensor:
        return values if self.applies is None else torch.where(self.applies, values, 0.0)

    def log_prob(self) -> Tensor:
        # Kept for the entropy, unless it was computed without the gradient that is wanted now.
        kept, wants_gradient = self._log_prob, torch.is_grad_enabled() and self.logits.requires_grad
        if kept is None or kept.requires_grad != wants_gradient:
            kept = self._log_prob = self.counted(self.policy.log_prob(self.action))
        return kept

    def flat(self, action: Action) -> Tensor:
        rows = self.logits.dim() - 1
        example = map_tensors(lambda values: values.new_empty(values.shape[rows:]), self.action)
        return flatten(action, example, self.logits.dtype).to(self.logits.device)


class Path(ActionDistribution):
    """A policy along the path of one action. It holds no weights, and knows nothing of other paths.

    Attributes:
        parts: From each part's key to its distribution after the choices before it.
    """

    def __init__(self, steps: dict[Hashable, Step], nesting: Nesting) -> None:
        self.steps, self.nesting = steps, nesting
        self.parts = {key: step.policy for key, step in steps.items()}
        self._batch_shape = next(iter(steps.values())).logits.shape[:-1]
        self._event_shape = torch.Size([len(steps)] if nesting == "tensor" else [])

    def _arguments(self) -> dict[str, Any]:
        return {"steps": self.steps, "nesting": self.nesting}

    @property
    def logits(self) -> Tensor:
        """The final logits: each part's, and then the path itself."""
        steps = self.steps.values()
        return join([step.logits for step in steps] + [step.flat(step.action).detach() for step in steps])

    @property
    def support(self) -> constraints.Constraint:
        if self.nesting != "tensor":
            raise NotImplementedError
        highest = [(ranges_of(step.policy) or [range(1)])[0][-1] for step in self.steps.values()]
        return constraints.independent(constraints.integer_interval(0, self.logits.new_tensor(highest).long()), 1)

    @property
    def mode(self) -> Action:
        """The path's action, which must be the greedy one."""
        self._require({key: step.policy.mode for key, step in self.steps.items()}, "The greedy action")
        return self.sample()

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        """The path's action. For `head.logits`, that was drawn from the policy."""
        if math.prod(sample_shape) != 1:
            raise ValueError("Final logits hold one path for each row. For more, use head(params, mask).sample(shape).")
        actions = {key: step.action for key, step in self.steps.items()}
        return map_tensors(lambda a: a.expand((*sample_shape, *a.shape)).clone(), nest(actions, self.nesting))

    def log_prob(self, value: Action) -> Tensor:
        """The log-probability of the path's action. Any other action is an error."""
        self._require(unnest(value, list(self.steps), self.nesting), "The action")
        return self._path_log_prob()

    def _path_log_prob(self) -> Tensor:
        return self._log_probs().sum(-1)

    def entropy(self) -> Tensor:
        """Averaged over the policy's own actions, this has the exact entropy's value and gradient."""
        entropies = [step.counted(step.policy.along(step.action).entropy()) for step in self.steps.values()]
        return sum_along_path(torch.stack(entropies, -1), self._log_probs())

    def along(self, action: Action) -> Path:
        self._require(unnest(action, list(self.steps), self.nesting), "The action")
        return self

    def log_count(self) -> Tensor:
        return torch.stack([step.counted(step.policy.log_count()) for step in self.steps.values()]).sum(0)

    def _log_probs(self) -> Tensor:
        return torch.stack([in_part(key, step.log_prob) for key, step in self.steps.items()], -1)

    def _require(self, actions: dict[Hashable, Any], subject: str) -> None:
        for key, step in self.steps.items():
            if not can_check(step.logits):
                return
            differs = (in_part(key, step.flat, actions[key]) != step.flat(step.action)).any(-1)
            if (differs := differs if step.applies is None else differs & step.applies).any():
                raise ValueError(
                    f"{subject} leaves this policy's path at part {key!r}, in {name_row(first_true(differs))}. Final "
                    "logits hold one path only. Use head(params, mask), and its along(action) for another path."
                )


def _path_kl(p: Path, q: Path) -> Tensor:
    if p.steps.keys() != q.steps.keys():
        raise ValueError(f"KL needs the same parts, not {list(p.steps)} and {list(q.steps)}.")
    q._require({key: step.action for key, step in p.steps.items()}, "The other policy")
    terms = [
        ours.counted(kl_divergence(ours.policy.along(ours.action), theirs.policy.along(ours.action)))
        for ours, theirs in zip(p.steps.values(), q.steps.values(), strict=True)
    ]
    return sum_along_path(torch.stack(terms, -1), p._log_probs())


def _snapshot(values: Tensor) -> Tensor:
    """A copy, as the mask is read later and environments reuse theirs. What was broadcast is copied only once."""
    if not is_eager(values):
        return values
    return (
        values[tuple(slice(1) if stride == 0 else slice(None) for stride in values.stride())].clone().expand_as(values)
    )


class Autoregressive(ActionDistribution):
    """The whole policy. It closes over the head's weights, so it describes whatever they are when it is used."""

    _legal: Any

    def __init__(self, head: Any, context: Tensor, mask: Mask) -> None:
        self.head, self.mask = head, map_tensors(_snapshot, head.read_mask(mask, context))
        self._legal = head._legal(self.mask, context)
        self.context = context.expand(*self._legal.batch, -1).clone()
        self._batch_shape = self.context.shape[:-1]
        self._event_shape = torch.Size([len(head._keys)] if head._nesting == "tensor" else [])

    def _arguments(self) -> dict[str, Any]:
        return {"head": self.head, "context": self.context, "mask": self.mask}

    @property
    def mode(self) -> Action:
        """The most probable choice at each step in turn, which need not be the most probable whole action."""
        with torch.no_grad():
            return self.head._walk(self.context, self._legal, None, greedy=True).sample()

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        with torch.no_grad():
            return self._fresh_path(sample_shape).sample()

    def along(self, action: Action) -> Path:
        """The policy along this action's path. Use it once, for `log_prob`, `entropy` and KL together."""
        path: Path = self.head._walk(self.context, self._legal, action)
        return path

    def log_prob(self, value: Action) -> Tensor:
        return self.along(value)._path_log_prob()

    def entropy(self) -> Tensor:
        """An unbiased estimate, from one fresh path."""
        return self._fresh_path().entropy()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Autoregressive:
        expanded = self.__copy__()
        expanded.context, expanded._batch_shape = self.context.expand(*batch_shape, -1), torch.Size(batch_shape)
        return expanded

    def _on_a_path(self) -> Path:
        return self._fresh_path()

    def _fresh_path(self, sample_shape: Sequence[int] = ()) -> Path:
        path: Path = self.head._walk(self.context.expand((*sample_shape, *self.context.shape)), self._legal, None)
        return path


def _kl(p: Autoregressive, q: Autoregressive) -> Tensor:
    path = p.expand(torch.broadcast_shapes(p.batch_shape, q.batch_shape))._fresh_path()
    return _path_kl(path, q.along(path.sample()))


register_kl(Path, Path)(_path_kl)
register_kl(Path, Autoregressive)(lambda p, q: _path_kl(p, q.along(p.sample())))
register_kl(Autoregressive, Autoregressive)(_kl)
