"""The orders of connectors that the manual and the errors recommend, and what `load_policy` does behind each."""

import shutil
import threading

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.multi_agent_env import make_multi_agent

from actiondist_gym import MaskInObservation
from actiondist_rllib import configure, load_policy
from tests.market import ITEMS, Market, affordable_items, read_log, whole_episodes
from tests.rllib.helpers import IS_RAY_2_48, quick, updates
from tests.rllib.test_exactness import first_batch

MASKED = {"dtype": "float32", "actions": "item", "mask": "observation"}


def behind(make_connectors, algorithm="PPO", **settings):
    config = quick(algorithm, env=Market, **MASKED | settings)
    return config.env_runners(env_to_module_connector=lambda *_: make_connectors())


class Adds(SingleAgentObservationPreprocessor):
    """Adds a number, which a function reads from the episode, to the features."""

    def __init__(self, read):
        super().__init__()
        self.read = read

    def preprocess(self, observation, episode):
        return observation | {"features": np.float32(observation["features"] + self.read(episode))}


class Inherits(Adds):
    pass


class AddsMask(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return gym.spaces.Dict({"features": input_observation_space, "action_mask": gym.spaces.MultiBinary(ITEMS)})

    def preprocess(self, observation, episode):
        return {"features": observation, "action_mask": affordable_items(observation).astype(np.int8)}


@pytest.mark.parametrize("mask_key", ["action_mask", None])
@pytest.mark.parametrize("rewards", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_previous_actions_and_then_a_filter(build, rewards, mask_key):
    config = behind(
        lambda: [PrevActionsPrevRewards(n_prev_rewards=rewards), MeanStdFilter()],
        mask="observation" if mask_key else None,
    )
    assert updates(build(configure(config, mask_key=mask_key)))


def test_a_mask_from_a_connector_goes_before_the_filter(build):
    with pytest.raises(ValueError, match=r"adds 'action_mask' after MeanStdFilter\. Put it before the filter"):
        build(configure(behind(lambda: [MeanStdFilter(), AddsMask()], mask=None)))
    assert updates(build(configure(behind(lambda: [AddsMask(), MeanStdFilter()], mask=None))))


def test_a_connector_that_keeps_the_mask_goes_before_the_flattener(build):
    with pytest.warns(UserWarning, match="put it before FlattenObservations"):
        build(configure(behind(lambda: [FlattenObservations(), Adds(len)])))
    assert updates(build(configure(behind(lambda: [Adds(len), FlattenObservations()]))))


def test_many_frames_need_a_longer_lookback(build):
    def config():
        stacked = behind(lambda: FrameStackingEnvToModule(num_frames=12))
        return stacked.training(learner_connector=lambda *_: FrameStackingLearner(num_frames=12))

    with pytest.warns(UserWarning, match=r"episode_lookback_horizon=11"):
        build(configure(config()))
    batch, logp, _ = first_batch(build, configure(config().env_runners(episode_lookback_horizon=11)))
    torch.testing.assert_close(logp, batch["action_logp"])


def test_dqn_stacks_its_frames_in_the_environment(build):
    class Stacked(MaskInObservation):
        def __init__(self, config):
            super().__init__(gym.wrappers.FrameStackObservation(Market(MASKED | {"mask": "method"}), 3))

    with pytest.raises(ValueError, match="FrameStackObservation underneath MaskInObservation"):
        build(configure(behind(lambda: FrameStackingEnvToModule(num_frames=3), "DQN")))
    assert updates(build(configure(quick("DQN", env=Stacked))))


READERS = {
    "length": len,
    "time": lambda episode: episode.t,
    "first observation": lambda episode: episode.get_observations(0)["features"][-1] if len(episode) else 0,
    "actions": lambda episode: sum(episode.get_actions()),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_served_connector_sees_the_whole_episode(build, reader, tmp_path):
    config = behind(lambda: Inherits(READERS[reader]), log=str(tmp_path)).env_runners(num_envs_per_env_runner=1)
    algorithm = build(configure(config))
    algorithm.save(str(tmp_path / "run"))
    (played,) = algorithm.env_runner.sample(num_episodes=1, explore=False)
    (steps,) = whole_episodes(read_log(tmp_path))

    policy = load_policy(tmp_path / "run")
    for step, logits in zip(steps, played.get_extra_model_outputs("action_dist_inputs"), strict=True):
        torch.testing.assert_close(policy.distribution(step.obs).logits, torch.tensor(logits).log_softmax(-1))
        assert policy.act(step.obs) == step.action


UNKNOWN = {
    "infos": lambda episode: episode.get_infos(-1).get("bonus", 0),
    "rewards": lambda episode: sum(episode.rewards),
}


@pytest.mark.parametrize("what", UNKNOWN)
def test_a_connector_that_reads_what_act_is_not_given_is_refused(build, what, tmp_path):
    build(configure(behind(lambda: Adds(UNKNOWN[what])))).save(str(tmp_path))
    with pytest.raises(ValueError, match=rf"a connector that reads {what}.*Algorithm\.from_checkpoint"):
        load_policy(tmp_path)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    (episodes,) = restored.env_runner_group.foreach_env_runner(lambda runner: runner.sample(num_episodes=1))
    restored.stop()
    assert episodes[0].is_done


def test_a_connector_that_holds_the_environment_is_refused(build, tmp_path):
    def make_connector(env, *_):
        connector = Adds(None)
        connector.read = lambda episode: env.num_envs
        return connector

    config = quick(env=Market, **MASKED).env_runners(env_to_module_connector=make_connector)
    build(configure(config)).save(str(tmp_path))
    with pytest.raises(ValueError, match="a connector that reads the environment"):
        load_policy(tmp_path)


class Locked(ConnectorV2):
    def __init__(self, size=1):
        super().__init__()
        self.lock = threading.Lock()

    def __call__(self, *, batch, **kwargs):
        return batch


def test_a_connector_that_cannot_be_pickled_is_saved_by_its_arguments(build, tmp_path):
    build(configure(behind(lambda: Locked(size=2)))).save(str(tmp_path))
    policy = load_policy(tmp_path)
    obs, _ = Market(MASKED).reset()
    assert obs["action_mask"][policy.act(obs)]
    assert policy.scores(obs).isfinite().all()


def test_a_filter_that_has_counted_nothing_is_refused(build, tmp_path):
    algorithm = build(configure(behind(MeanStdFilter)))
    algorithm.save(str(tmp_path / "empty"))
    with pytest.raises(ValueError, match=r"has counted no observation.*call train\(\)"):
        load_policy(tmp_path / "empty")

    restored = Algorithm.from_checkpoint(str(tmp_path / "empty"))
    restored.train()
    restored.save(str(tmp_path / "counted"))
    restored.stop()
    obs, _ = Market(MASKED).reset()
    assert obs["action_mask"][load_policy(tmp_path / "counted").act(obs)]


@pytest.mark.parametrize("stacks", [("old", "new"), ("new", "old")])
def test_a_run_that_was_saved_over_another_is_the_one_served(build, stacks, tmp_path):
    for name, bias in zip(stacks, (-100, 100), strict=True):
        config = quick("PPO", name, Market, **MASKED)
        build(configure(config, logits_fn=lambda scores, obs, bias=bias: scores + bias * torch.arange(ITEMS))).save(
            str(tmp_path)
        )
    obs = Market(MASKED).reset()[0] | {"action_mask": np.ones(ITEMS, np.int8)}
    assert load_policy(tmp_path).act(obs) == ITEMS - 1


@pytest.mark.parametrize("key", ["action", "linear", "tanh", "val_0", "state_out"])
@pytest.mark.slow
def test_any_key_of_the_observation_exports(build, key, tmp_path):
    class Renamed(gym.wrappers.TransformObservation):
        def __init__(self, config):
            env = Market(MASKED)
            space = gym.spaces.Dict({key: env.observation_space["features"], "action_mask": env.mask_space})
            super().__init__(env, lambda obs: {key: obs["features"], "action_mask": obs["action_mask"]}, space)

    build(configure(quick(env=Renamed))).save(str(tmp_path))
    policy = load_policy(tmp_path)
    policy.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [each.name for each in session.get_outputs()] == ["action_" if key == "action" else "action"]
    obs, _ = Renamed({}).reset()
    assert session.run(None, {name: values[None] for name, values in obs.items()})[0][0] == policy.act(obs)


@pytest.mark.slow
def test_a_remote_env_runner_that_always_fails_ends_the_training(build):
    config = behind(lambda: Adds(lambda episode: 1 / 0)).env_runners(num_env_runners=1, sample_timeout_s=2)
    config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    with pytest.raises(RuntimeError, match=r"remote env runner has failed 3 times.*num_env_runners=0"):
        build(configure(config)).train()
    with pytest.raises(ZeroDivisionError):
        build(configure(behind(lambda: Adds(lambda episode: 1 / 0)))).train()


class Counts(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return batch

    def get_state(self, *args, **kwargs):
        return {"count": 1}


class CountsToo(Counts):
    pass


def test_connectors_with_a_state_need_a_class_each(build, tmp_path):
    build(configure(behind(lambda: [Counts(), Counts()]))).save(str(tmp_path / "same"))
    with pytest.raises(ValueError, match="one state for all 2 connectors.*a subclass of its own"):
        load_policy(tmp_path / "same")
    build(configure(behind(lambda: [Counts(), CountsToo()]))).save(str(tmp_path / "own"))
    assert load_policy(tmp_path / "own").action_space == gym.spaces.Discrete(ITEMS)


@pytest.mark.slow
@pytest.mark.skipif(IS_RAY_2_48, reason="this Ray cannot save an algorithm without a local env runner")
def test_the_filters_of_two_runs_in_one_folder_are_refused(build, tmp_path):
    for runners in (0, 1):
        # Without a local env runner, RLlib saves the connectors in another place.
        config = behind(MeanStdFilter).env_runners(num_env_runners=runners, create_local_env_runner=runners == 0)
        algorithm = build(configure(config))
        algorithm.train()
        algorithm.save(str(tmp_path / "both"))
    with pytest.raises(ValueError, match="connectors of two runs.*empty folder"):
        load_policy(tmp_path / "both")
    algorithm.save(str(tmp_path / "empty"))
    assert load_policy(tmp_path / "empty").action_space == gym.spaces.Discrete(ITEMS)


def test_an_attribute_that_is_set_reaches_an_rllib_environment_with_several_agents():
    env = make_multi_agent(Market)({**MASKED, "num_agents": 2})
    MaskInObservation(env, source=lambda *_: np.ones(ITEMS), nest=False).unwrapped.level = 3
    assert env.level == 3


class Learns(ConnectorV2):
    """Shifts the features by the number of steps that it has seen, up to 30."""

    seen = 0

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            self.seen = min(self.seen + 1, 30)
            obs = episode.get_observations(-1)
            episode.set_observations(at_indices=-1, new_data=obs | {"features": obs["features"] - self.seen})
        return batch


class LearnsAndSaves(Learns):
    def get_state(self, *args, **kwargs):
        return {"seen": self.seen}

    def set_state(self, state):
        self.seen = max(self.seen, state["seen"]) if state["seen"] else 0

    def merge_states(self, states):
        return states[0]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "connector"), [("PPO", Learns), ("APPO", LearnsAndSaves)])
def test_a_connector_is_served_with_what_it_learnt_in_a_remote_env_runner(build, algorithm, connector, tmp_path):
    built = build(configure(behind(connector, algorithm).env_runners(num_env_runners=1)))
    built.train()
    built.save(str(tmp_path))
    with pytest.warns(UserWarning, match="a module alone"):
        alone = load_policy(
            shutil.copytree(tmp_path / "learner_group/learner/rl_module/default_policy", tmp_path / "m")
        )
    obs, _ = Market(MASKED).reset()
    expected = alone.scores(obs | {"features": obs["features"] - 30})
    torch.testing.assert_close(load_policy(tmp_path).scores(obs), expected)


def test_custom_data_that_only_a_callback_sets(build, tmp_path, recwarn):
    def count(episode):
        episode.custom_data["steps"] = episode.custom_data.get("steps", 0) + 1
        return episode.custom_data["steps"]

    build(configure(behind(lambda: Adds(lambda episode: episode.custom_data.get("steps", 0))))).save(str(tmp_path))
    with pytest.warns(UserWarning, match=r"custom_data\['steps'\].*Set it in the connector"):
        load_policy(tmp_path)
    build(configure(behind(lambda: Adds(count)))).save(str(tmp_path))
    load_policy(tmp_path)
    assert not [each for each in recwarn if "custom_data" in str(each.message)]


class ReadsAllAgents(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        self.time = episodes[0].env_t
        return batch


def test_a_connector_that_reads_the_episode_of_all_agents_is_refused(build, tmp_path):
    config = quick(env=make_multi_agent(Market), num_agents=1, **MASKED)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *args, **kwargs: "shared")
    build(configure(config.env_runners(env_to_module_connector=lambda *_: ReadsAllAgents()))).save(str(tmp_path))
    with pytest.raises(ValueError, match="reads env_t of all agents' episode"):
        load_policy(tmp_path)


def test_a_second_filter_is_refused(build):
    with pytest.raises(ValueError, match="takes one MeanStdFilter"):
        build(configure(behind(lambda: [MeanStdFilter(), MeanStdFilter()])))


def showing(space):
    class Shows(gym.wrappers.TransformObservation):
        def __init__(self, config=None):
            super().__init__(Market(MASKED | {"mask": None}), lambda _: space.sample(), space)

    return Shows


def has_cnn(network):
    return any(isinstance(layer, torch.nn.Conv2d) for layer in network.modules())


def test_an_image_that_stock_rllib_would_treat_otherwise(build):
    image = gym.spaces.Box(0, 1, (42, 42, 3))
    config = quick(env=showing(image)).env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    with pytest.warns(UserWarning, match=r"gives an image a CNN.*wrappers\.FlattenObservation"):
        assert has_cnn(build(configure(config)).get_module())
    assert not has_cnn(build(configure(quick(env=showing(gym.spaces.flatten_space(image))))).get_module())

    env = showing(gym.spaces.Dict(image=image, speed=gym.spaces.Box(0, 1)))
    with pytest.warns(UserWarning, match=r"joins an image with the other features.*flatten=False"):
        build(configure(quick("PPO", "old", env)))
    algorithm = build(configure(quick("PPO", "old", env), flatten=False))
    assert has_cnn(algorithm.get_policy().model)
    assert updates(algorithm)
