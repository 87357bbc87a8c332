"""The table in docs/support.md. The environments raise on any illegal or unforced action."""

import gymnasium as gym
import pytest

from actiondist import Ordinal, UnimodalHead
from actiondist_rllib import Force, configure, register
from tests.envs import BY_INDICES, Listed, Mixed, Pairs, in_danger
from tests.marks import slow_except
from tests.rllib.helpers import FORCE, SAC, learns, needs_sac, quick

LSTM = {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 5}


@pytest.mark.parametrize("algorithm", ["PPO", "APPO", "IMPALA", "DQN", SAC])
def test_each_algorithm_learns(build, algorithm):
    """The other tests here train to the goal only in their slow variants."""
    assert learns(build(configure(quick(algorithm, danger=True), force=FORCE)))


def test_ppo_learns_on_the_old_stack(build):
    assert learns(build(configure(quick("PPO", "old", danger=True), force=FORCE)))


@pytest.mark.parametrize(
    ("env_config", "options"),
    [
        ({"mask": None}, {"transforms": [Ordinal()]}),
        ({"mask": "joint"}, {}),
        ({"mask": "axes"}, {}),
        ({"mask": None, "danger": True}, {"force": FORCE}),
        ({"mask": "joint"}, {"transforms": [Ordinal()]}),
        ({"mask": "axes"}, {"head": UnimodalHead([3, 4])}),
        ({"mask": "joint", "start": (1, -6)}, {}),
    ],
    ids=["ordinal", "pairs", "axes", "force", "ordinal pairs", "unimodal", "start"],
)
def test_ppo(build, trains, stack, env_config, options):
    assert trains(build(configure(quick("PPO", stack, **env_config), **options)))


@pytest.mark.parametrize(
    "name", ["ordinal", "joint_categorical", "masked_multi_categorical", "masked_categorical", "own"]
)
def test_a_bare_custom_action_dist(build, trains, name):
    register()
    register()
    register("own", UnimodalHead([3, 4]))
    config = quick("PPO", "old", model={"custom_action_dist": name}, mask=None, discrete=name == "masked_categorical")
    assert trains(build(config))


@pytest.mark.parametrize("algorithm", ["APPO", "IMPALA", "DQN", SAC])
@pytest.mark.parametrize("mask", slow_except(["axes", "joint"], "axes"))
def test_new_stack(build, trains, algorithm, mask):
    transforms = [Ordinal()] if mask == "axes" and algorithm != "DQN" else []
    assert trains(build(configure(quick(algorithm, mask=mask, danger=True), transforms=transforms, force=FORCE)))


@pytest.mark.parametrize("algorithm", ["APPO", "IMPALA"])
def test_old_stack_vtrace(build, trains, algorithm):
    config = quick(algorithm, "old", mask="axes", danger=True)
    assert trains(build(configure(config, transforms=[Ordinal()], force=FORCE)), iterations=200)


@pytest.mark.parametrize(
    "settings",
    [
        {"double_q": False, "dueling": False, "replay_buffer_config": {"type": "EpisodeReplayBuffer"}},
        {"n_step": 3, "dueling": False},
        {"num_atoms": 11, "v_min": 0.0, "v_max": 2.0, "dueling": False},
        {"num_atoms": 11, "v_min": 0.0, "v_max": 2.0, "double_q": False},
    ],
    ids=["plain", "n-step", "distributional", "distributional dueling"],
)
def test_dqn_variants(build, trains, settings):
    """The default, tested above, is double and dueling with prioritised replay."""
    assert trains(build(configure(quick("DQN", start=(1, -6)).training(**settings))))


def test_dqn_with_the_mask_in_a_box(build, trains):
    class Flat(gym.wrappers.FlattenObservation):
        def __init__(self, config):
            super().__init__(Pairs())

    assert trains(build(configure(quick("DQN", env=Flat, mask=None), mask_fn=lambda obs: obs[:, 3:])))


@needs_sac
def test_sac_with_one_critic_and_the_automatic_target(build, trains):
    config = quick("SAC", discrete=True, danger=True).training(twin_q=False, target_entropy="auto")
    assert trains(build(configure(config, force=Force(8, in_danger))), goal=5.0)


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("IMPALA", "new"), ("IMPALA", "old")])
def test_lstm(build, trains, algorithm, stack):
    """The condition holds on all-zero padding too, where action 0 must stay possible."""
    force = Force((2, 0), lambda obs: in_danger(obs) | (obs["features"].sum(-1) == 0))
    config = quick(algorithm, stack, model=LSTM, mask="axes", danger=True)
    assert trains(build(configure(config, force=force)), iterations=200)


def test_nested_actions(build, trains):
    assert trains(build(configure(quick(env=Mixed))), goal=22.0)


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("DQN", "new")])
def test_legal_indices(build, trains, algorithm, stack):
    assert trains(build(configure(quick(algorithm, stack, Listed, danger=True), force=FORCE, **BY_INDICES)))
