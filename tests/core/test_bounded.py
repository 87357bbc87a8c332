"""`BoundedHead` against mpmath's closed forms, with 120 digits."""

import math

import mpmath
import pytest
import torch
from scipy import stats
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence

from actiondist import BoundedHead
from actiondist.testing import check_head
from tests.chance import LEVEL

HEAD = BoundedHead([-1.0], [1.0])  # whose params are the mean and the log standard deviation themselves
# mean, log standard deviation, low, high
CASES = {
    "wide": (0.2, -3.0, -1.0, 1.0),
    "plain": (0.3, -0.5, -0.5, 0.9),
    "flat": (0.3, 12.0, -1.0, 1.0),
    "near tail": (-0.9, -2.0, 0.1, 0.6),
    "far tail": (-0.9, -3.6, 0.0, 1.0),
    "very far tail": (50.0, -8.0, -1.0, 0.25),
    "narrow": (0.0, 0.0, 0.5, 0.5 + 1e-9),
    "narrow and far": (-30.0, -3.0, 0.5, 0.5 + 1e-5),
}


class Exact:
    def __init__(self, mean, log_std, low, high):
        self.mean, self.std, self.low, self.high = mpmath.mpf(mean), mpmath.exp(log_std), low, high
        a, b = self.z(low), self.z(high)
        self.total = self.mass(low, high)
        self.first = (mpmath.npdf(a) - mpmath.npdf(b)) / self.total
        self.second = 1 + (a * mpmath.npdf(a) - b * mpmath.npdf(b)) / self.total

    def z(self, x):
        return (x - self.mean) / self.std

    def mass(self, low, high):
        a, b = self.z(low), self.z(high)
        return mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)

    def log_prob(self, x):
        return mpmath.log(mpmath.npdf(self.z(x)) / self.std / self.total)

    def cross_entropy(self, other):
        shift, ratio = other.z(self.mean), self.std / other.std
        square = shift**2 + 2 * shift * ratio * self.first + ratio**2 * self.second
        return square / 2 + mpmath.log(mpmath.sqrt(2 * mpmath.pi) * other.std * other.total)


@pytest.fixture(params=CASES)
def case(request):
    with mpmath.workdps(120):
        yield CASES[request.param]


def build(mean, log_std, low, high, dtype=torch.float64):
    params = torch.tensor([mean, log_std], dtype=dtype, requires_grad=True)
    return params, HEAD(params, {"low": [low], "high": [high]})


def test_values_and_gradients(case):
    mean, log_std, *limits = case
    (params, p), (others, q) = build(*case), build(mean + 0.1, log_std + 0.2, *limits)
    x = p.sample()

    def exact(mean, log_std, other_mean, other_log_std):
        ours, theirs = Exact(mean, log_std, *limits), Exact(other_mean, other_log_std, *limits)
        entropy = ours.cross_entropy(ours)
        return ours.log_prob(x.item()), entropy, ours.cross_entropy(theirs) - entropy, ours.mean + ours.std * ours.first

    point = [mpmath.mpf(each) for each in (*params.tolist(), *others.tolist())]
    for i, value in enumerate([p.log_prob(x), p.entropy(), kl_divergence(p, q), p.mean.sum()]):
        assert value.item() == pytest.approx(float(exact(*point)[i]), rel=1e-9, abs=1e-10)
        slopes = torch.cat(torch.autograd.grad(value, (params, others), retain_graph=True, materialize_grads=True))
        for j, slope in enumerate(slopes.tolist()):
            moved = [each + mpmath.mpf(10) ** -40 * (k == j) for k, each in enumerate(point)]
            assert slope == pytest.approx(float((exact(*moved)[i] - exact(*point)[i]) * 10**40), rel=1e-6, abs=1e-8)


def test_samples_follow_the_exact_cdf(case):
    exact, sample = Exact(*case), build(*case)[1].sample((1000,))
    shares = [float(exact.mass(exact.low, x) / exact.total) for x in sample.flatten().tolist()]
    assert stats.kstest(shares, "uniform").pvalue > LEVEL


def test_rsample_keeps_its_quantile(case):
    def draw(params):
        torch.manual_seed(0)
        return HEAD(params, {"low": [case[2]], "high": [case[3]]}).rsample((5,))

    assert gradcheck(draw, build(*case)[0], atol=1e-7)


def test_no_float32_sample_leaves_the_limits():
    low = torch.rand(2000, 1, dtype=torch.float64) - 0.5
    high = low + 10.0 ** -torch.randint(1, 7, low.shape) / 2
    policy = HEAD(torch.randn(2000, 2) * torch.tensor([30, 8]), {"low": low, "high": high})
    for action in (policy.sample(), policy.rsample(), policy.mode):
        assert action.dtype == torch.float32
        assert ((action >= low) & (action <= high)).all()
        assert policy.log_prob(action).isfinite().all()
    assert policy.log_prob(high + 1e-3).isneginf().all()


def test_a_forced_axis_adds_nothing():
    head, params = BoundedHead([0.0, -1.0], [9.0, 1.0]), torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    mask = head.force({"low": [0.1, -1.0], "high": [0.1, 1.0]}, [0.1, 0.5], [True, False])
    policy, alone = head(params, mask), HEAD(params[:, 1::2])
    action = policy.rsample()
    assert action[0].tolist() == [0.1, 0.5]
    values = [policy.log_prob(action), policy.entropy(), kl_divergence(policy, head(params.detach() * 0, mask))]
    expected = [alone.log_prob(action[:, 1:]), alone.entropy(), kl_divergence(alone, HEAD(torch.zeros(2).double()))]
    torch.testing.assert_close(values, [each * torch.tensor([0, 1]) for each in expected])
    assert torch.autograd.grad(sum(values).sum(), params)[0].bool().tolist() == [[False] * 4, [False, True] * 2]
    assert policy.log_prob([0.2, 0.5]).isneginf().all()
    assert gradgradcheck(lambda params: head(params, mask).entropy(), params)


def test_kl_is_infinite_where_p_reaches_past_q():
    wide, narrow, forced = (HEAD(torch.zeros(2), mask) for mask in (None, {"low": 0.0}, {"low": 1.0}))
    assert kl_divergence(narrow, wide).item() == pytest.approx(math.log(2))
    assert kl_divergence(wide, narrow) == kl_divergence(forced, wide) == math.inf


@pytest.mark.parametrize("low", [-1.0, [-1.0, 0.0], [[-1.0], [0.0]]])
def test_check_head(low):
    check_head(BoundedHead(low, 2.0), {"high": 0.5})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BoundedHead(0, math.inf), "finite"),
        (
            lambda: HEAD(torch.zeros(2, 2), {"low": [[0.0], [0.5]], "high": 0.25}),
            "row 1, axis 0: its limits, 0.5 to 0.25",
        ),
        (lambda: HEAD(torch.zeros(2), {"high": [2.0]}), "within the head's"),
        (lambda: HEAD(torch.zeros(2), {"high": [math.nan]}), "within the head's"),
        (lambda: HEAD(torch.zeros(2, 2), {"high": [0.5, 0.5]}), "does not fit"),
        (lambda: HEAD(torch.zeros(2), [1]), "must be a dict"),
        (lambda: HEAD(torch.zeros(2, 2)).log_prob([0.0, 0.0]), "do not end in"),
        (lambda: HEAD.force({"high": 0.0}, [0.5], [False, True]), "forced action is illegal in row 1"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
