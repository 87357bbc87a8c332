"""Hybrid actions, parts side by side and limits on integer actions, and the export of a model."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from actiondist import AutoregressiveHead, CategoricalHead, PerEntityHead, SubsetHead
from actiondist_gym import Force, ForceActions, MaskInObservation, PackActions
from actiondist_sb3 import MaskedDQN, export_onnx, policy_for
from tests.envs import Mixed, More, Pairs, Scripted
from tests.frameworks.exported import Exported
from tests.hybrid import HEADS, Moves, Stock, Suppliers, suppliers
from tests.marks import slow_except


def packed(make_env):
    return make_vec_env(lambda: PackActions(make_env()), 8, seed=0)


def ppo(venv, **options):
    return PPO(policy_for(**options), venv, n_steps=32, batch_size=128, n_epochs=4, learning_rate=5e-3, gamma=0, seed=0)


def learnt_and_loaded(head, tmp_path):
    venv = VecNormalize(packed(Moves), norm_obs_keys=["cue"], norm_reward=False)
    model = ppo(venv, head=HEADS[head]()).learn(3000)
    model.save(tmp_path / "model")
    venv.save(tmp_path / "statistics")

    venv = VecNormalize.load(tmp_path / "statistics", packed(Moves))
    venv.training = False
    return model, PPO.load(tmp_path / "model", env=venv), venv


@pytest.mark.parametrize("head", slow_except(HEADS, "only_if"))
def test_a_masked_kind_with_bounded_parameters_is_learnt_and_saved(head, tmp_path):
    _, loaded, venv = learnt_and_loaded(head, tmp_path)
    assert evaluate_policy(loaded, venv, 32)[0] > 3.3


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_it_acts_the_same_in_onnxruntime_behind_vec_normalize(head, tmp_path):
    model, loaded, venv = learnt_and_loaded(head, tmp_path)
    export_onnx(loaded, tmp_path / "policy.onnx")
    exported = Exported(tmp_path / "policy.onnx")
    obs = venv.reset()
    for _ in range(8):
        actions = exported.act(venv.get_original_obs())
        np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-3)
        obs = venv.step(actions)[0]


@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, RecurrentPPO])
def test_every_kind_of_part_trains_at_the_defaults(algorithm):
    steps = {} if algorithm is A2C else {"n_steps": 64, "batch_size": 64}
    model = algorithm(policy_for(recurrent=algorithm is RecurrentPPO), PackActions(Mixed()), **steps)
    before = model.policy.parameters_to_vector()
    after = model.learn(64).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()


def test_predicting_on_an_unpacked_observation_names_the_fix():
    env = PackActions(Mixed())
    model = PPO(policy_for(), env)
    obs, _ = env.unwrapped.reset(seed=0)
    with pytest.raises(ValueError, match=r"env\.observation\(obs\)"):
        model.predict(obs)
    packed_action, _ = model.predict(env.observation(obs))
    assert env.action(packed_action) in env.unwrapped.action_space


@pytest.mark.filterwarnings("error:The policy finds no mask")
def test_a_tuple_of_two_choices_and_a_box():
    class Hybrid(More):
        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(np.hstack(action))

    space = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(4), spaces.Box(-1, 1, (2,))])
    venv = packed(lambda: Hybrid({"actions": space}))
    assert evaluate_policy(ppo(venv).learn(1500), venv)[0] > 7


def test_dqn_takes_packed_discrete_parts():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3, start=1))
    env = PackActions(MaskInObservation(Scripted(space, [{"b": [0, 1, 0]}] * 9)))
    MaskedDQN("MultiInputPolicy", env, buffer_size=200).learn(120)
    assert {(action["a"], action["b"]) for action in env.unwrapped.actions} == {(0, 2), (1, 2)}


@pytest.mark.parametrize("by", ["Force", "ForceActions"])
def test_a_forced_hybrid_action_stays_on_policy(by):
    action, head = {"kind": 1, "turn": [7.0]}, HEADS["only_if"]()

    def rule(obs, info):
        return action if obs["cue"][1] > 100.5 else None

    if by == "Force":
        venv = packed(Moves)
        model = ppo(venv, head=head, force=Force(action, lambda obs: obs["cue"][:, 1] > 100.5))
    else:
        venv = packed(lambda: ForceActions(Moves(), rule, head=head))
        model = ppo(venv, head=head)
    buffer = model.learn(256).rollout_buffer
    is_forced = buffer.observations["cue"][:, 1] > 100.5
    assert (is_forced == (buffer.log_probs[:, 0] == 0)).all()
    assert all((cue == 1) == (taken["turn"] == 7) for cue, taken in venv.envs[0].unwrapped.taken)


def test_normalising_a_spread_mask_is_refused():
    with pytest.raises(ValueError, match=r"norm_obs_keys=\['x'\]"):
        ppo(VecNormalize(packed(Stock))).learn(1)


def test_budgets_side_by_side_are_learnt():
    venv = make_vec_env(Suppliers, 8, seed=0)
    assert evaluate_policy(ppo(venv, head=suppliers()).learn(768), venv)[0] == 1


def test_a_subset_for_each_entity_on_bits_of_two_dimensions():
    class Bits(More):
        def step(self, action):
            assert action.sum(1).tolist() == [2, 2, 2]
            return super().step(action[:, :2])

    venv = packed(lambda: Bits({"actions": spaces.MultiBinary((3, 5))}))
    assert evaluate_policy(ppo(venv, head=PerEntityHead(SubsetHead(5, 2), 3)).learn(768), venv)[0] == 6


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([6, 6], start=[1, 1]), spaces.Box(1, 6, (2,), np.int64)])
def test_ordering_at_most_the_stock_is_learnt(space):
    venv = packed(lambda: Stock({"actions": space}))
    assert evaluate_policy(ppo(venv).learn(1500), venv, 32)[0] > 3.3


# Advice that works


def test_the_advice_for_dead_agents():
    def make_env():
        return MaskInObservation(Scripted(spaces.Discrete(3), [[1, 1, 0], [0, 0, 0], [0, 0, 0]]))

    with pytest.raises(ValueError, match=r"head=CategoricalHead\(n, on_empty='uniform'\)"):
        ppo(packed(make_env)).learn(256)
    model = ppo(packed(make_env), head=CategoricalHead(3, on_empty="uniform")).learn(256)
    assert np.isfinite(model.policy.parameters_to_vector()).all()


def with_mask(actions, mask_space):
    env = More({"actions": actions})
    env.observation_space = spaces.Dict(action_mask=mask_space)
    return env


def test_the_advice_for_a_mask_over_three_of_five_axes():
    actions, shape = spaces.MultiDiscrete([2, 5, 5, 4, 2]), (5, 5, 4)
    with pytest.raises(ValueError, match=r"must be \(18,\).*\(2, 5, 5, 4, 2\).*AutoregressiveHead.*`given`"):
        PPO(policy_for(), with_mask(actions, spaces.MultiBinary(shape)))

    head = AutoregressiveHead(actions.nvec, given={3: (1, 2)})
    policy = policy_for(head, mask_key=None, mask_fn=lambda obs: {3: obs["action_mask"]})
    model = PPO(policy, with_mask(actions, spaces.MultiBinary(shape)))
    mask = np.zeros(shape, np.int8)
    mask[4, 1, 3] = 1
    assert model.predict({"action_mask": mask})[0][1:4].tolist() == [4, 1, 3]


@pytest.mark.parametrize("actions", [spaces.Discrete(7), spaces.MultiDiscrete([3, 4])])
def test_the_advice_for_a_mask_with_a_dimension_of_one(actions):
    with pytest.raises(ValueError, match=r"\(1, 7\).*(shape|be) \(7,\)"):
        PPO(policy_for(), with_mask(actions, spaces.MultiBinary((1, 7))))


# Export. test_sb3_comparison.py has each algorithm behind each wrapper.


class Pictures(gym.Env):
    action_space = spaces.Discrete(5)
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (36, 40, 3), np.uint8), action_mask=spaces.MultiBinary(5))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample() | {"action_mask": np.int8([0, 1, 1, 1, 1])}, {}


def test_an_image_goes_in_as_the_environment_gives_it(tmp_path):
    model = PPO(policy_for(logits_fn=lambda scores, obs: scores - scores.detach().mean()), Pictures(), seed=0)
    torch.nn.init.normal_(model.policy.action_net.weight)
    export_onnx(model, tmp_path / "policy.onnx")
    rows = [Pictures().reset()[0] for _ in range(32)]
    obs = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, obs)
    assert actions.tolist() == model.predict(obs, deterministic=True)[0].tolist()


@pytest.mark.parametrize("algorithm", [A2C, MaskedDQN])
def test_a_graph_that_would_lack_its_statistics_is_refused(algorithm, tmp_path):
    def normalized():
        return VecNormalize(make_vec_env(Pairs), norm_obs_keys=["features"])

    algorithm(policy_for(), normalized()).learn(5).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        export_onnx(algorithm.load(tmp_path / "model"), tmp_path / "policy.onnx")
    with pytest.raises(ValueError, match="has seen no observation"):
        export_onnx(algorithm.load(tmp_path / "model", env=normalized()), tmp_path / "policy.onnx")


def test_what_else_cannot_be_exported(tmp_path):
    venv = VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)
    with pytest.raises(ValueError, match="VecFrameStack cannot be exported"):
        export_onnx(A2C(policy_for(mask_key=None), venv), tmp_path / "policy.onnx")
    with pytest.raises(TypeError, match="from policy_for"):
        export_onnx(A2C("MlpPolicy", "CartPole-v1"), tmp_path / "policy.onnx")


def test_actions_that_the_buffer_would_round_are_refused():
    with pytest.raises(ValueError, match="would round the actions"):
        PPO(policy_for(mask_key=None), More({"actions": spaces.Discrete(4, start=2**25)}))


def test_a_model_refuses_parts_that_are_packed_in_another_order():
    def make_env(keys):
        return PackActions(More({"actions": spaces.Dict([(key, spaces.Discrete(3)) for key in keys])}))

    model = PPO(policy_for(), make_env("ab"))
    model.set_env(make_env("ab"))
    with pytest.raises(ValueError, match="Action spaces do not match"):
        model.set_env(make_env("ba"))
