"""A head that forwards the public members to a built-in one cannot be told from it."""

import dataclasses

import torch

from actiondist import CategoricalHead, CompositeHead, LinearCategoricalHead
from tests.laws.cases import ROUND, act, error_of, every_other_seed, fallible_case, in_turn, observe, random_case, seeds
from tests.laws.checks import assert_close
from tests.laws.deployment import act_and_measure, make_decoder, observation
from tests.laws.nestings import build
from tests.laws.user_heads import FORWARDERS, PUBLIC_MEMBERS, Forwarder, ReleasedForwarder


def build_forwarded(case, seed, *, for_errors=False):
    """Every head at every depth is behind a forwarder."""
    forwarder = in_turn(FORWARDERS, seed)
    # Without `is_idle`, nothing says that the numbers in a container's mask for a user's part are flags.
    # And without `spec`, nothing says that such a part checks nothing, which decides who words an error.
    has_unchecked_part = not all(kind.checks_flags for kind in case.kinds)
    if forwarder is ReleasedForwarder and has_unchecked_part and (for_errors or case.flag_dtype != torch.bool):
        forwarder = Forwarder
    # Nor does anything say that a matching is idle under a mask of zeros, where all its agents could idle.
    # Nor that a head of features becomes uniform: no features make a row empty, so trying it cannot show that.
    if forwarder is ReleasedForwarder and any(kind.name in ("matching", "uniform_linear") for kind in case.kinds):
        forwarder = Forwarder
    return forwarder(build(case.model, forwarder))


def test_the_forwarder_has_every_public_member():
    own_members = {*vars(Forwarder), *vars(ReleasedForwarder), "param_size", "follows_paths"}
    assert own_members >= PUBLIC_MEMBERS


@seeds(ROUND)
def test_values(seed):
    case = random_case(seed)
    seen = observe(case, build_forwarded(case, seed))
    assert_close(seen["log_prob"], case.expected("log_prob"))
    assert_close(seen, observe(case, build(case.model)))


def test_a_head_of_features_becomes_uniform_also_without_its_spec():
    linear = LinearCategoricalHead(torch.nn.Linear(2, 3), on_empty="uniform")
    head = CompositeHead({"a": ReleasedForwarder(linear), "b": CategoricalHead(2)})
    policy = head(torch.randn(4), {"a": [0, 0, 0]})
    assert_close(policy.parts["a"].probs, torch.full((3,), 1 / 3), 1e-6)


@every_other_seed(0)
def test_errors(seed):
    case = fallible_case(seed)
    mask = case.mask_with_infeasible(3)
    expected = error_of(act, build(case.model), case.params, mask)
    assert error_of(act, build_forwarded(case, seed, for_errors=True), case.params, mask) == expected


@every_other_seed(1)
def test_force(seed):
    case = random_case(seed, can_force=True)
    head = build_forwarded(case, seed)
    params, mask = case.listed_inputs()
    is_forced = case.rows % 2 == 0
    forced_mask = head.force(mask, head(params, mask).sample(), is_forced)
    policy = head(params, forced_mask)
    assert_close(policy.log_prob(case.actions)[~is_forced], case.expected("log_prob")[~is_forced])
    assert_close(policy.log_prob(policy.sample())[is_forced], torch.zeros(is_forced.sum()))


@every_other_seed(0)
def test_a_container_describes_itself_alike(seed):
    model = random_case(seed).model
    found = dataclasses.asdict(build(model, Forwarder).spec)
    expected = dataclasses.asdict(build(model).spec)
    assert_close(found.pop("example"), expected.pop("example"))
    assert found == expected


def refusal_of_q_learning(decoder):
    try:
        _ = decoder.table
    except ValueError as error:
        return type(error)
    return None


@every_other_seed(1)
def test_a_decoders_actions_metrics_and_refusals(seed):
    case = fallible_case(seed)
    built_in = make_decoder(case)
    forwarded = make_decoder(case, build_forwarded(case, seed, for_errors=True))
    assert_close(act_and_measure(case, forwarded), act_and_measure(case, built_in))
    assert refusal_of_q_learning(forwarded) == refusal_of_q_learning(built_in)
    obs = observation(case.mask_with_infeasible(3))
    assert error_of(forwarded, case.params, obs) == error_of(built_in, case.params, obs)
