"""LegalIndices, and the sparse path for flags, against torch's own softmax. The contract suite takes that path too."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from actiondist import (
    AutoregressiveHead,
    CategoricalHead,
    CompositeHead,
    JointCategorical,
    JointHead,
    LegalIndices,
    MaskedCategorical,
    MultiCategoricalHead,
    Ordinal,
    PerEntityHead,
    RankingHead,
    SubsetHead,
    Temperature,
)
from actiondist.distributions._sparse import SparseSoftmax
from tests.device import imitate_gpu


def lists(batch, n, k, least=1):
    """Shuffled, with padding anywhere; and the same as flags."""
    chosen = torch.rand(*batch, n).argsort(-1)[..., :k]
    kept = torch.rand(*batch, k).argsort(-1) < torch.randint(least, k + 1, (*batch, 1))
    return chosen.where(kept, -1), torch.zeros(*batch, n, dtype=torch.bool).scatter(-1, chosen, kept)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("form", ["indices", "flags", "int8", "final logits"])
@pytest.mark.parametrize(
    ("batch", "n", "k"), [((), 40_000, 9), ((3, 50), 520, 5), ((64,), 600, 40), ((1200,), 520, 30)]
)
def test_equals_torch(batch, n, k, form, tuned, monkeypatch):
    if not tuned:
        imitate_gpu(monkeypatch)
    (indices, flags), head = lists(batch, n, k), CategoricalHead(n)
    scores = torch.randn(2, *batch, n, dtype=torch.float64, requires_grad=True)
    mask = {"indices": LegalIndices(indices), "int8": flags.to(torch.int8)}.get(form, flags)
    spoilt = scores.where(flags, math.nan)
    p, q = (head.distribution(head.logits(s, mask)) if form == "final logits" else head(s, mask) for s in spoilt)
    assert isinstance(p._softmax, SparseSoftmax) == (tuned or form == "indices")
    plain_p, plain_q = (Categorical(logits=s.where(flags, -1e4)) for s in scores)
    action = p.sample((2,))
    assert flags.expand(2, *flags.shape).gather(-1, action.unsqueeze(-1)).all()
    results = []
    for first, second in ((p, q), (plain_p, plain_q)):
        value = first.log_prob(action).sum(0) + 2 * first.entropy() + 3 * kl_divergence(first, second)
        results.append((value, first.probs, first.mode, torch.autograd.grad(value.sum(), scores, retain_graph=True)))
    torch.testing.assert_close(*results)
    assert p.log_prob(flags.long().argmin(-1)).isneginf().all()
    for outside in (-1, n):
        with pytest.raises(ValueError, match="out of range"):
            p.log_prob(torch.full(batch, outside))
    torch.testing.assert_close(pickle.loads(pickle.dumps(head(spoilt[0].detach(), mask))).probs, p.probs)


@pytest.mark.parametrize(
    ("head", "n", "nest", "each"),
    [
        (CategoricalHead(6, transforms=[Ordinal()]), 6, None, ()),
        (CategoricalHead(6, transforms=[Temperature(2.0)]), 6, None, ()),
        *[(JointHead((2, 2), factorization=kind), 4, None, ()) for kind in ("table", "additive", "sequential")],
        (MultiCategoricalHead((6, 6)), 6, lambda mask: (mask, None), ()),
        (CompositeHead({"a": JointHead((2, 3))}, optional=["a"]), 6, lambda mask: {"a": mask}, ()),
        (AutoregressiveHead([6, 3], 4), 6, lambda mask: {0: mask}, ()),
        (PerEntityHead(CategoricalHead(6), 3), 6, None, (3,)),
        (RankingHead(6, 2), 6, None, ()),
        (SubsetHead(6, 2), 6, None, ()),
    ],
)
def test_they_mean_their_flags_under_every_head(head, n, nest, each):
    indices, flags = lists((3, *each), n, 3, least=2)
    params, nest = torch.randn(3, head.param_size), nest or (lambda mask: mask)
    expected = head(params, nest(flags))
    action = expected.sample((20,))
    for values in (indices, indices.float(), indices.numpy().astype("int16")):
        mask = nest(LegalIndices(values))
        torch.testing.assert_close(head(params, mask).log_prob(action), expected.log_prob(action))
        if not head.follows_paths:
            torch.testing.assert_close(head.logits(params, mask), head.logits(params, nest(flags)))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[0, 1], [2, 2]], "index 2 in row 1 comes twice"),
        ([[0, 1], [4, -1]], "index 4 in row 1 is not from 0 to 3"),
        ([[0, -2], [1, -1]], "index -2 in row 0 is not"),
        ([[0.5, 1], [1, 2]], "index 0.5 in row 0 is not"),
        ([[0, 1], [-1, -1]], "No legal action in row 1"),
        ([[], []], "No legal action in row 0"),
        ([[0, 1], [2]], "pad short rows"),
        ([[0], [1], [2]], "do not fit a batch"),
        ([[[0, 1]], [[1, 0]]], "ravel_multi_index"),
        ([(0, 1), (1, 0)], "takes no tuples"),
        (np.uint16([[0], [4]]), "index 4 in row 1 is not"),
        (np.uint64([[0, 2**64 - 1]]), "in row 0 is not"),
        ([[True, False]], "needs no LegalIndices"),
    ],
)
def test_faults(indices, message):
    for use in (CategoricalHead(4), CategoricalHead(4).logits, JointHead((2, 2))):
        with pytest.raises(ValueError, match=message):
            use(torch.zeros(2, 4), LegalIndices(indices))


def test_sharing_ties_empty_rows_and_force():
    shared = LegalIndices([3, -1, 1])
    policy = JointCategorical(torch.zeros(3, 4), (2, 2), shared)
    assert policy.mode.tolist() == [[0, 1]] * 3
    assert policy.top_k(1).probs[0].tolist() == [0, 1, 0, 0]
    empty = MaskedCategorical(torch.ones(2, 2), LegalIndices([[-1], [1]]), on_empty="uniform")
    assert empty.probs.tolist() == [[0.5, 0.5], [0, 1]]
    assert CategoricalHead(4).force(shared, 3, [True, False]).int().tolist() == [[0, 0, 0, 1], [0, 1, 0, 1]]
    assert kl_divergence(MaskedCategorical(torch.zeros(4), shared), MaskedCategorical(torch.zeros(4))) == math.log(2)
    with pytest.raises(ValueError, match="independent axes"):
        MultiCategoricalHead((2, 2))(torch.zeros(4), shared)


def test_later_edits_of_the_inputs_change_nothing():
    (indices, flags), leaf = lists((8,), 5000, 6), torch.randn(8, 5000, requires_grad=True)
    (expected,) = torch.autograd.grad(Categorical(logits=leaf.where(flags, -1e4)).entropy().sum(), leaf)
    for mask in (LegalIndices(indices), flags):
        scores = leaf.clone()
        policy = MaskedCategorical(scores, mask)
        scores /= 4
        (flags if mask is flags else indices).zero_()
        torch.testing.assert_close(torch.autograd.grad(policy.entropy().sum(), leaf)[0], expected)


def test_a_sample_that_was_edited_through_numpy():
    policy = MaskedCategorical(torch.randn(1, 9), LegalIndices([[4]]))
    (action := policy.sample()).numpy()[:] = 5
    assert policy.log_prob(action) == -math.inf


@pytest.mark.parametrize("batch", [(), (1,), (1, 1), (3,)])
@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_log_prob_of_a_policys_own_sample(batch, shape, mode):
    (indices, flags), scores = lists(batch, 9, 3), torch.randn(*batch, 9, requires_grad=True)
    with mode():
        policy = MaskedCategorical(scores, LegalIndices(indices))
        log_prob = policy.log_prob(action := policy.sample(shape))
    torch.testing.assert_close(log_prob, Categorical(logits=scores.where(flags, -1e4)).log_prob(action.clone()))


def test_compiled_and_mapped():
    (indices, flags), scores = lists((5,), 30, 4), torch.randn(5, 30)

    def entropy(scores, indices):
        return MaskedCategorical(scores, LegalIndices(indices)).entropy()

    for changed in (torch.vmap(entropy), torch.compile(entropy, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(changed(scores, indices), MaskedCategorical(scores, flags).entropy())


def test_deterministic_mode_which_a_seed_in_rllib_switches_on():
    (_, flags), scores = lists((8,), 5000, 6), torch.randn(8, 5000, requires_grad=True)
    head, before = CategoricalHead(5000), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        policy = head.distribution(logits := head.logits(scores, flags))
        (policy.log_prob(policy.sample()) + policy.entropy()).sum().backward()
    finally:
        torch.use_deterministic_algorithms(before)
    assert torch.equal(logits, scores.where(flags, -math.inf))
    assert not scores.grad[~flags].any()


@pytest.mark.parametrize("form", ["flags", "float flags", "final logits"])
def test_a_few_unmasked_rows_leave_the_others_sparse(form):
    _, flags = lists((4, 25), 600, 8)
    flags[1, 3] = flags[3, 24] = True
    flags[3, 24, 7] = False
    head = CategoricalHead(600)
    scores = torch.randn(2, 4, 25, 600, dtype=torch.float64, requires_grad=True)
    mask = flags.float() if form == "float flags" else flags
    p, q = (head.distribution(head.logits(s, mask)) if form == "final logits" else head(s, mask) for s in scores)
    assert [block.logp.shape for block in p._softmax.blocks] == [(98, 8), (2, 600)]
    plain_p, plain_q = (Categorical(logits=s.where(flags, -1e4)) for s in scores)
    action = p.sample((2,))
    results = []
    for first, second in ((p, q), (plain_p, plain_q)):
        value = first.log_prob(action).sum(0) + 2 * first.entropy() + 3 * kl_divergence(first, second)
        results.append((value, first.probs, first.mode, torch.autograd.grad(value.sum(), scores, retain_graph=True)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("stray", [0.5, -1.0, math.nan])
def test_a_large_mask_of_floats_is_checked(stray):
    mask = torch.ones(3, 4000)
    mask[2, 5] = stray
    with pytest.raises(ValueError, match="only 0 and 1"):
        MaskedCategorical(torch.zeros(3, 4000), mask)


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("form", ["flags", "indices"])
def test_an_unchecked_empty_row_gives_an_action_in_range(form, is_cpu, monkeypatch):
    if not is_cpu:
        imitate_gpu(monkeypatch)
    indices, flags = lists((16,), 4000, 20)
    indices[4] = -1
    flags[4] = False
    mask = flags if form == "flags" else LegalIndices(indices)
    policy = MaskedCategorical(torch.randn(16, 4000), mask, validate_args=False)
    for action in (policy.sample(), policy.sample((2,))[0], policy.mode):
        assert 0 <= action[4] < 4000
        assert not policy.log_prob(action)[4].isfinite()
