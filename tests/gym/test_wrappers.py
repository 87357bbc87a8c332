import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from actiondist import SubsetHead
from actiondist_gym import BinActions, CheckMask, FlattenActions, MaskInObservation, SkipForcedSteps
from tests.envs import FORCED, Mixed, Pairs, Scripted, in_danger, taxi

PAIRS = MultiDiscrete([3, 2])


def test_taxi_gets_its_mask_in_the_observation():
    env = MaskInObservation(taxi())
    obs, info = env.reset(seed=0)
    assert env.observation_space.contains(obs)
    assert obs["action_mask"].tolist() == info["action_mask"].tolist()


@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize(
    "mask", [[True, False, True, False, True], [[1, 0, 1], [0, 1]], (np.int8([1, 0, 1]), np.int8([0, 1]))]
)
def test_per_axis_masks_come_out_flat(mask, method):
    env = MaskInObservation(Scripted(PAIRS, [mask, mask], method))
    assert env.reset()[0]["action_mask"].tolist() == [1, 0, 1, 0, 1]


def test_nested_masks_keep_their_form_and_the_last_may_be_missing():
    env = MaskInObservation(Scripted(Dict(a=Discrete(2), b=Box(0, 1)), [{"a": [1, 0]}, None]))
    assert env.observation_space.contains(env.reset()[0])
    assert env.step(None)[0]["action_mask"]["a"].tolist() == [0, 0]


def test_a_reused_array_is_copied():
    mask = np.int8([1, 1])
    obs, _ = MaskInObservation(Scripted(Discrete(2), [mask])).reset()
    mask[0] = 0
    assert obs["action_mask"].all()


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Discrete(2), None, "gave no mask"),
        (Discrete(2), [0.5, 1], "only 0 and 1"),
        (Discrete(2), [256, 1], "only 0 and 1"),
        (MultiBinary(2), [2, 1], "holds a 2"),
        (PAIRS, [[1, 1], [1, 1, 1]], "one entry per value"),
        (MultiDiscrete([2, 2]), [[1, 1], [1, 0]], "per axis or over pairs"),
    ],
)
def test_bad_masks(space, mask, message):
    with pytest.raises(ValueError, match=message):
        MaskInObservation(Scripted(space, [mask])).reset()


@pytest.mark.parametrize("options", [{"mask": "joint"}, {"mask": "axes"}, {"start": (1, -2)}])
def test_flatten_actions_moves_the_mask_along(options):
    env = FlattenActions(Pairs(options))
    obs, _ = env.reset(seed=0)
    for _ in range(8):
        assert env.observation_space.contains(obs)
        assert obs["action_mask"].tolist() == env.unwrapped.legal.ravel().tolist()
        obs, *_ = env.step(env.action_space.sample(obs["action_mask"]))
    assert not obs["action_mask"].any()
    with pytest.raises(ValueError, match="not in Discrete"):
        env.step(12)


@pytest.mark.parametrize("method", [False, True])
def test_flatten_actions_finds_the_mask_elsewhere(method):
    env = MaskInObservation(FlattenActions(Scripted(PAIRS, [[1, 0, 1, 0, 1]] * 2, method)))
    assert env.reset()[0]["action_mask"].tolist() == [0, 1, 0, 0, 0, 1]
    env.step(5)
    assert env.unwrapped.actions[0].tolist() == [2, 1]


def test_bin_actions_reaches_both_bounds():
    box = Box(np.float32([[-0.4], [0.1]]), np.float32([[0.4], [0.7]]))
    env = BinActions(Scripted(box, [None]), [3, 7])
    assert env.action_space == MultiDiscrete([3, 7])
    assert (env.action([0, 0]) == box.low).all()
    assert (env.action([2, 6]) == box.high).all()
    assert box.contains(env.action([1, 2]))
    np.testing.assert_allclose(env.action([1, 2]), [[0], [0.3]], atol=1e-7)
    for action in ([3, 0], [-1, 0], [0.5, 0], [0], 0):
        with pytest.raises(ValueError, match="is not in"):
            env.action(action)


@pytest.mark.parametrize(
    ("space", "bins", "message"),
    [(Box(0, np.inf), 3, "bounded"), (Box(0, 1), 1, "at least 2"), (Discrete(3), 3, "Box")],
)
def test_bin_actions_refusals(space, bins, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BinActions(Scripted(space, [None]), bins)


def test_check_mask_stops_an_illegal_action():
    env = CheckMask(Scripted(PAIRS, [[1] * 5, [1, 1, 1, 1, 0], [0] * 5]))
    env.reset()
    env.step([2, 1])
    with pytest.raises(ValueError, match=r"At step 1: The action \[2, 1\] is illegal on axis 1"):
        env.step([2, 1])
    assert env.step([2, 0])[2]  # the last mask may be empty
    assert env.unwrapped.actions == [[2, 1], [2, 0]]


def test_check_mask_names_the_part():
    env = CheckMask(Mixed())
    obs, _ = env.reset(seed=1)
    action = env.action_space.sample() | {"type": 3, "pair": np.argwhere(obs["action_mask"]["pair"] == 0)[0]}
    with pytest.raises(ValueError, match="At step 0: In part 'pair'.*illegal"):
        env.step(action)


def test_check_mask_reports_an_empty_axis():
    env = CheckMask(Scripted(PAIRS, [[1] * 5, [1, 1, 1, 0, 0], None]))
    env.reset()
    with pytest.raises(ValueError, match="At step 1: No legal action.*axis 1"):
        env.step([0, 0])


def test_check_mask_reports_a_mask_outside_its_space():
    env = Pairs()
    env.observation_space["action_mask"] = MultiBinary(12)
    with pytest.raises(ValueError, match="(?s)At step 0.*declared space"):
        CheckMask(env).reset()


def test_skipping_sums_every_reward():
    env = SkipForcedSteps(Scripted(Discrete(3), [None] * 7), 2, lambda t: t not in (2, 3))
    assert env.reset() == (2, {"skipped_steps": 2})
    assert env.step(0) == (3, 3.0, False, False, {"skipped_steps": 0})
    assert env.step(1) == (6, 3.0, True, False, {"skipped_steps": 2})
    assert env.unwrapped.actions == [2, 2, 0, 1, 2, 2]


def test_skipping_hides_every_dangerous_step():
    env = SkipForcedSteps(Pairs({"danger": True}), lambda obs: np.array(FORCED), in_danger)
    for seed in range(20):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            assert not in_danger(obs)
            obs, _, done, _, _ = env.step(np.argwhere(obs["action_mask"])[0])


def test_skipping_refuses_an_illegal_or_endless_rule():
    with pytest.raises(ValueError, match="illegal"):
        SkipForcedSteps(Scripted(Discrete(2), [[1, 0]] * 3), 1, lambda t: True).reset()
    with pytest.raises(ValueError, match="never act"):
        SkipForcedSteps(gym.make("CartPole-v1"), 1, lambda obs: True).reset()


def test_a_part_may_go_without_a_mask_but_not_gain_one():
    space = Dict(a=Discrete(2), b=Discrete(2))
    env = MaskInObservation(Scripted(space, [{"a": [1, 0], "b": [0, 1]}, {"a": None}, None]))
    env.reset()
    assert [mask.tolist() for mask in env.step(None)[0]["action_mask"].values()] == [[1, 1], [1, 1]]
    env = MaskInObservation(Scripted(space, [{"a": [1, 0], "b": None}, {"a": [1, 0], "b": [0, 1]}]))
    env.reset()
    with pytest.raises(ValueError, match="part 'b' that the first mask lacked"):
        env.step(None)


@pytest.mark.parametrize(("wrap", "expected"), [(CheckMask, [1, 0, 1, 1, 1]), (FlattenActions, [1, 1, 0, 0, 1, 1])])
def test_an_axis_may_go_without_a_mask(wrap, expected):
    env = MaskInObservation(wrap(Scripted(PAIRS, [(np.int8([1, 0, 1]), None)])))
    assert env.reset()[0]["action_mask"].tolist() == expected


@pytest.mark.parametrize(
    ("space", "mask", "head", "legal", "illegal"),
    [
        (Box(0, 9, (2,)), {"low": [1.5, 0], "high": [2, 9]}, None, [2, 9], [1, 5]),
        (MultiBinary(3), {"legal": [1, 1, 0], "high": 1}, None, [0, 1, 0], [0, 0, 1]),
        (MultiBinary(3), {"costs": [5, 2, 2], "high": 4}, None, [0, 1, 1], [1, 0, 0]),
        (MultiDiscrete([3, 3]), {"low": 3}, None, [1, 2], [1, 1]),
        (MultiBinary(3), {"legal": [1, 1, 1]}, SubsetHead(3, 2), [0, 1, 1], [0, 1, 0]),
    ],
)
def test_limits_are_checked_and_carried(space, mask, head, legal, illegal):
    env = CheckMask(Scripted(space, [mask] * 3), head=head)
    env.reset()
    with pytest.raises(ValueError, match="At step 0.*illegal"):
        env.step(illegal)
    env.step(legal)
    carried = MaskInObservation(Scripted(space, [mask] * 3))
    assert carried.observation_space.contains(carried.reset()[0])
    if head is None:
        with pytest.warns(UserWarning, match="last mask forbade"):
            carried.step(illegal)
