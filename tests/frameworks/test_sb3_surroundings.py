"""Stable-Baselines3's defaults, wrappers, callbacks and tools around a masked policy, and the advice in our errors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from actiondist import GaussianHead
from actiondist_gym import Force, MaskInObservation
from actiondist_sb3 import MaskedDQN, VecMaskInObservation, policy_for
from tests.envs import More, Pairs
from tests.frameworks.logs import Rows
from tests.market import Market, affordable_items

BY_METHOD = {"dtype": "float32", "actions": "item", "mask": "method"}


class Counter(gym.Env):
    """Shows the step's number in an episode of 300."""

    observation_space = gym.spaces.Box(0, 300, (1,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 0.0, self.t == 300, False, {}


@pytest.mark.parametrize("log_interval", [1, 2])
def test_the_metrics_cover_the_whole_rollout(log_interval):
    policy = policy_for(force=Force(0, lambda obs: obs[:, 0] < 256))
    model = PPO(policy, Counter(), n_steps=300, batch_size=300, n_epochs=1)
    model.set_logger(Logger(None, [written := Rows()]))
    model.learn(1200, log_interval=log_interval)
    assert written[-1]["actiondist/forced_fraction"] == pytest.approx(256 / 300)


def test_a_policy_that_no_algorithm_trains_says_where_its_metrics_are():
    policy = PPO(policy_for(), Pairs()).policy
    with torch.no_grad():
        policy(policy.obs_to_tensor(Pairs().reset(seed=0)[0])[0])
    with pytest.warns(UserWarning, match=r"metrics are not logged.*policy\.decoder\.meter"):
        policy.set_training_mode(True)
    assert policy.decoder.meter.read().metrics()["forced_fraction"] == 0


def test_log_std_init_is_not_dropped_in_silence():
    env = More({"actions": gym.spaces.Box(-1, 1, (1,))})
    with pytest.warns(UserWarning, match=r"log_std_init=-3 has no effect.*scale=0\.0498"):
        PPO(policy_for(GaussianHead(1)), env, policy_kwargs={"log_std_init": -3})
    model = PPO(policy_for(GaussianHead(1, scale=0.0498)), env)
    assert model.predict(np.zeros((4000, 1), np.float32))[0].std() == pytest.approx(np.exp(-3), rel=0.1)


class Treadmill(gym.Env):
    """Action 0 costs 1 and is the only legal one. Episodes are truncated after two steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, tells_mask=False):
        self.tells_mask = tells_mask

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert action == 0
        self.t += 1
        info = {"action_mask": self.action_masks()} if self.tells_mask else {}
        return np.ones(1, np.float32), -1.0, False, self.t == 2, info

    def action_masks(self):
        return np.array([True, False])


def test_dqn_bootstraps_over_the_legal_actions_of_a_truncated_step():
    venv = VecMaskInObservation(DummyVecEnv([Treadmill]))
    settings = {"gamma": 0.8, "learning_rate": 2e-2, "target_update_interval": 20, "train_freq": 1, "seed": 0}
    model = MaskedDQN("MultiInputPolicy", venv, policy_kwargs={"net_arch": []}, **settings).learn(900)
    q = model.q_net(model.policy.obs_to_tensor(venv.reset())[0])
    assert q[0, 0].item() == pytest.approx(-1 / (1 - 0.8), abs=0.1)


@pytest.mark.parametrize("fix", ["info", "wrapper"])
def test_the_last_mask_of_another_process(fix, recwarn):
    def learn(venv):
        model = MaskedDQN("MultiInputPolicy", venv, buffer_size=100).learn(8)
        venv.close()
        return model.replay_buffer.next_observations["action_mask"][:8, 0].tolist()

    with pytest.warns(UserWarning, match=r"Put that mask in info\['action_mask'\], or wrap each environment"):
        learn(VecMaskInObservation(SubprocVecEnv([Treadmill], "fork")))
    if fix == "info":
        venv = VecMaskInObservation(SubprocVecEnv([lambda: Treadmill(tells_mask=True)], "fork"))
    else:
        venv = SubprocVecEnv([lambda: MaskInObservation(Treadmill())], "fork")
    assert learn(venv) == [[1, 0]] * 8
    assert not [each for each in recwarn if "truncated" in str(each.message)]


def markets(**settings):
    return DummyVecEnv([lambda: Market(BY_METHOD | settings)])


def test_normalised_integers_would_be_rounded_for_the_learner(recwarn):
    with pytest.warns(UserWarning, match="holds fractions.*DtypeObservation"):
        PPO(policy_for(), VecMaskInObservation(VecNormalize(markets(dtype="int32"))), n_steps=64).learn(128)
    floats = DummyVecEnv([lambda: gym.wrappers.DtypeObservation(Market(BY_METHOD | {"dtype": "int32"}), np.float32)])
    model = PPO(policy_for(), VecMaskInObservation(VecNormalize(floats)), n_steps=64, learning_rate=0.0).learn(128)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-9
    assert not [each for each in recwarn if "fractions" in str(each.message)]


def test_dqn_replays_raw_observations_from_beneath_vec_normalize():
    normalize = VecNormalize(markets())
    model = MaskedDQN("MultiInputPolicy", VecMaskInObservation(normalize), buffer_size=500).learn(200)
    stored = model.replay_buffer.observations
    assert stored["observations"][:200, 0, :5].min() == 10
    np.testing.assert_array_equal(stored["action_mask"][:200], affordable_items(stored["observations"][:200]))
    assert model.get_vec_normalize_env() is normalize

    with pytest.raises(ValueError, match=r"VecMaskInObservation\(VecNormalize\(VecFrameStack\(venv\)\)\)"):
        MaskedDQN("MultiInputPolicy", VecMaskInObservation(VecFrameStack(VecNormalize(markets()), 2))).learn(8)


@pytest.mark.parametrize(
    "setting",
    [{"n_steps": 3}, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}],
)
def test_buffers_that_take_no_dict(setting):
    with pytest.raises(ValueError, match=rf"no {next(iter(setting))} for Dict observations.*mask_fn"):
        MaskedDQN("MultiInputPolicy", VecMaskInObservation(markets()), **setting)
    model = MaskedDQN(policy_for(mask_fn=affordable_items), markets(mask="mask_fn"), buffer_size=500, **setting)
    assert np.isfinite(model.learn(200).logger.name_to_value["train/loss"])


@pytest.mark.parametrize("predicts_first", [False, True])
def test_cloning_an_illegal_label_blames_the_data(predicts_first):
    model = PPO(policy_for(), Pairs({"discrete": True}))
    obs, _ = Pairs({"discrete": True}).reset(seed=0)
    if predicts_first:
        model.predict(obs)
    label = torch.tensor([obs["action_mask"].argmin()])
    with pytest.raises(ValueError, match="data holds the action .* correct their labels"):
        model.policy.evaluate_actions(model.policy.obs_to_tensor(obs)[0], label)


@pytest.mark.parametrize("strict", [False, True])
def test_training_goes_on_after_an_export(strict):
    class Greedy(nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, obs):
            return self.policy(obs, deterministic=True)[0]

    model = PPO(policy_for(mask_fn=affordable_items), markets(mask="mask_fn"), n_steps=64, n_epochs=1)
    with torch.no_grad():
        torch.export.export(Greedy(model.policy), (torch.tensor(model.env.reset()),), strict=strict)
    assert model.policy.decoder.meter.read().rows == 0
    assert 1 < model.learn(64).logger.name_to_value["actiondist/legal_actions"] < 5


class Board(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, side):
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action == 1
        return self.observation_space.sample(), 0.0, False, False, {}

    def action_masks(self):
        return np.array([False, True])


@pytest.mark.parametrize(
    ("side", "keywords", "has_cnn"),
    [(10, {}, False), (40, {}, True), (40, {"features_extractor_class": FlattenExtractor}, False)],
)
def test_a_board_gets_an_mlp(side, keywords, has_cnn):
    model = PPO(policy_for(), MaskInObservation(Board(side)), n_steps=8, batch_size=8, policy_kwargs=keywords).learn(8)
    assert any(isinstance(layer, nn.Conv2d) for layer in model.policy.modules()) == has_cnn


@pytest.mark.parametrize(
    "make", [lambda env: PPO(policy_for(), env, n_steps=64), lambda env: MaskedDQN(policy_for(), env)]
)
def test_maskable_eval_callback_is_refused_before_it_fails(make):
    with pytest.raises(ValueError, match="MaskableEvalCallback .* own EvalCallback"):
        make(Pairs()).learn(64, CallbackList([MaskableEvalCallback(Monitor(Pairs()), eval_freq=32)]))
    callback = EvalCallback(Monitor(Pairs()), eval_freq=32, verbose=0)
    make(Pairs()).learn(64, callback)
    assert callback.best_mean_reward >= 0


def test_dqn_counts_each_step_once_when_a_callback_writes_the_log():
    class Writes(BaseCallback):
        def _on_step(self):
            if self.n_calls % 300 == 0:
                self.logger.dump()
            return True

    class Stages(Counter):
        """Its first 300 steps are forced."""

        def step(self, action):
            self.t += 1
            return np.float32([min(self.t, 300)]), 0.0, False, False, {}

    model = MaskedDQN(policy_for(force=Force(0, lambda obs: obs[:, 0] < 300)), Stages(), learning_starts=1000)
    model.set_logger(Logger(None, [written := Rows()]))
    model.learn(900, Writes())
    first, second, third = (row["actiondist/forced_fraction"] for row in written)
    assert (first, third) == (1, 0)
    assert second <= 64 / 300


def test_a_mask_that_passes_for_an_image():
    class Cube(gym.Env):
        action_space = gym.spaces.MultiDiscrete([4, 4, 3])

        def __init__(self, mask_space):
            self.observation_space = gym.spaces.Dict(x=gym.spaces.Box(0, 1), action_mask=mask_space)

    with pytest.raises(ValueError, match=r"VecTransposeImage.*Declare it as MultiBinary"):
        PPO(policy_for(), Cube(gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)))
    assert PPO(policy_for(), Cube(gym.spaces.MultiBinary([4, 4, 3]))).policy.decoder.head.param_size == 48
