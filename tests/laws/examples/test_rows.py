"""Worked examples: a row's result depends on no other row, and on no size."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    BudgetHead,
    CategoricalHead,
    JointHead,
    MultiCategoricalHead,
    PerEntityHead,
    SubsetHead,
)
from actiondist_gym import Decoder
from tests.laws.checks import assert_close, right_or_told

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


@pytest.mark.parametrize("rows", [2, 3])
def test_a_mask_function_that_is_written_for_one_batch_dimension(rows):
    """With 3 rows, its mask for a batch of samples would have the right shape and the wrong values."""
    stock = torch.tensor([[1, 2, 3]] * rows)
    policy = AutoregressiveHead([3, 3], 4)(torch.zeros(rows, 4), (None, lambda chosen: stock > chosen[0][:, None]))
    actions = policy.sample((50, 3))
    assert (actions[..., 1] >= actions[..., 0]).all()
    assert_close(policy.log_prob(actions)[7, 1], policy.log_prob(actions[7, 1]), 1e-6)


def test_a_mask_function_may_return_a_function_under_a_sample_shape():
    head = AutoregressiveHead({"a": CategoricalHead(3), "rest": AutoregressiveHead([3, 3], 4)}, 4)

    def for_rest(outer):
        return None, lambda inner: torch.arange(3) == ((outer["a"] + inner[0]) % 3)[..., None]

    action = head(torch.zeros(3, 4), {"rest": for_rest}).sample((3,))
    assert torch.equal(action["rest"][..., 1], (action["a"] + action["rest"][..., 0]) % 3)


@pytest.mark.parametrize("rows", [(), (2,), (3,)])
@pytest.mark.parametrize(
    "part",
    [PerEntityHead(CategoricalHead(3), 3), JointHead([3, 3]), MultiCategoricalHead([3] * 3)],
    ids=["entities", "joint", "axes"],
)
def test_a_table_of_grids_is_not_taken_for_a_batch_of_tables(part, rows):
    head = AutoregressiveHead({"k": CategoricalHead(3), "x": part}, 4, given={"x": "k"})
    with pytest.raises(ValueError, match="In part 'x'.*Flatten a grid"):
        head(torch.zeros(*rows, 4), {"x": torch.ones(3, 3, 3)})
    assert head(torch.zeros(*rows, 4), {"x": torch.ones(3, 9)}).batch_shape == rows


@pytest.mark.parametrize("shape", [(3, 2), (2, 2), (3,)])
def test_live_must_be_shaped_like_the_batch(shape):
    decoder = Decoder(Dict(x=Box(0, 1), action_mask=MultiBinary(3)), Discrete(3))
    obs = {"x": torch.zeros(2, 3, 1), "action_mask": torch.ones(2, 3, 3)}
    with pytest.raises(ValueError, match=r"live must have the network's batch shape, \(2, 3\)"):
        decoder(torch.zeros(2, 3, 3), obs, live=torch.ones(shape, dtype=torch.bool))
