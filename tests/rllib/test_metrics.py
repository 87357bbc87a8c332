import numpy as np
import pytest
import tree
from ray.rllib.env.multi_agent_env import make_multi_agent

from actiondist_gym import ForceActions
from actiondist_rllib import Force, configure
from tests.envs import FORCED, Guide, Pairs
from tests.rllib.helpers import quick


class Guided(ForceActions):
    def __init__(self, config):
        super().__init__(Pairs(), Guide(config["steps"]))


@pytest.mark.parametrize(
    ("name", "stack"),
    [("PPO", "new"), ("PPO", "old"), ("DQN", "new"), ("IMPALA", "new")],
)
@pytest.mark.slow
def test_forced_fraction_follows_a_guide_down(build, name, stack):
    config = quick(name, stack, Guided, steps=200)
    algorithm = build(configure(config.env_runners(num_env_runners=int(name == "IMPALA"))))
    results = [algorithm.train() for _ in range(5)]
    first, second, *_, last = (result["actiondist"]["default_policy"] for result in results)
    assert first["forced_fraction"] > second["forced_fraction"] > last["forced_fraction"] < 0.01
    assert first["forced_fraction"] > 0.6
    assert last["legal_actions"] == pytest.approx(7, abs=0.5)  # two pairs, and half of the other ten
    assert 0 < last["normalized_entropy"] < 1
    losses = [value for path, value in tree.flatten_with_path(results) if path[-1] == "total_loss"]
    assert name == "IMPALA" or np.isfinite(losses[-1])  # whose learner may not have reported yet


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_evaluation_has_its_own(build, name):
    config = quick(name, env=Guided, steps=10**9)
    config.evaluation(evaluation_interval=1, evaluation_config={"env_config": {"steps": 1}})
    result = build(configure(config)).train()
    assert result["actiondist"]["default_policy"] == {"legal_actions": 1, "forced_fraction": 1}
    assert result["evaluation"]["actiondist"]["default_policy"]["forced_fraction"] < 0.05


def test_each_policy_has_its_own(build, stack):
    config = quick("PPO", stack, make_multi_agent(Pairs), num_agents=2)
    config.multi_agent(policies={"free", "led"}, policy_mapping_fn=lambda agent, *_, **__: ["free", "led"][agent])
    always = Force(FORCED, lambda obs: obs["features"][:, 0] >= 0)
    metrics = build(configure(config, force={"led": always})).train()["actiondist"]
    assert (metrics["led"]["forced_fraction"], metrics["free"]["forced_fraction"]) == (1, 0)
    assert metrics["free"]["normalized_entropy"] > 0.9
