"""Values and gradients are the same eagerly, under `vmap`, forward-mode AD, compile, export and tracing."""

import pytest
import torch
from torch import nn
from torch.distributions import kl_divergence

from tests.laws.cases import ROUND, random_case, seeds, slopes
from tests.laws.checks import assert_close
from tests.laws.deployment import allows_tracing, check_trace
from tests.laws.nestings import build, needs_sampling
from tests.laws.oracle import map_arrays, pick


class Learner(nn.Module):
    """Stacks the log-probability, entropy and KL along an action. It leaves out the last two if they are random."""

    def __init__(self, model):
        super().__init__()
        self.head = build(model)
        self.is_random = needs_sampling(model)

    def forward(self, params, other_params, mask, action):
        path = self.head(params, mask).along(action)
        terms = [path.log_prob(action)]
        if not self.is_random:
            other_path = self.head(other_params, mask).along(action)
            terms += [path.entropy(), kl_divergence(path, other_path)]
        return torch.stack(terms, -1)


def inputs_of(case):
    params, mask = case.listed_inputs()
    return params.requires_grad_(), case.other_params[case.rows], mask, case.actions


def values_and_slopes(case, learner):
    inputs = inputs_of(case)
    terms = learner(*inputs)
    return terms, slopes(terms, inputs[0], case.direction[case.rows])


def assert_as_eager(case, terms, slopes_of_their_sum):
    assert_close(terms[:, 0], case.expected("log_prob"))
    assert_close((terms, slopes_of_their_sum), values_and_slopes(case, Learner(case.model)), 1e-6)


@seeds(ROUND)
def test_vmap(seed):
    case = random_case(seed)
    in_dims = map_arrays(lambda _: 0, inputs_of(case))
    learner = torch.vmap(Learner(case.model), in_dims, randomness="different")
    assert_as_eager(case, *values_and_slopes(case, learner))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@seeds(ROUND)
def test_forward_mode(seed):
    case = random_case(seed)
    learner = Learner(case.model)
    params, *others = inputs_of(case)
    terms, tangents = torch.func.jvp(lambda at: learner(at, *others), (params.detach(),), (case.direction[case.rows],))
    assert_as_eager(case, terms, tangents.sum(-1))


@seeds(1, ROUND)
def test_compile(seed):
    torch.compiler.reset()
    case = random_case(seed)
    learner = torch.compile(Learner(case.model), fullgraph=True, backend="eager")
    assert_as_eager(case, *values_and_slopes(case, learner))


@seeds(1, ROUND)
def test_export_with_a_dynamic_batch(seed):
    case = random_case(seed)
    example = map_arrays(torch.detach, pick(inputs_of(case), [0] * 7))  # no dimension of a mask has this size
    batch = map_arrays(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    program = torch.export.export(Learner(case.model), example, dynamic_shapes=batch)
    assert_as_eager(case, *values_and_slopes(case, program.module()))


@allows_tracing
@seeds(2)
def test_trace(seed):
    check_trace(random_case(seed))
