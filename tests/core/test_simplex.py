"""`SimplexHead` against quadrature over the feasible set, and at the edges of float32."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence

from actiondist import AutoregressiveHead, CategoricalHead, InvalidInput, NoLegalAction, PerEntityHead, SimplexHead
from actiondist.testing import check_head
from tests.chance import LEVEL

HEAD = SimplexHead(3)
# low, high, total
LIMITS = {
    "plain": ([0, 0, 0], [1, 1, 1], 1.0),
    "capped": ([0, 0, 0], [0.5, 0.6, 0.3], 1.0),
    "both": ([0.1, 0.0, 0.4], [0.9, 0.5, 2.0], 2.5),
    "short": ([-0.5, -0.2, -0.5], [0.5, 1.0, 0.4], 0.0),
}
every_case = pytest.mark.parametrize("name", LIMITS)


def mask_of(name):
    return dict(zip(["low", "high", "total"], LIMITS[name], strict=True))


def some_params():
    """With moderate standard deviations, whose densities quadrature can follow up to the limits."""
    return torch.cat([0.7 * torch.randn(3), torch.rand(3) * 0.5 - 0.9]).double()


def quadrature(name, up_to=math.inf):
    """Points of the feasible set whose first share is at most `up_to`, and the area that each stands for."""
    low, high, total = LIMITS[name]
    nodes, weights = np.polynomial.legendre.leggauss(120)
    start = max(low[0], total - high[1] - high[2])
    end = min(high[0], total - low[1] - low[2], up_to)
    corners = np.unique(np.clip([start, total - low[1] - high[2], total - high[1] - low[2], end], start, end))
    half = np.diff(corners)[:, None] / 2
    first = (corners[:-1, None] + half * (nodes + 1)).reshape(-1, 1)
    bottom = np.maximum(low[1], total - first - high[2])
    radius = (np.minimum(high[1], total - first - low[2]) - bottom) / 2
    second = bottom + radius * (nodes + 1)
    points = np.stack(np.broadcast_arrays(first, second, total - first - second), -1)
    areas = (half * weights).reshape(-1, 1) * radius * weights
    return torch.tensor(points).flatten(0, 1), torch.tensor(areas).flatten()


def integral(name, policy, function=torch.ones_like, up_to=math.inf):
    points, areas = quadrature(name, up_to)
    log_prob = policy.log_prob(points)
    return (areas * log_prob.exp() * function(log_prob)).sum()


@every_case
def test_the_density_integrates_to_one(name):
    assert integral(name, HEAD(some_params(), mask_of(name))).item() == pytest.approx(1, abs=1e-5)


@every_case
def test_samples_follow_the_density(name):
    params = some_params()
    policy = HEAD(params, mask_of(name))
    cuts = policy.sample((2000,))[:, 0].quantile(torch.linspace(0.1, 0.9, 9).double()).tolist()
    chances = np.diff([0, *[integral(name, policy, up_to=cut) for cut in cuts], 1])
    samples = HEAD(params.float(), mask_of(name)).sample((50_000,))
    counts, _ = np.histogram(samples[:, 0], [-9, *cuts, 9])
    assert stats.chisquare(counts, 50_000 * chances).pvalue > LEVEL


@every_case
def test_kl_and_its_gradient_match_quadrature(name):
    both = torch.stack([some_params(), some_params()]).requires_grad_()
    p, q = HEAD(both[0], mask_of(name)), HEAD(both[1], mask_of(name))
    exact = integral(name, p, lambda log_p: log_p - q.log_prob(quadrature(name)[0]))
    found, expected = [
        (each, *torch.autograd.grad(each, both, retain_graph=True)) for each in (kl_divergence(p, q), exact)
    ]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)


@every_case
def test_the_entropy_and_its_gradient_have_the_right_mean(name):
    params = some_params().requires_grad_()
    exact = -integral(name, HEAD(params, mask_of(name)), lambda log_p: log_p)
    rows = params.detach().expand(20_000, -1).clone().requires_grad_()
    estimates = HEAD(rows, mask_of(name)).entropy()
    found = torch.cat([estimates.unsqueeze(-1), *torch.autograd.grad(estimates.sum(), rows)], -1).detach()
    expected = torch.cat([exact.unsqueeze(-1), *torch.autograd.grad(exact, params)])
    assert ((found.mean(0) - expected).abs() < 6 * found.std(0) / 20_000**0.5 + 1e-4).all()


def test_kl_between_other_limits():
    params = some_params()
    capped, plain = HEAD(params, mask_of("capped")), HEAD(params)
    exact = integral("capped", capped, lambda log_p: log_p - plain.log_prob(quadrature("capped")[0]))
    estimates = kl_divergence(capped.expand([20_000]), plain)
    assert abs(estimates.mean() - exact) < 6 * estimates.std() / 20_000**0.5
    for other in (capped, HEAD(params, [1, 1, 0]), HEAD(params, {"total": 0.9})):
        assert kl_divergence(plain, other) == math.inf
    assert kl_divergence(HEAD(params, [1, 1, 0]), plain) == math.inf


@every_case
@pytest.mark.parametrize("scale", [1, 8])
def test_rsample_passes_a_gradient_check(name, scale):
    def draw(params):
        torch.manual_seed(1)
        policy = HEAD(params, mask_of(name))
        return policy.rsample((2,)), policy.mode, policy.entropy()

    params = (scale * torch.randn(6)).double().requires_grad_()
    assert gradcheck(draw, params)
    assert gradgradcheck(draw, params, fast_mode=True)


@pytest.mark.parametrize("scale", [1, 300])
def test_permuting_the_shares_permutes_the_policy(scale):
    head, order = SimplexHead(6), torch.randperm(6)
    params = scale * torch.randn(20, 2, 6).double()
    mask = {"legal": torch.arange(6) != 2, "low": torch.rand(20, 6) / 10, "high": 0.3 + torch.rand(20, 6)}
    policy = head(params.flatten(1), mask)
    permuted = head(params[..., order].flatten(1), {key: values[..., order] for key, values in mask.items()})
    action = policy.sample()
    torch.testing.assert_close(permuted.log_prob(action[:, order]), policy.log_prob(action))
    torch.testing.assert_close(permuted.mode, policy.mode[:, order])


def test_a_common_shift_of_the_means_changes_nothing():
    params = some_params()
    action = HEAD(params).sample((10,))
    shifted = params + torch.tensor([400, 400, 400, 0, 0, 0])
    torch.testing.assert_close(HEAD(shifted).log_prob(action), HEAD(params).log_prob(action))


def hard_limits(kind, rows, n):
    """In float64, so that they must be rounded."""
    noise = torch.rand(2, rows, n).double()
    zeros = torch.zeros(rows, n).double()
    return {
        "plain": (zeros, zeros + 1, 1.0),
        "capped": (zeros, (1.2 + noise[0]) / n, 1.0),
        "tied caps": (zeros, zeros + 2 / n, 1.0),
        "floors": (noise[0] * 0.9 / n, (1.5 + noise[1]) / n, 1.0),
        "narrow": ((1 - 1e-4 * noise[0]) / n, (1 + 1e-4 * noise[1]) / n, 1.0),
        "nearly full": (zeros, (1 + 1e-4 * noise[0]) / n, 1.0),
        "short": (-noise[0], 2 * noise[1] + 0.01, 0.0),
        "large": (1e6 * noise[0] / n, 1e6 * (2 + noise[1]) / n, 1.5e6),
        "small": (zeros, 1e-8 * (2 + noise[1]) / n, 1e-8),
    }[kind]


KINDS = ["plain", "capped", "tied caps", "floors", "narrow", "nearly full", "short", "large", "small"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [2, 8, 300])
def test_float32_keeps_to_the_limits_at_any_scores(kind, n):
    low, high, total = hard_limits(kind, 60, n)
    scales = torch.tensor([1, 5, 30, 300, 1e4, 1e30]).repeat(10).unsqueeze(-1)
    params = (scales * torch.randn(60, 2 * n)).requires_grad_()
    policy = SimplexHead(n)(params, {"low": low, "high": high, "total": total})
    actions = torch.cat([policy.rsample((10,)), policy.mode.unsqueeze(0)])
    shares = actions.detach().double()
    assert ((low <= shares) & (shares <= high)).all()
    assert ((shares.sum(-1) - total).abs() <= 1e-6 * shares.abs().sum(-1)).all()
    loss = policy.log_prob(actions.detach()).sum() + policy.entropy().sum() + actions[..., 0].sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, params)[0].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 10, 300])
def test_ppos_ratios_stay_right_in_float32(kind, scale):
    """Over samples of p, the ratio q / p has a mean of 1, and its logarithm has a mean of -KL."""
    low, high, total = hard_limits(kind, 6, 8)
    head = SimplexHead(8)
    logits = head.logits(scale * torch.randn(6, 16), {"low": low, "high": high, "total": total})
    step = 0.2 * torch.cat([torch.randn(6, 8) * logits[:, 8:16].exp(), torch.randn(6, 8) / 4, torch.zeros(6, 17)], -1)
    p, q = head.distribution(logits), head.distribution(logits + step)
    actions = p.sample((4000,))
    log_ratios = q.log_prob(actions) - p.log_prob(actions)
    assert log_ratios.abs().max() < 7
    # Where the limits leave only a few thousand numbers, large scores put many samples on the same one.
    is_coarse = kind in ("narrow", "nearly full") and scale > 1
    for errors in (log_ratios.exp() - 1, log_ratios + kl_divergence(p, q)):
        assert errors.mean(0).abs().max() < (0.7 if is_coarse else 0.06)


@pytest.mark.parametrize(
    ("mask", "action"),
    [
        (None, [1, 0, 0]),
        (None, [0.5, 0.5, -1e-9]),
        ({"high": 0.4}, [0.4, 0.2, 0.4]),
        ({"low": 0.1, "high": 0.7}, [0.7, 0.1, 0.2]),
        ({"legal": [1, 0, 1], "high": 0.6}, [0.6, 0, 0.4]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_demonstration_on_a_limit_can_be_learnt(mask, action, dtype):
    action = torch.tensor(action, dtype=dtype)
    params = torch.zeros(6, requires_grad=True)
    optimizer = torch.optim.Adam([params], 0.3)
    for _ in range(40):
        optimizer.zero_grad()
        loss = -HEAD(params, mask).log_prob(action)
        assert abs(loss) < 1000
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(HEAD(params, mask).mode, action.float(), atol=0.01, rtol=0)
    assert HEAD(params, HEAD.force(mask, action, True)).log_prob(action) == 0


@pytest.mark.parametrize("action", [[0.5, 0.3, 0.1], [0.6001, 0.3999, 0], [0.5, 0.49, 0.01], [math.inf, 0, 0]])
def test_an_illegal_action_is_impossible_and_cannot_be_forced(action):
    mask = {"legal": [1, 1, 0], "high": 0.6}
    assert HEAD(torch.zeros(6), mask).log_prob(action) == -math.inf
    with pytest.raises(NoLegalAction, match="row 1"):
        HEAD.force(mask, action, [False, True])


@pytest.mark.parametrize(
    ("mask", "point"),
    [
        ([0, 1, 0], [0, 1, 0]),
        ({"high": [0.7, 0.2, 0.1]}, [0.7, 0.2, 0.1]),
        ({"high": torch.full((3,), 1 / 3)}, [1 / 3] * 3),
        ({"low": [0.7, 0.2, 0.1]}, [0.7, 0.2, 0.1]),
        ({"low": [0.6, 0.399, 0], "high": [0.6, 0.399, 1]}, [0.6, 0.399, 0.001]),
        ({"total": 0}, [0, 0, 0]),
    ],
)
def test_a_row_with_one_feasible_point_adds_nothing(mask, point):
    params = torch.randn(6, requires_grad=True)
    policy = HEAD(params, mask)
    assert policy.sample().tolist() == pytest.approx(point, abs=1e-6)
    kl = kl_divergence(policy, HEAD(torch.randn(6), mask))
    values = torch.stack([policy.log_prob(point), policy.entropy(), kl, policy.log_count()])
    assert not values.any()
    assert not torch.autograd.grad(values.sum() + policy.rsample()[0], params)[0].any()


def test_an_illegal_share_is_exactly_zero_whatever_its_numbers():
    params = torch.randn(2, 4)
    params[:, 1] = math.nan
    mask = {"legal": [1, 0, 1, 1], "low": [0, 0.3, 0, 0], "high": [0.5, math.nan, 0.6, 0.3]}
    policy = SimplexHead(4)(params.flatten(), mask)
    action = policy.sample((10,))
    assert not action[:, 1].any()
    smaller = HEAD(params[:, [0, 2, 3]].flatten(), mask_of("capped"))
    torch.testing.assert_close(policy.log_prob(action), smaller.log_prob(action[:, [0, 2, 3]]))


@pytest.mark.parametrize("no_cap", [math.inf, 3e38, 1e9])
def test_a_cap_that_is_out_of_reach_is_none(no_cap):
    params = torch.randn(6)
    assert torch.equal(HEAD.logits(params, {"high": [0.3, no_cap, no_cap]}), HEAD.logits(params, {"high": [0.3, 1, 1]}))


def test_a_total_for_each_row():
    totals = torch.tensor([0.5, 2.0, 30.0])
    for total in (totals, totals.unsqueeze(-1)):
        torch.testing.assert_close(HEAD(torch.randn(3, 6), {"total": total}).sample().sum(-1), totals)


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ({"high": [0.3, 0.3, 0.3999]}, NoLegalAction, "from 0 to 0.9999, but the total is 1"),
        ({"low": [0.5, 0.5, 0.1]}, NoLegalAction, "from 1.1 to 3"),
        ({"low": [0, 0.5, 0], "high": [1, 0.4, 1]}, NoLegalAction, "share 1 has a lower limit of 0.5"),
        ({"legal": [0, 0, 0]}, NoLegalAction, "from 0 to 0"),
        ({"total": [-1]}, NoLegalAction, "No legal action"),
        ({"high": [1, math.nan, 1]}, InvalidInput, "invalid"),
        ({"low": [0, -math.inf, 0]}, InvalidInput, "invalid"),
        ({"total": [math.inf]}, InvalidInput, "invalid"),
    ],
)
def test_limits_that_no_action_can_meet_name_the_row(row, error, message):
    sound = {"legal": [1] * 3, "low": [0] * 3, "high": [1] * 3, "total": [1]}
    mask = {key: [values, row.get(key, values)] for key, values in sound.items()}
    with pytest.raises(error, match=message) as caught:
        HEAD(torch.zeros(2, 6), mask)
    assert caught.value.row == (1,)
    assert HEAD.is_empty(torch.zeros(2, 6), mask).tolist() == [False, error is NoLegalAction]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SimplexHead(0), "positive integer"),
        (lambda: SimplexHead(3, total=0), "positive number"),
        (lambda: HEAD(torch.zeros(6), {"caps": 1}), "has the keys"),
        (lambda: HEAD(torch.zeros(6), [0.5, 0.5, 0.5]), "only 0 and 1"),
        (lambda: HEAD(torch.zeros(2, 6), {"total": [1, 1, 1]}), "'total' has the shape"),
        (lambda: HEAD(torch.tensor([-math.inf, 0, 0, 0, 0, 0])), "use the mask"),
        (lambda: HEAD(torch.zeros(6)).log_prob([0.5, 0.5]), "3 shares"),
        (lambda: HEAD(torch.zeros(6)).log_prob([0.5, 0.5, math.nan]), "NaN"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_check_head():
    def is_legal(action):
        return action[1] == 0 and action.max() <= 0.7 and abs(action.sum() - 1) < 1e-9

    check_head(HEAD, {"legal": [1, 0, 1], "high": 0.7}, is_legal=is_legal)


def test_a_later_part_sees_the_shares_at_a_scale_of_one():
    head = AutoregressiveHead({"shares": SimplexHead(3, total=1e6), "next": CategoricalHead(4)}, 8)
    context = torch.randn(64, 8)
    path = head(context).along(head(context).sample())
    assert path.parts["next"].logits.abs().max() < 10


def test_an_idle_entity_spends_nothing():
    action = PerEntityHead(HEAD, 2)(torch.randn(12), [[0, 0, 0], [0, 1, 0]]).sample()
    assert action.tolist() == [[0, 0, 0], [0, 1, 0]]
