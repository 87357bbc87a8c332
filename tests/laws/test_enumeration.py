"""Every nesting of heads is the distribution that the manual describes."""

import math

import pytest
import torch
from torch.distributions import kl_divergence

import actiondist
from tests.laws import oracle
from tests.laws.cases import (
    ROUND,
    ROWS,
    act,
    check_entropy,
    check_log_prob,
    check_mean,
    check_modes,
    fallible_case,
    random_case,
    seeds,
    slopes,
)
from tests.laws.checks import assert_close
from tests.laws.leaves import KINDS
from tests.laws.nestings import build, by_place
from tests.laws.oracle import pick


@seeds(2 * ROUND)
def test_log_prob_and_its_gradient(seed):
    case = random_case(seed)
    head = build(case.model)
    params, mask = case.listed_inputs()
    log_prob = head(params.requires_grad_(), mask).log_prob(case.actions)
    assert_close(log_prob, case.expected("log_prob"))

    def exact_at(distance):
        rows = case.enumerate(case.params + distance * case.direction)
        return torch.tensor([outcome.log_prob for row in rows for outcome in row], dtype=torch.float64)

    expected = (exact_at(1e-5) - exact_at(-1e-5)) / 2e-5
    assert_close(slopes(log_prob, params, case.direction[case.rows]), expected, 1e-6)


@seeds(ROUND)
def test_the_actions_of_other_rows_are_impossible_where_illegal(seed):
    case = random_case(seed)
    actions = pick(case.actions, torch.randint(len(case.rows), (4 * ROWS,)))
    rows = torch.arange(4 * ROWS) % ROWS
    log_prob = build(case.model)(case.params[rows], pick(case.mask, rows)).log_prob(actions)
    expected = [case.identify(row, pick(actions, i))[1] for i, row in enumerate(rows)]
    assert log_prob.tolist() == pytest.approx(expected)


@seeds(ROUND)
def test_entropy_and_its_gradient(seed):
    check_entropy(random_case(seed))


@seeds(ROUND)
def test_kl_and_its_gradient(seed):
    case = random_case(seed)
    check_mean(case, build(case.model), kl_divergence, oracle.kl)


@seeds(2 * ROUND)
def test_mode(seed):
    case = random_case(seed)
    check_modes(case, build(case.model)(case.params, case.mask).mode)


@seeds(ROUND)
def test_count(seed):
    case = random_case(seed)
    path = build(case.model)(*case.listed_inputs()).along(case.actions)
    assert torch.equal(path.log_count() < 1e-5, case.expected("log_count") == 0)
    if case.counts_exactly:
        assert_close(path.log_count(), case.expected("log_count"), 1e-5)


@seeds(ROUND)
def test_which_parts_apply(seed):
    case = random_case(seed)
    flags = build(case.model)(*case.listed_inputs()).applies(case.actions)
    for place, applies in by_place(case.model, flags).items():
        expected = torch.tensor([place in outcome.values for outcome in case.listed])
        assert (applies.reshape(len(expected), -1) == expected.unsqueeze(-1)).all()


@seeds(ROUND)
def test_samples_follow_log_prob(seed):
    case = random_case(seed)
    head = build(case.model)
    check_log_prob(case, head)
    policy = head(case.params, case.mask)
    surprise = -policy.log_prob(policy.sample((400,)))
    assert surprise.isfinite().all()
    for row in range(ROWS):
        tolerance = 0.05 + 6 * surprise[:, row].std().item() / math.sqrt(400)
        assert surprise[:, row].mean().item() == pytest.approx(oracle.entropy(case.outcomes[row]), abs=tolerance)


@seeds(ROUND)
def test_a_row_with_a_legal_action_is_not_empty(seed):
    case = random_case(seed)
    # A part that falls back to uniform has nothing legal either, so such rows may count as empty.
    is_sound = torch.tensor([not any(outcome.fallbacks for outcome in row) for row in case.outcomes])
    assert not build(case.model).is_empty(case.params, case.mask)[is_sound].any()


@seeds(ROUND)
def test_a_row_with_no_legal_action_is_found_and_named(seed):
    case = fallible_case(seed)
    head = build(case.model)
    mask = case.mask_with_infeasible(3)
    assert head.is_empty(case.params, mask)[3]
    with pytest.raises(ValueError, match="row 3") as caught:
        act(head, case.params, mask)
    assert isinstance(caught.value, actiondist.NoLegalAction)
    assert caught.value.row == (3,)
    assert caught.value.rows.tolist() == [False, False, False, True, False]


def test_every_public_head_is_in_the_nestings():
    members = [getattr(actiondist, name) for name in actiondist.__all__]
    heads = {member.__name__ for member in members if isinstance(member, type) and issubclass(member, actiondist.Head)}
    leaves = {type(kind.make()).__name__ for kind in KINDS}
    assert heads - leaves == {"Head", "AutoregressiveHead", "CompositeHead", "PerEntityHead"}
