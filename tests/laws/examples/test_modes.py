"""Worked examples: values and gradients are the same however torch runs the code."""

import itertools

import onnxruntime
import pytest
import torch
from torch import nn
from torch.distributions import kl_divergence

from actiondist import AutoregressiveHead, BoundedHead, CategoricalHead, LegalIndices, RankingHead, SubsetHead
from tests.laws.cases import Case
from tests.laws.checks import assert_close
from tests.laws.deployment import allows_tracing, check_trace
from tests.laws.leaves import KINDS
from tests.laws.oracle import Leaf

PARAMS = torch.tensor([2.0, 0.0, -1.0], dtype=torch.float64)
OTHER_PARAMS = torch.tensor([0.0, 1.0, 0.5], dtype=torch.float64)
PAIRS = torch.tensor(list(itertools.permutations(range(3), 2)))


def jacfwd(function, params):
    return torch.func.jacfwd(function)(params)


def backward_through_vmap(function, params):
    batch = params.unsqueeze(0).requires_grad_()
    torch.vmap(function)(batch).sum().backward()
    return batch.grad[0]


def mean_gradient(differentiate, head, estimate, mask=None):
    """Of `estimate(path, other_path)`, over the policy's own pairs."""
    weights = head(PARAMS, mask).log_prob(PAIRS).exp().detach()

    def estimate_of_each_pair(params):
        path = head(params, mask).along(PAIRS)
        other_path = head(OTHER_PARAMS, mask).along(PAIRS)
        return weights @ estimate(path, other_path)

    return differentiate(estimate_of_each_pair, PARAMS)


def entropy(path, other_path):
    return path.entropy()


@pytest.mark.parametrize("differentiate", [jacfwd, backward_through_vmap])
def test_the_gradient_of_a_rankings_entropy(differentiate):
    gradient = mean_gradient(differentiate, RankingHead(3, 2), entropy)
    assert gradient.tolist() == pytest.approx([-0.278, -0.008, 0.286], abs=1e-3)


@pytest.mark.parametrize("differentiate", [jacfwd, backward_through_vmap])
@pytest.mark.parametrize("estimate", [entropy, kl_divergence])
@pytest.mark.parametrize("kind", ["ranking", "autoregressive"])
def test_an_estimate_has_the_exact_gradient(differentiate, estimate, kind):
    head = RankingHead(3, 2)
    mask = None
    if kind == "autoregressive":
        head = AutoregressiveHead((3, 3), 3, given={1: 0}, scorers=dict.fromkeys((0, 1), lambda context, _: context))
        mask = {1: ~torch.eye(3, dtype=torch.bool)}

    def exact(params):
        log_prob = head(params, mask).log_prob(PAIRS)
        if estimate is entropy:
            return -log_prob.exp() @ log_prob
        return log_prob.exp() @ (log_prob - head(OTHER_PARAMS, mask).log_prob(PAIRS))

    expected = torch.autograd.functional.jacobian(exact, PARAMS)
    assert_close(mean_gradient(differentiate, head, estimate, mask), expected)


class LogProb(nn.Module):
    def __init__(self, head, as_mask=lambda mask: mask):
        super().__init__()
        self.head = head
        self.as_mask = as_mask

    def forward(self, params, mask, action):
        return self.head(params, self.as_mask(mask)).log_prob(action)


@pytest.mark.parametrize(
    "part",
    [BoundedHead([0.0], [3.0]), pytest.param(SubsetHead(3, (0, 3)), marks=pytest.mark.slow)],
    ids=["bounded", "subset"],
)
def test_a_dict_of_limits_compiles_as_one_graph(part):
    torch.compiler.reset()
    model = LogProb(AutoregressiveHead({"kind": CategoricalHead(2), "part": part}, 4))
    params = torch.randn(3, 4)
    mask = {"part": {"high": torch.tensor([[1.0], [2.0], [3.0]])}}
    action = model.head(params, mask).sample()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(params, mask, action), model(params, mask, action), 1e-5)


def test_a_rankings_log_prob_exports_with_a_dynamic_batch():
    model = LogProb(RankingHead(4, 2))
    flags = torch.tensor([[1, 1, 0, 1]] * 3)
    example = (torch.zeros(3, 4), flags, torch.tensor([[0, 1]] * 3))
    program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim("batch")}] * 3)
    inputs = (torch.randn(2, 4), flags[:2], torch.tensor([[3, 0], [2, 0]]))
    assert_close(program.module()(*inputs), model(*inputs), 1e-5)


def test_log_prob_under_indices_runs_in_onnx():
    model = LogProb(CategoricalHead(6), LegalIndices).eval()
    example = (torch.zeros(3, 6), torch.tensor([[0, 1, 2]] * 3), torch.tensor([0, 1, 2]))
    program = torch.onnx.export(model, example, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    inputs = {
        "params": torch.randn(3, 6),
        "mask": torch.tensor([[5, 0, -1], [4, 2, 3], [1, -1, -1]]),
        "action": torch.tensor([5, 0, 1]),
    }
    (log_prob,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    assert_close(torch.tensor(log_prob), model(**inputs), 1e-5)


@allows_tracing
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_trace_holds_for_other_masks(kind):
    check_trace(Case(Leaf(kind)))
