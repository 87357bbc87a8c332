"""Small environments that raise on any illegal action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from actiondist import LegalIndices

FORCED = (2, 0)
TARGETS = [(0, 3), (1, 1)]


def in_danger(obs):
    return (obs["features"] if isinstance(obs, dict) else obs)[..., 2] > 0.5


class Pairs(gym.Env):
    """Eight steps, each worth 1 for the pair that the context points to. Random play earns about 2.

    Options: `mask` is "joint", "axes" or None; `danger` adds steps on which only FORCED may be played;
    `discrete` numbers the pairs; `start` shifts them; `empty_at` blanks the mask on a live step.
    """

    def __init__(self, config=None):
        self.config = dict(config or {})
        self.kind, self.key = self.config.get("mask", "joint"), self.config.get("key", "action_mask")
        self.start = np.array(self.config.get("start", (0, 0)))
        self.discrete = self.config.get("discrete")
        self.action_space = spaces.Discrete(12) if self.discrete else spaces.MultiDiscrete([3, 4], start=self.start)
        self.observation_space = spaces.Box(0, 1, (3,), np.float32)
        if self.kind:
            self.shape = (12,) if self.discrete else (3, 4) if self.kind == "joint" else (7,)
            # In keyword form, which leaves the keys unsorted.
            self.observation_space = spaces.Dict(
                features=self.observation_space, **{self.key: spaces.Box(0, 1, self.shape, np.int8)}
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the space"
        pair = divmod(int(action), 4) if self.discrete else tuple(action - self.start)
        assert self.legal[pair], f"{pair} is illegal"
        assert not self.danger or pair == FORCED, f"{pair} was played in danger"
        reward = float(self.danger or pair == TARGETS[self.context])
        self.t += 1
        return self._deal(), reward, self.t == 8, False, {}

    def _deal(self):
        random = self.np_random
        self.context, self.danger = (random.integers(2), bool(self.config.get("danger")) and random.random() < 0.15)
        rows, columns = random.random(3) < 0.5, random.random(4) < 0.5
        self.legal = random.random((3, 4)) < 0.5 if self.kind else np.ones((3, 4), bool)
        for row, column in (TARGETS[self.context], FORCED):
            self.legal[row, column] = rows[row] = columns[column] = True
        features = np.array([self.context, 1 - self.context, self.danger], np.float32)
        if not self.kind:
            return features
        mask = self.legal
        if self.kind == "axes":
            mask, self.legal = np.concatenate([rows, columns]), np.outer(rows, columns)
        blank = self.t in (8, self.config.get("empty_at"))
        return {"features": features, self.key: mask.reshape(self.shape).astype(np.int8) * (not blank)}


class Mixed(gym.Env):
    """A nested action with every kind of part. Eight steps, each worth up to 3."""

    def __init__(self, config=None):
        self.action_space = spaces.Dict(
            type=spaces.Discrete(3, start=1),
            pair=spaces.MultiDiscrete([2, 3], dtype=np.int32),
            power=spaces.Box(10, 20, (1,), np.float64),
            extras=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-3, -1, (1, 2), np.int16)]),
        )
        masks = spaces.Dict(type=spaces.MultiBinary(3), pair=spaces.MultiBinary([2, 3]))
        self.observation_space = spaces.Dict(clock=spaces.Discrete(9), action_mask=masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._deal(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the space"
        assert (action["power"].dtype, action["pair"].dtype, action["extras"][0].dtype) == (
            np.float64,
            np.int32,
            np.int8,
        )
        assert self.mask["type"][action["type"] - 1]
        assert self.mask["pair"][tuple(action["pair"])]
        reward = float(action["type"] == 3) + (tuple(action["pair"]) == (1, 2)) + (action["power"][0] - 10) / 10
        self.t += 1
        return self._deal(), reward, self.t == 8, False, {}

    def _deal(self):
        self.mask = {
            key: (self.np_random.random(shape) < 0.6).astype(np.int8) for key, shape in (("type", 3), ("pair", (2, 3)))
        }
        self.mask["type"][2] = self.mask["pair"][1, 2] = 1
        return {"clock": self.t, "action_mask": {key: mask * (self.t < 8) for key, mask in self.mask.items()}}


class Scripted(gym.Env):
    """Plays back a list of masks, through the info or through `action_masks()`, and records the actions."""

    observation_space = spaces.Discrete(100)

    def __init__(self, action_space, masks, method=False):
        self.action_space, self.masks, self.method, self.actions = action_space, masks, method, []
        if method:
            self.action_masks = lambda: self.masks[self.t]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, self._info()

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        return self.t, 1.0, self.t == len(self.masks) - 1, False, self._info()

    def _info(self):
        return {} if self.method or self.masks[self.t] is None else {"action_mask": self.masks[self.t]}


class More(gym.Env):
    """One step, worth the sum of the action."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, config):
        self.action_space = config["actions"]

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(np.sum(action)), True, False, {}


def taxi():
    """Taxi, under whichever version number this Gymnasium has."""
    return gym.make(next(name for name in gym.registry if name.startswith("Taxi-")))


class Elsewhere(gym.Env):
    """Keeps its mask in the `place` that the config names: flags or a list of actions, in the info or a method."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def __init__(self, config):
        self.place = config["place"]
        if self.place not in ("valid_actions", "action_mask"):
            setattr(self, self.place, self._mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._deal()

    def step(self, action):
        assert self.legal[action], f"{action} is illegal"
        self.t += 1
        obs, info = self._deal()
        return obs, 1.0, self.t == 8, False, info

    def _mask(self):
        return self.legal if "mask" in self.place else np.flatnonzero(self.legal).tolist()

    def _deal(self):
        self.legal = self.np_random.permutation(4) < self.np_random.integers(1, 4)
        return np.zeros(1, np.float32), {} if hasattr(self, self.place) else {self.place: self._mask()}


class Recall(gym.Env):
    """Three steps. The first shows which of two actions pays on the last. Without memory, that earns 0.5."""

    action_space = spaces.Discrete(4, start=1)
    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), action_mask=spaces.MultiBinary(4))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return self._deal(), {}

    def step(self, action):
        assert self.legal[action - 1], f"{action} is illegal"
        self.t += 1
        done = self.t == 3 or (self.t == 2 and self.np_random.random() < 0.3)  # so that sequences need padding
        return self._deal(), float(done and action == 3 + self.cue), done, False, {}

    def _deal(self):
        self.legal = np.int8([*self.np_random.permutation(2), 1, 1])
        return {"cue": np.float32([(2 * self.cue - 1) * (self.t == 0)]), "action_mask": self.legal * (self.t < 3)}


class Guide:
    """A rule that takes over with a chance that falls from 1 to 0 over `steps` of one environment."""

    def __init__(self, steps):
        self.steps, self.asked, self.random = steps, 0, np.random.default_rng(0)

    def __call__(self, obs, info):
        self.asked += 1
        return TARGETS[int(obs["features"][0])] if self.random.random() > self.asked / self.steps else None


class Listed(gym.ObservationWrapper):
    """Pairs that lists its legal pairs by number. Padding and the final observation hold zeros."""

    def __init__(self, config=None):
        super().__init__(Pairs(config))
        features = self.env.observation_space["features"]
        self.observation_space = spaces.Dict(features=features, legal=spaces.Box(-1, 11, (12,), np.int16))

    def observation(self, obs):
        legal = np.where(obs["action_mask"].ravel(), np.arange(12), -1)[::-1] * obs["action_mask"].any()
        return {"features": obs["features"], "legal": legal.astype(np.int16)}


BY_INDICES = {"mask_fn": lambda obs: LegalIndices(obs["legal"]), "feature_keys": ["features"]}
