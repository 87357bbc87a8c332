"""Ways to lose a mask that no list of settings would catch."""

import gymnasium as gym
import pytest
import ray
import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.tune import register_env

from actiondist_gym import MaskInObservation
from actiondist_rllib import Force, configure
from tests.envs import Elsewhere, Pairs
from tests.multi_agent_envs import ParallelInfos, TicTacToeInfos
from tests.rllib.helpers import FORCE, logits_of, observations, quick

COIN = {"force": Force((2, 0), lambda obs: torch.rand(len(obs)) < 0.3)}
TOP_2 = {"logits_fn": lambda x, obs: x.masked_fill(x < x.topk(2).values[:, -1:], -torch.inf)}


@pytest.mark.parametrize(
    ("algorithm", "stack", "options"),
    [
        *[("PPO", stack, options) for stack in ("new", "old") for options in (COIN, TOP_2)],
        ("APPO", "new", COIN),
        ("IMPALA", "new", COIN),
    ],
)
def test_a_rule_that_the_learner_cannot_repeat(build, algorithm, stack, options):
    built = build(configure(quick(algorithm, stack, mask=None, discrete=options is TOP_2), **options))
    with pytest.raises(ValueError, match="stored action .* is illegal.*observation alone"):  # noqa: PT012
        for _ in range(20):
            built.train()


def shared_policy(config):
    return config.multi_agent(policies={"main"}, policy_mapping_fn=lambda *args, **kwargs: "main").env_runners(
        num_envs_per_env_runner=1
    )


@pytest.mark.parametrize(
    ("stack", "setting"),
    [
        ("new", "one"),
        pytest.param("new", "async", marks=pytest.mark.slow),
        ("new", "agents"),
        ("old", "one"),
        ("old", "agents"),
    ],
)
def test_a_mask_behind_a_method_is_told(build, stack, setting):
    if setting == "async" and ray.__version__.startswith("2.48"):
        pytest.skip("this Ray cannot build an asynchronous vector environment")

    def config(place):
        env = make_multi_agent(lambda _: Elsewhere({"place": place})) if setting == "agents" else Elsewhere
        config = quick("PPO", stack, env, place=place).env_runners(num_envs_per_env_runner=1)
        if setting == "async":
            config.env_runners(gym_env_vectorize_mode=gym.VectorizeMode.ASYNC)
        return configure(shared_policy(config) if setting == "agents" else config)

    with pytest.raises(ValueError, match=r"action_masks\(\).*MaskInObservation\(env\)"):
        build(config("action_masks"))
    with pytest.warns(UserWarning, match=r"MaskInObservation\(env, source='valid_action_mask'\)"):
        build(config("valid_action_mask"))


AGENTS = {
    "turns": lambda wrap: PettingZooEnv(wrap(TicTacToeInfos())),
    "turns, outside": lambda wrap: wrap(PettingZooEnv(TicTacToeInfos())),
    "parallel": lambda wrap: ParallelPettingZooEnv(wrap(ParallelInfos())),
    "rllib": lambda wrap: wrap(make_multi_agent(lambda _: Elsewhere({"place": "action_mask"}))({"num_agents": 2})),
    "methods": lambda wrap: wrap(make_multi_agent(lambda _: Elsewhere({"place": "action_masks"}))({"num_agents": 2})),
}


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.slow
def test_masks_in_each_agents_info_are_told_and_the_fix_works(build, stack, kind):
    def train(wrap):
        register_env(name := f"{kind}-{stack}-{wrap.__name__}".replace(", ", "-"), lambda _: AGENTS[kind](wrap))
        return build(configure(shared_policy(quick("PPO", stack, name)))).train()

    def bare(env):
        return env

    with pytest.raises(ValueError, match=r"MaskInObservation\(env\)"):
        train(bare)
    assert train(MaskInObservation)["env_runners"]["episode_len_mean"] >= 5


def test_a_module_added_later_is_told_and_the_fix_works(build):
    def with_rival(make_spec):
        env = make_multi_agent(lambda _: gym.wrappers.FlattenObservation(Pairs()))
        config = shared_policy(quick(env=env, num_agents=2))
        algorithm = build(configure(config, mask_fn=lambda obs: obs[:, 3:]))
        mapping = {"new_agent_to_module_mapping_fn": lambda agent, *args, **kwargs: ["main", "rival"][agent]}
        algorithm.add_module("rival", make_spec(algorithm), **mapping)
        return algorithm.train()

    def fresh(algorithm):
        main, stock = algorithm.get_module("main"), algorithm.config.get_default_rl_module_spec().module_class
        return RLModuleSpec(stock, main.observation_space, main.action_space, model_config={"fcnet_hiddens": [4]})

    with pytest.raises(ValueError, match=r"'rival' was added after configure.*from_module"):
        with_rival(fresh)
    assert "rival" in with_rival(lambda algorithm: RLModuleSpec.from_module(algorithm.get_module("main")))["learners"]


@pytest.mark.skipif(ray.__version__ < "2.49", reason="torch refuses the dynamic_axes that this Ray's export gives it")
def test_an_onnx_export_on_the_old_stack_masks_every_row(build, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Flat(gym.wrappers.FlattenObservation):
        def __init__(self, config):
            super().__init__(Pairs())

    algorithm = build(configure(quick("PPO", "old", Flat), mask_fn=lambda obs: obs[:, 3:]))
    algorithm.get_policy().export_model(str(tmp_path), onnx=17)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (32, 5):
        obs = observations(Flat({}), rows).float()
        inputs = {each.name: obs.numpy() if each.name == "obs" else [1.0] for each in session.get_inputs()}
        torch.testing.assert_close(torch.tensor(session.run(["output"], inputs)[0]), logits_of(algorithm, obs))


def test_options_by_policy_on_the_old_stack(build):
    def config():
        env = make_multi_agent(lambda _: Pairs({"danger": True}))
        return configure(shared_policy(quick("PPO", "old", env)), force={"main": FORCE})

    with pytest.raises(ValueError, match="'main' lost its options"):
        build(shared_policy(config()))
    algorithm = build(config())
    main = algorithm.get_policy("main")
    with pytest.warns(UserWarning, match="'rival' has none of the options"):
        algorithm.add_policy("rival", type(main))
    assert algorithm.add_policy("twin", type(main), config=main.config).model.decoder.force == FORCE


def test_a_subclass_of_the_filter_is_told(build):
    class Own(MeanStdFilter): ...

    with pytest.warns(UserWarning, match="Own also rescales"):
        build(configure(quick(mask=None).env_runners(env_to_module_connector=lambda *_: Own()), force=FORCE))


def test_made_up_sequence_lengths_are_not_taken_for_padding(build):
    """For a Dict observation, the old stack's policies pass a length for each key."""
    policy = build(configure(quick("PPO", "old"))).get_policy()
    obs = {key: values.numpy() for key, values in observations(Pairs()).items()}
    actions, _, extras = policy.compute_actions(obs)
    assert obs["action_mask"][range(32), actions[:, 0], actions[:, 1]].all()
    torch.testing.assert_close(policy.compute_log_likelihoods(actions, obs).numpy(), extras["action_logp"])
