"""A task for each head whose actions are too many to list. Each raises on an illegal action, and ends on a blank mask."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from actiondist import AutoregressiveHead, MultiCategoricalHead, PerEntityHead, RankingHead


class Echo(gym.Env):
    """One step, worth 1 if the second choice repeats the first.

    The mask leaves one first choice, at random, and the network does not see the mask. Chance earns 0.25.
    """

    action_space = spaces.MultiDiscrete([4, 4])
    observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(8))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first = self.np_random.integers(4)
        return self._observe(np.int8([*np.eye(4)[self.first], 1, 1, 1, 1])), {}

    def step(self, action):
        assert action[0] == self.first, f"{action} is illegal"
        return self._observe(np.zeros(8, np.int8)), float(action[0] == action[1]), True, False, {}

    def _observe(self, mask):
        return {"x": np.ones(1, np.float32), "action_mask": mask}


class Task(gym.Env):
    """Four steps, each worth up to 1."""

    def __init__(self, config=None):
        self.observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), action_mask=self.mask_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        reward = self.judge(np.asarray(action))
        self.t += 1
        return self._observe(), float(reward), self.t == 4, False, {}

    def _observe(self):
        self.mask = self.deal(self.np_random).astype(self.mask_space.dtype)
        return {"x": np.ones(1, np.float32), "action_mask": self.mask * (self.t < 4)}


class Podium(Task):
    """Item 0 belongs first and item 1 second. Chance earns 1."""

    action_space, mask_space = spaces.MultiDiscrete([6, 6]), spaces.MultiBinary(6)

    def deal(self, random):
        return np.array([1, 1, *(random.permutation(4) < 2)])

    def judge(self, action):
        assert self.mask[action].all(), f"{action} is illegal"
        assert action[0] != action[1], f"{action} repeats an item"
        return np.mean(action == [0, 1])


class Cells(Task):
    """Two of four cells are active, and each should take its last values. Chance earns about 2."""

    action_space, mask_space = spaces.MultiDiscrete([2, 3] * 4, np.int32), spaces.MultiBinary([2, 2, 5])

    def deal(self, random):
        mask = np.array([[1, 1, *(random.permutation(2) < 1), 1]] * 4) * (random.permutation(4) < 2)[:, None]
        return mask.reshape(2, 2, 5)

    def judge(self, action):
        mask = self.mask.reshape(4, 5)
        chosen = action.reshape(4, 2)[mask.any(1)]
        assert np.take_along_axis(mask[mask.any(1)], chosen + np.array([0, 2]), 1).all(), f"{action} is illegal"
        return np.mean(chosen == [1, 2])


class Grid(Task):
    """A mask over triples that count from 1, with dead ends. Chance earns about 0.7."""

    action_space, mask_space = spaces.MultiDiscrete([2, 3, 2], start=[1, 1, 1]), spaces.MultiBinary([2, 3, 2])

    def deal(self, random):
        mask = random.random((2, 3, 2)) < 0.4
        mask[1, 2, 0] = True
        return mask

    def judge(self, action):
        assert self.mask[tuple(action - 1)], f"{action} is illegal"
        return action.tolist() == [2, 3, 1]


# The environment, its head, and a return that only a policy that has learned reaches.
TASKS = {
    "grid": (Grid, lambda: AutoregressiveHead([2, 3, 2], 16), 3.0),
    "ranking": (Podium, lambda: RankingHead(6, 2), 3.0),
    "entities": (Cells, lambda: PerEntityHead(MultiCategoricalHead([2, 3]), 4), 3.4),
}
