"""`mean`, `variance` and `stddev`, which Tianshou's collector asks of every distribution."""

import pytest
import torch

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    BudgetHead,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    JointHead,
    MultiCategoricalHead,
    PerEntityHead,
    RankingHead,
    SubsetHead,
)
from actiondist._nested import tensors_in
from tests.heads import Coins, Squashed

# Each head, and whether each of its parts has moments.
HEADS = {
    "categorical": (CategoricalHead(3), [False]),
    "axes": (MultiCategoricalHead([3, 2]), [False]),
    "joint": (JointHead([3, 2]), [False]),
    "budget": (BudgetHead([3, 3], 2), [False]),
    "ranking": (RankingHead(4, 2), [False]),
    "autoregressive": (AutoregressiveHead({"a": CategoricalHead(2), "b": GaussianHead(2)}, 4), [False, False]),
    "subset": (SubsetHead(5, 2), [True]),
    "gaussian": (GaussianHead((2, 1)), [True]),
    "bounded": (BoundedHead([0.0, -1.0], [1.0, 3.0]), [True]),
    "entities": (PerEntityHead(CompositeHead([SubsetHead(3, 1), CategoricalHead(2)]), 2), [True, False]),
    "torch's own": (CompositeHead([Coins(), Squashed()]), [True, False]),
}


@pytest.mark.parametrize("name", HEADS)
def test_they_are_those_of_the_samples_or_nan(name):
    head, has_moments = HEADS[name]
    policy = head(0.5 * torch.randn(3, head.param_size))
    parts = map(tensors_in, (policy.sample([20_000]), policy.mean, policy.variance, policy.stddev))
    for is_defined, samples, mean, variance, stddev in zip(has_moments, *parts, strict=True):
        assert mean.shape == variance.shape == stddev.shape == samples.shape[1:]
        if not is_defined:
            assert torch.stack([mean, variance, stddev]).isnan().all()
            continue
        torch.testing.assert_close(mean, samples.float().mean(0), atol=0.06, rtol=0)
        torch.testing.assert_close(stddev, samples.float().std(0), atol=0.06, rtol=0)
        torch.testing.assert_close(variance, stddev.square())


def test_a_categorical_has_those_of_torchs():
    logits = torch.randn(2, 5, 3, dtype=torch.float64)
    ours, theirs = CategoricalHead(3)(logits), torch.distributions.Categorical(logits=logits)
    for name in ("mean", "variance", "stddev"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), equal_nan=True)
