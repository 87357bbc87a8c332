"""The environment gets the head's own action, and rules get the environment's own numbers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models import ModelCatalog

from actiondist import BoundedHead
from actiondist_rllib import configure, load_policy, register
from tests.envs import More
from tests.market import WIDTH, Market, options_for
from tests.rllib.helpers import quick, updates

REGISTERED = {"bounded": gym.spaces.Box(0, 10, (1,)), "ordinal": gym.spaces.Box(-2, 2, (1,), np.int64)}
FIXES = {"configure": configure, "switch off": lambda config: config.environment(normalize_actions=False)}


def bare(name):
    register()
    register("bounded", BoundedHead([0.0], [10.0]))
    return quick("PPO", "old", More, {"custom_action_dist": name}, actions=REGISTERED[name])


@pytest.mark.parametrize("name", REGISTERED)
@pytest.mark.slow
def test_a_registered_head_is_not_rescaled(build, name):
    with pytest.raises(ValueError, match=r"normalize_actions is on.*configure\(config\).*normalize_actions=False"):
        build(bare(name))
    for fix in FIXES.values():
        batch = build(fix(bare(name))).env_runner.sample().as_multi_agent()["default_policy"]
        np.testing.assert_allclose(batch["rewards"], batch["actions"].ravel())  # the reward is the action it got


def test_a_registered_head_that_may_be_meant_for_rescaling_is_only_warned_of(build):
    register("unit", BoundedHead([-1.0], [1.0]))
    with pytest.warns(UserWarning, match=r"meant for \[-1, 1\]"):
        build(quick("PPO", "old", More, {"custom_action_dist": "unit"}, actions=REGISTERED["bounded"]))


def test_a_check_that_finds_no_policy_says_so(local_ray):
    register("bounded", BoundedHead([0.0], [10.0]))
    with pytest.warns(UserWarning, match="cannot check that normalize_actions is off"):
        ModelCatalog.get_action_dist(REGISTERED["bounded"], {"custom_action_dist": "bounded"}, framework="torch")


@pytest.mark.parametrize(("actions", "mask"), [("item", "mask_fn"), ("amount", "mask_fn"), ("amount", "observation")])
def test_rules_and_limits_get_float64(build, stack, actions, mask):
    options = options_for(actions, mask)
    if actions == "amount":  # so that most draws lie on the limit
        options["logits_fn"] = lambda scores, obs: scores + torch.tensor([30.0, -30.0])
    config = quick("PPO", stack, Market, dtype="float64", actions=actions, mask=mask)
    assert updates(build(configure(config, **options)))


def test_a_rule_with_float32_weights_still_works_on_float64(build):
    class Rule(torch.nn.Linear):
        def forward(self, scores, obs):
            return scores + super().forward(obs)

    config = quick(env=Market, dtype="float64", actions="item", mask=None)
    with pytest.warns(UserWarning, match=r"logits_fn fails on the observation's float64 values.*\.float\(\)"):
        assert updates(build(configure(config, logits_fn=Rule(WIDTH, 5))))


class Clock(gym.Env):
    """A Unix time that is one of two seconds, which float32 cannot tell apart."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([1.7e9 + self.np_random.integers(2)]), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_a_filter_normalises_before_it_rounds(build, tmp_path):
    config = quick(env=Clock).env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    algorithm = build(configure(config, logits_fn=lambda scores, obs: scores))
    algorithm.train()
    algorithm.save(str(tmp_path))
    inputs = []
    policy = load_policy(tmp_path)
    next(each for each in policy._network.modules() if isinstance(each, torch.nn.Linear)).register_forward_pre_hook(
        lambda _, given: inputs.append(given[0])
    )
    policy.scores(np.array([[1.7e9], [1.7e9 + 1]]))
    assert inputs[0].ravel().tolist() == pytest.approx([-1, 1], abs=0.2)


class ReadsFeatures(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = torch.nn.Linear(WIDTH, self.decoder.head.param_size)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"]["features"])}

    def compute_values(self, batch, embeddings=None):
        return self.layer(batch["obs"]["features"]).sum(-1)


def test_a_module_that_reads_keys_gets_float32_when_served_too(build, tmp_path):
    settings = {"dtype": "float64", "actions": "item", "mask": "observation"}
    config = quick(env=Market, **settings).rl_module(rl_module_spec=RLModuleSpec(ReadsFeatures))
    algorithm = build(configure(config, flatten=False))
    algorithm.save(str(tmp_path))
    obs, _ = Market(settings).reset()
    expected = algorithm.get_module().layer(torch.tensor(obs["features"]).float())
    torch.testing.assert_close(load_policy(tmp_path).scores(obs), expected)


def test_log_std_clip_param_is_not_dropped_in_silence(build):
    def config(**model):
        return quick(env=More, model=model, actions=gym.spaces.Box(-1, 1, (1,)))

    with pytest.warns(UserWarning, match="log_std_clip_param=1.0 has no effect.*logits_fn"):
        build(configure(config(log_std_clip_param=1.0)))

    def clamp(scores, obs):
        return torch.cat([scores[:, :1], (scores[:, 1:] + 5).clamp(-1, 1)], -1)

    module = build(configure(config(), logits_fn=clamp)).get_module()
    logits = module.forward_inference({"obs": torch.zeros(1, 1)})["action_dist_inputs"]
    assert module.decoder.distribution(logits).sample((4000,)).std() == pytest.approx(np.e, rel=0.1)
