"""BC and MARWIL through RLlib's own recording and reading of offline data."""

import functools

import pytest
import torch
from ray import tune
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor

from actiondist import AutoregressiveHead, Ordinal
from actiondist_rllib import configure, load_policy
from tests.envs import Pairs
from tests.rllib.helpers import FORCE, learner_of, learns, lone_module, module_logits, observations, quick


@pytest.fixture(scope="module")
def record(local_ray, tmp_path_factory):
    """Trains a PPO teacher, and records it through RLlib's offline env runner."""
    tune.register_env("pairs", Pairs)  # Ray 2.48 records only an environment that has a name

    @functools.cache
    def record(mask):
        folder = tmp_path_factory.mktemp(mask)
        teacher = configure(quick(mask=mask, danger=True), force=FORCE).build_algo()
        assert learns(teacher, goal=7.0)
        config = quick(env="pairs", mask=mask, danger=True).env_runners(batch_mode="complete_episodes")
        config.offline_data(output=str(folder), output_max_rows_per_file=100)
        recorder = configure(config, force=FORCE).build_algo()
        recorder.env_runner.module.set_state(teacher.get_module().get_state())
        recorder.env_runner.sample(num_episodes=300)  # enough for one pass: each pass starts a new process
        teacher.stop()
        recorder.stop()
        return folder

    return record


def student(algorithm, mask, folder, evaluation_interval=1000):
    config = quick(algorithm, mask=mask, danger=True).training(lr=0.1, train_batch_size_per_learner=128)
    env = Pairs({"mask": mask})
    config.environment(observation_space=env.observation_space, action_space=env.action_space)
    config.evaluation(evaluation_duration=20, evaluation_config={"explore": False})
    config.evaluation_interval = evaluation_interval
    config.reporting(min_sample_timesteps_per_iteration=0)
    return config.offline_data(
        input_=[str(folder)],
        input_read_episodes=True,
        input_read_batch_size=100,
        materialize_mapped_data=algorithm == "BC",
        map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
        dataset_num_iters_per_learner=15,
    )


@pytest.mark.parametrize("algorithm", ["BC", "MARWIL"])
@pytest.mark.parametrize("mask", ["axes", "joint"])
@pytest.mark.slow
def test_learns_from_recorded_episodes(build, record, algorithm, mask, tmp_path):
    config = student(algorithm, mask, record(mask))
    built = build(configure(config, transforms=[Ordinal()] if mask == "axes" else [], force=FORCE))
    built.train()
    assert built.evaluate()["env_runners"]["episode_return_mean"] > 7
    built.save(str(tmp_path))
    obs = observations(Pairs({"mask": mask, "danger": True}))
    expected = built.eval_env_runner.module.decoder.distribution(module_logits(built.eval_env_runner.module, obs))
    assert load_policy(tmp_path).act(obs).tolist() == expected.mode.tolist()


@pytest.mark.slow
def test_an_autoregressive_head_learns(build, record):
    config = student("BC", "joint", record("joint")).training(lr=0.03)
    built = build(configure(config, head=AutoregressiveHead([3, 4], 16), force=FORCE))
    built.train()
    assert built.evaluate()["env_runners"]["episode_return_mean"] > 7


@pytest.mark.slow
def test_an_illegal_action_in_the_data(build, record):
    def ban_first_row(obs):
        return (torch.arange(3) > 0)[:, None].expand(len(obs["features"]), *Pairs().shape)

    built = build(configure(student("BC", "joint", record("joint")), mask_fn=ban_first_row))
    with pytest.raises(ValueError, match=r"offline data holds the action \[0, \d\]"):
        built.train()


class Doubles(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return observation | {"features": 2 * observation["features"]}


@pytest.mark.parametrize("algorithm", ["BC", "MARWIL"])
@pytest.mark.slow
def test_a_checkpoint_is_served_behind_its_connectors(build, record, algorithm, tmp_path):
    def config(evaluation_interval):
        config = student(algorithm, "joint", record("joint"), evaluation_interval)
        return configure(config.env_runners(env_to_module_connector=lambda *_: Doubles()))

    build(config(None)).save(str(tmp_path / "without"))
    with pytest.raises(ValueError, match=r"RLlib did not save.*evaluation_interval=1"):
        load_policy(tmp_path / "without")

    built = build(config(1))
    built.save(str(tmp_path / "with"))
    obs = observations(Pairs())
    expected = module_logits(learner_of(built).module["default_policy"], obs | {"features": 2 * obs["features"]})
    torch.testing.assert_close(load_policy(tmp_path / "with").distribution(obs).logits, expected.log_softmax(-1))


@pytest.mark.slow
def test_a_checkpoint_without_connectors_needs_no_evaluation_runner(build, record, tmp_path, recwarn):
    build(configure(student("BC", "joint", record("joint"), evaluation_interval=None))).save(str(tmp_path))
    obs, _ = Pairs().reset(seed=0)
    assert obs["action_mask"][tuple(load_policy(tmp_path).act(obs))]
    assert not [each for each in recwarn if "connectors" in str(each.message)]


def test_weights_of_another_module_are_not_skipped_in_silence():
    cloned, tuned = (lone_module(configure(quick(algorithm)), Pairs()) for algorithm in ("BC", "PPO"))
    with pytest.raises(ValueError, match="To start PPO from BC"):
        tuned.set_state(cloned.get_state())
