"""Extreme values, and the inputs on which other libraries fail."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import kl_divergence

from actiondist import JointHead, MaskedCategorical, MultiCategorical
from actiondist.distributions._layout import layout_for
from tests.chance import LEVEL
from tests.core import oracle

LN2 = math.log(2)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    nvec=st.lists(st.sampled_from([1, 2, 3, 7, 17]), min_size=1, max_size=4),
    batch=st.sampled_from([(), (1,), (2, 3), (700,)]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    mask_dtype=st.sampled_from([torch.bool, torch.int8, torch.int64, torch.float32]),
    scale=st.sampled_from([0.0, 1.0, 50.0, 1e4, 1e30]),
    shift=st.sampled_from([0.0, -1e10, 1e30]),
    seed=st.integers(0, 1000),
)
def test_any_shape_dtype_and_magnitude(nvec, batch, dtype, mask_dtype, scale, shift, seed):
    torch.manual_seed(seed)
    draws = [torch.rand(*batch, n) for n in nvec]
    mask = torch.cat([(draw < 0.4) | (draw == draw.amax(-1, keepdim=True)) for draw in draws], -1)
    limit = torch.finfo(dtype).max
    logits = (torch.randn(2, *mask.shape).double() * scale + shift).clamp(-limit, limit).to(dtype)
    p, q = (MultiCategorical(side, nvec, mask.to(mask_dtype)) for side in logits.requires_grad_())

    starts = torch.tensor([0, *np.cumsum(nvec)[:-1]])
    assert mask.gather(-1, p.sample() + starts).all()
    assert mask.gather(-1, p.mode + starts).all()
    row = (0,) * len(batch)
    axes = [
        [
            oracle.normalise({i: scores[i] for i in np.flatnonzero(legal)})
            for scores, legal in zip(oracle.split(side[row], nvec), oracle.split(mask[row], nvec), strict=True)
        ]
        for side in logits.detach().double()
    ]
    entropy, kl = p.entropy(), kl_divergence(p, q)
    assert entropy[row].item() == pytest.approx(sum(map(oracle.entropy, axes[0])), rel=1e-4, abs=1e-5)
    assert kl[row].item() == pytest.approx(sum(map(oracle.kl, *axes)), rel=1e-4, abs=1e-5)
    (gradient,) = torch.autograd.grad((2 * entropy + 2 * kl + p.log_prob(p.mode)).sum(), logits)
    assert not gradient.isnan().any()
    assert not gradient[:, ~mask].any()


def test_legal_logits_far_below_the_usual_fill_value():
    policy = MaskedCategorical(torch.tensor([0.0, -1e12, -1e12]), [0, 1, 1])
    assert policy.probs.tolist() == [0, 0.5, 0.5]


def test_tied_huge_logits():
    policy = MaskedCategorical(torch.tensor([1e30, 1e30, 0.0]))
    assert policy.log_prob(0).item() == pytest.approx(-LN2)
    assert policy.entropy().item() == pytest.approx(LN2)


def test_float16_sampling_with_2_of_1400_legal():
    mask = torch.zeros(1400, dtype=torch.bool).index_fill(0, torch.tensor([3, 1399]), True)
    sample = MaskedCategorical(torch.zeros(1400, dtype=torch.float16), mask).sample((100_000,))
    values, counts = sample.unique(return_counts=True)
    assert values.tolist() == [3, 1399]
    assert stats.chisquare(counts).pvalue > LEVEL


def test_sampling_past_2_to_the_24_actions():
    logits = torch.full((2**24 + 4,), -math.inf)
    logits[-3:] = 0
    assert MaskedCategorical(logits).sample((200,)).unique().tolist() == [2**24 + 1, 2**24 + 2, 2**24 + 3]


def test_kl_does_not_overflow_where_q_underflows():
    kl = kl_divergence(MaskedCategorical([0.0, -20.0]), MaskedCategorical([0.0, -110.0]))
    assert kl.item() == pytest.approx(89 * math.exp(-20), rel=0.02)


def test_kl_is_infinite_even_where_p_underflows():
    assert kl_divergence(MaskedCategorical([0.0, -5000.0]), MaskedCategorical([0.0, -math.inf])) == math.inf


def test_weighted_entropy_with_an_infinite_logit():
    logits = torch.tensor([0, 0, -math.inf], requires_grad=True)
    loss = 2 * MaskedCategorical(logits).entropy()
    assert loss.item() == pytest.approx(2 * LN2)
    assert torch.autograd.grad(loss, logits)[0].tolist() == pytest.approx([0, 0, 0], abs=1e-7)


def test_992_float32_logits_pass_the_checks():
    policy = MaskedCategorical(torch.randn(2000, 992) * 10, torch.rand(2000, 992) < 0.5)
    torch.testing.assert_close(policy.probs.sum(-1), torch.ones(2000))


def test_padded_sequences_have_the_loss_and_gradient_of_unpadded_ones():
    logits = torch.randn(2, 3, 4, requires_grad=True)
    live = torch.tensor([[True, True, True], [True, False, False]])
    mask = torch.tensor([1, 0, 1, 1]) * live.unsqueeze(-1)
    padded, plain = (MaskedCategorical(logits, mask, on_empty="uniform"), MaskedCategorical(logits[live], mask[live]))
    losses = (((padded.log_prob(0) + padded.entropy()) * live).sum(), (plain.log_prob(0) + plain.entropy()).sum())
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*[torch.autograd.grad(loss, logits)[0] for loss in losses])


def test_only_the_empty_axis_turns_uniform():
    policy = MultiCategorical([5.0, 1, 0, 0], (2, 2), [0, 0, 0, 1], on_empty="uniform")
    assert policy.probs.tolist() == [0.5, 0.5, 0, 1]
    with pytest.raises(ValueError, match="row 0, axis 1"):
        MultiCategorical(torch.zeros(4), (2, 2), [1, 0, 0, 0])


@pytest.mark.parametrize(
    ("factorization", "expected"),
    [("table", [1 / 5] * 5), ("additive", [1 / 5] * 5), ("sequential", [1 / 6] * 3 + [1 / 4] * 2)],
)
def test_one_banned_pair(factorization, expected):
    head = JointHead((2, 3), factorization=factorization)
    policy = head(torch.zeros(head.param_size), [[1, 1, 1], [1, 1, 0]])
    assert policy.probs.tolist() == pytest.approx([*expected, 0])
    assert [1, 2] not in policy.sample((1000,)).tolist()


def test_uneven_axes_are_not_padded_to_a_rectangle():
    sizes = (100_000,) + (2,) * 1000
    logits = torch.zeros(sum(sizes))
    assert sum(block.numel() for block in layout_for(logits, sizes).split(logits)) == sum(sizes)
    assert MultiCategorical(logits, sizes).entropy().item() == pytest.approx(math.log(1e5) + 1000 * LN2, rel=1e-4)


def test_too_many_tuples_are_refused_with_advice():
    assert JointHead((2000, 2000)).param_size == 4_000_000
    with pytest.raises(ValueError, match="limit of 67,108,864.*MultiCategoricalHead"):
        JointHead([11] * 17, factorization="additive")
