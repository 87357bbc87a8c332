import copy
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence

from actiondist import CategoricalHead, CompositeHead, GaussianHead, JointHead
from tests.chance import LEVEL
from tests.core import oracle

# A chain of conditions, under a key that nn.ModuleDict would refuse.
CHAIN = CompositeHead(
    {"type": CategoricalHead(3), "unit": CategoricalHead(2), "pair": JointHead((2, 2))},
    only_if={"unit": ("type", [1, 2]), "pair": ("unit", 1)},
)
MASK = {"pair": [1, 0, 1, 1]}
MIXED = CompositeHead({"kind": CategoricalHead(2), "power": GaussianHead(2)}, only_if={"power": ("kind", 1)})
OPTIONAL = CompositeHead((CategoricalHead(2), {"a": CategoricalHead(3), "b": GaussianHead(1)}), optional=[1])


def enumerate_chain(params):
    kind, unit, pair = (oracle.normalise(dict(enumerate(s))) for s in oracle.split(params, (3, 2, 4)))
    pair = oracle.normalise({divmod(i, 2): pair[i] for i in (0, 2, 3)})
    logp = {(0,): kind[0]}
    for k in (1, 2):
        logp[k, 0] = kind[k] + unit[0]
        logp |= {(k, 1, *p): kind[k] + unit[1] + value for p, value in pair.items()}
    return logp


def outcome(kind, unit, pair):
    return (kind,) if kind == 0 else (kind, 0) if unit == 0 else (kind, 1, *pair)


@pytest.mark.parametrize("seed", range(10))
def test_conditions_equal_enumeration(seed):
    torch.manual_seed(seed)
    params, other = torch.randn(2, 9, dtype=torch.float64)
    policy, expected = CHAIN(params, MASK), enumerate_chain(params)
    for key, logp in expected.items():
        kind, unit, *pair = (*key, 99, 99, 99)[:4]  # a part that does not apply may hold anything
        assert policy.log_prob({"type": kind, "unit": unit, "pair": pair}).item() == pytest.approx(logp)
    assert policy.entropy().item() == pytest.approx(oracle.entropy(expected))
    kl = kl_divergence(policy, CHAIN(other, MASK))
    assert kl.item() == pytest.approx(oracle.kl(expected, enumerate_chain(other)))
    assert outcome(*(part.tolist() for part in policy.mode.values())) == max(expected, key=expected.get)


def test_sampling_is_unbiased():
    params = torch.randn(9, dtype=torch.float64) / 2
    sample, expected = CHAIN(params, MASK).sample((20_000,)), enumerate_chain(params)
    counts = Counter(map(outcome, *(part.tolist() for part in sample.values())))
    frequencies = 20_000 * np.exp(list(expected.values()))
    assert stats.chisquare([counts[key] for key in expected], frequencies).pvalue > LEVEL


@pytest.mark.parametrize(
    ("head", "mask"), [(CHAIN, MASK), (MIXED, None), (OPTIONAL, (None, {"a": [[0, 0, 0], [1, 0, 1]]}))]
)
def test_derivatives_copies_and_compilation(head, mask):
    params, other = torch.randn(2, 2, head.param_size, dtype=torch.float64).unbind()
    action = head(params, mask).sample()

    def everything(params, other):
        policy = head(params, mask)
        return policy.log_prob(action) + 2 * policy.entropy() + 3 * kl_divergence(policy, head(other, mask))

    inputs = params.requires_grad_(), other.requires_grad_()
    assert gradcheck(everything, inputs, fast_mode=True)
    assert gradgradcheck(everything, inputs, fast_mode=True)
    policy = head(params, mask)
    for clone in (pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy), policy.expand((4, 2))):
        torch.testing.assert_close(clone.log_prob(action), policy.log_prob(action).expand(clone.batch_shape))
        assert clone.log_prob(clone.sample()).isfinite().all()
    torch.compiler.reset()
    compiled = torch.compile(lambda p: head(p, mask).log_prob(action), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(params), policy.log_prob(action))


def test_a_tuple_of_masked_choices():
    policy = CompositeHead((CategoricalHead(2), CategoricalHead(3)))(torch.zeros(5), ([0, 1], [1, 0, 1]))
    assert policy.log_prob(([1, 1], [0, 2])).exp().tolist() == [0.5, 0.5]
    assert isinstance(policy.sample(), tuple)


def test_a_settled_choice_leaves_the_gaussian_alone():
    head = CompositeHead({"a": CategoricalHead(2), "b": GaussianHead(1, center=1.0, scale=2.0)})
    policy = head(torch.tensor([0, 0, 0.5, math.log(3)]), {"a": [0, 1]})
    assert policy.log_prob({"a": 1, "b": [0.3]}).item() == pytest.approx(stats.norm(2, 6).logpdf(0.3))
    assert policy.entropy().item() == pytest.approx(stats.norm(2, 6).entropy())


def test_a_narrow_gaussian_does_not_sway_the_mode():
    assert MIXED(torch.tensor([1.0, 0, 0, 0, -15, -15])).mode["kind"] == 0


def test_a_part_that_is_off_adds_nothing_even_through_stored_logits():
    params = torch.randn(2, 7)
    params[0, 2:] = math.nan
    mask = (None, {"a": [[0, 0, 0], [1, 1, 0]], "b": [[0], [1]]})
    policy = OPTIONAL.distribution(OPTIONAL.logits(params.requires_grad_(), mask))
    action, alone = policy.sample(), CategoricalHead(2)(params[:, :2])
    values = (policy.log_prob(action), policy.entropy(), kl_divergence(policy, OPTIONAL(params.detach() * 2, mask)))
    expected = (alone.log_prob(action[0]), alone.entropy(), kl_divergence(alone, CategoricalHead(2)(params[:, :2] * 2)))
    torch.testing.assert_close([value[0] for value in values], [value[0] for value in expected])
    (gradient,) = torch.autograd.grad(sum(values).sum(), params)
    assert not gradient[0, 2:].any()
    assert gradient[1, 2:].any()


def test_an_empty_part_is_an_error_only_where_it_can_apply():
    assert CHAIN(torch.zeros(9), {"type": [1, 0, 0], "unit": [0, 0], "pair": [0] * 4}).entropy() == 0
    with pytest.raises(ValueError, match="part 'unit'.*No legal action in row 1"):
        CHAIN(torch.zeros(2, 9), {"type": [[1, 0, 0], [1, 1, 0]], "unit": [0, 0]})


def test_kl_ignores_a_part_that_cannot_apply():
    for kinds, finite in (([1, 0, 0], True), ([1, 1, 0], False)):
        p, q = CHAIN(torch.zeros(9), {"type": kinds}), CHAIN(torch.zeros(9), {"type": kinds, "unit": [1, 0]})
        assert kl_divergence(p, q).isfinite() == finite


def test_force_may_leave_parts_out():
    policy = CHAIN(torch.zeros(2, 9), CHAIN.force(MASK, {"type": 2}, [True, False]))
    assert policy.probs["type"][0].tolist() == [0, 0, 1]
    assert policy.probs["type"][1].all()
    assert policy.probs["pair"][0].tolist() == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CHAIN(torch.zeros(9), {"typo": [1, 1, 1]}), "must nest.*typo"),
        (lambda: CHAIN(torch.zeros(9), torch.ones(9)), "must nest"),
        (lambda: OPTIONAL(torch.zeros(7), (None, {"a": [1, 1]})), "part 1: In part 'a'"),
        (lambda: CHAIN(torch.zeros(9)).log_prob({"type": 0}), "needs all the parts"),
        (lambda: MIXED.force(None, {"power": [0.0, 0.0]}, True), "continuous action cannot be forced"),
        (lambda: MIXED(torch.tensor([0, 0, math.nan, 0, 0, 0])), "part 'power'.*NaN"),
        (lambda: CompositeHead([CategoricalHead(2)] * 2, only_if={0: (1, 0)}), "comes before"),
        (lambda: CompositeHead([CategoricalHead(2)] * 2, only_if={1: (0, 2)}), "values 0 to 1"),
        (lambda: CompositeHead([GaussianHead(1)] * 2, only_if={1: (0, 0)}), "single discrete choice"),
        (lambda: CompositeHead([CategoricalHead(2)], optional=["a"]), "not one of the parts"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
