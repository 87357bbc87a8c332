"""Worked examples: a user's head is treated as a built-in one is, whatever it and its parts are called."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch.distributions import Categorical, Independent

from actiondist import (
    AutoregressiveHead,
    BudgetHead,
    CategoricalHead,
    CompositeHead,
    MultiCategoricalHead,
    PerEntityHead,
    SubsetHead,
)
from actiondist.testing import check_head
from actiondist_gym import Decoder
from tests.laws.checks import assert_close, assert_values, right_or_told
from tests.laws.user_heads import FORWARDERS, Minimal, OnTorch

FEATURES = Box(0, 1)
each_forwarder = pytest.mark.parametrize("forwarder", FORWARDERS)


def masked_decoder(head, action_space, flags):
    return Decoder(Dict(x=FEATURES, action_mask=MultiBinary(flags)), action_space, head=head)


def observation(mask):
    return {"x": torch.zeros(len(mask), 1), "action_mask": torch.tensor(mask)}


@each_forwarder
def test_a_forwarded_head_takes_a_flag_per_bit(forwarder):
    decoder = masked_decoder(forwarder(MultiCategoricalHead([2] * 3)), MultiBinary(3), flags=3)
    policy = decoder.policy(torch.zeros(2, 6), observation([[1, 0, 1], [1, 0, 1]]))
    assert_values(policy.log_prob(torch.tensor([[1, 0, 0], [0, 1, 0]])).exp(), [1 / 4, 0])


@each_forwarder
def test_a_forwarded_budget_takes_a_limit_per_entity(forwarder):
    head = PerEntityHead(forwarder(BudgetHead([3, 3], (0, 3))), 3)
    policy = head(torch.zeros(18), {"high": [1, 2, 3]})
    assert_values(policy.entropy(), math.log(3 * 6 * 8))


@each_forwarder
def test_a_forwarded_subset_has_no_table(forwarder):
    decoder = Decoder(FEATURES, MultiBinary(4), head=forwarder(SubsetHead(4, 2)))
    with pytest.raises(ValueError, match="too many to list"):
        _ = decoder.table


class CountedAxes(Independent):
    def log_count(self):
        legal = self.base_dist.logits.isfinite().sum(-1)
        return legal.log().sum(-1)


class TwoAxes(Minimal):
    def distribution(self, logits):
        return CountedAxes(Categorical(logits=logits.unflatten(-1, (2, -1))), 1)


def test_the_meter_uses_the_count_of_a_users_distribution():
    decoder = masked_decoder(TwoAxes(4), MultiDiscrete([2, 2]), flags=4)
    logits = decoder(torch.zeros(2, 4), observation([[1, 0, 0, 1], [1, 1, 1, 1]]))
    decoder.meter.add(decoder.distribution, logits)
    expected = {"forced_fraction": 0.5, "legal_actions": 2.5, "normalized_entropy": 1.0}
    assert decoder.meter.read().metrics() == pytest.approx(expected)


class OnlyInt8(Minimal):
    def logits(self, params, mask=None):
        if mask is not None and mask.dtype != torch.int8:
            raise TypeError("The mask must be int8.")
        return super().logits(params, mask)


@pytest.mark.parametrize(("first", "second"), [(OnlyInt8, CategoricalHead), (Minimal, OnlyInt8), (OnlyInt8, OnlyInt8)])
def test_dead_ends_are_pruned_for_a_part_that_takes_only_int8(first, second):
    head = AutoregressiveHead((first(2), second(3)), 4, given={1: 0})
    table = torch.tensor([[0, 0, 0], [0, 0, 1]], dtype=torch.int8)
    policy = head(torch.zeros(4), {1: table})
    assert_values(policy.log_prob((torch.tensor(1), torch.tensor(2))), 0)


class BansTheFirstValue(AutoregressiveHead):
    def logits(self, params, mask=None):
        return super().logits(params, {0: [0, 1]})


def test_the_sampler_and_the_learner_agree_on_a_subclass_that_overrides_logits():
    params = torch.zeros(8, 4)
    obs = torch.zeros(8, 1)
    with right_or_told("logits"):
        decoder = Decoder(FEATURES, MultiDiscrete([2, 3]), head=BansTheFirstValue((2, 3), 4))
        sampler = decoder.distribution(decoder(params, obs))
        action = sampler.sample()
        learner = decoder.distribution(decoder(params, obs, action=action))
        assert_close(learner.log_prob(action), sampler.log_prob(action))


def test_check_head_does_not_pass_a_subclass_whose_logits_are_another_policy():
    with right_or_told("logits"):
        head = BansTheFirstValue((2, 3), 4)
        calling_it_bans_too = head(torch.zeros(4)).log_prob(torch.tensor([0, 0])) == -math.inf
        if not calling_it_bans_too:
            with pytest.raises(AssertionError):
                check_head(head)


class AssertsALegalAction(Minimal):
    def logits(self, params, mask=None):
        assert mask is None or mask.any(-1).all()
        return super().logits(params, mask)


def test_a_final_observation_never_reaches_a_users_head():
    decoder = masked_decoder(AssertsALegalAction(3), Discrete(3), flags=3)
    errors = []
    q = decoder.q_values(torch.ones(2, 3), observation([[1, 0, 1], [0, 0, 0]]), on_error=errors.append)
    assert q.tolist() == [[1, -math.inf, 1], [1, 1, 1]]
    assert len(errors) == 1


ON_TORCH = {
    "composite": lambda params, flags: CompositeHead((OnTorch(3),))(params, (flags,)),
    "entities": lambda params, flags: PerEntityHead(OnTorch(3), 1)(params, flags.unsqueeze(-2)),
    "autoregressive": lambda params, flags: AutoregressiveHead(
        (OnTorch(3),), 3, scorers={0: lambda context, chosen: context}
    )(params, (flags,)),
    "decoder": lambda params, flags: masked_decoder(OnTorch(3), Discrete(3), 3).policy(
        params, observation(flags.tolist())
    ),
}


@pytest.mark.parametrize("place", ON_TORCH)
def test_the_entropy_of_torchs_own_categorical_has_a_finite_gradient(place):
    params = torch.tensor([[math.log(3), 5.0, 0.0]], requires_grad=True)
    policy = ON_TORCH[place](params, torch.tensor([[1, 0, 1]]))
    (2 * policy.entropy()).sum().backward()
    slope = 2 * (3 / 4) * (1 / 4) * math.log(3)
    assert_values(params.grad[0], [-slope, 0, slope])


@pytest.mark.parametrize("names", [("high", "low"), ("costs", "legal"), ("first", "second")])
def test_a_parts_name_does_not_wake_an_idle_entity(names):
    first, second = names
    parts = {first: CategoricalHead(2, on_empty="uniform"), second: CategoricalHead(3, on_empty="uniform")}
    mask = {first: [[1, 1], [0, 0]], second: [[1, 1, 1], [0, 0, 0]]}
    assert_values(PerEntityHead(parts, 2)(torch.zeros(10), mask).entropy(), math.log(6))


@pytest.mark.parametrize("module", ["actiondist_extras", "my_heads"])
@pytest.mark.parametrize(("mask", "cause"), [([0.7, -1.4, 0.7], "normalis"), ([0, 0, 0], "No legal action")])
def test_a_heads_module_does_not_switch_checks_off(module, mask, cause):
    head_class = type(OnTorch)("Extra", (OnTorch,), {"__module__": module})
    decoder = masked_decoder(head_class(3), Discrete(3), flags=3)
    for call in (decoder, decoder.policy):
        with pytest.raises(ValueError, match=cause):
            call(torch.zeros(1, 3), observation([mask]))
