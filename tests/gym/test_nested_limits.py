"""Masks whose numbers nest, with starts or several resources, through each wrapper."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actiondist import BudgetHead, ConstrainedHead, SubsetHead
from actiondist.constraints import Sum
from actiondist_gym import CheckMask, Decoder, Force, ForceActions, MaskInObservation, PackActions, to_env_action


class Quota(gym.Env):
    """Three bits, of which at most `3 - step` may be set. The mask is in the info."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, write_mask, action_space):
        self.write_mask = write_mask
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {"action_mask": self.write_mask(0)}

    def step(self, action):
        assert np.sum(action) <= 3 - self.t, f"{action} is illegal"
        self.t += 1
        return np.zeros(1, np.float32), 0.0, self.t == 3, False, {"action_mask": self.write_mask(self.t)}


def constrained():
    return ConstrainedHead([2] * 3, {"used": Sum([0, 1] * 3, high=3, starts=range(4))})


def subset():
    return SubsetHead(3, {"weight": (0, 6), "count": (0, 3)})


def weights(t):
    return {"weight": {"costs": [2, 2, 2], "high": 6 - 2 * t}}


CASES = {
    "start": (constrained, lambda t: {"start": {"used": t}}),
    "start and flags": (constrained, lambda t: {"legal": np.ones(6, np.int8), "start": {"used": t}}),
    "resources": (subset, weights),
    "resources and flags": (subset, lambda t: {"legal": np.ones(3, np.int8), **weights(t)}),
}
SPACES = [spaces.MultiDiscrete([2] * 3), spaces.MultiBinary(3)]


def totals_of_an_episode(env, head, **options):
    """The number of bits that a policy sets at each step, if it wants them all."""
    decoder = Decoder(env.observation_space, env.action_space, head=head, **options)
    params = torch.tensor([0.0, 30.0] * 3)
    if head.param_size == 3:
        params = params[1::2]
    obs, _ = env.reset()
    totals = []
    for _ in range(3):
        assert env.observation_space.contains(obs)
        action = to_env_action(decoder.policy(params, obs).sample(), env.action_space)
        totals.append(action.sum())
        obs, *_ = env.step(action)
    return totals


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("outer", [gym.Wrapper, PackActions])
@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_through_the_wrappers(name, space, outer):
    make_head, write_mask = CASES[name]
    head = make_head()

    def env():
        return CheckMask(Quota(write_mask, space), head=head)

    def rule(obs, info):
        return [0, 0, 1] if inner.unwrapped.t == 1 else None

    assert totals_of_an_episode(outer(MaskInObservation(env())), head) == [3, 2, 1]
    force = Force([0, 1, 0], lambda obs: obs["observations"][:, 0] == 0)
    assert totals_of_an_episode(outer(MaskInObservation(env())), head, force=force) == [1, 1, 1]
    for inner in (env(), MaskInObservation(env())):
        assert totals_of_an_episode(outer(ForceActions(inner, rule, head=head)), head) == [3, 1, 1]


def test_check_mask_judges_each_resource_without_a_head():
    env = CheckMask(Quota(lambda t: weights(1), spaces.MultiBinary(3)))
    env.reset()
    with pytest.raises(ValueError, match="costs for 'weight' add up to 6"):
        env.step(np.ones(3, np.int8))


def test_check_mask_asks_for_the_head_that_reads_starts():
    env = CheckMask(Quota(CASES["start"][1], SPACES[0]))
    with pytest.raises(ValueError, match="pass it as head="):
        env.reset()


@pytest.mark.parametrize(
    ("head", "first"),
    [(constrained(), {"start": {"used": 0}}), (BudgetHead([2] * 3, (0, 3)), {"low": 0})],
    ids=["start", "low"],
)
def test_a_number_that_is_left_out_forbids_nothing(head, first):
    number = spaces.Box(0, 3, (1,))
    mask_space = spaces.Dict(low=number) if "low" in first else spaces.Dict(start=spaces.Dict(used=number))
    env = MaskInObservation(Quota(lambda t: {} if t else first, SPACES[0]), mask_space=mask_space)
    env.reset()
    obs, *_ = env.step(np.zeros(3, int))
    policy = Decoder(env.observation_space, env.action_space, head=head).policy(torch.zeros(6), obs)
    assert policy.log_count().exp().item() == pytest.approx(8)
