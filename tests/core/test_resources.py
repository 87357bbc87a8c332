"""Subsets and budgets with several resources against enumeration, and the memory of large limits."""

import itertools
import math
import pickle

import pytest
import torch
from torch.distributions import kl_divergence

from actiondist import BudgetHead, ConstrainedHead, InvalidInput, NoLegalAction, SubsetHead
from actiondist.constraints import Sum
from actiondist.testing import check_head
from benchmarks.speed.timing import peak_bytes
from tests.core.engines import FORWARD_BACKWARD, use_forward_backward

NVEC = (3, 2, 3)
ACTIONS = torch.tensor(list(itertools.product(*map(range, NVEC))))
SLOTS = torch.cat([torch.eye(size).double()[ACTIONS[:, axis]] for axis, size in enumerate(NVEC)], -1)
MONEY = [0, 2, 9, 0, 1, 0, 3, 1]
TIME = torch.tensor([[0, 1, 2, 3, 0, 1, 1, 4], [2, 0, 0, 1, 1, 0, 5, 2]])
MASK = {"legal": [1, 1, 1, 1, 1, 1, 1, 0], "time": {"costs": TIME, "low": [2, 0], "high": [5, 6]}}


def budget():
    return BudgetHead(NVEC, {"money": (1, 5), "time": (0, 6), "units": (0, 3)}, costs={"money": MONEY})


def is_legal():
    money = SLOTS @ torch.tensor(MONEY).double()
    time = TIME.double() @ SLOTS.T
    has_time = (time >= torch.tensor([[2], [0]])) & (time <= torch.tensor([[5], [6]]))
    return has_time & (money >= 1) & (money <= 5) & (ACTIONS.sum(-1) <= 3) & (ACTIONS[:, 2] != 2)


@pytest.mark.parametrize("engine", FORWARD_BACKWARD)
@pytest.mark.parametrize("scale", [1, 500])
def test_equals_enumeration(scale, engine, monkeypatch):
    use_forward_backward(engine, monkeypatch)
    params = (scale * torch.randn(2, 2, 8).double()).requires_grad_()
    logp, logq = (params @ SLOTS.T).masked_fill(~is_legal(), -1e9).log_softmax(-1)
    p, q = [pickle.loads(pickle.dumps(budget()))(each, MASK) for each in params]
    torch.testing.assert_close(p.log_prob(ACTIONS.unsqueeze(1)).T, logp.masked_fill(~is_legal(), -math.inf))
    torch.testing.assert_close(p.probs, logp.exp() @ SLOTS)
    assert torch.equal(p.mode, ACTIONS[logp.argmax(-1)])
    assert p.log_prob(p.sample((200,))).isfinite().all()

    value = p.entropy() + 2 * kl_divergence(p, q)
    expected = (logp.exp() * (logp - 2 * logq)).sum(-1)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value.sum(), params), torch.autograd.grad(expected.sum(), params))


def knapsack():
    return SubsetHead(3, {"weight": (0, 4), "volume": (0, 3)})


def test_check_head():
    mask = {"weight": {"costs": [1, 2, 3]}, "volume": {"costs": [2, 2, 1]}}
    legal = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1]]
    check_head(knapsack(), mask, is_legal=lambda action: action.tolist() in legal)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ({"volume": {"high": [3, 4]}}, InvalidInput, "row 1: its limits for 'volume'"),
        ({"weight": {"costs": [1, 0.5, 1]}}, InvalidInput, "'costs' for 'weight'"),
        ({"weight": {"low": 3}, "volume": {"high": [3, 2]}}, NoLegalAction, "row 1.*'weight'.*'volume'"),
        ({"high": 2}, ValueError, "any of .*'weight'"),
        ({"weight": [1, 2, 3]}, ValueError, "resource 'weight'"),
    ],
)
def test_errors_name_the_resource(mask, error, message):
    with pytest.raises(error, match=message):
        knapsack()(torch.zeros(2, 3), mask)


def test_too_many_combinations_are_refused():
    with pytest.raises(ValueError, match="coarser units"):
        SubsetHead(100, {"weight": (0, 1000), "volume": (0, 1000)})


def test_the_mode_keeps_no_number_for_each_edge():
    """There are 4 million edges, which would take 32 MB."""
    policy = BudgetHead([1001] * 4, 1000)(torch.randn(4004))
    assert peak_bytes(lambda: policy.mode) < 10e6


def test_the_memory_of_learning_does_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr("actiondist.distributions.graphs._graph.MAX_STATES_PER_PIECE", 2**16)
    monkeypatch.setattr("actiondist.distributions.graphs._in_pieces.MAX_STATES_KEPT", 2**16)
    monkeypatch.setattr("actiondist.distributions.graphs._in_pieces.MAX_EDGES_KEPT", 2**14)
    head = SubsetHead(8, (0, 2000))

    def learn(rows):
        policy = head(torch.randn(rows, 8, requires_grad=True), {"costs": torch.randint(500, 1000, (rows, 8))})
        policy.entropy().sum().backward()

    assert peak_bytes(lambda: learn(32)) < 1.5 * peak_bytes(lambda: learn(8))


@pytest.mark.parametrize("engine", ["log space", "log space in pieces", "as chosen"])
@pytest.mark.parametrize("score", [1e4, 1e6, 1e9, 1e11])
@pytest.mark.parametrize(
    "head",
    [
        BudgetHead([2] * 3, (0, 1)),
        BudgetHead([2] * 3, {"weight": (0, 3), "volume": (0, 1)}),
        ConstrainedHead([2] * 3, [Sum([0, 1] * 3, high=1)]),
    ],
    ids=["one", "several", "constrained"],
)
def test_huge_scores_that_the_limit_denies(head, score, engine, monkeypatch):
    """Every axis wants a 1 and only one gets it. The error may grow with the score, but not with its square."""
    use_forward_backward(engine, monkeypatch)
    params = torch.tensor([0.0, score] * 3, dtype=torch.float64, requires_grad=True)
    policy = head(params)
    entropy = policy.entropy()
    assert entropy.item() == pytest.approx(math.log(3), abs=1e-14 * score)
    assert kl_divergence(policy, head(0 * params)).item() == pytest.approx(math.log(4 / 3), abs=1e-14 * score)
    assert torch.autograd.grad(entropy, params)[0].abs().max() < 1e-14 * score
