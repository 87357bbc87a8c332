"""`MaskInObservation` takes the mask from wherever it is, and notices when it is ignored."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from actiondist import CategoricalHead, mask_from_indices
from actiondist_gym import CheckMask, Decoder, FlattenActions, ForceActions, MaskInObservation
from tests.envs import Elsewhere, Pairs, Scripted

pytestmark = pytest.mark.filterwarnings("error::UserWarning:actiondist")


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("valid_action_mask", "valid_action_mask"),
        ("legal_actions", "legal_actions"),
        ("valid_actions", "valid_actions"),
        ("valid_actions", lambda env, obs, info: mask_from_indices(info["valid_actions"], 4)),
        ("action_masks", None),
    ],
)
def test_sources(place, source):
    env = MaskInObservation(gym.wrappers.TimeLimit(Elsewhere({"place": place}), 9), source=source)
    obs, _ = env.reset(seed=0)
    for _ in range(8):
        assert env.observation_space.contains(obs)
        assert obs["action_mask"].tolist() == env.unwrapped.legal.tolist()
        obs, *_ = env.step(env.action_space.sample(obs["action_mask"]))


@pytest.mark.parametrize("place", ["valid_action_mask", "legal_actions", "valid_actions", "action_masks"])
def test_the_suggested_wrapper_works(place):
    env = Elsewhere({"place": place})
    with warnings.catch_warnings(), pytest.raises((ValueError, UserWarning), match="cannot see") as told:  # noqa: PT012
        warnings.simplefilter("error")
        Decoder(env.observation_space, env.action_space).check_environment(env, env.reset()[1])
    fix = str(told.value).partition("actiondist_gym.")[2].partition(", or pass")[0]
    assert eval(fix).reset()[0]["action_mask"].tolist() == env.legal.tolist()


def test_a_wrong_or_doubtful_source():
    with pytest.raises(ValueError, match="no mask through source='typo'"):
        MaskInObservation(Elsewhere({"place": "valid_actions"}), source="typo")
    env = Scripted(Discrete(2), [None])
    env.valid_actions = lambda: [0, 1]
    with pytest.raises(ValueError, match="flags or a list of legal actions"):
        MaskInObservation(env, source="valid_actions")


def test_an_illegal_action_warns_once_and_goes_through():
    env = MaskInObservation(Scripted(MultiDiscrete([2, 3], start=[1, 1]), [[1, 0, 0, 1, 1]] * 5))
    env.reset()[0]["action_mask"][:] = 0  # which must not confuse it
    env.step([1, 2])
    with pytest.warns(UserWarning, match=r"action \[1, 1\] is illegal on axis 1.*flattens, stacks or normalises"):
        env.step([1, 1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env.step([2, 1])
    assert env.unwrapped.actions == [[1, 2], [1, 1], [2, 1]]


def test_a_row_per_axis_from_maskable_ppo_is_told_and_both_fixes_work():
    def make():
        return Scripted(MultiDiscrete([2, 2]), [np.int8([[1, 0], [0, 1]])] * 2, method=True)

    with pytest.warns(UserWarning, match="MaskablePPO reads it as a row per axis"):
        MaskInObservation(make())
    per_axis = MaskInObservation(make(), source=lambda env, obs, info: tuple(env.unwrapped.action_masks()))
    pairs = MaskInObservation(make(), mask_space=MultiBinary([2, 2]))
    flat = [FlattenActions(env).reset()[0]["action_mask"].tolist() for env in (per_axis, pairs)]
    assert flat == [[0, 1, 0, 0], [1, 0, 0, 1]]


def test_check_mask_lets_autoreset_reset():
    env = CheckMask(gym.wrappers.Autoreset(Scripted(Discrete(2), [[1, 0], [0, 0]])))
    env.reset()
    assert [env.step(action)[0] for action in (0, 1, 0, 1)] == [1, 0, 1, 0]
    with pytest.raises(ValueError, match="At step 0.*illegal"):
        env.step(1)


def test_a_million_flattened_actions():
    env = FlattenActions(Scripted(MultiDiscrete([1000, 1000], start=[1, 0]), [None]))
    compared = []

    class Counting(np.int64):
        def __eq__(self, other):
            compared.append(other)
            return super().__eq__(other)

    assert env.action(Counting(999_998)).tolist() == [1000, 998]
    assert len(compared) < 10
    for action in (-1, 0.5, [0, 1]):
        with pytest.raises(ValueError, match="not in Discrete"):
            env.action(action)


def test_pettingzoo_in_turns_and_at_once():
    pytest.importorskip("pettingzoo")
    from pettingzoo import AECEnv, ParallelEnv

    from tests.multi_agent_envs import ParallelInfos, TicTacToeInfos

    env = pickle.loads(pickle.dumps(MaskInObservation(ParallelInfos())))
    assert isinstance(env, ParallelEnv)
    obs, _ = env.reset()
    while env.agents:
        obs, *_ = env.step({agent: env.action_space(agent).sample(obs[agent]["action_mask"]) for agent in env.agents})
        assert all(env.observation_space(agent).contains(obs[agent]) for agent in obs)

    env, moves = MaskInObservation(TicTacToeInfos()), 0
    assert isinstance(env, AECEnv)
    env.reset()
    for agent in env.agent_iter():
        obs, _, done, _, _ = env.last()
        assert env.observation_space(agent).contains(obs)
        env.step(None if done else env.action_space(agent).sample(obs["action_mask"]))
        moves += not done
    assert moves >= 5


def test_the_observations_own_mask_applies_too():
    env = MaskInObservation(Pairs(), nest=False, source=lambda env, obs, info: np.int8([[1, 1, 0, 1]] * 3))
    assert (env.reset(seed=0)[0]["action_mask"] == env.unwrapped.legal * [1, 1, 0, 1]).all()


def test_other_places_that_are_told():
    def check(env, **options):
        Decoder(env.observation_space, env.action_space, **options).check_environment(env)

    with pytest.warns(UserWarning, match="a wrapper flattens or drops it"):
        check(gym.wrappers.FlattenObservation(Pairs()))
    with pytest.warns(UserWarning, match=r"action_masks\(\)"):
        check(Elsewhere({"place": "action_masks"}), mask_fn=lambda obs: torch.ones(len(obs), 4))
    env = Scripted(Discrete(2), [None])
    env.action_mask = [0, 1]
    with pytest.warns(UserWarning, match="source='action_mask'"):
        check(env)
    assert MaskInObservation(env, source="action_mask").reset()[0]["action_mask"].tolist() == [0, 1]


@pytest.mark.parametrize("head", [None, CategoricalHead(3)])
@pytest.mark.parametrize("key", ["legal", "legal_moves", "allowed_actions"])
def test_a_key_that_may_hold_a_mask_is_told_and_both_fixes_work(key, head):
    observations = Dict({"board": Box(0, 1), key: MultiBinary(3)})
    with pytest.warns(UserWarning, match=f"Pass mask_key='{key}' to the policy.*mask_key=None"):
        Decoder(observations, Discrete(3), head=head)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Decoder(observations, Discrete(3), head=head, mask_key=None)
        decoder = Decoder(observations, Discrete(3), head=head, mask_key=key)
    assert decoder(torch.zeros(3), {"board": [0.0], key: [1, 0, 1]}).isneginf().tolist() == [False, True, False]


@pytest.mark.parametrize("is_vector", [False, True])
def test_rescaling_actions_that_have_limits_is_told(is_vector):
    def check(lowest):
        env = MaskInObservation(Scripted(Box(0, 1, (2,)), [{"high": np.float32([0.4, 0.4])}]))
        env = gym.wrappers.RescaleAction(env, np.float32(lowest), np.float32(1))
        decoder = Decoder(env.observation_space, env.action_space)
        decoder.check_environment(gym.vector.SyncVectorEnv([lambda: env]) if is_vector else env)

    with pytest.warns(UserWarning, match="RescaleAction changes each action"):
        check(lowest=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(lowest=0)


def test_a_mask_in_the_rescaled_units_is_not_told():
    rescaled = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    env = ForceActions(rescaled, lambda obs, info: np.float32([0.5]))
    decoder = Decoder(env.observation_space, env.action_space)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        decoder.check_environment(env)
    assert decoder.policy(torch.zeros(2), env.reset(seed=0)[0]).sample() == 0.5


def test_force_actions_needs_a_key():
    with pytest.raises(TypeError, match="mask_key cannot be None"):
        ForceActions(gym.make("CartPole-v1"), None, mask_key=None)


class OwnVector(gym.vector.VectorEnv):
    def __init__(self, num_envs):
        self.num_envs = num_envs


def test_the_advice_for_a_vector_works_where_a_package_has_its_own():
    gym.register("Elsewhere-v0", lambda: Elsewhere({"place": "action_masks"}), vector_entry_point=OwnVector)
    with pytest.raises(TypeError, match=r'vectorization_mode="sync", wrappers=\[MaskInObservation\]'):
        MaskInObservation(gym.make_vec("Elsewhere-v0", 2))
    envs = gym.make_vec("Elsewhere-v0", 2, vectorization_mode="sync", wrappers=[MaskInObservation])
    assert envs.reset(seed=0)[0]["action_mask"].shape == (2, 4)


def test_an_attribute_that_is_set_reaches_an_environment_with_several_agents():
    pytest.importorskip("pettingzoo")
    from tests.multi_agent_envs import ParallelInfos

    env = ParallelInfos()
    MaskInObservation(env).unwrapped.level = 3
    assert env.level == 3
