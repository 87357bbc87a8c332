"""`MatchingHead` and `SimplexHead` behind the wrappers and the decoder."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actiondist import MatchingHead, SimplexHead
from actiondist_gym import CheckMask, Decoder, ForceActions, MaskInObservation, to_env_action

PAIRS = np.int8([[1, 1], [0, 1], [1, 1]])
FLEET = spaces.MultiDiscrete([3] * 3)
SHARES = spaces.Box(0, 1, (3,))

# The head, the action space, the mask, a legal action, and illegal ones.
CASES = {
    "pairs": (MatchingHead(3, 2), FLEET, PAIRS, [2, 1, 0], [[0, 1, 1], [2, 0, 2]]),
    "no mask": (MatchingHead(3, 2), FLEET, None, [2, 1, 0], []),
    "committed": (MatchingHead(3, 2), FLEET, {"legal": PAIRS, "forced": [-1, -1, 0]}, [2, 1, 0], [[2, 1, 2]]),
    "no idling": (MatchingHead(2, 3, idle=False), spaces.MultiDiscrete([3] * 2), [1, 0, 1], [2, 0], [[0, 0], [1, 2]]),
    "free shares": (SimplexHead(3), SHARES, None, [0.25, 0, 0.75], []),
    "flags": (SimplexHead(3), SHARES, [1, 0, 1], [0.25, 0, 0.75], [[0.5, 0.25, 0.25], [0.5, 0, 0.25]]),
    "caps": (SimplexHead(3), SHARES, {"high": [0.5, 0.5, 0.5]}, [0.25, 0.5, 0.25], [[0.25, 0, 0.75], [0, 0, 0.5]]),
    "one cap": (SimplexHead(3), SHARES, {"high": np.full(3, 0.4), "total": 0.7}, [0.4, 0.3, 0], [[0.4, 0.3, 0.3]]),
    "total": (SimplexHead(3), SHARES, {"total": 0.5}, [0.25, 0, 0.25], [[0.25, 0, 0.75]]),
}
MASKED = [name for name, case in CASES.items() if case[2] is not None]


class Still(gym.Env):
    observation_space = spaces.Box(0, 1)

    def __init__(self, action_space, mask):
        self.action_space = action_space
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, self.info


def act(env, head):
    obs, _ = env.reset()
    policy = Decoder(env.observation_space, env.action_space, head=head).policy(torch.randn(head.param_size), obs)
    action = policy.sample()
    env.step(to_env_action(action, env.action_space))
    return action, policy.log_prob(action)


@pytest.mark.parametrize("name", MASKED)
def test_check_mask(name):
    head, space, mask, legal, illegal = CASES[name]
    env = CheckMask(MaskInObservation(Still(space, mask)), head=head)
    assert act(env, head)[1].isfinite()
    env.step(np.array(legal, space.dtype))
    for action in illegal:
        with pytest.raises(ValueError, match="illegal"):
            env.step(np.array(action, space.dtype))


@pytest.mark.parametrize("name", CASES)
def test_force_actions(name):
    head, space, mask, legal, _ = CASES[name]
    env = CheckMask(ForceActions(Still(space, mask), lambda obs, info: legal, head=head), head=head)
    action, log_prob = act(env, head)
    assert action.tolist() == pytest.approx(legal)
    assert log_prob == 0
    env = CheckMask(ForceActions(Still(space, mask), None, head=head), head=head)
    assert act(env, head)[1] != 0


def metrics_of(head, space, masks):
    observation_space = spaces.Dict(x=spaces.Box(0, 1), action_mask=spaces.MultiBinary(np.shape(masks)[1:]))
    decoder = Decoder(observation_space, space, head=head)
    obs = {"x": torch.zeros(len(masks), 1), "action_mask": torch.tensor(masks)}
    decoder.meter.add(decoder.distribution, decoder(torch.zeros(len(masks), head.param_size), obs))
    return decoder.meter.read().metrics()


def test_the_metrics():
    one_pair_each = [[[1, 0], [0, 1], [0, 0]], [[0, 0]] * 3]
    expected = {"legal_actions": 2.5, "forced_fraction": 0.5, "normalized_entropy": 1.0}
    assert metrics_of(MatchingHead(3, 2), FLEET, one_pair_each) == pytest.approx(expected)
    assert metrics_of(SimplexHead(3), SHARES, [[1, 1, 0], [0, 1, 0]]) == {"forced_fraction": 0.5}


def test_shares_are_not_clipped_in_silence():
    with pytest.raises(ValueError, match="put its bounds in the mask"):
        metrics_of(SimplexHead(3), spaces.Box(0, 0.4, (3,)), [[1, 1, 1]] * 50)


def test_a_total_needs_a_head():
    env = MaskInObservation(Still(SHARES, {"total": 0.5}))
    with pytest.raises(ValueError, match="pass a SimplexHead"):
        Decoder(env.observation_space, env.action_space)


@pytest.mark.parametrize("high", [0.4, [0.4] * 3, (0.4, 0.3, 0.4)])
def test_mask_fn_may_give_limits_that_all_rows_share(high):
    decoder = Decoder(spaces.Box(0, 1), SHARES, head=SimplexHead(3), mask_fn=lambda obs: {"high": high, "total": 0.9})
    live = torch.tensor([True, False, True])
    action = decoder.distribution(decoder(5 * torch.randn(3, 6), torch.zeros(3, 1), live=live)).sample()[live]
    assert (action <= torch.tensor(high)).all()
    assert action.sum(-1).tolist() == pytest.approx([0.9, 0.9])


def test_mask_fn_may_not_give_one_rows_limits_for_all():
    with pytest.raises(ValueError, match="for each of the 3 rows"):
        Decoder(spaces.Box(0, 1), SHARES, head=SimplexHead(3), mask_fn=lambda obs: {"high": obs[0, 0]})
