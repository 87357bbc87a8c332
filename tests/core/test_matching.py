"""`MatchingHead` against the manual's formula, worked out one number at a time with 60 digits."""

import collections
import itertools
import math

import mpmath
import pytest
import torch
from scipy import optimize, stats
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence

from actiondist import (
    AutoregressiveHead,
    CategoricalHead,
    CompositeHead,
    InvalidInput,
    LegalIndices,
    MatchingHead,
    NoLegalAction,
)
from actiondist.testing import check_head
from tests.chance import LEVEL
from tests.laws.checks import Allocations, cost_of_a_step
from tests.laws.user_heads import PlainForwarder

# agents, tasks, idle, mask
CASES = {
    "square": (3, 3, True, None),
    "scarce tasks": (4, 2, True, [[1, 1], [1, 0], [1, 1], [0, 1]]),
    "padded": (3, 4, True, [[1, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]]),
    "one task": (3, 1, True, None),
    "one agent": (1, 3, True, [[1, 0, 1]]),
    "permutation": (3, 3, False, None),
    "no idling": (2, 4, False, [1, 0, 1, 1]),
    "no choice": (1, 1, False, None),
}
every_case = pytest.mark.parametrize("name", CASES)


@mpmath.workdps(60)
def exact_log_probs(scores, name, rounds=10):
    """For each legal action."""
    agents, tasks, idle, mask = CASES[name]
    legal = torch.tensor(mask or 1).expand(agents, tasks).tolist()
    scores = scores.view(agents, tasks).tolist()
    pairs = list(itertools.product(range(agents), range(tasks)))
    w = {(i, j): legal[i][j] * mpmath.exp(scores[i][j]) for i, j in pairs}
    idling = [1 if idle else max(w[i, j] for j in range(tasks)) * mpmath.exp(-344) for i in range(agents)]
    want = dict.fromkeys(pairs, 0)
    free = dict.fromkeys(pairs, 1)
    for _ in range(rounds):
        want = {
            (i, j): w[i, j] / (idling[i] + sum(w[i, k] * free[i, k] for k in range(tasks) if k != j)) for i, j in pairs
        }
        free = {(i, j): 1 / (1 + sum(want[k, j] for k in range(agents) if k != i)) for i, j in pairs}

    found = {(): 0}
    for i in range(agents):
        lowered = {
            j: w[i, j] / (1 + sum(want[k, j] for k in range(i + 1, agents))) for j in range(tasks) if legal[i][j]
        }
        longer = {}
        for earlier, log_prob in found.items():
            options = {j: weight for j, weight in lowered.items() if j not in earlier} | ({tasks: 1} if idle else {})
            total = mpmath.fsum(options.values())
            longer |= {(*earlier, j): log_prob + mpmath.log(weight / total) for j, weight in options.items()}
        found = longer
    return {action: float(log_prob) for action, log_prob in found.items()}


def case(name, scale=1.0, rounds=10):
    agents, tasks, idle, mask = CASES[name]
    head = MatchingHead(agents, tasks, idle=idle, rounds=rounds)
    return head, (scale * torch.randn(head.param_size)).double(), mask


def all_actions(head):
    return torch.tensor(list(itertools.product(range(head.tasks + head.idle), repeat=head.agents)))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("scale", "rounds"), [(1, 0), (1, 1), (1, 10), (15, 10), (200, 10)])
def test_log_prob_is_the_formula_and_adds_up_to_one(name, scale, rounds, dtype):
    head, scores, mask = case(name, scale, rounds)
    actions = all_actions(head)
    exact = exact_log_probs(scores, name, rounds)
    expected = [exact.get(tuple(action), -math.inf) for action in actions.tolist()]
    log_prob = head(scores.to(dtype), mask).log_prob(actions)
    tolerance = 100 * scale * torch.finfo(dtype).eps + 1e-12
    assert log_prob.tolist() == pytest.approx(expected, abs=tolerance)
    assert log_prob.exp().sum().item() == pytest.approx(1, abs=1e-6)


@every_case
def test_samples_follow_the_formula(name):
    head, scores, mask = case(name)
    exact = exact_log_probs(scores, name)
    counts = collections.Counter(map(tuple, head(scores.float(), mask).sample((100_000,)).tolist()))
    assert counts.keys() <= exact.keys()
    if len(exact) > 1:
        expected = [100_000 * math.exp(log_prob) for log_prob in exact.values()]
        assert stats.chisquare([counts[action] for action in exact], expected).pvalue > LEVEL


@every_case
@pytest.mark.parametrize("scale", [1, 100])
def test_path_estimates_average_to_the_entropy_and_kl_with_their_gradients(name, scale):
    head, scores, mask = case(name, scale)
    both = torch.stack([scores, scores + torch.randn_like(scores)]).requires_grad_()
    actions = torch.tensor(list(exact_log_probs(scores, name)))
    p, q = head(both[0], mask), head(both[1], mask)
    log_p, log_q = p.log_prob(actions), q.log_prob(actions)
    paths = p.along(actions), q.along(actions)
    for estimates, values in [(paths[0].entropy(), -log_p), (kl_divergence(*paths), log_p - log_q)]:
        mean = (log_p.exp().detach() * estimates).sum()
        exact = (log_p.exp() * values).sum()
        torch.testing.assert_close(mean, exact)
        torch.testing.assert_close(*[torch.autograd.grad(each, both, retain_graph=True) for each in (mean, exact)])


@every_case
@pytest.mark.parametrize("scale", [1, 200])
def test_the_gradient_goes_through_the_rounds(name, scale):
    head, scores, mask = case(name, scale)
    actions = torch.tensor(list(exact_log_probs(scores, name)))

    def log_prob(scores):
        return head(scores, mask).log_prob(actions)

    assert gradcheck(log_prob, scores.requires_grad_())
    assert gradgradcheck(log_prob, scores / max(1, scale / 100), fast_mode=True)


@pytest.mark.parametrize("scale", [1, 15, 200])
def test_float32_has_the_gradient_of_float64(scale):
    head = MatchingHead(12, 9)
    scores = scale * torch.randn(8, 108)
    action = head(scores).sample()
    gradients = [
        torch.func.grad(lambda at: head(at).log_prob(action).sum())(each) for each in (scores, scores.double())
    ]
    torch.testing.assert_close(*gradients, check_dtype=False, atol=1e-4 * scale, rtol=1e-4)


@pytest.mark.parametrize("idle", [True, False])
@pytest.mark.parametrize("scale", [1e3, 1e9, 1e30])
def test_any_finite_scores_give_a_policy(scale, idle):
    head = MatchingHead(3, 3, idle=idle)
    scores = (scale * torch.randn(50, 9)).requires_grad_()
    policy = head(scores)
    torch.testing.assert_close(policy.log_prob(all_actions(head).unsqueeze(1)).exp().sum(0), torch.ones(50))
    (policy.log_prob(policy.sample()) + policy.entropy()).sum().backward()
    assert scores.grad.isfinite().all()


@pytest.mark.parametrize(("agents", "tasks"), [(3, 1), (10, 3), (50, 20)])
def test_equal_agents_have_almost_equal_chances(agents, tasks):
    def spread(rounds):
        samples = MatchingHead(agents, tasks, rounds=rounds)(torch.zeros(agents * tasks)).sample((2000,))
        # Each agent's chance given those before it, which has less variance than its frequency.
        logits = MatchingHead(agents, tasks, rounds=rounds).logits(torch.zeros(agents * tasks)).view(agents, -1)
        is_busy = (samples < tasks).float()
        weight_left = (tasks - (is_busy.cumsum(-1) - is_busy)) * logits[:, 0].exp()
        chances = (weight_left / (1 + weight_left)).mean(0)
        return chances.max() - chances.min()

    assert spread(rounds=10) < 0.05
    assert spread(rounds=0) > 0.3


@pytest.mark.parametrize(("agents", "tasks"), [(5, 3), (10, 4), (50, 20), (20, 20)])
@pytest.mark.parametrize("spread", [0.0, 0.1, 1.0])
def test_the_mode_leaves_no_good_task_to_idle_agents(agents, tasks, spread):
    """Each of many similar tasks is less probable than idling, but together they are more."""
    scores = 3 + spread * torch.randn(8, agents, tasks, generator=torch.Generator().manual_seed(0))
    mode = MatchingHead(agents, tasks)(scores.flatten(1)).mode
    total = torch.nn.functional.pad(scores, (0, 1)).gather(-1, mode.unsqueeze(-1)).sum()
    best = sum(row[optimize.linear_sum_assignment(row, maximize=True)].sum() for row in scores)
    assert ((mode < tasks).sum(-1) == tasks).all()
    assert total > 0.93 * best


def test_the_mode_takes_no_task_that_all_agents_score_below_idling():
    assert (MatchingHead(5, 20)(torch.full((100,), -0.1)).mode == 20).all()


def test_large_scores_give_the_best_matching():
    scores = 100 * torch.rand(20, 5, 7)
    best = [optimize.linear_sum_assignment(row, maximize=True)[1].tolist() for row in scores]
    modes = MatchingHead(5, 7, rounds=100)(scores.flatten(1)).mode.tolist()
    assert sum(mode == each for mode, each in zip(modes, best, strict=True)) >= 18


def test_padding_changes_nothing():
    scores = torch.randn(5, 4)
    mask = torch.zeros(5, 4)
    agents, tasks = torch.tensor([0, 2, 3]), torch.tensor([1, 3])
    mask[agents.unsqueeze(-1), tasks] = 1
    small = MatchingHead(3, 2)
    actions = all_actions(small)
    padded_actions = torch.full((len(actions), 5), 4)
    padded_actions[:, agents] = torch.tensor([1, 3, 4])[actions]
    padded = MatchingHead(5, 4)(scores.masked_fill(mask == 0, math.nan).flatten(), mask)
    torch.testing.assert_close(
        padded.log_prob(padded_actions), small(scores[agents][:, tasks].flatten()).log_prob(actions)
    )


def test_a_large_batch_is_its_rows():
    head = MatchingHead(30, 40)
    scores = torch.randn(2, 200, 1200)
    scores[1, 7] *= 100
    logits = head.logits(scores)
    for row in [(0, 0), (1, 7), (1, 8), (1, 199)]:
        torch.testing.assert_close(logits[row], head.logits(scores[row]), atol=1e-4, rtol=1e-5)


def test_every_form_of_mask_means_the_same():
    head, scores = MatchingHead(2, 3), torch.randn(2, 6)
    mask = torch.tensor([[[1, 0, 1], [0, 1, 1]], [[0, 0, 0], [1, 1, 0]]])
    expected = head.logits(scores, mask)
    indices = LegalIndices(torch.tensor([[0, 2, 4, 5], [3, 4, -1, -1]]))
    for same in (mask.flatten(1), mask.float().numpy(), {"legal": mask}, indices):
        assert torch.equal(head.logits(scores, same), expected)
    assert torch.equal(head.logits(scores.masked_fill(mask.flatten(1) == 0, -math.inf)), expected)


@pytest.mark.parametrize("idle", [True, False])
def test_a_forced_agent_leaves_the_others_a_smaller_matching(idle):
    scores = torch.randn(3, 4)
    small = MatchingHead(2, 3, idle=idle)
    actions = all_actions(small)
    whole = torch.stack([actions[:, 0] + 1, torch.zeros_like(actions[:, 0]), actions[:, 1] + 1], -1)
    policy = MatchingHead(3, 4, idle=idle)(scores.flatten(), {"forced": [-1, 0, -1]})
    torch.testing.assert_close(policy.log_prob(whole), small(scores[::2, 1:].flatten()).log_prob(actions))


@pytest.mark.parametrize(
    ("mask", "action", "error"),
    [
        (None, [1, 1], NoLegalAction),
        ([[1, 0], [1, 1]], [1, 0], NoLegalAction),
        ({"forced": [0, -1]}, [1, 0], NoLegalAction),
        (None, [0, 3], InvalidInput),
        (None, [-1, 0], InvalidInput),
        (None, [0.5, 1], InvalidInput),
    ],
)
def test_an_illegal_action_cannot_be_forced(mask, action, error):
    with pytest.raises(error, match="row 1"):
        MatchingHead(2, 2).force(mask, action, [False, True])


@pytest.mark.parametrize("mask", [torch.ones(5, 2, 3), torch.ones(5, 6), torch.ones(2, 3)])
def test_pair_masks_need_idling(mask):
    with pytest.raises(ValueError, match="ConstrainedHead with AllDifferent"):
        MatchingHead(2, 3, idle=False)(torch.zeros(5, 6), mask)


def test_a_pair_mask_does_not_become_a_batch():
    head = MatchingHead(2, 3, idle=False)
    with pytest.raises(ValueError, match="a flag for each pair"):
        head(torch.zeros(1, 6), torch.ones(2, 3))
    actions = torch.tensor([[0, 1], [2, 1]])
    assert torch.equal(head(torch.zeros(2, 6), head.force(torch.ones(2, 3), actions, True)).sample(), actions)


def test_without_idling_a_score_may_ban_a_task_and_not_a_pair():
    head = MatchingHead(2, 3, idle=False)
    assert head(torch.tensor([-math.inf, 1, 0, -math.inf, 0, 1])).mode.tolist() == [1, 2]
    with pytest.raises(InvalidInput, match=r"row 1.*ConstrainedHead"):
        head(torch.tensor([[0.0] * 6, [0, 0, 0, 0, -math.inf, -math.inf]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MatchingHead(0, 2), "positive integers"),
        (lambda: MatchingHead(2, 2, rounds=-1), "rounds"),
        (lambda: MatchingHead(3, 2, idle=False), "at least that many tasks"),
        (lambda: MatchingHead(2, 3)(torch.zeros(6), torch.ones(2, 4)), "none for idling"),
        (lambda: MatchingHead(2, 3)(torch.zeros(6), {"high": 1}), "'legal' and 'forced'"),
        (lambda: MatchingHead(2, 3)(torch.zeros(6), {"forced": [0, 0]}), "a task twice"),
        (lambda: MatchingHead(2, 3)(torch.zeros(6), {"forced": [0.3, -1]}), "whole number"),
        (lambda: MatchingHead(2, 3, idle=False)(torch.zeros(2, 6), [[1, 1, 0], [0, 1, 0]]), "row 1: there are fewer"),
        (lambda: MatchingHead(2, 1)(torch.tensor([0, math.inf])), r"\+inf in row 0, axis 1"),
        (lambda: MatchingHead(2, 1)(torch.zeros(2)).log_prob([0, 2]), "out of range"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_kl_is_infinite_where_the_other_policy_forbids_a_pair():
    head = MatchingHead(2, 2)
    wide, narrow = head(torch.zeros(100, 4)), head(torch.zeros(100, 4), [[1, 1], [1, 0]])
    assert kl_divergence(wide, narrow).isposinf().all()
    assert kl_divergence(narrow, wide).isfinite().all()


def test_the_count_is_exact_without_idling():
    assert MatchingHead(3, 6, idle=False)(torch.randn(18), [1, 1, 1, 0, 1, 1]).log_count().exp().round() == 60


def test_the_count_has_the_right_mean_under_uniform_turns():
    head = MatchingHead(3, 3, rounds=0)
    policy = head(torch.zeros(9))
    actions = all_actions(head)
    actions = actions[policy.log_prob(actions).isfinite()]
    mean = (policy.log_prob(actions) + policy.along(actions).log_count()).exp().sum()
    assert mean.item() == pytest.approx(34)


def test_a_part_is_counted_along_the_whole_path():
    head = AutoregressiveHead({"kind": CategoricalHead(2), "jobs": MatchingHead(2, 2)}, 4)
    action = {"kind": torch.zeros(40, dtype=torch.long), "jobs": torch.tensor([[0, 1], [2, 1]] * 20)}
    counts = head(torch.randn(40, 4)).along(action).log_count().exp()
    assert counts.tolist() == pytest.approx([2 * 3 * 2, 2 * 3 * 3] * 20)


def test_check_head_knows_that_the_mode_is_greedy():
    mask = [[1, 1, 1], [1, 0, 1], [1, 1, 1]]

    def is_legal(action):
        pairs = [(agent, task) for agent, task in enumerate(action.tolist()) if task < 3]
        return all(mask[agent][task] for agent, task in pairs) and len({task for _, task in pairs}) == len(pairs)

    check_head(MatchingHead(3, 3), mask, is_legal=is_legal)
    composite = CompositeHead([CategoricalHead(2), PlainForwarder(MatchingHead(3, 3))])
    assert composite.has_greedy_mode
    assert not CompositeHead([CategoricalHead(2)]).has_greedy_mode


def test_log_prob_takes_no_more_operations_for_more_agents():
    def operations(agents):
        head = MatchingHead(agents, 5)
        with Allocations() as counted:
            head(torch.zeros(head.param_size)).log_prob(torch.full((agents,), 5))
        return counted.operations

    assert operations(300) <= 2 * operations(3)


def test_memory_is_linear_in_the_pairs():
    small = cost_of_a_step(MatchingHead(10, 20), rows=2).bytes
    assert cost_of_a_step(MatchingHead(100, 200), rows=2).bytes < 110 * small
