"""Worked examples: a part costs about what it costs alone. They count bytes and calls, and never time."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from actiondist import AutoregressiveHead, BudgetHead, CategoricalHead, CompositeHead, RankingHead
from actiondist_gym import Decoder
from tests.laws.checks import Allocations, cost_of_a_step


@pytest.mark.parametrize("container", [CompositeHead, AutoregressiveHead])
def test_a_budget_under_only_if_costs_what_it_costs_alone(container):
    budget = BudgetHead([201] * 10, 200)
    head = container({"kind": CategoricalHead(2), "budget": budget}, only_if={"budget": ("kind", 1)})
    alone = cost_of_a_step(budget, rows=16).bytes
    assert cost_of_a_step(head, rows=16).bytes < 2 * alone


def test_a_ranking_is_linear_in_its_length():
    short = cost_of_a_step(RankingHead(100, 100), rows=4).bytes
    long = cost_of_a_step(RankingHead(400, 400), rows=4).bytes
    assert long < 6 * short  # linear is 4 times, and quadratic 16


def tables_that_share_a_parent(shared, rows):
    """Of eight parents, each of seven children is given the shared one and one of its own."""
    own_parents = [position for position in range(8) if position != shared]
    given = {8 + i: tuple(sorted([shared, own])) for i, own in enumerate(own_parents)}
    return given, {child: torch.rand(rows, 10, 10, 10) < 0.2 for child in given}


def test_tables_that_share_their_first_parent_cost_their_own_size():
    given, mask = tables_that_share_a_parent(shared=0, rows=16)
    head = AutoregressiveHead([10] * 15, 4, given=given)
    with Allocations(limit=100 * sum(table.numel() for table in mask.values())):
        actions = head(torch.zeros(16, 4), mask).sample()
    for child, (first, second) in given.items():
        assert mask[child][range(16), actions[:, first], actions[:, second], actions[:, child]].all()


def test_tables_that_share_their_last_parent_are_refused_before_they_are_joined():
    given, mask = tables_that_share_a_parent(shared=7, rows=256)
    head = AutoregressiveHead([10] * 15, 4, given=given)
    with Allocations(limit=2**26), pytest.raises(ValueError, match="`given` share 7.*Move that part before the others"):
        head(torch.zeros(256, 4), mask)


class Counted(CategoricalHead):
    calls = 0

    def logits(self, params, mask=None):
        self.calls += len(params) > 1  # finding the padding takes a call of one row
        return super().logits(params, mask)


def ban_by_feature(scores, obs):
    return scores.masked_fill(obs["is_banned"] == 1, -math.inf)


@pytest.mark.parametrize("emptied_by", ["action_mask", "logits_fn"])
def test_tolerating_empty_rows_takes_at_most_two_calls_of_the_head(emptied_by):
    head = Counted(3)
    space = Dict(is_banned=Box(0, 1, (3,)), action_mask=MultiBinary(3))
    decoder = Decoder(space, Discrete(3), head=head, logits_fn=ban_by_feature)
    is_empty = torch.arange(1024) % 10 == 3
    obs = {"is_banned": torch.zeros(1024, 3), "action_mask": torch.tensor([1, 0, 1]).repeat(1024, 1)}
    if emptied_by == "action_mask":
        obs["action_mask"][is_empty] = 0
    else:
        obs["is_banned"][is_empty] = 1
    head.calls = 0
    errors = []
    logits = decoder(torch.ones(1024, 3), obs, on_error=errors.append)
    assert head.calls <= 2
    assert len(errors) == 1
    assert logits[~is_empty].unique(dim=0).tolist() == [[1, -math.inf, 1]]
    assert logits[is_empty].isfinite().all()
