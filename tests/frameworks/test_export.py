"""A network with a head, deployed with the mask as an input and a dynamic batch."""

import onnxruntime
import pytest
import torch
from torch import nn

from actiondist import AutoregressiveHead, CategoricalHead, PerEntityHead, RankingHead, SubsetHead
from tests.core.oracle import CASES
from tests.marks import slow_except

DEPLOYED = [
    "categorical",
    "multi-ragged",
    "multi-ordinal",
    "joint-table",
    "joint-additive-ordinal",
    "joint-sequential",
    "unimodal-multi",
]
BATCH = torch.export.Dim("batch")
DYNAMIC = {"obs": {0: BATCH}, "mask": {0: BATCH}}


class Greedy(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.network, self.head = nn.Linear(4, head.param_size), head

    def forward(self, obs, mask):
        return self.head(self.network(obs), mask).mode


def inputs(case, rows):
    return 3 * torch.randn(rows, 4), case.inputs((rows,))[1]


def assert_same_legal_actions(case, model, deployed):
    for rows in (1, 7, 300):
        obs, mask = inputs(case, rows)
        actions = deployed(obs, mask)
        assert torch.equal(actions, model(obs, mask))
        assert all(case.as_tuple(a) in case.legal(m.numpy()) for a, m in zip(actions, mask, strict=True))


@pytest.mark.parametrize("name", slow_except(DEPLOYED, "multi-ragged", "joint-sequential"))
def test_export_and_onnx(name, tmp_path):
    case = CASES[name]
    model = Greedy(case.make()).eval()
    program = torch.export.export(model, inputs(case, 5), dynamic_shapes=DYNAMIC)
    assert_same_legal_actions(case, model, program.module())
    torch.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def run(obs, mask):
        return torch.tensor(session.run(None, {"obs": obs.numpy(), "mask": mask.numpy()})[0])

    assert_same_legal_actions(case, model, run)


# Inductor takes a C++ compiler and most of a minute, so only the case that uses the most goes through it.
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("multi-ordinal", "aot_eager"),
        pytest.param("multi-ordinal", "inductor", marks=pytest.mark.slow),
        *[pytest.param(name, "aot_eager", marks=pytest.mark.slow) for name in DEPLOYED if name != "multi-ordinal"],
    ],
)
def test_compile(name, backend):
    torch.compiler.reset()
    case = CASES[name]
    model = Greedy(case.make())
    with torch.no_grad():
        assert_same_legal_actions(case, model, torch.compile(model, fullgraph=True, dynamic=True, backend=backend))


def random_flags(*shape):
    """With the last two values legal everywhere."""
    return (torch.rand(*shape) < 0.4) | (torch.arange(shape[-1]) >= shape[-1] - 2)


class Tables(Greedy):
    def forward(self, obs, mask):
        return self.head(self.network(obs), {2: mask}).mode


LARGE = {
    "grid": (lambda: Greedy(AutoregressiveHead((3, 2, 4), 8)), lambda rows: random_flags(rows, 24).view(rows, 3, 2, 4)),
    "tables": (
        lambda: Tables(AutoregressiveHead((2, 3, 4), 8, given={2: 1}, only_if={2: (0, 1)})),
        lambda rows: random_flags(rows, 12).view(rows, 3, 4),
    ),
    "subset": (lambda: Greedy(SubsetHead(4, 2)), lambda rows: random_flags(rows, 4)),
    "ranking": (lambda: Greedy(RankingHead(6, 2)), lambda rows: random_flags(rows, 6)),
    "entities": (
        lambda: Greedy(PerEntityHead(CategoricalHead(3), 4)),
        lambda rows: random_flags(rows, 4, 3) & (torch.rand(rows, 4, 1) < 0.5),
    ),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
def test_heads_for_large_actions_export(name, tmp_path):
    model, mask = LARGE[name][0]().eval(), LARGE[name][1]
    program = torch.export.export(model, (torch.randn(5, 4), mask(5)), dynamic_shapes=DYNAMIC)
    torch.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for rows in (1, 3, 300):
        obs, legal = 3 * torch.randn(rows, 4), mask(rows)
        assert torch.equal(program.module()(obs, legal), model(obs, legal))
        assert (session.run(None, {"obs": obs.numpy(), "mask": legal.numpy()})[0] == model(obs, legal).numpy()).all()
