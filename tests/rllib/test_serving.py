"""load_policy against what the algorithm's own env runner does."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.connectors.env_to_module import MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.utils.spaces.space_utils import batch

from actiondist import Ordinal
from actiondist_rllib import configure, load_policy
from actiondist_rllib._compat import HAS_DISCRETE_SAC, REPLAYS_NESTED_OBSERVATIONS
from tests.envs import Mixed, Pairs
from tests.rllib.helpers import FORCE, quick
from tests.rllib.test_own_networks import ByKeys, with_module
from tests.tasks import TASKS

LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}


class Noisy(gym.ObservationWrapper):
    """Pairs whose features mean nothing unless they are filtered."""

    def __init__(self, config):
        super().__init__(Pairs(config))
        features = gym.spaces.Box(-np.inf, np.inf, (3,))
        self.is_masked = self.env.kind is not None
        self.observation_space = (
            gym.spaces.Dict({**self.env.observation_space, "features": features}) if self.is_masked else features
        )

    def observation(self, obs):
        features = obs["features"] if self.is_masked else obs
        features = np.float32([*(features[:2] * 40 + self.np_random.normal(500, 30, 2)), features[2]])
        return {**obs, "features": features} if self.is_masked else features


def recorded(env_class):
    class Recorder(gym.Wrapper):
        episodes = []

        def __init__(self, config):
            super().__init__(env_class(config))

        def reset(self, **kwargs):
            self.obs, info = self.env.reset(**kwargs)
            self.steps = []
            return self.obs, info

        def step(self, action):
            self.steps.append((self.obs, action))
            self.obs, *rest = self.env.step(action)
            if rest[1]:
                self.episodes.append(self.steps)
            return self.obs, *rest

    return Recorder


def filtered(config):
    return behind(MeanStdFilter, config)


class Clocked(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return observation | {"features": np.float32(observation["features"] * np.cos(episode.t))}


class Rewarded(Clocked):
    def preprocess(self, observation, episode):
        return observation | {"features": np.float32(observation["features"] * episode.get_rewards(-1, fill=0.0))}


def behind(connector, config):
    return config.env_runners(env_to_module_connector=lambda *_: connector())


def stacked(config, *before):
    config.training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3))
    return behind(lambda: [*[make() for make in before], FrameStackingEnvToModule(num_frames=3)], config)


def edit(scores, obs):
    return scores + torch.linspace(0, 0.1, scores.shape[-1])


def greedy_episodes(algorithm, recorder):
    """As RLlib plays them, with the filter held still."""
    runner = algorithm.env_runner
    if algorithm.config.enable_rl_module_and_learner:
        for connector in runner._env_to_module.connectors:
            connector._update_stats = False
        recorder.episodes.clear()
        runner.sample(num_episodes=26, explore=False)
        return recorder.episodes
    runner.get_policy().config["explore"] = False
    runner.get_policy().agent_connectors.in_eval()
    runner.sample()  # the episodes under way
    recorder.episodes.clear()
    runner.sample()
    return recorder.episodes


RULES = {"force": FORCE, "logits_fn": edit}
# The environment, the config for it, and whether it can be exported.
CASES = {
    "ppo": (Noisy, lambda env: configure(filtered(quick(env=env, danger=True)), **RULES), True),
    "ordinal": (Noisy, lambda env: configure(filtered(quick(env=env, mask="axes")), transforms=[Ordinal()]), False),
    "lstm": (Noisy, lambda env: configure(filtered(quick(env=env, model=LSTM, start=(1, 1)))), True),
    "nested": (Mixed, lambda env: configure(quick(env=env)), True),
    "by-keys": (Noisy, lambda env: configure(with_module(filtered(quick(env=env)), ByKeys), flatten=False), True),
    "frames": (Pairs, lambda env: configure(stacked(quick(env=env))), False),
    "filtered-frames": (Noisy, lambda env: configure(stacked(quick(env=env), MeanStdFilter)), False),
    "clocked": (Pairs, lambda env: configure(behind(Clocked, quick(env=env))), False),
    "old": (Pairs, lambda env: configure(quick("PPO", "old", env, danger=True), **RULES), True),
    "old-lstm": (
        Pairs,
        lambda env: configure(quick("PPO", "old", env, LSTM)),
        False,
    ),
    "old-filter": (
        Noisy,
        lambda env: configure(quick("PPO", "old", env, mask=None).env_runners(observation_filter="MeanStdFilter")),
        True,
    ),
    "path": (TASKS["grid"][0], lambda env: configure(quick(env=env), **TASKS["grid"][1]()), True),
    "bounded": (TASKS["bounded"][0], lambda env: configure(quick(env=env), **TASKS["bounded"][1]()), True),
    "appo": (Mixed, lambda env: configure(filtered(quick("APPO", env=env, model=LSTM))), False),
    "impala": (Mixed, lambda env: configure(quick("IMPALA", env=env)), False),
}
if REPLAYS_NESTED_OBSERVATIONS:
    CASES["dqn"] = (Noisy, lambda env: configure(filtered(quick("DQN", env=env, danger=True)), **RULES), True)
if HAS_DISCRETE_SAC:
    CASES["sac"] = (Noisy, lambda env: configure(filtered(quick("SAC", env=env))), False)

SERVE = """
import pickle, sys
from pathlib import Path
import ray
from actiondist_rllib import load_policy
from tests.rllib.test_serving import assert_serves

for folder in sorted(Path(sys.argv[1]).iterdir()):
    assert_serves(load_policy(folder), *pickle.loads((folder / "played.pkl").read_bytes()), folder)
    print("served", folder.name)
assert not ray.is_initialized()
"""


def same(first, second):
    tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), first, second, check_types=False)


def assert_serves(policy, episodes, exports, folder):
    assert sum(map(len, episodes)) >= 100
    for episode in episodes:
        policy.reset()
        for obs, action in episode:
            policy.scores(obs), policy.distribution(obs)  # which must leave no trace
            chosen = policy.act(obs)
            assert policy.action_space.contains(chosen)
            same(chosen, action)
    policy.reset()
    steps = [tuple(map(batch, map(list, zip(*rows, strict=True)))) for rows in zip(*episodes, strict=True)]
    for obs, actions in steps:
        same(policy.act(obs), actions)
    if exports:
        import onnxruntime

        policy.export_onnx(folder / "policy.onnx")
        session = onnxruntime.InferenceSession(folder / "policy.onnx")
        for rows in (slice(None), slice(1)):
            count = len(episodes[rows])
            state = {
                i.name: np.zeros([count, *i.shape[1:]], np.float32) for i in session.get_inputs() if "state" in i.name
            }
            for obs, actions in steps:
                inputs = {".".join(path) or "obs": values[rows] for path, values in tree.flatten_with_path(obs)}
                outputs, expected = session.run(None, inputs | state), [a[rows] for a in tree.flatten(actions)]
                same(outputs[: len(expected)], expected)
                state = dict(zip(state, outputs[len(expected) :], strict=True))


def play_and_save(name, build, folder):
    env_class, make, exports = CASES[name]
    algorithm = build(make(recorder := recorded(env_class)))
    algorithm.train()
    if name in ("appo", "impala"):  # whose env runner lags behind a learner that works in a thread
        algorithm.save(str(folder))
        algorithm.env_runner.module.restore_from_path(folder / "learner_group/learner/rl_module/default_policy")
        return greedy_episodes(algorithm, recorder), exports
    if "old" in name:
        episodes = greedy_episodes(algorithm, recorder)
        algorithm.save(str(folder))
    else:
        algorithm.save(str(folder))
        episodes = greedy_episodes(algorithm, recorder)
    return episodes, exports


FRESH = [name for name in ("ppo", "dqn", "lstm") if name in CASES]
OTHERS = [name for name in CASES if name not in FRESH]


@pytest.mark.parametrize("names", [FRESH[:1], FRESH[1:]], ids=", ".join)
@pytest.mark.slow
def test_a_new_process_gives_the_greedy_action(build, tmp_path, names):
    for name in names:
        played = play_and_save(name, build, tmp_path / name)
        (tmp_path / name / "played.pkl").write_bytes(pickle.dumps(played))
    result = subprocess.run([sys.executable, "-c", SERVE, tmp_path], capture_output=True, text=True)
    assert result.stdout.count("served") == len(names), result.stderr[-3000:]
    assert result.returncode == 0


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow
def test_other_policies(name, build, tmp_path):
    played = play_and_save(name, build, tmp_path)
    assert_serves(load_policy(tmp_path), *played, tmp_path)


def test_scores_distribution_and_wrong_input(build, tmp_path):
    build(configure(quick(model=LSTM), logits_fn=edit)).save(str(tmp_path / "run"))
    policy, obs = load_policy(tmp_path / "run"), Pairs().reset(seed=0)[0]
    scores, legal = policy.scores(obs), torch.tensor(obs["action_mask"]).flatten().bool()
    torch.testing.assert_close(policy.distribution(obs).probs, edit(scores, obs).where(legal, -torch.inf).softmax(-1))
    assert {tuple(policy.act(obs, greedy=False)) for _ in range(200)} == set(
        map(tuple, np.argwhere(obs["action_mask"]))
    )
    for wrong, message in [
        (obs["features"], "must have the parts"),
        ((obs, {}), "must have the parts"),
        (obs | {"features": np.zeros(4)}, r"obs\['features'\] must be numbers shaped \(3,\)"),
        (obs | {"features": np.zeros((2, 3))}, "different batch shapes"),
        (obs | {"action_mask": obs["action_mask"] / 2}, "holds 0.5"),
        (obs | {"action_mask": obs["action_mask"] * 0}, "No legal action"),
        (batch([obs, obs]), r"Call reset\(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.act(wrong)
    with pytest.raises(FileNotFoundError, match=r"not an RLlib checkpoint.*such as .*run"):
        load_policy(tmp_path)
    with pytest.raises(ValueError, match=r"one of \['default_policy'\]"):
        load_policy(tmp_path / "run", "other")
    config = quick(discrete=True).env_runners(env_to_module_connector=lambda *_: PrevActionsPrevRewards())
    build(configure(config)).save(str(tmp_path / "rewards"))
    with pytest.raises(ValueError, match="With PrevActionsPrevRewards the policy needs more"):
        load_policy(tmp_path / "rewards")
    build(configure(behind(Rewarded, quick()))).save(str(tmp_path / "own"))
    with pytest.raises(ValueError, match="a connector that reads rewards"):
        load_policy(tmp_path / "own/learner_group/learner/rl_module/default_policy").act(obs)
    build(quick(mask=None)).save(str(tmp_path / "stock"))
    with pytest.raises(ValueError, match="not trained through configure"):
        load_policy(tmp_path / "stock")


def test_each_agent_has_its_own_filter(build, tmp_path):
    config = quick(env=make_multi_agent(Noisy), num_agents=2)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *args, **kwargs: "shared")
    algorithm = build(configure(config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))))
    algorithm.train()
    algorithm.save(str(tmp_path))
    with pytest.raises(ValueError, match=r"agent_id must be one of \[0, 1\]"):
        load_policy(tmp_path)
    algorithm.env_runner._env_to_module.connectors[0]._update_stats = False
    (episode, *_) = algorithm.env_runner.sample(num_episodes=1, explore=False)
    for agent, steps in episode.agent_episodes.items():
        obs = steps.get_observations(slice(0, len(steps)))
        raw = obs["actiondist_raw"] if steps.is_numpy else batch([each["actiondist_raw"] for each in obs])
        logits = load_policy(tmp_path, agent_id=agent).distribution(raw).logits
        stored = torch.tensor(np.array(steps.get_extra_model_outputs("action_dist_inputs")))
        torch.testing.assert_close(logits, stored.log_softmax(-1))
