"""RLlib's own space for shares."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.utils.spaces.simplex import Simplex

from actiondist import SimplexHead
from actiondist_gym import CheckMask, ForceActions, PackActions, head_for, to_env_action
from actiondist_rllib import configure, load_policy
from tests.marks import slow_except
from tests.rllib.helpers import quick


class Split(gym.Env):
    """One step. The first share pays, and the last is illegal. Chance earns 0.5."""

    action_space = Simplex((3,))
    observation_space = spaces.Dict(x=spaces.Box(0, 1), action_mask=spaces.MultiBinary(3))
    obs = {"x": np.ones(1, np.float32), "action_mask": np.int8([1, 1, 0])}

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action} does not add up"
        assert action[2] == 0, f"{action} is illegal"
        return self.obs, float(action[0]), True, False, {}


@pytest.mark.parametrize("stack", slow_except(["new", "old"], "new"))
def test_ppo_learns_and_its_checkpoint_acts(build, trains, tmp_path, stack):
    head = {"new": SimplexHead(3), "old": None}[stack]
    algorithm = build(configure(quick("PPO", stack, Split), head=head))
    assert trains(algorithm, 0.8)
    algorithm.save(str(tmp_path))
    assert Split().step(load_policy(tmp_path).act(Split.obs))[1] > 0


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 2, 3)])
def test_the_default_head(shape):
    head = head_for(Simplex(shape))
    assert Simplex(shape).contains(to_env_action(head(torch.randn(head.param_size)).sample(), Simplex(shape)))


def test_the_wrappers_need_no_head():
    env = CheckMask(ForceActions(Split(), lambda obs, info: [0.25, 0.75, 0]))
    env.reset()
    with pytest.raises(ValueError, match="illegal"):
        env.step(np.float32([0.5, 0.5, 0]))
    assert env.step(np.float32([0.25, 0.75, 0]))[1] == 0.25


def test_as_a_packed_part():
    env = Split()
    env.action_space = spaces.Dict(kind=spaces.Discrete(2), shares=Simplex((3,)))
    env.observation_space = spaces.Box(0, 1)
    env = PackActions(env)
    head = head_for(env.action_space)
    action = env.action(head(torch.randn(head.param_size)).sample().numpy())
    assert env.unwrapped.action_space.contains(action)
