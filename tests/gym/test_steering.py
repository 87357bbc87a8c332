"""ForceActions, the metrics, and edits in a space's own coordinates."""

import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actiondist import AutoregressiveHead, CategoricalHead, CompositeHead, RankingHead, SubsetHead
from actiondist_gym import CheckMask, Decoder, ForceActions, head_for, to_env_action
from tests.envs import FORCED, Elsewhere, Mixed, More, Pairs, Scripted, taxi
from tests.tasks import TASKS, Cells

SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 2]),
    spaces.MultiDiscrete([1, 2, 3]),
    spaces.MultiDiscrete([[2, 3], [3, 2]], np.int32, start=[[1, 1], [0, 5]]),
    spaces.MultiBinary(1),
    spaces.MultiBinary(2),
    spaces.Box(-2, 2, (2,), np.int16),
    spaces.Dict(b=spaces.Discrete(2), a=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3, start=1)])),
]


def policy_on(env, obs, **options):
    decoder = Decoder(env.observation_space, env.action_space, **options)
    assert env.observation_space.contains(obs)
    return decoder.policy(torch.randn(decoder.head.param_size), obs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_edits_give_actions_of_the_space(space):
    head = head_for(space)
    policy = head(torch.randn(head.param_size))
    for greedy in (policy.top_k(1), policy.top_p(0.01), policy.epsilon_greedy(0)):
        torch.testing.assert_close(greedy.sample(), policy.mode)
    if not isinstance(space, spaces.Dict):
        assert policy.relaxed_sample().shape == policy.probs.shape
        assert policy.marginal(-1).mode == policy.mode.flatten()[-1]


@pytest.mark.parametrize("space", [*SPACES, spaces.Box(-1, 3, (2,))], ids=str)
def test_a_mask_is_added(space):
    space.seed(0)
    answers = [action := space.sample(), None]
    env = ForceActions(More({"actions": space}), lambda obs, info: answers.pop(0))
    forced, free = (policy_on(env, env.reset()[0]) for _ in range(2))
    np.testing.assert_equal(to_env_action(forced.sample(), space), action)
    assert forced.entropy() == forced.log_prob(action) == 0
    assert all(free.log_prob(space.sample()).isfinite() for _ in range(20))


@pytest.mark.parametrize(
    ("make", "action", "options"),
    [
        (Pairs, FORCED, dict),
        (lambda: Pairs({"mask": "axes", "start": (1, 1)}), (3, 1), dict),
        (Mixed, {"type": 3, "pair": (1, 2), "power": [12.0], "extras": ([1, 0], [[-1, -3]])}, dict),
        (Cells, [1, 2] * 4, TASKS["entities"][1]),
    ],
)
def test_a_mask_is_narrowed_and_the_rule_is_asked_once_per_step(make, action, options):
    asked = []

    def rule(obs, info):
        asked.append(obs)
        return action if len(asked) % 2 else None

    env, done, steps = ForceActions(make(), rule, **options()), False, 0
    obs, _ = env.reset(seed=0)
    while not done:
        steps, policy = steps + 1, policy_on(env, obs, **options())
        assert len(asked) == steps
        if steps % 2:
            assert policy.entropy() == policy.log_prob(action) == 0
        elif make is not Mixed:
            np.testing.assert_equal(obs, asked[-1])
        obs, _, done, _, _ = env.step(to_env_action(policy.sample(), env.action_space))
    assert len(asked) == steps


def test_a_rule_may_leave_parts_to_the_policy():
    env = ForceActions(Mixed(), lambda obs, info: {"type": 3})
    policy = policy_on(env, env.reset(seed=0)[0])
    assert [part.entropy().item() == 0 for part in policy.parts.values()] == [True, False, False, False]


@pytest.mark.parametrize("method", [False, True])
def test_a_mask_from_elsewhere(method):
    masks = [np.int8([[1, 1, 0], [0, 1, 1]])] * 3
    env = ForceActions(Scripted(spaces.MultiDiscrete([2, 3]), masks, method), lambda t, info: (1, 2) if t else None)
    assert env.reset()[0]["action_mask"].tolist() == masks[0].tolist()
    obs, *_, info = env.step((0, 0))
    only = [[0, 0, 0], [0, 0, 1]]
    assert obs["action_mask"].tolist() == env.action_masks().tolist() == np.int8(info.get("action_mask", only)).tolist()
    assert obs["action_mask"].tolist() == only
    with pytest.warns(UserWarning, match="another action than its rule gave"):
        env.step((0, 0))


def test_refusals():
    with pytest.raises(ValueError, match="rule of ForceActions gave 5, which the mask forbids"):
        ForceActions(taxi(), lambda obs, info: 5).reset(seed=0)
    (forgetful := ForceActions(Scripted(spaces.Discrete(2), [[1, 0], None, None]), None)).reset()
    with pytest.raises(ValueError, match="gave no mask"):
        forgetful.step(0)
    with pytest.raises(ValueError, match="gave False"):
        ForceActions(taxi(), lambda obs, info: obs < 0 and 1).reset()
    with pytest.raises(ValueError, match="valid_actions"):
        ForceActions(Elsewhere({"place": "valid_actions"}), None)
    with pytest.raises(ValueError, match="looks like a mask"):
        ForceActions(Pairs({"key": "mask"}), None)
    with pytest.raises(TypeError, match="Wrap each"):
        ForceActions(gym.make_vec("CartPole-v1"), None)


def test_a_pickle_goes_on_in_the_middle_of_an_episode():
    env = CheckMask(ForceActions(Scripted(spaces.Discrete(2), [[1, 1], [0, 1], [1, 0], [1, 1]]), None))
    env.reset()
    env.step(0)
    assert pickle.loads(pickle.dumps(env)).step(1)[0]["action_mask"].tolist() == [1, 0]


CONDITIONAL = CompositeHead((CategoricalHead(2), CategoricalHead(3)), only_if={1: (0, 1)})


@pytest.mark.parametrize(
    ("head", "masks", "counts"),
    [
        (CategoricalHead(3), [[1, 1, 1], [0, 1, 0], [1, 1, 0]], [3, 1, 2]),
        (head_for(spaces.MultiDiscrete([2, 3])), [[1, 1, 1, 1, 1], [1, 0, 0, 0, 1], [1, 0, 1, 1, 0]], [6, 1, 2]),
        (SubsetHead(4, 2), [[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]], [6, 1, 3]),
        (RankingHead(3, 1), [[1, 1, 1], [0, 1, 0], [1, 1, 0]], [3, 1, 2]),
        (CONDITIONAL, ([[1, 1], [1, 0], [0, 1]], [[1, 1, 1]] * 3), [4, 1, 3]),
        (AutoregressiveHead([2, 2], 4), [[[1, 1], [1, 1]], [[0, 0], [1, 0]], [[1, 0], [0, 1]]], [4, 1, 2]),
    ],
)
def test_the_metrics(head, masks, counts):
    meter = Decoder(spaces.Discrete(1), spaces.Discrete(1)).meter
    masks = tuple(map(torch.tensor, masks)) if isinstance(masks, tuple) else torch.tensor(masks)
    logits = head.logits(torch.randn(3, head.param_size), masks).detach()
    state = torch.get_rng_state()
    for _ in range(300):
        meter.add(head.distribution, torch.cat([logits, logits * math.nan]), live=torch.arange(6) < 3)
    metrics = meter.read().metrics()
    assert torch.equal(state, torch.get_rng_state())
    entropy = head.distribution(logits).entropy()
    shares = [entropy[row].item() / math.log(counts[row]) for row in (0, 2)]
    expected = {"legal_actions": np.mean(counts), "forced_fraction": 1 / 3, "normalized_entropy": np.mean(shares)}
    assert metrics == pytest.approx(expected, rel=1e-5)
    meter.clear()
    assert meter.read().metrics() == {}
