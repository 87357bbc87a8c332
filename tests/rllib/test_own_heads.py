"""A user's head works wherever ours do, padding and final observations included."""

import math

import pytest
import torch
from gymnasium import spaces

from actiondist import CategoricalHead, CompositeHead, MultiCategoricalHead
from actiondist_rllib import configure, register
from tests import heads
from tests.envs import More, Pairs
from tests.rllib.helpers import SAC, logits_of, lone_module, module_logits, observations, quick

LSTM = {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 5}


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("APPO", "new"), ("IMPALA", "old")])
def test_with_weights_and_an_lstm(build, trains, algorithm, stack):
    built = build(configure(quick(algorithm, stack, model=LSTM, discrete=True), head=heads.Plain(12)))
    assert trains(built, iterations=200)
    assert (built.get_module() if stack == "new" else built.get_policy().model).decoder.head.sharpness != 1


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", SAC])
def test_with_no_base_class(build, trains, algorithm):
    assert trains(build(configure(quick(algorithm, mask="axes", start=(1, -6)), head=heads.Duck())))


def test_as_a_bare_custom_action_dist(build, trains):
    register("duck", heads.Duck())
    assert trains(build(quick("PPO", "old", model={"custom_action_dist": "duck", **LSTM}, mask=None, start=(1, 1))))


def test_with_no_entropy_and_no_mode(build, trains, stack):
    config = quick("PPO", stack, More, actions=spaces.Box(-1, 1)).training(entropy_coeff=0.01)
    built = build(configure(config.evaluation(evaluation_config={"explore": False}), head=heads.Squashed()))
    assert trains(built, goal=0.5)


def test_as_parts_of_a_composite(build, trains):
    space = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(3)])

    class Both(More):
        def step(self, action):
            return super().step([action[0], *action[1]])

    head = CompositeHead((heads.Plain(3), heads.Coins()))
    assert trains(build(configure(quick(env=Both, actions=space), head=head)), goal=4.5)


def test_an_override_on_a_built_in_head(build, stack):
    built = build(configure(quick("PPO", stack, mask=None, discrete=True), head=heads.NeverFirst(12)))
    assert (logits_of(built, observations(Pairs({"mask": None}))).isfinite() == (torch.arange(12) > 0)).all()


def test_dqn_refuses_an_override_that_it_would_drop():
    class Sharper(CategoricalHead):
        def logits(self, params, mask=None):
            return super().logits(2 * params, mask)

    with pytest.raises(ValueError, match="mean nothing for DQN"):
        lone_module(configure(quick("DQN", mask=None), head=Sharper(12)), Pairs({"mask": None, "discrete": True}))


def test_on_empty_is_honoured_on_a_live_step(build, stack):
    head = MultiCategoricalHead([3, 4], on_empty="uniform")
    built = build(configure(quick("PPO", stack, mask="axes"), head=head))
    obs = {"features": torch.zeros(1, 3), "action_mask": torch.tensor([[0, 1, 0, 0, 0, 0, 0]])}
    assert head.distribution(logits_of(built, obs)).entropy().item() == pytest.approx(math.log(4))
    if stack == "old":
        assert built.get_policy().compute_actions({key: value.numpy() for key, value in obs.items()})[0][0, 0] == 1


def test_feature_keys():
    env = Pairs()
    module = lone_module(configure(quick(), feature_keys=["features", "action_mask"]), env)
    assert next(module.encoder.parameters()).shape[1] == 15
    obs = observations(env)
    assert torch.equal(module_logits(module, obs).isfinite(), obs["action_mask"].bool().flatten(1))
