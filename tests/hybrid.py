"""Environments with hybrid actions, and with limits on integer actions. Each raises on an illegal action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from actiondist import AutoregressiveHead, BoundedHead, BudgetHead, CategoricalHead, CompositeHead

KINDS = ("walk", "turn", "kick")
BOXES = {"walk": (0.0, 5.0), "turn": (-180.0, 180.0), "kick": (10.0, 20.0)}


class Moves(gym.Env):
    """Four steps. The cue names a kind of move, which pays up to 1 as its parameter nears its upper limit.

    One other kind is illegal on each step. Chance earns about 1. The cue is far from 0, for VecNormalize.
    """

    def __init__(self, config=None):
        boxes = {kind: spaces.Box(*BOXES[kind], (1,)) for kind in KINDS}
        # In keyword form, which keeps this order. That of the heads below is another.
        self.action_space = spaces.Dict(**boxes, kind=spaces.Discrete(3))
        limits = {kind: spaces.Dict(low=box, high=box) for kind, box in boxes.items()}
        masks = spaces.Dict(kind=spaces.MultiBinary(3), **limits)
        self.observation_space = spaces.Dict(cue=spaces.Box(100, 101, (3,)), action_mask=masks)
        self.taken = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the space"
        assert self.mask["kind"][action["kind"]], f"{action} has an illegal kind"
        kind = KINDS[action["kind"]]
        low, high = self.mask[kind]["low"], self.mask[kind]["high"]
        assert low <= action[kind] <= high, f"{action} is outside its limits"
        reward = (action["kind"] == self.cue) * ((action[kind] - low) / (high - low)).item()
        self.taken.append((self.cue, action))
        self.t += 1
        return self._deal(), float(reward), self.t == 4, False, {}

    def _deal(self):
        random = self.np_random
        self.cue, illegal, _ = random.permutation(3)
        self.mask = {"kind": np.int8(np.arange(3) != illegal)}
        for kind, (bottom, top) in BOXES.items():
            low, high = bottom + (top - bottom) * np.array([random.uniform(0, 0.3), random.uniform(0.6, 1)])
            self.mask[kind] = {"low": np.float32([low]), "high": np.float32([high])}
        return {"cue": np.float32(100 + (np.arange(3) == self.cue)), "action_mask": self.mask}


def parts():
    return {"kind": CategoricalHead(3)} | {kind: BoundedHead([low], [high]) for kind, (low, high) in BOXES.items()}


ONLY_IF = {kind: ("kind", value) for value, kind in enumerate(KINDS)}
HEADS = {
    "default": lambda: None,
    "only_if": lambda: CompositeHead(parts(), only_if=ONLY_IF),
    "autoregressive": lambda: AutoregressiveHead(parts(), 16, only_if=ONLY_IF),
}


class Stock(gym.Env):
    """Four steps, each worth the share of the stock that is ordered. The action space counts from 1."""

    def __init__(self, config=None):
        self.action_space = (config or {}).get("actions", spaces.MultiDiscrete([6, 6], start=[1, 1]))
        limit = spaces.Box(0, 9, (2,), np.int32)
        self.observation_space = spaces.Dict(x=spaces.Box(0, 1), action_mask=spaces.Dict(low=limit, high=limit))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the space"
        assert ((self.low <= action) & (action <= self.high)).all(), f"{action} is illegal"
        reward = np.mean(action == np.minimum(self.high, 6))
        self.t += 1
        return self._deal(), float(reward), self.t == 4, False, {}

    def _deal(self):
        self.low, self.high = self.np_random.integers([[0], [3]], [[3], [10]], (2, 2), np.int32)
        mask = {"low": self.low * (self.t < 4), "high": self.high * (self.t < 4)}
        return {"x": np.ones(1, np.float32), "action_mask": mask}


class Suppliers(gym.Env):
    """One step. The first three axes must add up to 3 and the last two to 2. The last axis of each group pays."""

    action_space = spaces.MultiDiscrete([4, 4, 4, 3, 3])
    observation_space = spaces.Dict(x=spaces.Box(0, 1), action_mask=spaces.MultiBinary(18))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.closed = self.np_random.integers(2)  # a site that may take nothing
        mask = np.ones(18, np.int8)
        mask[4 * self.closed + 1 : 4 * self.closed + 4] = 0
        self.obs = {"x": np.ones(1, np.float32), "action_mask": mask}
        return self.obs, {}

    def step(self, action):
        assert (action[:3].sum(), action[3:].sum(), action[self.closed]) == (3, 2, 0), f"{action} is illegal"
        return self.obs, float(action[2] + action[4]) / 5, True, False, {}


def suppliers():
    return CompositeHead({"north": BudgetHead([4] * 3, 3), "east": BudgetHead([3] * 2, 2)})
