"""The head that assigns agents to distinct tasks.

Beside its own distribution and belief propagation, this module uses public names only, as a user's would.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from actiondist import Head, HeadSpec, InvalidInput, JointHead, Limits, NoLegalAction
from actiondist.authoring import (
    ActionLike,
    ArrayLike,
    Mask,
    as_scores,
    as_tensor,
    can_check,
    has_fault,
    read_bounds,
    read_flags,
)
from actiondist.distributions._belief_propagation import later_demand
from actiondist.distributions._matching import Matching

_FREE = -1  # in a mask's "forced", for an agent that chooses

_NO_PAIR_MASKS = (
    "Without idling, banning single pairs could leave an agent with no task. Pass idle=True, or use ConstrainedHead "
    "with AllDifferent."
)


class _Options(NamedTuple):
    """What a mask leaves the agents of each row.

    Attributes:
        scores: Of the pairs that are still open, `(..., agents, tasks)`, and -inf for the others.
        is_forced: The agents whose choice is made, `(..., agents)`.
        forced_choice: True at those agents' choices, `(..., agents, values)`. It is None if the mask forces nothing.
        has_conflict: The rows in which a forced pair is illegal, or two agents are forced onto one task, `(...)`.
    """

    scores: Tensor
    is_forced: Tensor
    forced_choice: Tensor | None
    has_conflict: Tensor


class MatchingHead(Head):
    """A task for each agent, and at most one agent for each task. Actions are `(..., agents)`, and `tasks` means idle.

    The network gives a score for each pair, one agent after another. Idling scores 0. The agents choose in order, but
    each lowers a task's score by what the later agents want of it, which removes most of the advantage of coming first.

    `sample` and `log_prob` are exact. The entropy and KL are estimated along one matching, without bias in the value or
    the gradient. `mode` is greedy, agent by agent.

    The mask is `(..., agents, tasks)`, or that flattened. Idling is always legal, so a row or column of zeros is
    padding. The mask may also be a dict with any of `legal`, those flags, and `forced`, which holds each agent's
    choice, or -1 where it is free.

    Args:
        agents: The number of agents.
        tasks: The number of tasks. `param_size` is `agents * tasks`.
        idle: False gives every agent a task. The mask is then one flag per task, with at least `agents` of them set.
        rounds: The rounds of belief propagation that estimate what the later agents want. With 0 they are ignored.
        validate_args: False skips the checks on values.

    Examples:
        >>> scores = torch.tensor([[5.0, 4.0], [5.0, -5.0], [-5.0, -5.0]])
        >>> MatchingHead(3, 2)(scores.flatten()).mode
        tensor([1, 0, 2])
    """

    has_greedy_mode = True

    def __init__(
        self, agents: int, tasks: int, *, idle: bool = True, rounds: int = 10, validate_args: bool | None = None
    ) -> None:
        super().__init__()
        if not all(hasattr(size, "__index__") and size >= 1 for size in (agents, tasks)):
            raise ValueError(f"agents and tasks must be positive integers, not {agents!r} and {tasks!r}.")
        if not hasattr(rounds, "__index__") or rounds < 0:
            raise ValueError(f"rounds must be an integer, 0 or more, not {rounds!r}.")
        if not idle and agents > tasks:
            raise ValueError(f"Without idling, {agents} agents need at least that many tasks, but there are {tasks}.")
        self.agents = operator.index(agents)
        self.tasks = operator.index(tasks)
        self.idle = bool(idle)
        self.rounds = operator.index(rounds)
        self.param_size = self.agents * self.tasks
        self._validate = validate_args is not False
        # It reads the masks over pairs. Pickles hold it by this name.
        self._pairs = JointHead((self.agents, self.tasks), validate_args=validate_args)

    def extra_repr(self) -> str:
        return f"agents={self.agents}, tasks={self.tasks}, idle={self.idle}, rounds={self.rounds}"

    @property
    def spec(self) -> HeadSpec:
        limit_shapes: dict[tuple[Hashable, ...], tuple[int, ...]] = {("forced",): (self.agents,)}
        return dataclasses.replace(super().spec, limit_shapes=limit_shapes, on_empty="raise")

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        """For each agent, its lowered score for each task, and then 0 for idling. They are -inf where illegal."""
        params = as_scores(params, self.param_size, "params")
        given = self._read(mask, params)
        options = self._options(params, given)
        if self._validate and can_check(options.scores):
            self._check(given, options)

        logits = options.scores
        if self.rounds > 0:
            logits = (logits - later_demand(logits, self.rounds, self.idle)).to(params.dtype)
        logits = pad(logits, (0, int(self.idle)))
        if options.forced_choice is not None:
            certain = torch.zeros_like(logits).masked_fill(~options.forced_choice, -math.inf)
            logits = torch.where(options.is_forced.unsqueeze(-1), certain, logits)
        return logits.flatten(-2)

    def distribution(self, logits: Tensor) -> Matching:
        logits = as_scores(logits, self.agents * self._num_values)
        if self._validate and can_check(logits):
            by_agent = torch.unflatten(logits.detach(), -1, (self.agents, self._num_values))
            best = by_agent.amax(-1)
            _check_best_scores(best)
            has_no_choice = best.isneginf().any(-1)
            if has_fault(has_no_choice):
                raise NoLegalAction("No legal action in {row}: all logits of an agent are -inf.", rows=has_no_choice)
        return Matching(logits.clone(), self.agents, self.tasks, validate=self._validate)

    def force(self, mask: Mask, action: ActionLike, where: ArrayLike) -> Limits:
        """The mask as a dict, in which `forced` holds the action in the rows `where`."""
        condition = as_tensor(where).unsqueeze(-1)
        is_forced = read_flags(condition, 1, condition)
        zeros = is_forced.new_zeros((), dtype=torch.float32).expand(*is_forced.shape[:-1], self.param_size)
        wanted = self._read_choices(action, zeros, "The forced action")
        zeros = zeros.expand(*wanted.shape[:-1], -1)  # the actions may show more of the batch than `where` does
        given = self._read(mask, zeros)

        # The result always has both keys, so that a wrapper can declare one space for it.
        num_flags = self.param_size if self.idle else self.tasks
        legal = given.get("legal", is_forced.new_ones(num_flags))
        before = given.get("forced", torch.full_like(wanted, _FREE, dtype=torch.long))
        forced = self._read({"legal": legal, "forced": torch.where(is_forced, wanted, before)}, zeros)

        if self._validate and can_check(forced["forced"]):
            self._check_choices(torch.where(is_forced, wanted, 0), lowest=0)
            contradicts = ((before != _FREE) & (before != wanted)).any(-1)
            is_illegal = is_forced.squeeze(-1) & (contradicts | self._options(zeros, forced).has_conflict)
            if has_fault(is_illegal):
                raise NoLegalAction(
                    "The forced action is illegal in {row}. Force only pairs that the mask allows, and no task twice.",
                    rows=is_illegal,
                )
        return forced

    def read_mask(self, mask: Mask, params: Tensor) -> Tensor | Limits | None:
        given = self._read(mask, params)
        if isinstance(mask, Mapping):
            return given
        return given.get("legal")

    def declare_mask(self, example: Mask) -> None:
        self._pairs.declare_mask(example)

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_scores(params, self.param_size, "params").detach()
        given = self._read(mask, params)
        is_empty = self._is_infeasible(self._options(params, given))
        if "forced" in given:
            is_empty = is_empty & ~self._is_out_of_range(given["forced"], _FREE).any(-1)
        return is_empty

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        """The rows whose flags are all zeros."""
        given = self._read(mask, params)
        if "legal" not in given:
            return torch.zeros_like(params[..., 0], dtype=torch.bool)
        return ~given["legal"].any(-1)

    def padding_logits(self, like: Tensor) -> Tensor:
        """All agents idle if they may, so that a placeholder takes no task."""
        logits = like.new_zeros(self.agents, self.tasks)
        if self.idle:
            logits = pad(logits - math.inf, (0, 1))
        return logits.flatten()

    @property
    def _num_values(self) -> int:
        return self.tasks + int(self.idle)

    # Reading masks

    def _read(self, mask: Mask, params: Tensor) -> Limits:
        """The mask as a dict whose entries have one batch shape. The flags are flat."""
        entries = {"legal": mask}
        if isinstance(mask, Mapping):
            entries = dict(mask)  # iterating over a TensorDict would give its rows
        if any([key not in ("legal", "forced") for key in entries]):
            raise ValueError(
                f"The mask must be flags, or a dict with any of 'legal' and 'forced', but has the keys {list(entries)}."
            )
        given = Limits()
        if entries.get("legal") is not None:
            given["legal"] = self._read_flags(entries["legal"], params)
        if entries.get("forced") is not None:
            # Each is read for the batch of the other, which may be larger than that of `params`.
            given["forced"] = self._read_choices(entries["forced"], given.get("legal", params), "The mask's 'forced'")
            if "legal" in given:
                given["legal"] = given["legal"].expand(*given["forced"].shape[:-1], -1)
        return given

    def _read_flags(self, mask: Mask, params: Tensor) -> Tensor:
        if not self.idle:
            return self._read_task_flags(mask, params)
        try:
            return read_flags(self._pairs.read_mask(mask, params), self.param_size, params, check=self._validate)
        except ValueError as error:
            if type(error) is not ValueError:  # it names a row
                raise
            raise ValueError(
                f"The mask needs a flag for each pair, shaped (..., {self.agents}, {self.tasks}) or that flattened, "
                f"and none for idling. {error}"
            ) from None

    def _read_task_flags(self, mask: Mask, params: Tensor) -> Tensor:
        wanted = f"With idle=False the mask needs a flag for each task, shaped (..., {self.tasks})."
        try:
            flags = read_flags(mask, self.tasks, params, check=self._validate)
        except ValueError as error:
            if type(error) is not ValueError:  # it names a row
                raise
            raise ValueError(f"{wanted} {error} {_NO_PAIR_MASKS}") from None
        adds_rows = flags.dim() > params.dim() or flags.shape[-2:-1] != params.shape[-2:-1]
        takes_agents_for_rows = adds_rows and flags.shape[-2] == self.agents
        if takes_agents_for_rows:
            raise ValueError(f"{wanted} This one has a flag for each pair. {_NO_PAIR_MASKS}")
        return flags

    def _read_choices(self, choices: Mask, like: Tensor, name: str) -> Tensor:
        """A value for each agent, `(..., agents)`, with at least the batch dimensions of `like`."""
        values = as_tensor(choices, like.device)
        if not values.is_floating_point():
            values = values.long()  # a narrow or unsigned dtype could not hold all values
        try:
            return read_bounds({"low": values}, (self.agents,), like)["low"]
        except ValueError:
            raise ValueError(
                f"{name} has the shape {tuple(values.shape)}, which does not fit {(*like.shape[:-1], self.agents)}."
            ) from None

    def _options(self, params: Tensor, given: Limits) -> _Options:
        scores = torch.unflatten(params, -1, (self.agents, self.tasks))
        if "legal" in given:
            flags = torch.unflatten(given["legal"], -1, (self.agents if self.idle else 1, self.tasks))
            scores = torch.where(~flags, -math.inf, scores)  # `~` copies them, so the caller may edit theirs
        if "forced" not in given:
            nobody = torch.zeros_like(scores[..., 0], dtype=torch.bool)
            return _Options(scores, nobody, None, nobody[..., 0])

        forced = given["forced"]
        is_forced = forced != _FREE
        forced_choice = forced.unsqueeze(-1) == torch.arange(self._num_values, device=forced.device)
        forced_pairs = forced_choice[..., : self.tasks]
        claims = forced_pairs.sum(-2)
        is_banned = (forced_pairs & scores.isneginf()).any(-2)
        has_conflict = (is_banned | (claims > 1)).any(-1)
        is_closed = is_forced.unsqueeze(-1) | (claims > 0).unsqueeze(-2)
        return _Options(torch.where(is_closed, -math.inf, scores), is_forced, forced_choice, has_conflict)

    # Rows that have no action

    def _check(self, given: Limits, options: _Options) -> None:
        if "forced" in given:
            self._check_choices(given["forced"], lowest=_FREE)
        _check_best_scores(options.scores.detach().amax(-1))
        is_infeasible = self._is_infeasible(options)
        if has_fault(is_infeasible):
            cause = f"there are fewer legal tasks than the {self.agents} agents. Pass idle=True, or add dummy tasks"
            if options.has_conflict[is_infeasible][0]:
                cause = "its 'forced' has a pair that is illegal, or a task twice"
            raise NoLegalAction(f"No legal action in {{row}}: {cause}.", rows=is_infeasible)
        if not self.idle:
            _check_bans_whole_tasks(options)

    def _is_infeasible(self, options: _Options) -> Tensor:
        if self.idle:
            return options.has_conflict
        open_tasks = (~options.scores.isneginf()).any(-2).sum(-1)
        free_agents = (~options.is_forced).sum(-1)
        return options.has_conflict | (open_tasks < free_agents)

    def _is_out_of_range(self, choices: Tensor, lowest: int) -> Tensor:
        return choices.long().clamp(lowest, self._num_values - 1) != choices

    def _check_choices(self, choices: Tensor, lowest: int) -> None:
        is_invalid = self._is_out_of_range(choices, lowest)
        if has_fault(is_invalid):
            raise InvalidInput(
                f"The forced choice {choices[is_invalid][0].item()} in {{row}} is out of range: it must be a whole "
                f"number from {lowest} to {self._num_values - 1}.",
                rows=is_invalid.any(-1),
            )


def _check_best_scores(best: Tensor) -> None:
    """Takes each agent's highest score, `(..., agents)`, which is NaN or +inf if any of its scores is."""
    is_faulty = ~(best < math.inf)
    if has_fault(is_faulty):
        *row, agent = map(int, is_faulty.nonzero()[0])
        value = "NaN" if best[(*row, agent)].isnan() else "+inf"
        raise InvalidInput(
            f"The logit of a legal action is {value} in {{row}}, axis {agent}. The network has probably diverged: "
            "check the observations for NaN, and lower the learning rate.",
            row=row,
        )


def _check_bans_whole_tasks(options: _Options) -> None:
    """A score of -inf is a mask too."""
    is_banned = options.scores.isneginf()
    is_open_to_some = ~is_banned.all(-2, keepdim=True)
    bans_a_pair = (is_banned & is_open_to_some & ~options.is_forced.unsqueeze(-1)).flatten(-2).any(-1)
    if has_fault(bans_a_pair):
        *row, _ = map(int, bans_a_pair.unsqueeze(-1).nonzero()[0])
        raise InvalidInput(f"In {{row}}, a task scores -inf for only some of the agents. {_NO_PAIR_MASKS}", row=row)
