"""An environment that keeps its own record of every step, for comparing training, the metrics and serving with it."""

import pickle
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actiondist import BoundedHead

ITEMS = 5
WIDTH = ITEMS + 2  # of the features: the prices, the cash and the weather
LENGTH = 13  # of an episode, which divides no default size of a batch
MAX_AMOUNT = 100


class Step(NamedTuple):
    episode: str
    agent: Any
    obs: Any
    action: Any
    legal_actions: int | None


class Market(gym.Env):
    """Buy an item whose price is at most the cash, or spend an amount up to the cash. Anything else raises.

    In float64, a price may exceed the cash by less than float32 can tell. No observation depends on an action, no
    reward is 0, and episodes end by termination and by truncation in turn.

    Options:
        dtype: The observation's. "whole float32" has the values of "int32".
        actions: "item" or "amount".
        mask: "observation", "mask_fn", "method", or None, with which every action is legal.
        weather_map: Shows only the weather, as an image of one pixel.
        log: A folder for `read_log`.
    """

    def __init__(self, config, agent=None):
        self.dtype = np.dtype(config["dtype"].removeprefix("whole "))
        self.is_whole = config["dtype"].startswith("whole")
        self.is_amount = config["actions"] == "amount"
        self.mask = config["mask"]
        self.shape = (1, 1, 1) if config.get("weather_map") else (WIDTH,)
        self.log = config.get("log")
        self.agent = agent
        self.random = np.random.default_rng(list(str(agent).encode()))
        self.episodes = 0

        self.action_space = spaces.Discrete(ITEMS)
        self.mask_space = spaces.MultiBinary(ITEMS)
        if self.is_amount:
            self.action_space = spaces.Box(0, MAX_AMOUNT, (1,))
            self.mask_space = spaces.Dict(high=spaces.Box(0, MAX_AMOUNT, (1,), self.dtype))
        if self.mask == "method":
            self.action_masks = self._affordable
        self.observation_space = spaces.Box(-1000, 1000, self.shape, self.dtype)
        if self.mask == "observation":
            self.observation_space = spaces.Dict({"features": self.observation_space, "action_mask": self.mask_space})

    def reset(self, *, seed=None, options=None):
        self.episode = uuid.uuid4().hex
        self.episodes += 1
        self.t = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the space"
        legal_actions = None
        if self.is_amount:
            assert self.mask is None or float(action[0]) <= self.cash, f"{action} is more than {self.cash}"
        else:
            legal = self._affordable() | (self.mask is None)
            assert legal[action], f"item {action} is too dear"
            legal_actions = int(legal.sum())
        self._write(Step(self.episode, self.agent, self.obs, np.array(action), legal_actions))

        self.t += 1
        is_over = self.t == LENGTH
        is_truncated = is_over and self.episodes % 2 == 0
        return self._deal(), 0.1, is_over and not is_truncated, is_truncated, {}

    def _affordable(self):
        if self.is_amount:
            return {"high": np.array([self.cash], self.dtype)}
        return self.prices <= self.cash

    def _deal(self):
        prices = self.random.permutation(ITEMS) + 10.0
        cash = self.random.choice(prices)
        if self.dtype == np.float64 and cash > prices.min():
            cash -= self.random.choice([0, 1e-12])
        weather = self.random.normal(0, 20)
        if self.is_whole:
            weather = int(weather)
        features = np.array([*prices, cash, weather]).astype(self.dtype)
        self.prices = features[:ITEMS]
        self.cash = features[ITEMS]
        self.obs = features[-np.prod(self.shape) :].reshape(self.shape)
        if self.mask == "observation":
            mask = self._affordable()
            self.obs = {"features": features, "action_mask": mask if self.is_amount else mask.astype(np.int8)}
        return self.obs

    def _write(self, step):
        if self.log is not None:
            with Path(self.log, "steps.pkl").open("ab") as file:
                file.write(pickle.dumps(step))


def _latest_features(obs):
    """Also behind RLlib's PrevActionsPrevRewards, and from stacked frames."""
    if isinstance(obs, dict):
        obs = obs["_orig_obs"]
    return obs[..., -WIDTH:]


def affordable_items(obs):
    features = _latest_features(obs)
    return features[..., :ITEMS] <= features[..., ITEMS, None]


def affordable_amount(obs):
    return {"high": _latest_features(obs)[..., ITEMS, None]}


def options_for(actions, mask):
    """Those of `configure` or `policy_for`."""
    options = {}
    if actions == "amount":
        options["head"] = BoundedHead([0.0], [MAX_AMOUNT])
    if mask == "mask_fn":
        options["mask_fn"] = affordable_amount if actions == "amount" else affordable_items
    return options


def read_log(folder):
    """The steps since the last call."""
    path = Path(folder, "steps.pkl")
    steps = []
    with path.open("rb") as file:
        while file.peek():
            steps.append(pickle.load(file))
    path.unlink()
    return steps


def whole_episodes(steps):
    by_episode = {}
    for step in steps:
        by_episode.setdefault(step.episode, []).append(step)
    return [episode for episode in by_episode.values() if len(episode) == LENGTH]


def assert_metrics_count(metrics, steps):
    counts = [step.legal_actions for step in steps]
    assert metrics["forced_fraction"] == pytest.approx(counts.count(1) / len(counts))
    if None in counts:
        assert "legal_actions" not in metrics
    else:
        assert metrics["legal_actions"] == pytest.approx(np.mean(counts))


def assert_rows_among(rows, others, tolerance=1e-4):
    assert len(rows) > 0
    distances = torch.cdist(rows.double(), others.double(), p=torch.inf)
    assert distances.amin(1).max() <= tolerance
