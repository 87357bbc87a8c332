"""The combinations of RLlib's features that test_comparison.py runs, and how to set each one up."""

from typing import NamedTuple

import numpy as np
import tree
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from actiondist import CategoricalHead
from actiondist_rllib import configure, register
from actiondist_rllib._compat import HAS_DISCRETE_SAC, REPLAYS_NESTED_OBSERVATIONS
from tests.all_pairs import all_pairs
from tests.market import ITEMS, Market, options_for
from tests.rllib.helpers import CONFIGS

FRAMES = 3
CONNECTORS = (None, "filter", "flatten", "actions", "frames", "own")


class Case(NamedTuple):
    algorithm: str = "PPO"
    bare: bool = False  # `register` without `configure`
    remote: bool = False
    dtype: str = "float32"
    actions: str = "item"
    mask: str | None = None
    first: str | None = None
    second: str | None = None
    lstm: bool = False
    agents: bool = False

    @property
    def is_old(self):
        return self.algorithm.startswith("old")

    @property
    def replays(self):
        return self.algorithm in ("DQN", "SAC")

    @property
    def connectors(self):
        return [name for name in (self.first, self.second) if name]


FACTORS = {
    "algorithm": ("PPO", "APPO", "IMPALA", "DQN", "SAC", "old_PPO", "old_APPO", "old_IMPALA"),
    "bare": (False, True),
    "remote": (False, True),
    "dtype": ("float32", "float64", "int32"),
    "actions": ("item", "amount"),
    "mask": ("observation", "mask_fn", None),
    "first": CONNECTORS,
    "second": CONNECTORS,
    "lstm": (False, True),
    "agents": (False, True),
}


def can_be_written(case):
    """Whether RLlib has such a set-up at all."""
    if case.first is not None and case.first == case.second:
        return False
    if case.bare and (not case.is_old or case.mask == "mask_fn"):  # only that stack reads `custom_action_dist`
        return False
    if "actions" in case.connectors and case.actions == "amount":  # it takes only Discrete actions
        return False
    if case.replays and case.lstm and case.agents:  # its buffer for several agents gives no sequences
        return False
    return not case.is_old or case.connectors in ([], ["filter"])


def refusals_of(case):
    """A pattern for each error that the case may be refused with. There are none if it must work."""
    has_dict = case.mask == "observation" or "filter" in case.connectors or "actions" in case.connectors
    is_refused_with = {
        "Put FrameStacking last": case.first == "frames" and case.second in ("filter", "actions", "own"),
        "SAC cannot run an LSTM": case.algorithm == "SAC" and case.lstm,
        "FrameStacking does not stack the next observations": case.replays and "frames" in case.connectors,
        "DQN and SAC|Q-value": case.replays and case.actions == "amount",
        "observation_filter would also rescale": case.is_old and not case.bare and case.mask and case.connectors,
        "would ignore the observation's action_mask": case.bare and case.mask,
        "no SAC for discrete actions": case.algorithm == "SAC" and not HAS_DISCRETE_SAC,
        "cannot replay": case.replays and has_dict and not REPLAYS_NESTED_OBSERVATIONS,
    }
    return [pattern for pattern, applies in is_refused_with.items() if applies]


def _works(case):
    return can_be_written(case) and not refusals_of(case)


def _has_one_fault(case):
    return can_be_written(case) and len(refusals_of(case)) == 1


CASES = all_pairs(Case, FACTORS, _works, _has_one_fault)


class Markets(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["ann", "bob"]
        self.markets = {agent: Market(config, agent) for agent in self.agents}
        self.observation_spaces = {agent: market.observation_space for agent, market in self.markets.items()}
        self.action_spaces = {agent: market.action_space for agent, market in self.markets.items()}

    def reset(self, *, seed=None, options=None):
        return {agent: market.reset()[0] for agent, market in self.markets.items()}, {}

    def step(self, actions):
        results = [self.markets[agent].step(actions[agent]) for agent in self.agents]
        obs, rewards, terminated, truncated, infos = (
            dict(zip(self.agents, column, strict=True)) for column in zip(*results, strict=True)
        )
        terminated["__all__"] = all(terminated.values())
        truncated["__all__"] = all(truncated.values())
        return obs, rewards, terminated, truncated, infos


class WithGain(ConnectorV2):
    def __init__(self, gain=0):
        super().__init__()
        self.gain = gain


class Seasons(WithGain):
    """A user's connector, with an inherited `__init__`. It adds the time to the last value of each feature."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            obs = episode.get_observations(-1)
            leaves = [self._shifted(path, leaf, episode.t) for path, leaf in tree.flatten_with_path(obs)]
            episode.set_observations(at_indices=-1, new_data=tree.unflatten_as(obs, leaves))
        return batch

    def _shifted(self, path, values, time):
        if "action_mask" in path:
            return values
        values = np.array(values)
        values.flat[-1] += self.gain * time
        return values


def connectors_for(names, multi_agent):
    makers = {
        "filter": lambda: MeanStdFilter(multi_agent=multi_agent),
        "flatten": lambda: FlattenObservations(multi_agent=multi_agent),
        "actions": lambda: PrevActionsPrevRewards(multi_agent=multi_agent, n_prev_actions=2, n_prev_rewards=0),
        "frames": lambda: FrameStackingEnvToModule(multi_agent=multi_agent, num_frames=FRAMES),
        "own": lambda: Seasons(gain=1),
    }
    return lambda *_: [makers[name]() for name in names]


def stock_config(case, connectors=None, **env_config):
    """RLlib's defaults, but for the case's own settings and those that say how long an iteration takes."""
    name = case.algorithm.removeprefix("old_")
    env_config |= {"dtype": case.dtype, "actions": case.actions, "mask": case.mask}
    config = CONFIGS[name]().environment(Markets if case.agents else Market, env_config=env_config)
    config.env_runners(num_env_runners=int(case.remote)).debugging(seed=0)
    config.reporting(min_time_s_per_iteration=0)
    if name == "PPO":
        config.training(num_epochs=1, train_batch_size=1000)
    if case.replays:
        config.training(num_steps_sampled_before_learning_starts=100).reporting(min_sample_timesteps_per_iteration=120)
    if case.replays and (case.agents or case.lstm):  # for which RLlib needs another buffer than its default
        kind = "MultiAgentEpisodeReplayBuffer" if case.agents else "EpisodeReplayBuffer"
        config.training(replay_buffer_config={"type": kind, "capacity": 50_000})
    if case.agents:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *args, **kwargs: "shared")

    if case.is_old:
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        config.resources(num_gpus=0).training(model={"use_lstm": case.lstm})
        if case.connectors:
            config.env_runners(observation_filter="MeanStdFilter")
        return config

    config.learners(num_learners=0)
    model = {}
    if case.lstm:
        model |= {"use_lstm": True, "max_seq_len": 20}
    if env_config.get("weather_map"):
        model["conv_filters"] = [[256, 1, 1]]
    config.rl_module(model_config=model)
    if case.connectors:
        config.env_runners(env_to_module_connector=connectors_for(connectors or case.connectors, case.agents))
    if "frames" in case.connectors:
        config.training(learner_connector=lambda *_: FrameStackingLearner(multi_agent=case.agents, num_frames=FRAMES))
    return config


def our_config(case, **env_config):
    config = stock_config(case, **env_config)
    options = options_for(case.actions, case.mask)
    if not case.bare:
        return configure(config, **options)
    register("market", options.get("head", CategoricalHead(ITEMS)))
    config.training(model={"custom_action_dist": "market"})
    if case.actions == "amount":
        config.environment(normalize_actions=False)  # as the error without it says
    return config
