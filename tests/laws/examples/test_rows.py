"""Worked examples: a row's result depends on no other row, and on no size."""

import pytest
import torch

from actiondist import AutoregressiveHead, BoundedHead, BudgetHead, CategoricalHead, SubsetHead
from tests.laws.checks import right_or_told

ROWS = 30


@pytest.mark.parametrize(
    "part",
    [SubsetHead(5, (0, 5)), BudgetHead([4, 4], (0, 5)), BoundedHead([0], [5])],
    ids=["subset", "budget", "bounded"],
)
def test_a_mask_functions_limits_hold_with_as_many_samples_as_rows(part):
    head = AutoregressiveHead({"kind": CategoricalHead(2), "part": part}, 4)
    cap = torch.randint(1, 6, (ROWS, 1))
    policy = head(torch.zeros(ROWS, 4), {"part": lambda chosen: {"high": cap}})
    totals = policy.sample((ROWS,))["part"].sum(-1, keepdim=True)
    assert (totals <= cap).all()


def test_a_column_of_limits_for_a_scalar_action_is_one_per_row():
    high = torch.tensor([[0.125], [0.25], [1.0]])
    with right_or_told(r"\(3, 1\)"):
        policy = BoundedHead(0.0, 1.0)(torch.zeros(3, 2), {"high": high})
        assert policy.mode.tolist() == [0.125, 0.25, 0.5]


def allows_separate_backward_passes(rows, mask):
    policy = CategoricalHead(144)(torch.randn(rows, 144, requires_grad=True), mask)
    log_prob = policy.log_prob(policy.sample())
    entropy = policy.entropy()
    log_prob.sum().backward()
    try:
        entropy.sum().backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("mask", [None, torch.arange(144) % 2 == 0], ids=["unmasked", "masked"])
def test_separate_backward_passes_do_the_same_at_every_size(mask):
    outcomes = {rows: allows_separate_backward_passes(rows, mask) for rows in (2, 227, 228, 2048)}
    assert len(set(outcomes.values())) == 1, outcomes
