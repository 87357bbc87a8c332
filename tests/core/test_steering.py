"""Edits of a finished policy, against plain loops over the legal actions."""

import itertools
import math

import numpy as np
import pytest
import torch

from actiondist import CategoricalHead, CompositeHead, GaussianHead, JointCategorical, MaskedCategorical
from actiondist import MultiCategorical as Multi

SIZES = [(5,), (3, 3, 3), (2, 7, 4), (40, 2)]


def top_k(probs, k):
    return [p if i in sorted(range(len(probs)), key=lambda j: -probs[j])[:k] else 0 for i, p in enumerate(probs)]


def top_p(probs, p):
    return next(kept for k in itertools.count(1) if sum(kept := top_k(probs, k)) >= p - 1e-9)


def epsilon_greedy(probs, epsilon):
    return [(p > 0) * epsilon / np.count_nonzero(probs) + (p == max(probs)) * (1 - epsilon) for p in probs]


def case(nvec, joint, rows):
    sizes = (math.prod(nvec),) if joint else nvec
    logits = torch.randn(rows, sum(sizes), dtype=torch.float64, requires_grad=True)
    mask = torch.cat([torch.rand(rows, n).argsort(-1) < torch.randint(1, n + 1, (rows, 1)) for n in sizes], -1)
    if nvec == (5,) and not joint:
        return MaskedCategorical(logits, mask), logits, mask, sizes
    return (JointCategorical if joint else Multi)(logits, nvec, mask), logits, mask, sizes


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("nvec", SIZES)
@pytest.mark.parametrize(("edit", "value"), [(top_k, 2), (top_k, 99), (top_p, 0.7), (top_p, 1), (epsilon_greedy, 0.3)])
def test_edits(nvec, joint, rows, edit, value):
    policy, logits, mask, sizes = case(nvec, joint, rows)
    edited = getattr(policy, edit.__name__)(value)
    assert type(edited) is type(policy)
    for got, given in zip(edited.probs.split(sizes, -1), policy.probs.split(sizes, -1), strict=True):
        expected = np.array([edit(row, value) for row in given[:3].tolist()])
        np.testing.assert_allclose(got[:3].detach(), expected / expected.sum(-1, keepdims=True), atol=1e-12)
    assert policy.log_prob(edited.sample()).isfinite().all()
    if edit is not epsilon_greedy:
        (gradient,) = torch.autograd.grad((edited.entropy() + edited.log_prob(edited.mode)).sum(), logits)
        assert gradient.isfinite().all()
        assert not gradient[~mask].any()


def test_ties_and_limits():
    policy = MaskedCategorical([1.0, 1.0, 0.0, 5.0], [1, 1, 1, 0])
    assert policy.epsilon_greedy(0.3).probs.tolist() == pytest.approx([0.45, 0.45, 0.1, 0])
    assert policy.top_k(1).probs.tolist() == policy.top_p(1e-9).probs.tolist() == [1, 0, 0, 0]
    assert MaskedCategorical(torch.tensor([0.5, 0.3, 0.2]).log()).top_p(0.8).probs[2] == 0
    assert MaskedCategorical([0.0, -1e4]).epsilon_greedy(1).probs.tolist() == [0.5, 0.5]
    per_row = Multi(torch.tensor([[1.0, 0, 1, 0]] * 2), (2, 2)).epsilon_greedy(torch.tensor([0.0, 1.0]))
    assert per_row.probs.tolist() == [[1, 0, 1, 0], [0.5] * 4]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 0),
        ("top_k", 0.5),
        ("top_p", 0),
        ("top_p", 2),
        ("epsilon_greedy", -0.1),
        ("epsilon_greedy", [0, 1]),
        ("marginal", 1),
        ("relaxed_sample", 0),
        ("relaxed_sample", math.nan),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match="must be"):
        getattr(MaskedCategorical(torch.zeros(3, 2)), name)(value)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("nvec", SIZES[1:3])
def test_marginals(nvec, joint):
    policy, logits, _, _ = case(nvec, joint, 4)
    actions = torch.tensor(list(itertools.product(*map(range, nvec))))
    probs = policy.log_prob(actions.unsqueeze(1)).exp()
    for axis in range(-1, len(nvec)):
        expected = torch.stack([probs[actions[:, axis] == value].sum(0) for value in range(nvec[axis])], -1)
        torch.testing.assert_close(policy.marginal(axis).probs, expected)
        assert torch.autograd.grad(policy.marginal(axis).entropy().sum(), logits, retain_graph=True)[0].isfinite().all()


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("temperature", [1e-6, 0.7])
def test_relaxed_samples(joint, temperature):
    policy, logits, mask, sizes = case((2, 7, 4), joint, 2)
    hard = policy.expand((8000, 2)).relaxed_sample(temperature)
    assert hard.unique().tolist() == [0, 1]
    torch.testing.assert_close(hard.mean(0), policy.probs, atol=0.025, rtol=0)
    gradients = []
    for is_hard in (False, True):
        torch.manual_seed(1)
        sample = policy.relaxed_sample(temperature, hard=is_hard)
        assert not sample[~mask].any()
        assert all(torch.allclose(axis.sum(-1), sample.new_ones(2)) for axis in sample.split(sizes, -1))
        gradients += torch.autograd.grad((sample * torch.arange(sum(sizes))).sum(), logits, retain_graph=True)
    torch.testing.assert_close(*gradients)
    assert gradients[0].any() or temperature < 0.1


def test_a_composite_goes_part_by_part():
    head = CompositeHead({"a": CategoricalHead(3), "b": CategoricalHead(2)}, optional=["b"])
    policy = head(torch.tensor([[3.0, 2, 1, 0, 1]] * 2), {"a": [0, 1, 1], "b": [[1, 1], [0, 0]]})
    greedy = policy.top_k(1)
    assert (greedy.sample()["a"].tolist(), greedy.entropy().tolist()) == ([1, 1], [0, 0])
    torch.testing.assert_close(head.distribution(policy.top_k(2).logits).entropy(), policy.entropy())
    assert policy.marginal("a").probs[0, 0] == policy.relaxed_sample()["a"][0, 0] == 0
    with pytest.raises(ValueError, match="always apply"):
        policy.marginal("b")
    with pytest.raises(ValueError, match="part 1 is not categorical"):
        CompositeHead((CategoricalHead(2), GaussianHead(1)))(torch.zeros(4)).top_k(1)
