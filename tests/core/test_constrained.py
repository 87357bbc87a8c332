"""`ConstrainedHead` against enumeration in float64, on random sets of constraints."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import kl_divergence

from actiondist import (
    AutoregressiveHead,
    CategoricalHead,
    ConstrainedHead,
    InvalidInput,
    NoLegalAction,
    Ordinal,
    PerEntityHead,
)
from actiondist.constraints import AllDifferent, Automaton, Forbid, Sum, _layers
from actiondist.testing import check_head
from tests.chance import LEVEL
from tests.core.engines import FORWARD_BACKWARD, use_forward_backward
from tests.marks import slow_except

ROWS = 3


# Each gives a constraint, and a judge `holds(action, start_index)` that shares no code with it.


def random_sum(rng, nvec):
    costs = [rng.integers(-3, 4, size) for size in nvec]
    low = int(rng.integers(-5, 2))
    high = low + int(rng.integers(3, 9))
    starts = rng.integers(-2, 3, 2)

    def holds(action, start):
        return low <= starts[start] + sum(costs[axis][value] for axis, value in enumerate(action)) <= high

    return Sum(np.concatenate(costs), low, high, starts=starts), holds


def random_all_different(rng, nvec):
    axes = rng.permutation(len(nvec))[:3].tolist()
    ignore = [0] * int(rng.integers(2))

    def holds(action, start):
        values = [action[axis] for axis in axes if action[axis] not in ignore]
        return len(set(values)) == len(values)

    return AllDifferent(axes, ignore=ignore), holds


def random_forbid(rng, nvec):
    axes = rng.permutation(len(nvec))[:2].tolist()
    tuples = [[int(rng.integers(nvec[axis])) for axis in axes] for _ in range(2)]
    return Forbid(axes, tuples), lambda action, start: [action[axis] for axis in axes] not in tuples


def random_automaton(rng, nvec):
    table = rng.integers(4, size=(4, len(nvec), max(nvec))).astype(object)
    table[rng.random(table.shape) < 0.1] = None

    def holds(action, start):
        state = (2, 0)[start]
        for axis, value in enumerate(action):
            state = table[state, axis, value]
            if state is None:
                return False
        return state != 1

    return Automaton(lambda *key: table[key], starts=(2, 0), accept=lambda state: state != 1), holds


class Problem:
    """A random head and a mask for `ROWS` rows, in each of which at least two actions are legal."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        while not self._draw(rng):
            pass

    def _draw(self, rng):
        nvec = rng.integers(1, 5, rng.integers(2, 6)).tolist()
        makers = rng.choice([random_sum, random_all_different, random_forbid, random_automaton], rng.integers(1, 5))
        constraints, judges = zip(*[make(rng, nvec) for make in makers], strict=True)
        self.actions = torch.tensor(list(itertools.product(*map(range, nvec))))
        self.slots = torch.cat([torch.eye(size).double()[self.actions[:, i]] for i, size in enumerate(nvec)], -1)

        def keeps_to_all(starts):
            pairs = list(zip(judges, starts, strict=True))
            return [all(holds(action, start) for holds, start in pairs) for action in self.actions.tolist()]

        if not any(keeps_to_all([0] * len(judges))):
            with pytest.raises(ValueError, match="no legal action"):
                ConstrainedHead(nvec, constraints)
            return False
        self.head = ConstrainedHead(nvec, constraints)
        has_starts = np.array([make in (random_sum, random_automaton) for make in makers])
        starts = rng.integers(2, size=(ROWS, len(judges))) * has_starts
        flags = torch.tensor(rng.random((ROWS, sum(nvec))) < 0.9)
        self.mask = {"legal": flags, "start": dict(enumerate(torch.tensor(starts).T))}
        self.is_legal = torch.tensor([keeps_to_all(row) for row in starts]) & ((~flags).double() @ self.slots.T == 0)
        assert torch.equal(self.head.is_empty(torch.zeros(ROWS, sum(nvec)), self.mask), ~self.is_legal.any(-1))
        return (self.is_legal.sum(-1) >= 2).all()

    def log_probs(self, params):
        """`(ROWS, actions)`, with a finite stand-in for -inf."""
        return (params @ self.slots.T).masked_fill(~self.is_legal, -1e9).log_softmax(-1)


def derivatives(value, *inputs):
    plain = torch.autograd.grad(value.sum(), inputs, retain_graph=True)
    first = torch.cat(torch.autograd.grad(value.sum(), inputs, create_graph=True))
    return value, plain, first, torch.autograd.grad(first.sin().sum(), inputs)


@pytest.mark.parametrize("engine", FORWARD_BACKWARD)
@pytest.mark.parametrize("seed", slow_except(range(150), *range(15)))
def test_equals_enumeration(seed, engine, monkeypatch):
    use_forward_backward(engine, monkeypatch)
    problem = Problem(seed)
    head = problem.head
    scale = (1, 30, 500)[seed % 3]
    ours, theirs = [(scale * torch.randn(ROWS, head.param_size).double()).requires_grad_() for _ in range(2)]
    logp = problem.log_probs(ours)
    logq = problem.log_probs(theirs)
    p = head(ours, problem.mask)
    q = head.distribution(head.logits(theirs, problem.mask))

    found = p.log_prob(problem.actions.unsqueeze(1)).T
    torch.testing.assert_close(found, logp.masked_fill(~problem.is_legal, -math.inf))
    torch.testing.assert_close(p.probs, logp.exp() @ problem.slots)
    torch.testing.assert_close(p.log_count(), problem.is_legal.sum(-1).double().log())
    assert torch.equal(p.mode, problem.actions[logp.argmax(-1)])

    first = problem.is_legal.int().argmax(-1)
    value = p.log_prob(problem.actions[first]) + 2 * p.entropy() + 3 * kl_divergence(p, q)
    expected = logp[range(ROWS), first] + (logp.exp() * (logp - 3 * logq)).sum(-1)
    torch.testing.assert_close(
        derivatives(value, ours, theirs), derivatives(expected, ours, theirs), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("engine", FORWARD_BACKWARD)
@pytest.mark.parametrize("seed", range(3))
def test_sampling_is_unbiased(seed, engine, monkeypatch):
    use_forward_backward(engine, monkeypatch)
    problem = Problem(seed)
    params = torch.randn(ROWS, problem.head.param_size).double() / 3
    samples = problem.head(params, problem.mask).sample((10_000,))
    for row, is_legal in enumerate(problem.is_legal):
        counts = Counter(map(tuple, samples[:, row].tolist()))
        observed = [counts[tuple(action)] for action in problem.actions[is_legal].tolist()]
        assert stats.chisquare(observed, 10_000 * problem.log_probs(params)[row, is_legal].exp()).pvalue > LEVEL


@pytest.mark.parametrize("seed", range(10))
def test_kl_is_infinite_exactly_where_q_forbids_more(seed):
    problem = Problem(seed)
    params = torch.randn(ROWS, problem.head.param_size)
    next_mask = {
        "legal": problem.mask["legal"].roll(1, 0),
        "start": {name: index.roll(1) for name, index in problem.mask["start"].items()},
    }
    kl = kl_divergence(problem.head(params, problem.mask), problem.head(params, next_mask))
    assert torch.equal(kl.isposinf(), (problem.is_legal & ~problem.is_legal.roll(1, 0)).any(-1))


def at_most_two_ones(**options):
    rule = Automaton(lambda run, axis, value: None if run + value > 2 else (run + 1) * value, starts=range(3))
    return ConstrainedHead([2] * 4, {"run": rule}, **options)


def test_check_head():
    def is_legal(action):
        return "111" not in "1" + "".join(map(str, action.tolist()))

    check_head(at_most_two_ones(), {"start": {"run": 1}}, is_legal=is_legal)


def test_a_head_with_a_lambda_pickles():
    head = at_most_two_ones(transforms=[Ordinal()], on_empty="uniform")
    params = torch.randn(3, 8)
    mask = {"start": {"run": torch.arange(3)}}
    assert torch.equal(pickle.loads(pickle.dumps(head))(params, mask).probs, head(params, mask).probs)


def test_transforms_come_before_the_constraints():
    params = torch.randn(8)
    expected = at_most_two_ones()(params.view(4, 2).cumsum(-1).flatten()).probs
    torch.testing.assert_close(at_most_two_ones(transforms=[Ordinal()])(params).probs, expected)


def test_a_large_count():
    head = ConstrainedHead([2] * 300, [Sum([0, 1] * 300, 3, 3)])
    assert head(torch.zeros(600)).log_count().item() == pytest.approx(math.log(math.comb(300, 3)))
    assert head(torch.tensor([0.0, 400.0] * 300)).sample((5,)).sum(-1).tolist() == [3] * 5


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1)])
def test_each_entity_has_its_own_start(shape):
    starts = torch.tensor([[0, 1, 2], [2, 0, 0]])
    params = torch.tensor([0.0, 50.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]).repeat(2, 3)
    policy = PerEntityHead(at_most_two_ones(), 3)(params, {"start": {"run": starts.view(shape)}})
    assert torch.equal(policy.sample()[..., 0], (starts < 2).long())


def test_only_a_legal_action_can_be_forced():
    head = at_most_two_ones()
    mask = {"start": {"run": torch.tensor([0, 1])}}
    policy = head(torch.randn(2, 8), head.force(mask, [1, 1, 0, 1], [True, False]))
    assert policy.log_prob([1, 1, 0, 1]).tolist() == [pytest.approx(0.0, abs=1e-6), -math.inf]
    with pytest.raises(NoLegalAction, match="forced action is illegal in row 1"):
        head.force(mask, [1, 1, 0, 1], [True, True])


def test_a_row_that_its_start_leaves_empty():
    mask = {"legal": [0, 1, 1, 1, 1, 1, 1, 1], "start": {"run": [0, 2]}}
    with pytest.raises(NoLegalAction, match="row 1"):
        at_most_two_ones()(torch.zeros(2, 8), mask)
    count = at_most_two_ones(on_empty="uniform")(torch.zeros(2, 8), mask).log_count().exp()
    assert count.tolist() == pytest.approx([6, 13])


@pytest.mark.parametrize("on_empty", ["raise", "uniform"])
@pytest.mark.parametrize("index", [-1, 3, 0.5, math.nan, math.inf])
def test_a_faulty_start(index, on_empty):
    with pytest.raises(InvalidInput, match=r"start of 'run' .* row 1"):
        at_most_two_ones(on_empty=on_empty)(torch.zeros(2, 8), {"start": {"run": [0, index]}})


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"starts": {"run": 1}}, "'legal' and 'start'"),
        ({"start": {"runs": 1}}, r"names, \['run'\]"),
        ({"start": 1}, "must be a dict"),
        ({"start": {"run": [0, 1, 2]}}, "one for each row"),
    ],
)
def test_a_malformed_mask(mask, message):
    with pytest.raises(ValueError, match=message):
        at_most_two_ones()(torch.zeros(2, 8), mask)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"few": Sum([0, 1] * 3, high=1), "many": Sum([0, 1] * 3, 2), "later": AllDifferent()}, "'many'.*'few'"),
        ([AllDifferent()], r"0 \(AllDifferent\) leaves no legal action"),
        ([Sum([0, 1] * 3, high=1, starts=(5, 0))], "first of the starts"),
        ([Automaton(lambda state, axis, value: state + 1 // (2 - axis))], "axis 2, state 1, value 0"),
        ([Automaton(lambda state, axis, value: [value])], "must be hashable"),
        ([Automaton(lambda *_: 0, accept=lambda state: state[0])], "accept raised"),
        ([Sum([1, 2, 3])], "has 3 costs"),
        ([Forbid((0, 3), [(0, 0)])], "axes must be distinct numbers from 0 to 2"),
        ([Forbid((0, 1), [(0, 2)])], "axis 1 has the values 0 to 1"),
    ],
)
def test_errors_name_the_constraint(constraints, message):
    with pytest.raises(ValueError, match=message):
        ConstrainedHead([2] * 3, constraints)


@pytest.mark.slow
def test_a_graph_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"'tasks' \(AllDifferent\) .* 2,000,000 edges.*RankingHead"):
        ConstrainedHead([40] * 40, {"tasks": AllDifferent()})


def test_a_product_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(_layers, "MAX_EDGES", 400)
    rules = {"ones": Sum([0, 1, 0] * 12, high=4), "twos": Sum([0, 0, 1] * 12, high=4)}
    with pytest.raises(ValueError, match=r"'twos' \(Sum\) .* together with \['ones'\].*BudgetHead"):
        ConstrainedHead([3] * 12, rules)


def test_a_step_that_returns_false_for_illegal_is_reported():
    with pytest.warns(UserWarning, match="return None for a value that is illegal"):
        ConstrainedHead([2] * 3, [Automaton(lambda total, axis, value: total + value <= 1 and total + value)])


@pytest.mark.parametrize("false", [False, np.False_])
@pytest.mark.parametrize("accept", [None, lambda run: run < 2])
def test_false_for_illegal_is_reported_when_other_things_are_forbidden(false, accept):
    def step(run, axis, value):
        if (axis, value) == (0, 1):
            return None
        if value == 0:
            return 0
        return false if run == 2 else run + 1

    with pytest.warns(UserWarning, match="return None for a value that is illegal"):
        ConstrainedHead([2] * 5, [Automaton(step, accept=accept)])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("rule", "count"),
    [
        (Automaton(lambda seen, axis, value: seen or value == 1, accept=bool), 7),
        (Automaton(lambda seen, axis, value: True if value == 1 else seen, starts=[False], accept=bool), 7),
        (Automaton(lambda last, axis, value: None if last and value else value == 1), 5),
        (Automaton(lambda state, axis, value: None if axis == value else False), 2),
    ],
)
def test_a_state_may_be_a_flag(rule, count):
    assert ConstrainedHead([2] * 3, [rule])(torch.zeros(6)).log_count().exp() == pytest.approx(count)


def test_final_logits_that_have_lost_the_start_are_refused():
    head = ConstrainedHead([2, 2], [Sum([0, 1] * 2, high=258, starts=range(300))])
    with pytest.raises(ValueError, match="cannot tell 300 starts apart"):
        head.distribution(head.logits(torch.zeros(4), {"start": {0: 257}}).bfloat16())


def test_an_earlier_choice_picks_the_start():
    head = AutoregressiveHead({"team": CategoricalHead(2), "days": at_most_two_ones()}, 4, given={"days": "team"})
    action = head(torch.randn(2, 4), {"days": {"start": {"run": torch.tensor([[0], [2]])}}}).sample((100,))
    assert action["days"][action["team"] == 0][:, 0].any()
    assert not action["days"][action["team"] == 1][:, 0].any()
    for starts in ([0, 2], [[0, 2], [0, 2]]):
        with pytest.raises(ValueError, match=r"is 1 for a single number|last dimension must be 1"):
            head(torch.randn(2, 4), {"days": {"start": {"run": torch.tensor(starts)}}})
