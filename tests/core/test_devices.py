"""Every kind of head gives on a GPU what it gives on the CPU."""

import copy

import pytest
import torch
from torch.distributions import kl_divergence

from actiondist import BoundedHead, MatchingHead, MultiCategoricalHead, PerEntityHead, RankingHead
from tests.core import oracle, test_autoregressive, test_budget, test_composite
from tests.core.test_ranking_and_entities import CELLS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

HEADS = {
    **{name: (case.make(), case.inputs(())[1]) for name, case in oracle.CASES.items()},
    **{name: case[:2] for name, case in test_budget.CASES.items()},
    "conditions": (test_composite.CHAIN, test_composite.MASK),
    "optional": (test_composite.OPTIONAL, (None, {"a": [0, 0, 0]})),
    "autoregressive": (test_autoregressive.mixed(), test_autoregressive.MIXED_MASK),
    "ranking": (RankingHead(5, 2), [1, 0, 1, 1, 1]),
    "matching": (MatchingHead(2, 3), [[1, 0, 1], [1, 1, 1]]),
    "entities": (PerEntityHead(MultiCategoricalHead((2, 3)), 4), CELLS),
    "bounded": (BoundedHead([0.0, -1.0], 3.0), {"low": [0.5, 1.0], "high": [2.0, 1.0]}),
}


@pytest.mark.parametrize("name", HEADS)
def test_agrees_with_the_cpu(name):
    head, mask = HEADS[name]
    params, results = torch.randn(2, 3000, head.param_size, dtype=torch.float64), []
    on_gpu = copy.deepcopy(head).to("cuda", torch.float64)
    action = on_gpu(params[0].cuda(), mask).sample()
    for each, leaf in ((copy.deepcopy(head).double(), params.clone()), (on_gpu, params.cuda())):
        p, q = (each(side, mask) for side in leaf.requires_grad_())
        p, q = (policy.along(action) if hasattr(policy, "along") else policy for policy in (p, q))
        logp = p.log_prob(action)
        assert logp.isfinite().all()
        assert logp.device == leaf.device
        value = logp + p.entropy() + kl_divergence(p, q)
        results.append((value, torch.autograd.grad(value.sum(), leaf)[0], each(leaf[0], mask).mode))
    torch.testing.assert_close(*results, check_device=False)
    # Samples follow log_prob: the ratio of two policies' probabilities has a mean of 1.
    near = on_gpu((params[0] + 0.05 * params[1]).cuda(), mask).log_prob(action)
    assert (near - logp).exp().mean().item() == pytest.approx(1, abs=0.03)
