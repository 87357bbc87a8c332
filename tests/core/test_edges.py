"""Inputs at the edges, on which a result once went wrong without a word."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributions import Categorical, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

from actiondist import (
    Bins,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    JointCategorical,
    JointHead,
    MaskedCategorical,
)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_checks_stay_on_while_another_thread_traces(how):
    outcomes = []

    def act():
        try:
            outcomes.append(MaskedCategorical(torch.zeros(2), [0, 0]).sample())
        except ValueError as error:
            outcomes.append(str(error)[:15])

    def meanwhile():
        thread = threading.Thread(target=act)
        thread.start()
        thread.join()

    class Other(nn.Module):
        def forward(self, x):
            meanwhile()
            return x + 1

    if how == "export":
        torch.export.export(Other(), (torch.zeros(1),), strict=False)
    else:
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend=lambda graph, inputs: meanwhile() or graph)(torch.zeros(1))
    assert outcomes == ["No legal action"]


def test_a_policy_built_eagerly_in_a_compiled_loss():
    scores = torch.randn(1024, 64, requires_grad=True)
    mask = (torch.rand(1024, 64) < 0.5) | (torch.arange(64) == 0)
    action, gradients = MaskedCategorical(scores, mask).sample(), []

    def loss(policy):
        return (policy.log_prob(action) + policy.entropy()).sum()

    torch.compiler.reset()
    for function in (loss, torch.compile(loss, backend="aot_eager", fullgraph=True)):
        gradients += torch.autograd.grad(function(MaskedCategorical(scores, mask)), scores)
    torch.testing.assert_close(*gradients)


def test_a_mask_of_one_bin_far_from_zero():
    bins = Bins(1.7e9, 1.7e9 + 3600, 61)
    value = bins.to_value([7], dtype=torch.float64)
    assert bins.mask(value, value).nonzero().tolist() == [[7]]


def test_a_joint_mean_under_autocast():
    policy = JointCategorical(torch.tensor([0.46, 0.54]).log(), (2,))
    with torch.autocast("cpu"):
        assert Bins(1000.0, 1010.0, 2).mean(policy).item() == pytest.approx(1005.4)


def test_half_precision_leaves_a_gaussians_place_alone():
    assert GaussianHead(1, center=1001).bfloat16()(torch.zeros(2, dtype=torch.bfloat16)).mode == 1001
    assert GaussianHead(1, center=1e5, scale=1e5).half()(torch.zeros(2).half()).stddev.item() == pytest.approx(1e5)


def test_a_composites_own_sample_can_be_forced():
    parts = {"kind": CategoricalHead(2), "unit": CategoricalHead(3), "note": CategoricalHead(2)}
    head = CompositeHead(parts, only_if={"unit": ("kind", 1)}, optional=["note"])
    mask = {
        "kind": [[1, 0], [1, 1], [1, 0]],
        "unit": [[0, 0, 0], [0, 1, 1], [0, 1, 0]],
        "note": [[0, 0], [1, 1], [0, 0]],
    }
    params = torch.randn(3, 7)
    action = head(params, mask).sample()
    action["unit"][2] = 99  # where it does not apply
    assert not head(params, head.force(mask, action, [True] * 3)).log_prob(action).any()
    with pytest.raises(ValueError, match="part 'unit': The forced action is illegal in row 1"):
        head.force(mask, {"kind": 1, "unit": 0}, [False, True, False])


def test_a_condition_costs_no_more_with_many_values():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head = CompositeHead([CategoricalHead(1000), CategoricalHead(2)], only_if={1: (0, range(1, 1000))})
    with Largest() as largest:
        entropy = head(torch.zeros(8, 1002)).entropy()
    assert entropy[0].item() == pytest.approx(math.log(1000) + 0.999 * math.log(2))
    assert largest.elements <= 8 * 1002


def test_kl_against_torchs_categorical():
    ours = MaskedCategorical(torch.zeros(3), [1, 1, 0])
    for theirs in (Categorical(torch.tensor([0.25, 0.75, 0])), Categorical(logits=torch.tensor([1.0, 3, 0]).log())):
        assert kl_divergence(ours, theirs).item() == pytest.approx(0.5 * math.log(4 / 3))
        assert kl_divergence(theirs, ours).item() == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))
        assert kl_divergence(MaskedCategorical(torch.zeros(3)), theirs) == math.inf


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has one setting for all backends")
def test_an_additive_head_under_one_backends_precision():
    scores, backend = torch.randn(7), torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        policy = JointHead((3, 4), factorization="additive")(scores)
    finally:
        backend.fp32_precision = before
    torch.testing.assert_close(policy.probs, (scores[:3, None] + scores[3:]).flatten().softmax(0))


@pytest.mark.parametrize(("score", "weight"), [(-31.0, 1e30), (31.0, 1e-32)])
def test_a_sequential_head_under_an_extreme_loss_weight(score, weight):
    scores = torch.full((6,), score, requires_grad=True)
    policy = JointHead((3, 3), factorization="sequential")(scores, torch.arange(9) != 1)
    (gradient,) = torch.autograd.grad(policy.log_prob([0, 0]) * weight, scores)
    torch.testing.assert_close(gradient / weight, torch.tensor([2 / 3, -1 / 3, -1 / 3, 0.5, 0, -0.5]))


def test_a_tangent_through_a_sequential_heads_backward_pass():
    scores = torch.randn(6, requires_grad=True)
    log_prob = JointHead((3, 3), factorization="sequential")(scores, torch.arange(9) != 1).log_prob([0, 0])
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(log_prob, scores, forward_ad.make_dual(torch.ones(()), torch.ones(())))
        torch.testing.assert_close(*forward_ad.unpack_dual(dual))
