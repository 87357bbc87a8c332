"""Multi-agent, remote workers, Tune, users' own models and environments that others wrote."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from ray import tune
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from actiondist import JointHead, Ordinal
from actiondist_gym import CheckMask, MaskInObservation
from actiondist_rllib import configure, register
from tests.envs import Pairs, taxi
from tests.rllib.helpers import FORCE, learns, quick


class Reusing(Pairs):
    """Writes each observation over the last, as many environments do."""

    obs = None

    def _deal(self):
        fresh = super()._deal()
        self.obs = self.obs or fresh
        for key, value in fresh.items():
            self.obs[key][:] = value
        return dict(self.obs)


class Listing(Pairs):
    def _deal(self):
        return {key: value.tolist() for key, value in super()._deal().items()}


class Team(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.games = {"pairs": Reusing({"danger": True}), "single": Listing({"discrete": True})}
        self.agents = self.possible_agents = list(self.games)
        self.observation_spaces = {agent: game.observation_space for agent, game in self.games.items()}
        self.action_spaces = {agent: game.action_space for agent, game in self.games.items()}
        self.observation_space = gym.spaces.Dict(self.observation_spaces)
        self.action_space = gym.spaces.Dict(self.action_spaces)

    def reset(self, *, seed=None, options=None):
        return {agent: game.reset(seed=seed)[0] for agent, game in self.games.items()}, {}

    def step(self, actions):
        steps = {agent: self.games[agent].step(action) for agent, action in actions.items()}
        obs, rewards, done = ({agent: step[k] for agent, step in steps.items()} for k in range(3))
        return obs, rewards, done | {"__all__": all(done.values())}, {"__all__": False}, {}


def one_policy_each(config, agents):
    return config.multi_agent(policies=set(agents), policy_mapping_fn=lambda agent, *args, **kwargs: agent)


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("DQN", "new")])
@pytest.mark.slow
def test_each_policy_has_its_own_space_and_head(build, trains, algorithm, stack):
    config = one_policy_each(quick(algorithm, stack, Team), ["pairs", "single"]).env_runners(num_envs_per_env_runner=1)
    if algorithm == "DQN":
        config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
    elif stack == "new":
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))
    head = JointHead([3, 4], factorization="table" if algorithm == "DQN" else "sequential")
    assert trains(build(configure(config, head={"pairs": head}, force={"pairs": FORCE})), goal=12.0)


class StrictTicTacToe(PettingZooEnv):
    games = 0

    def __init__(self, config=None):
        super().__init__(tictactoe_v3.raw_env())  # which asserts that each move is legal

    def reset(self, **kwargs):
        StrictTicTacToe.games += 1
        return super().reset(**kwargs)


class FirstLegal(RLModule):
    def _forward(self, batch, **kwargs):
        return {"actions": batch["obs"]["action_mask"].argmax(-1)}


def test_a_scripted_opponent_reads_the_mask_itself(build, trains):
    config = one_policy_each(quick(env=Team), ["pairs", "single"]).env_runners(num_envs_per_env_runner=1)
    specs = MultiRLModuleSpec(rl_module_specs={"pairs": RLModuleSpec(), "single": RLModuleSpec(FirstLegal)})
    config.rl_module(rl_module_spec=specs).multi_agent(policies_to_train=["pairs"])
    assert trains(build(configure(config, force={"pairs": FORCE})), goal=7.0)


@pytest.mark.parametrize("stack", ["new", "old"])
@pytest.mark.slow
def test_tictactoe(build, stack):
    config = one_policy_each(quick("PPO", stack, StrictTicTacToe), ["player_1", "player_2"])
    algorithm, StrictTicTacToe.games = build(configure(config.env_runners(num_envs_per_env_runner=1))), 0
    for _ in range(5):
        algorithm.train()
    assert StrictTicTacToe.games > 100


@pytest.mark.parametrize(
    ("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), pytest.param("DQN", "new", marks=pytest.mark.slow)]
)
def test_taxi_by_a_registered_name(build, algorithm, stack):
    tune.register_env("taxi", lambda config: CheckMask(MaskInObservation(taxi())))
    built = build(configure(quick(algorithm, stack, "taxi")))
    returns = [built.train()["env_runners"].get("episode_return_mean") for _ in range(4)]
    finished = [value for value in returns if value is not None and not np.isnan(value)]  # NaN if none ended just then
    assert min(finished) >= -200  # an illegal pickup or drop-off costs 10, and a step costs 1


@pytest.mark.slow
def test_remote_workers_survive_a_killed_env_runner(build):
    config = quick(danger=True).env_runners(num_env_runners=1).learners(num_learners=1)
    config.evaluation(evaluation_num_env_runners=1, evaluation_duration=10, evaluation_config={"explore": False})
    config.fault_tolerance(restart_failed_env_runners=True, delay_between_env_runner_restarts_s=0)
    algorithm = build(configure(config, force=FORCE))

    def runners():
        return algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)

    algorithm.train()
    (first,) = runners()
    os.kill(first, signal.SIGKILL)
    deadline = time.monotonic() + 300
    while not algorithm.env_runner_group.num_remote_worker_restarts() and time.monotonic() < deadline:
        algorithm.train()
        time.sleep(1)  # a busy driver starves the new process, which Ray starts at a low priority
    assert learns(algorithm, goal=7.0)
    assert runners() not in ([], [first])
    assert algorithm.env_runner_group.num_remote_worker_restarts() == 1  # an illegal action would add more
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 8


@pytest.mark.slow
def test_remote_workers_on_the_old_stack(build):
    config = quick("PPO", "old", danger=True).env_runners(num_env_runners=1)
    config.fault_tolerance(restart_failed_env_runners=False)
    config.evaluation(evaluation_interval=100, evaluation_duration=10, evaluation_config={"explore": False})
    algorithm = build(configure(config, force=FORCE))
    assert learns(algorithm, goal=7.0)
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 8


@pytest.mark.slow
def test_tune(stack, tmp_path, local_ray):
    config = configure(quick("PPO", stack, danger=True), force=FORCE).training(lr=tune.grid_search([1e-2]))
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 12}, verbose=0)
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert result.error is None
    assert result.metrics["env_runners"]["episode_return_mean"] > 6


def test_the_users_callbacks_still_run(build, stack):
    class Callbacks(DefaultCallbacks):
        def on_train_result(self, *, result, **kwargs):
            result["called"] = True

    assert build(configure(quick("PPO", stack).callbacks(Callbacks))).train()["called"]


class OwnModule(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = nn.Linear(self.observation_space.shape[0], self.decoder.head.param_size + 1)

    def _forward(self, batch, **kwargs):
        assert "action_mask" in batch["full_obs"]
        return {"action_dist_inputs": self.layer(batch["obs"])[..., 1:]}

    def compute_values(self, batch, embeddings=None):
        return self.layer(batch["obs"])[..., 0]


class OwnModel(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, inputs):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.layer = nn.Linear(inputs, num_outputs + 1)

    def forward(self, input_dict, state, seq_lens):
        self.output = self.layer(input_dict["obs_flat"])
        return self.output[:, 1:], state

    def value_function(self):
        return self.output[:, 0]


def test_a_users_own_network(build, trains, stack):
    config = quick("PPO", stack).training(lr=0.05)
    if stack == "new":
        config.rl_module(rl_module_spec=RLModuleSpec(OwnModule))
    else:
        config.training(model={"custom_model": OwnModel, "custom_model_config": {"inputs": 3}})
    assert trains(build(configure(config, transforms=[Ordinal()])))


class MaskingModel(OwnModel):
    def forward(self, input_dict, state, seq_lens):
        obs = input_dict["obs"]
        params, state = super().forward({"obs_flat": obs["features"]}, state, seq_lens)
        return JointHead([3, 4], on_empty="uniform").logits(params, obs["action_mask"]), state


def test_a_users_model_masks_for_a_registered_name(build, trains):
    register()
    model = {
        "custom_model": MaskingModel,
        "custom_model_config": {"inputs": 3},
        "custom_action_dist": "joint_categorical",
    }
    assert trains(
        build(quick("PPO", "old", model=model).training(lr=0.05).experimental(_disable_preprocessor_api=True))
    )


def test_an_image_goes_through_the_convolutional_encoder(build, trains, stack):
    class Pictures(gym.wrappers.TransformObservation):
        def __init__(self, config):
            env = Pairs()
            space = gym.spaces.Dict(
                pixels=gym.spaces.Box(0, 1, (4, 4, 3), np.uint8), action_mask=env.observation_space["action_mask"]
            )
            paint = lambda obs: {"pixels": np.tile(obs.pop("features"), (4, 4, 1)).astype(np.uint8), **obs}  # noqa: E731
            super().__init__(env, paint, space)

    filters = [[8, [4, 4], 4]] if stack == "new" else [[8, [2, 2], 2], [8, [2, 2], 1]]
    algorithm = build(configure(quick("PPO", stack, Pictures, model={"conv_filters": filters})))
    network = algorithm.get_module() if stack == "new" else algorithm.get_policy().model
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in network.modules())
    assert trains(algorithm)
