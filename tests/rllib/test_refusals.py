"""No setting may lose the mask silently: each is made safe, or refused with the cause and the fix."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from torch import nn

from actiondist import Bias, CompositeHead, JointHead, MultiCategoricalHead, Ordinal, Temperature, UnimodalHead
from actiondist_gym import head_for
from actiondist_rllib import Force, configure, register
from actiondist_rllib._compat import HAS_DISCRETE_SAC, REPLAYS_NESTED_OBSERVATIONS
from tests.envs import Mixed, Pairs, taxi
from tests.rllib.helpers import FORCE, needs_sac, quick

OLD = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
NEW = dict.fromkeys(OLD, True)


class Transposed(Pairs):
    def __init__(self, config):
        super().__init__(config)
        self.observation_space["action_mask"] = gym.spaces.MultiBinary([4, 3])


class Maskable(Pairs):
    def action_masks(self):
        return self.legal


class DropMask(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return input_observation_space["features"]

    def preprocess(self, observation, episode):
        return observation["features"]


@pytest.mark.parametrize(
    ("env_config", "options", "message"),
    [
        ({"env": Transposed}, {}, r"\(4, 3\) does not fit"),
        ({}, {"mask_key": "legal"}, "mask_key='legal' is not in the observation"),
        ({"mask": None}, {"mask_key": "action_mask"}, "MaskInObservation"),
        ({"key": "mask"}, {}, "'mask' looks like a mask"),
        ({"key": "action_masks"}, {}, "'action_masks' looks like a mask"),
        ({"key": "valid_action_mask"}, {}, "Pass mask_key='valid_action_mask'"),
        ({"env": Maskable, "mask": None}, {}, "MaskInObservation"),
        ({"model": {"free_log_std": True}}, {}, "free_log_std=False"),
        ({}, {"head": MultiCategoricalHead([3, 4])}, "JointHead"),
        ({}, {"head": JointHead([4, 3])}, "does not give actions of"),
        ({}, {"head": JointHead([3, 4]), "transforms": [Ordinal()]}, "own transforms"),
        ({}, {"head": {"typo": JointHead([3, 4])}}, "the policies are"),
        ({}, {"mask_fn": lambda obs: obs["action_mask"].flatten(1)}, "different shapes"),
        ({}, {"mask_fn": lambda obs: obs.mask}, "mask_fn raised AttributeError"),
        ({}, {"logits_fn": lambda scores, obs: scores[:, :2]}, "logits_fn must return"),
        ({}, {"force": Force((2, 0), lambda obs: obs["features"][0, 0] > 0)}, "one bool for each"),
        ({}, {"force": Force((3, 0), lambda obs: obs["features"][:, 0] >= 0)}, "out of range"),
    ],
)
def test_refused_before_the_first_step(build, stack, env_config, options, message):
    with pytest.raises(ValueError, match=message):
        build(configure(quick("PPO", stack, **env_config), **options))


def with_policy(settings):
    return old().multi_agent(policies={"default_policy": PolicySpec(config=settings)})


def old(algorithm="PPO", **env_config):
    return quick(algorithm, "old", **env_config)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: configure(old().framework("tf2")), "config.framework..torch"),
        (lambda: configure(CQLConfig()), "does not support CQLConfig"),
        (lambda: configure(configure(quick())), "already called"),
        (lambda: configure(quick().training(model={"custom_action_dist": "typo"})), "must be one of"),
        (lambda: configure(old().env_runners(exploration_config={"random_timesteps": 9})), "random_timesteps=0"),
        (lambda: configure(old()).env_runners(exploration_config={"random_timesteps": 9}), "random_timesteps=0"),
        (lambda: configure(old().env_runners(exploration_config={"type": "EpsilonGreedy"})), "without the mask"),
        (lambda: configure(old().env_runners(observation_filter="MeanStdFilter")), "would also rescale the mask"),
        (lambda: configure(old()).env_runners(observation_filter="MeanStdFilter"), "would also rescale the mask"),
        (lambda: configure(quick(mask=None)).api_stack(**OLD), "switched after configure"),
        (lambda: configure(quick()).api_stack(**OLD), "switched after configure"),
        (lambda: configure(old()).api_stack(**NEW), "Cannot use `custom_model` option with the new API stack"),
        (lambda: configure(old()).training(model={"use_lstm": True}), "after configure"),
        (lambda: configure(quick(mask=None)).rl_module(rl_module_spec=RLModuleSpec()), "after configure"),
        (lambda: configure(quick()).env_runners(env_to_module_connector=lambda *_: DropMask()), "after configure"),
        (lambda: configure(quick().env_runners(env_to_module_connector=lambda *_: DropMask())), "drops 'action_mask'"),
        (lambda: configure(old()).callbacks(RLlibCallback), "callbacks were replaced"),
        (lambda: configure(with_policy({"exploration_config": {"random_timesteps": 9}})), "random_timesteps=0"),
        (lambda: configure(with_policy({"model": {"custom_action_dist": "ordinal"}})), "head={policy: head}"),
        (lambda: configure(quick(model={"custom_action_dist": "typo"})), "must be one of"),
        (lambda: configure(quick()).rl_module(model_config={}), "after configure"),
        pytest.param(
            lambda: configure(quick("DQN", mask=None).environment(env_config={"mask": "joint"})),
            "cannot replay Dict",
            marks=pytest.mark.skipif(REPLAYS_NESTED_OBSERVATIONS, reason="it can"),
        ),
        (lambda: configure(old(env=Mixed)), "flattens Dict and Tuple"),
        (lambda: configure(old("APPO")), "FlattenActions"),
        (lambda: configure(old("IMPALA")), "FlattenActions"),
        (lambda: configure(old("IMPALA", mask="axes", start=(1, 1))), "count from 0"),
        *[
            (lambda name=name: configure(quick(name, mask=None).api_stack(**OLD)), "Use the new stack")
            for name in ("DQN", "SAC", "BC", "MARWIL")
        ],
        (lambda: configure(quick("DQN"), transforms=[Ordinal()]), "mean nothing for DQN"),
        (lambda: configure(quick("DQN"), transforms=[Temperature(2.0)]), "mean nothing for DQN"),
        (lambda: configure(quick("DQN", mask="axes"), head=UnimodalHead([3, 4])), "mean nothing for DQN"),
        (lambda: configure(quick("DQN", env=Mixed)), "Q-value for each action"),
        (lambda: configure(quick("DQN").training(num_atoms=5), logits_fn=lambda q, obs: q), "num_atoms=1"),
        pytest.param(
            lambda: configure(quick("SAC"), transforms=[Bias(nn.Parameter(torch.zeros(12)))]),
            "never train",
            marks=needs_sac,
        ),
        pytest.param(
            lambda: configure(quick("SAC")),
            "no SAC for discrete",
            marks=pytest.mark.skipif(HAS_DISCRETE_SAC, reason="it has"),
        ),
    ],
)
def test_refused_settings(build, make, message):
    with pytest.raises(ValueError, match=message):
        build(make())


@pytest.mark.parametrize(
    ("algorithm", "name", "mask", "message"),
    [
        ("APPO", "ordinal", None, "wrong importance ratios"),
        ("IMPALA", "joint_categorical", None, "wrong importance ratios"),
        ("PPO", "masked_multi_categorical", "axes", "would ignore the observation's action_mask"),
        ("PPO", "masked_categorical", None, "is one choice"),
        ("PPO", "learned", None, "never train"),
    ],
)
def test_a_bare_name_is_refused_where_it_would_go_wrong(build, algorithm, name, mask, message):
    register()
    register("learned", JointHead([3, 4], transforms=[Bias(nn.Parameter(torch.zeros(12)))]))
    with pytest.raises(ValueError, match=message):
        build(old(algorithm, mask=mask, model={"custom_action_dist": name}))


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("DQN", "new")])
def test_an_empty_mask_on_a_live_step(build, algorithm, stack):
    built = build(configure(quick(algorithm, stack, empty_at=3)))
    with pytest.raises(ValueError, match="no legal action on a live step"):
        built.train()


def test_a_mask_left_in_the_info(build, stack):
    class Taxi(gym.Wrapper):
        def __init__(self, config):
            super().__init__(taxi())

    with pytest.raises(ValueError, match="MaskInObservation"):
        build(configure(quick("PPO", stack, Taxi))).train()


def test_another_key_may_hold_the_mask(build, trains, stack):
    assert trains(build(configure(quick("PPO", stack, key="legal"), mask_key="legal")))


def test_normalisation_reaches_the_features_but_not_the_mask_or_the_callables(build, trains):
    config = quick(danger=True).env_runners(env_to_module_connector=lambda *_: [FlattenObservations(), MeanStdFilter()])
    algorithm = build(configure(config, force=FORCE))
    assert trains(algorithm)
    seen = []
    algorithm.get_module().encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]["obs"]))
    algorithm.env_runner.sample(num_timesteps=2000)
    features = torch.cat(seen).numpy()
    np.testing.assert_allclose(features.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(features.std(0), 1, atol=0.15)


def test_forcing_what_an_optional_part_forbids(build):
    parts = {
        key: head_for(space, mask_space=Mixed().observation_space["action_mask"].get(key))
        for key, space in Mixed().action_space.items()
    }
    force = Force({"type": 1}, lambda obs: obs["clock"] < 8)
    with pytest.raises(ValueError, match="part 'type': The forced action is illegal"):
        build(configure(quick(env=Mixed), head=CompositeHead(parts, optional=["type"]), force=force)).train()
