import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize
from torch import nn

from actiondist import AutoregressiveHead, Bias, CategoricalHead, JointHead, Ordinal
from actiondist_gym import CheckMask, FlattenActions, Force, MaskInObservation
from actiondist_sb3 import MaskedDQN, VecMaskInObservation, policy_for
from tests import heads
from tests.envs import FORCED, More, Pairs, Scripted, in_danger
from tests.marks import slow_except
from tests.tasks import TASKS, Echo


def pairs(**options):
    return make_vec_env(lambda: Pairs(options), 4, seed=0)


def model_for(env, algorithm=PPO, **options):
    steps = {"n_steps": 64, "n_epochs": 4} if algorithm is PPO else {}
    return algorithm(policy_for(**options), env, learning_rate=5e-3, gamma=0.3, seed=0, **steps)


def assert_keeps_to_the_masks(model, env):
    """The policy allows exactly what the environment's own method does, and that forbids something."""
    forbidden = 0
    for seed in range(8):
        obs, _ = model.policy.obs_to_tensor(env.reset(seed=seed)[0])
        legal = np.ravel(env.unwrapped.action_masks()).astype(bool)
        assert model.policy.get_distribution(obs).distribution.logits.isfinite()[0].tolist() == legal.tolist()
        forbidden += (~legal).sum()
    assert forbidden


@pytest.mark.parametrize(
    ("algorithm", "env_options", "options"),
    [
        (PPO, {"mask": "joint"}, {}),
        (PPO, {"mask": "axes", "start": (1, -2)}, {}),
        (PPO, {"mask": None}, {"transforms": [Ordinal()]}),
        (PPO, {"discrete": True, "key": "legal"}, {"mask_key": "legal"}),
        (A2C, {"mask": "joint"}, {"head": JointHead([3, 4], factorization="sequential", transforms=[Ordinal()])}),
    ],
)
def test_learns_with_no_illegal_action(algorithm, env_options, options):
    model = model_for(pairs(**env_options), algorithm, **options).learn(2000)
    assert evaluate_policy(model, pairs(**env_options))[0] > 7
    env = Pairs(env_options)
    assert env.action_space.contains(model.predict(env.reset()[0])[0])


@pytest.mark.parametrize("make", [InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete, InvalidActionEnvMultiBinary])
def test_environments_written_for_maskable_ppo(make):
    sizes = {InvalidActionEnvMultiDiscrete: [3, 4]}.get(make, 6)
    env = MaskInObservation(make(sizes, n_invalid_actions=2))
    assert_keeps_to_the_masks(model_for(CheckMask(env)).learn(128), env)


@pytest.mark.parametrize("constant", [False, True])
def test_vec_normalize_must_leave_the_mask_alone(constant):
    def make():
        env = Pairs()
        all_legal = lambda obs: obs | {"action_mask": np.ones((3, 4), np.int8)}  # noqa: E731
        return gym.wrappers.TransformObservation(env, all_legal, None) if constant else env

    with pytest.raises(ValueError, match="norm_obs_keys"):
        model_for(VecNormalize(make_vec_env(make, 4))).learn(1)


def test_vec_normalize_on_the_features():
    env = VecNormalize(pairs(), norm_obs_keys=["features"])
    assert evaluate_policy(model_for(env).learn(2000), env)[0] > 7


def test_refusals():
    with pytest.raises(ValueError, match="looks like a mask"):
        model_for(pairs(key="mask"))
    with pytest.raises(ValueError, match="BinActions"):
        model_for(gym.make("Pendulum-v1"))


def test_a_new_process_loads_the_model_and_the_policy(tmp_path):
    model = model_for(pairs(), transforms={1: [Ordinal(), Bias(nn.Parameter(torch.zeros(4)))]}).learn(256)
    assert next(model.policy.head.parameters()).any()
    obs, _ = model.policy.obs_to_tensor(pairs().reset())
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    torch.save((obs, model.policy.get_distribution(obs).distribution.logits), tmp_path / "expected")
    script = """
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
obs, expected = torch.load("expected")
policies = [PPO.load("model").policy]
from actiondist_sb3 import policy_for
for policy in [*policies, policy_for().load("policy")]:
    print(torch.equal(policy.get_distribution(obs).distribution.logits, expected))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["True"] * 2


def test_a_maskable_ppo_environment_with_a_dict_observation():
    class Maskable(Pairs):
        def action_masks(self):
            return self.legal

    env = MaskInObservation(Maskable({"key": "hint"}), nest=False)
    assert_keeps_to_the_masks(model_for(env).learn(64), env)


@pytest.mark.parametrize(
    ("env_options", "options"),
    [
        ({"discrete": True}, {"head": heads.Plain(12)}),
        ({"mask": "axes", "start": (1, -2)}, {"head": heads.Duck()}),
        ({"key": "legal"}, {"mask_fn": lambda obs: obs["legal"], "feature_keys": ["features"]}),
        ({"mask": None, "danger": True}, {"force": Force(FORCED, in_danger), "logits_fn": nn.Bilinear(7, 3, 7)}),
    ],
    ids=["own head", "no base class", "mask_fn", "force"],
)
def test_own_heads_and_rules_learn_and_are_saved(env_options, options, tmp_path):
    model = model_for(pairs(**env_options), **options).learn(2000)
    model.save(tmp_path / "model")
    assert evaluate_policy(PPO.load(tmp_path / "model"), pairs(**env_options))[0] > 7
    assert model.policy.features_dim == 3
    assert set(model.policy.decoder.parameters()) <= set(model.policy.optimizer.param_groups[0]["params"])


@pytest.mark.parametrize(
    ("head", "space"), [(heads.Squashed(), spaces.Box(-1, 1)), (heads.Coins(), spaces.MultiBinary(3))]
)
def test_own_heads_with_other_actions(head, space):
    model = model_for(make_vec_env(lambda: More({"actions": space}), 4), head=head).learn(1000)
    assert (model.predict(np.zeros(1, np.float32), deterministic=True)[0] > 0.3).all()


@pytest.mark.parametrize(
    "rule",
    [
        {"force": Force((2, 0), lambda obs: torch.rand(len(obs["features"])) < 0.3)},
        {"mask_fn": lambda obs: (torch.rand(obs["action_mask"].shape) < 0.7) | (torch.arange(4) == 0)},
    ],
)
def test_a_random_rule_is_an_error_in_the_learner(rule):
    with pytest.raises(ValueError, match="stored action .* is illegal.*observation alone"):
        model_for(pairs(), **rule).learn(256)


def test_frame_stacking_over_the_mask_is_told_and_the_fix_works():
    def lenient():
        return gym.wrappers.FlattenObservation(Scripted(spaces.MultiDiscrete([8, 8]), [[1, 0] * 8] * 9, method=True))

    with pytest.warns(UserWarning, match="last mask forbade.*stacks"):
        model_for(VecFrameStack(make_vec_env(lambda: MaskInObservation(lenient()), 2), 4)).learn(64)
    inner = make_vec_env(lenient, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model_for(VecMaskInObservation(VecFrameStack(inner, 4))).learn(64)
    assert not np.any(np.array(inner.envs[0].unwrapped.actions) % 2)


def test_a_flattened_mask_is_told():
    with pytest.warns(UserWarning, match="finds no mask.*flattens"):
        model_for(gym.wrappers.FlattenObservation(Pairs()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model_for(Pairs({"mask": None}), mask_key=None)


@pytest.mark.parametrize("options", [{"head": CategoricalHead(8, on_empty="uniform")}, {"transforms": [Ordinal()]}])
def test_a_mask_outside_the_observation_is_told_whatever_the_options(options):
    env = InvalidActionEnvDiscrete(dim=8, n_invalid_actions=5)
    with pytest.warns(UserWarning, match=r"action_masks\(\).*MaskInObservation"):
        model_for(env, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model_for(MaskInObservation(env), **options)
        model_for(env, mask_key=None, **options)


@pytest.mark.parametrize("algorithm", [A2C, MaskedDQN])
def test_a_mask_that_comes_with_set_env_is_told_once(algorithm):
    class WithMasks(gym.Wrapper):
        def action_masks(self):
            return np.array([True, False])

    model = model_for(gym.make("CartPole-v1"), algorithm, head=CategoricalHead(2))
    model.set_env(WithMasks(gym.make("CartPole-v1")))
    with pytest.warns(UserWarning, match=r"action_masks\(\)") as caught:
        model.learn(16).learn(16)
    assert len(caught) == 1


def test_rescaling_actions_under_limits_from_mask_fn_is_told():
    def at_most_one(obs):
        return {"high": torch.ones(len(obs), 1)}

    rescaled = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    with pytest.warns(UserWarning, match="RescaleAction changes each action"):
        model_for(rescaled, mask_fn=at_most_one)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model_for(gym.make("Pendulum-v1"), mask_fn=at_most_one)


def test_a_vec_env_with_its_own_masks():
    class Masks(VecEnvWrapper):
        def action_masks(self):
            return np.stack(self.get_attr("legal"))

        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    def make():
        env = gym.wrappers.FilterObservation(gym.wrappers.TimeLimit(Pairs(), 7), ["features"])
        return gym.wrappers.FlattenObservation(env)

    env = VecMaskInObservation(VecNormalize(Masks(make_vec_env(make, 3)), norm_reward=False))
    assert evaluate_policy(model_for(env).learn(2000), env)[0] > 6
    with pytest.raises(ValueError, match="Neither the VecEnv nor"):
        VecMaskInObservation(pairs())


def test_an_all_zero_float_mask_for_bits():
    env = Scripted(spaces.MultiBinary(2), [[0, 0]] * 9)
    model_for(MaskInObservation(env, mask_space=spaces.Box(0.0, 1.0, (2,)))).learn(64)
    assert np.array(env.actions).tolist() == [[0, 0]] * 64


def test_a_grid_of_axes_is_told_and_the_fix_works():
    env = Scripted(spaces.MultiDiscrete([[2, 2], [2, 2]]), [[0, 1, 1, 0, 1, 0, 0, 1]] * 9)
    with pytest.raises(ValueError, match="(?s)only a flat MultiDiscrete.*FlattenActions"):
        model_for(MaskInObservation(env))
    model_for(MaskInObservation(FlattenActions(env))).learn(64)
    assert np.array(env.actions).tolist() == [[[1, 0], [0, 1]]] * 64


def test_a_policy_with_a_lambda_is_saved_alone(tmp_path):
    model_for(pairs(), logits_fn=lambda scores, obs: 2 * scores).policy.save(tmp_path / "policy")
    assert policy_for().load(tmp_path / "policy").decoder.logits_fn(3, None) == 6


def test_an_override_that_is_never_called_is_told():
    class Own(policy_for()):
        def _get_action_dist_from_latent(self, latent): ...

    with pytest.warns(UserWarning, match="_get_action_dist_from_latent is never called"):
        PPO(Own, pairs())


@pytest.mark.parametrize("head", [AutoregressiveHead([4, 4], 16), None], ids=["autoregressive", "independent"])
def test_a_second_choice_that_depends_on_the_first(head):
    model = model_for(make_vec_env(Echo, 4, seed=0), head=head).learn(2500)
    score = evaluate_policy(model, make_vec_env(Echo, 4), 200, deterministic=False)[0]
    assert score > 0.85 if head else score < 0.4


@pytest.mark.parametrize("name", slow_except(TASKS, "roster", "bounded"))
def test_heads_for_actions_too_many_to_list(name, tmp_path):
    make, options, goal = TASKS[name]
    model = model_for(make_vec_env(make, 4, seed=0), **options()).learn(2000)
    model.save(tmp_path / "model")
    assert evaluate_policy(PPO.load(tmp_path / "model"), make_vec_env(make, 4), 40)[0] > goal
