"""Agents that take distinct tasks, one agent after another.

This module uses public names only, as a user's would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from actiondist import ActionDistribution, InvalidInput, MaskedCategorical
from actiondist.authoring import (
    as_tensor,
    can_check,
    has_fault,
    is_known_sample,
    note_sample,
    sum_along_path,
    widest_float,
)


class Matching(ActionDistribution):
    """Each agent in turn takes a softmax over idling and the tasks that are left.

        log p(a) = sum over i of scores[i, a[i]] - logsumexp(scores[i], without the tasks a[0], ..., a[i - 1])

    Args:
        logits: Each agent's scores side by side, `(..., agents * values)`, and -inf where illegal. The values are the
            tasks, and then idling if that is allowed. No choice may leave a later agent with nothing.
        agents: The number of agents.
        tasks: The number of tasks.
        path: A matching `(..., agents)` to take the entropy, KL and count along. By default each draws a fresh one.
        validate: Whether to check the values of actions.

    Attributes:
        logits: The final logits that it was built from.
    """

    is_listable = False

    def __init__(
        self, logits: Tensor, agents: int, tasks: int, path: Tensor | None = None, validate: bool = True
    ) -> None:
        self.logits = logits
        self.agents = agents
        self.tasks = tasks
        self.path = path
        self._validate = validate
        self._scores = torch.unflatten(logits, -1, (agents, logits.shape[-1] // agents))
        self._path_turns: _Turns | None = None
        batch_shape = logits.shape[:-1]
        if path is not None:
            self._path_turns = _Turns(self._scores, tasks, path, validate)
            batch_shape = self._path_turns.action.shape[:-1]
        super().__init__(batch_shape, torch.Size([agents]), validate_args=False)

    def __reduce__(self) -> tuple[type[Matching], tuple[Tensor, int, int, Tensor | None, bool]]:
        return type(self), (self.logits, self.agents, self.tasks, self.path, self._validate)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self._scores.shape[-1] - 1), 1)

    @property
    def mode(self) -> Tensor:
        """A greedy matching, which need not be the most probable one. Each agent in turn takes its best choice.

        Tasks that are alike split an agent's probability, so idling can beat each of them although the agent nearly
        always works. An agent therefore idles only if that also beats all the attractive tasks together. A task is
        attractive if some agent prefers it to idling.
        """
        if self._scores.shape[-1] == self.tasks:  # nobody may idle
            return self._take_turns()
        scores = self._scores.detach()
        is_attractive = (scores[..., :-1] > scores[..., -1:]).any(-2)
        return self._take_turns(is_attractive=is_attractive)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The greedy matching after Gumbel noise is added to the scores."""
        shape = (*sample_shape, *self.batch_shape, *self._scores.shape[-2:])
        uniform = torch.rand(shape, dtype=widest_float(self.logits), device=self.logits.device)
        matching = self._take_turns(noise=-torch.log(-torch.log(uniform.clamp_min(1e-37))))
        note_sample(matching, range(self._scores.shape[-1]))
        return matching

    def along(self, action: object) -> Matching:
        """The same policy, with its entropy, KL and count taken along this matching instead of a fresh one."""
        path = as_tensor(action, self.logits.device).clone()
        return Matching(self.logits, self.agents, self.tasks, path, self._validate)

    def log_prob(self, value: object) -> Tensor:
        """Exactly -inf if a pair is illegal, or a task is taken twice."""
        turns = self._turns(as_tensor(value, self.logits.device))
        return torch.where(turns.is_legal, turns.log_probs.sum(-1), -math.inf)

    def entropy(self) -> Tensor:
        """An unbiased estimate of its value and gradient, from one matching."""
        turns = self._turns(self._path_or_sample())
        return sum_along_path(turns.choices.entropy(), turns.log_probs)

    def log_count(self) -> Tensor:
        """The product of the agents' numbers of choices along one matching, since counting all is intractable."""
        return self._turns(self._path_or_sample()).choices.log_count().sum(-1)

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> Matching:
        return Matching(self.logits.expand(*batch_shape, -1), self.agents, self.tasks, self.path, self._validate)

    def _take_turns(self, noise: Tensor | None = None, is_attractive: Tensor | None = None) -> Tensor:
        """Each agent takes the best of what is left.

        Args:
            noise: Added to the scores, `(..., agents, values)`.
            is_attractive: The tasks that idling must beat together, `(..., tasks)`.
        """
        all_scores = self._scores.detach().expand(*self.batch_shape, -1, -1)
        values = torch.arange(all_scores.shape[-1], device=all_scores.device)
        tasks = values.masked_fill(values == self.tasks, -1)  # no choice takes idling away
        is_taken = torch.zeros_like(values, dtype=torch.bool)
        choices = []
        for agent, own_scores in enumerate(all_scores.unbind(-2)):
            scores = torch.where(is_taken, -math.inf, own_scores)
            if noise is not None:  # large scores would round it away
                scores = scores - scores.amax(-1, keepdim=True) + noise[..., agent, :]
            if is_attractive is not None:
                scores = _ban_idling_if_outweighed(scores, is_attractive)
            choice = scores.argmax(-1, keepdim=True)
            is_taken = is_taken | (tasks == choice)
            choices.append(choice)
        return torch.cat(choices, -1)

    def _path_or_sample(self) -> Tensor:
        if self.path is None:
            return self.sample()
        return self.path

    def _turns(self, action: Tensor) -> _Turns:
        """The turns that give `action`. Those of the path are at hand."""
        if self.path is not None and self._path_turns is not None:
            is_path = action is self.path or (action.is_cpu and can_check(action) and torch.equal(action, self.path))
            if is_path:
                return self._path_turns
        return _Turns(self._scores, self.tasks, action, self._validate)


class _Turns:
    """All agents' turns in one matching at once. An agent finds a task free unless its owner is an earlier agent.

    Attributes:
        action: The matching, `(..., agents)` with the whole batch shape.
        is_legal: Whether its pairs are legal and its tasks distinct, `(...)`.
        choices: The softmax that each agent chose from. Its batch is `(..., agents)`.
        log_probs: The log-probability of each agent's choice, `(..., agents)`.
    """

    def __init__(self, scores: Tensor, tasks: int, action: Tensor, validate: bool) -> None:
        agents, num_values = scores.shape[-2:]
        if action.shape[-1:] != (agents,):
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in the {agents} agents of a matching.")
        choices = action.long().clamp(0, num_values - 1)
        is_out_of_range = choices != action
        if validate and not is_known_sample(action, range(num_values)):
            _check_range(action, is_out_of_range, num_values)
        batch_shape = torch.broadcast_shapes(scores.shape[:-2], action.shape[:-1])
        scores = scores.expand(*batch_shape, agents, num_values)
        self.action = choices.expand(*batch_shape, agents)

        agent = torch.arange(agents, device=scores.device)
        nobody = self.action.new_full((*batch_shape, num_values), agents)
        owner = nobody.scatter(-1, self.action, agent.expand_as(self.action))
        owner = torch.cat([owner[..., :tasks], nobody[..., tasks:]], -1)  # nobody owns idling
        is_free = owner.unsqueeze(-2) >= agent.unsqueeze(-1)

        # Of two agents with the same task, only one is its owner.
        is_alone = (owner.gather(-1, self.action) == agent) | (self.action == tasks)
        chosen_scores = scores.detach().gather(-1, self.action.unsqueeze(-1)).squeeze(-1)
        self.is_legal = (is_alone & (chosen_scores > -math.inf) & ~is_out_of_range).all(-1)

        # Only an illegal action can leave an agent with nothing.
        self.choices = MaskedCategorical(scores, is_free, on_empty="uniform", validate_args=False)
        self.log_probs = self.choices.log_prob(self.action)


def _ban_idling_if_outweighed(scores: Tensor, is_attractive: Tensor) -> Tensor:
    """One agent's scores `(..., tasks + 1)`, with -inf for idling where the attractive tasks together outweigh it."""
    probs = scores.softmax(-1)
    attractive_prob = torch.where(is_attractive, probs[..., :-1], 0.0).sum(-1, keepdim=True)
    idle_score = scores[..., -1:].masked_fill(attractive_prob > probs[..., -1:], -math.inf)
    return torch.cat([scores[..., :-1], idle_score], -1)


def _check_range(action: Tensor, is_out_of_range: Tensor, num_values: int) -> None:
    if has_fault(is_out_of_range):
        *row, agent = map(int, is_out_of_range.nonzero()[0])
        raise InvalidInput(
            f"Action {action[(*row, agent)].item()} in {{row}}, axis {agent} is out of range: it must be a whole "
            f"number from 0 to {num_values - 1}.",
            row=tuple(row),
        )


def _kl(p: Matching, q: Matching) -> Tensor:
    """An unbiased estimate along one matching, or inf where `q` forbids a choice that `p` allows."""
    if (p.agents, p.tasks, p.logits.shape[-1]) != (q.agents, q.tasks, q.logits.shape[-1]):
        raise ValueError("KL needs matchings of the same agents and tasks, and both or neither with idling.")
    if p.path is not None and q.path is not None and p._validate and has_fault(p.path != q.path):
        raise ValueError("KL needs both policies along the same matching.")
    path = p._path_or_sample()
    p_turns = p._turns(path)
    per_agent = kl_divergence(p_turns.choices, q._turns(path).choices)
    is_forbidden = (q.logits.isneginf() & ~p.logits.isneginf()).any(-1)
    return torch.where(is_forbidden, math.inf, sum_along_path(per_agent, p_turns.log_probs))


register_kl(Matching, Matching)(_kl)
