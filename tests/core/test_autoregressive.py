"""`AutoregressiveHead` against enumeration in float64. The oracle lists whole actions, and prunes by those."""

import copy
import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import kl_divergence

from actiondist import AutoregressiveHead, CategoricalHead, CompositeHead, GaussianHead, JointHead, RankingHead
from actiondist.testing import check_head
from tests import heads
from tests.chance import LEVEL

NVEC = (3, 2, 3, 2)
FORMS = {
    "none": {},
    "flags": {},
    "grid": {},
    "function": {},
    "chain": {"given": {1: 0, 2: 1, 3: 2}},
    "wide": {"given": {2: (0, 1), 3: (0, 2)}},
    "fork": {"given": {2: 0, 3: 0}},
    "conditional": {"given": {3: 2}, "only_if": {2: (0, [1, 2]), 3: (0, 2)}},
    "nested conditions": {"given": {2: 1}, "only_if": {1: (0, [0, 2]), 2: (1, 1), 3: (0, 1)}},
}


class Lookup(nn.Module):
    """The context is a table with a row of scores for each prefix, so that every policy can be had."""

    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, context, chosen):
        row = torch.zeros(context.shape[:-1], dtype=torch.long)
        for i in range(self.part):
            row = row * NVEC[i] + chosen[i]
        start = sum(math.prod(NVEC[: i + 1]) for i in range(self.part))
        return context.gather(-1, start + row.unsqueeze(-1) * NVEC[self.part] + torch.arange(NVEC[self.part]))


WIDTH = sum(math.prod(NVEC[: i + 1]) for i in range(4))


class Case:
    def __init__(self, form, seed):
        options, random = FORMS[form], np.random.default_rng(seed)
        self.only_if = options.get("only_if", {})
        self.head = AutoregressiveHead(NVEC, WIDTH, scorers={i: Lookup(i) for i in range(4)}, **options)
        self.legal = []
        while len(self.legal) < 2:
            given = [tuple(np.atleast_1d(options.get("given", {}).get(i, ())).astype(int)) for i in range(4)]
            if form == "grid":
                given = [(), (), (), (0, 1, 2)]
            tables = [random.random([NVEC[k] for k in (*given[i], i)]) < 0.6 for i in range(4)]
            self.mask = None if form == "none" else tables[3] if form == "grid" else dict(enumerate(tables))
            actions = {self.canonical(a) for a in itertools.product(*map(range, NVEC))}

            def allows(a, i, tables=tables, given=given):
                if form == "none" or (form == "grid" and i < 3) or not self.applies(a, i):
                    return True
                if form == "function" and i == 2:
                    return a[2] != a[0]
                return tables[i][(*[a[k] for k in given[i]], a[i])]

            self.legal = sorted(a for a in actions if all(allows(a, i) for i in range(4)))
        if form == "function":
            self.mask[2] = lambda chosen: torch.arange(3) != chosen[0].unsqueeze(-1)

    def applies(self, action, part):
        if part not in self.only_if:
            return True
        parent, values = self.only_if[part]
        return self.applies(action, parent) and action[parent] in np.atleast_1d(values)

    def canonical(self, action):
        return tuple(value if self.applies(action, i) else 0 for i, value in enumerate(action))

    def log_probs(self, context):
        def step(action, i):
            options = sorted({other[i] for other in self.legal if other[:i] == action[:i]})
            scores = Lookup(i)(context, dict(enumerate(action)))
            return scores[action[i]] - scores[options].logsumexp(0)

        return torch.stack([sum(step(action, i) for i in range(4)) for action in self.legal])


def with_gradient(value, context):
    return value, torch.autograd.grad(value, context, retain_graph=True)[0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("form", FORMS)
def test_equals_enumeration(form, seed):
    case = Case(form, seed)
    ours, theirs = (torch.randn(WIDTH, dtype=torch.float64, requires_grad=True) for _ in range(2))
    p, q = case.head(ours, case.mask), case.head(theirs, case.mask)
    logp, logq, actions = case.log_probs(ours), case.log_probs(theirs), torch.tensor(case.legal)
    assert p.log_prob(actions).exp().sum().item() == pytest.approx(1)
    every = list(itertools.product(*map(range, NVEC)))
    expected = dict(zip(case.legal, logp.tolist(), strict=True))
    assert p.log_prob(every).tolist() == pytest.approx([expected.get(case.canonical(a), -math.inf) for a in every])

    chances = logp.detach().exp()
    for rebuild in (lambda path: path, lambda path: case.head.distribution(path.logits)):
        along_p, along_q = rebuild(p.along(actions)), rebuild(q.along(actions))
        torch.testing.assert_close(along_p.log_prob(actions), logp)
        entropy = with_gradient(chances @ along_p.entropy(), ours)
        torch.testing.assert_close(entropy, with_gradient(-logp.exp() @ logp, ours))
        for context in (theirs, ours):
            kl = with_gradient(chances @ kl_divergence(along_p, along_q), context)
            torch.testing.assert_close(kl, with_gradient(logp.exp() @ (logp - logq), context))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("many", ["samples", "rows", "logits"])
def test_sampling_is_unbiased(form, many):
    case, context, draws = Case(form, 0), torch.randn(WIDTH, dtype=torch.float64) / 3, 20_000
    sample = {
        "samples": lambda: case.head(context, case.mask).sample((draws,)),
        "rows": lambda: case.head(context.expand(draws, -1), case.mask).sample(),
        "logits": lambda: case.head.distribution(case.head.logits(context.expand(draws, -1), case.mask)).sample(),
    }[many]()
    counts = Counter(map(tuple, sample.tolist()))
    assert counts.keys() <= set(case.legal)
    assert stats.chisquare([counts[a] for a in case.legal], draws * case.log_probs(context).exp()).pvalue > LEVEL


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("form", ["flags", "grid", "wide", "conditional"])
def test_each_row_has_its_own_mask(form, rows):
    cases, contexts = [Case(form, seed) for seed in range(rows)], torch.randn(rows, WIDTH, dtype=torch.float64)
    masks = [case.mask for case in cases]
    mask = np.stack(masks) if form == "grid" else {i: np.stack([each[i] for each in masks]) for i in range(4)}
    policy = cases[0].head(contexts, mask)
    for row, case in enumerate(cases):
        logp = policy.log_prob(torch.tensor(case.legal).unsqueeze(1))[:, row]
        torch.testing.assert_close(logp, case.log_probs(contexts[row]))
        assert tuple(policy.mode[row].tolist()) in case.legal


def mixed():
    parts = {
        "type": heads.Plain(3),
        "unit": CategoricalHead(4),
        "power": GaussianHead(2, center=500.0, scale=100.0),
        "order": RankingHead(4, 2),
        "pair": {"a": JointHead((2, 2)), "b": heads.Coins()},
        "rest": AutoregressiveHead((2, 3), 4),
    }
    return AutoregressiveHead(
        parts, 6, given={"order": "unit"}, only_if={"power": ("type", 1), "rest": ("type", [0, 1])}
    )


MIXED_MASK = {"type": [1, 1, 0], "order": [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1], [0] * 4], "rest": np.eye(2, 3)}


def test_parts_may_be_any_heads():
    check_head(mixed(), MIXED_MASK)
    sample = mixed()(torch.randn(6), MIXED_MASK).sample((200,))
    assert set(sample["unit"].tolist()) == {1, 2}  # the others leave too few items to rank
    assert (sample["rest"][:, 0] == sample["rest"][:, 1]).all()


@pytest.mark.parametrize("form", ["grid", "conditional"])
def test_check_head_with_the_default_layers(form):
    check_head(AutoregressiveHead(NVEC, 8, **FORMS[form]), Case(form, 1).mask)


def test_every_weight_learns_and_is_stored():
    head, context = mixed(), torch.randn(64, 6)
    policy = head(context, MIXED_MASK)
    action = policy.sample()
    head(context).log_prob(action).sum().backward()
    assert all(weight.grad.any() for weight in head.parameters())
    fresh, seed = mixed(), torch.get_rng_state()
    fresh.load_state_dict(head.state_dict())
    clones = [each(context, MIXED_MASK) for each in (fresh, pickle.loads(pickle.dumps(head)), copy.deepcopy(head))]
    assert torch.equal(seed, torch.get_rng_state())
    for clone in [*clones, *pickle.loads(pickle.dumps([policy, policy.along(action)]))]:
        torch.testing.assert_close(clone.log_prob(action), policy.log_prob(action))


def test_a_part_that_does_not_apply_sways_nothing():
    head, context = AutoregressiveHead((2, 3, 2), 4, only_if={1: (0, 1)}), torch.randn(4)
    logp = head(context).log_prob([[0, 0, 1], [0, 2, 1], [0, 99, 1]])
    assert logp[0] == logp[1] == logp[2]


@pytest.mark.parametrize("parts", [1, 2, 4])
@pytest.mark.parametrize("form", ["grid", "function", "conditional"])
def test_force(form, parts):
    case, context = Case(form, 2), torch.randn(2, WIDTH, dtype=torch.float64, requires_grad=True)
    free, forced = case.head(context, case.mask), case.legal[-1][:parts]
    policy = case.head(context, case.head.force(case.mask, forced, [True, False]))
    actions = policy.sample((50,))
    assert (actions[:, 0, :parts] == torch.tensor(forced)).all()
    prefix = case.log_probs(context[0])[[a[:parts] == forced for a in case.legal]].logsumexp(0)
    torch.testing.assert_close(policy.log_prob(actions), free.log_prob(actions) - torch.stack([prefix, prefix * 0]))
    if parts == 4:
        value = policy.log_prob(actions[0]) + policy.entropy()
        assert not value[0]
        assert not torch.autograd.grad(value.sum(), context)[0][0].any()


def test_a_reused_mask_and_half_precision():
    mask = torch.tensor([True, False])
    policy = AutoregressiveHead([2, 2], 4).half()(torch.zeros(4).half(), (None, mask))
    mask.logical_not_()
    assert not policy.sample((20,))[:, 1].any()


HEAD, CONTEXT = AutoregressiveHead((2, 3), 4, given={1: 0}), torch.zeros(2, 4)
TABLE = {1: [[0, 0, 0], [0, 1, 1]]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: HEAD(CONTEXT, {0: [0, 1], 1: lambda c: torch.zeros(2, 3)}).sample(),
            r"part 1: The path \{0: 1\} is a dead",
        ),
        (lambda: HEAD(CONTEXT, {0: [[0, 1], [1, 0]], **TABLE}).sample(), "part 0: No legal action in row 1"),
        (lambda: HEAD(CONTEXT, {1: [1, 1, 1]}), r"must end in the shape \(2, 3\)"),
        (lambda: HEAD(CONTEXT, {2: [1]}), "must nest"),
        (lambda: HEAD(CONTEXT).log_prob([[0, 3], [0, 0]]), "part 1: Action 3 in row 0"),
        (lambda: HEAD(CONTEXT).along([0, 1]).log_prob([1, 1]), "leaves this policy's path at part 0"),
        (lambda: kl_divergence(HEAD(CONTEXT).along([0, 1]), HEAD(CONTEXT).along([1, 1])), "leaves this policy's path"),
        (lambda: HEAD(CONTEXT).along([1, 2]).mode, "greedy action leaves"),
        (lambda: HEAD.force(TABLE, [0], [False, True]), "part 0: The forced action is illegal in row 1"),
        (lambda: HEAD.force(TABLE, [1, 0], [False, True]), "part 1: The forced action is illegal in row 1"),
        (lambda: HEAD.force(None, {1: 0}, [True]), "Only the first parts"),
        (lambda: AutoregressiveHead((2, 3), given={0: 1}), "come before it"),
        (lambda: AutoregressiveHead((2, 2, 2), given={2: 1}, only_if={1: (0, 1)}), "only where that does"),
        (lambda: AutoregressiveHead((2, 3), 4, scorers={1: lambda c, _: c})(CONTEXT).sample(), "scorer must return"),
        (lambda: AutoregressiveHead((GaussianHead(1), CategoricalHead(2)), given={1: 0}), "single discrete choice"),
        (lambda: AutoregressiveHead((2, 2), 4)(CONTEXT, [1, 1, 1, 1]), "per axis or over tuples"),
        (
            lambda: AutoregressiveHead((2, 2), 4, only_if={1: (0, 1)})(CONTEXT, torch.eye(2)),
            "cannot express that a part does not apply",
        ),
        (lambda: CompositeHead([HEAD]), "part only of an AutoregressiveHead"),
        (lambda: JointHead((10, 500, 500, 64)), "Use AutoregressiveHead"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
