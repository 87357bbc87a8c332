"""Whole checkpoints, distributions and wrappers from any format open today, and go on working."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.connectors.env_to_module import EnvToModulePipeline
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.core.rl_module import RLModule

from actiondist_rllib import load_policy
from actiondist_sb3 import policy_for
from tests.marks import slow_except
from tests.rllib.helpers import FORCE, logits_of, module_logits

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def things(request):
    return pickle.loads((request.param / "things.pkl").read_bytes())


@pytest.fixture(params=FORMATS, ids=lambda path: path.name, scope="module")
def checkpoints(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    shutil.unpack_archive(request.param / "checkpoints.tar.xz", folder)
    return folder


def test_distributions(things):
    for policy, mode, logp, entropy in things["distributions"]:
        torch.testing.assert_close((policy.mode, policy.log_prob(mode), policy.entropy()), (mode, logp, entropy))
        assert policy.log_prob(policy.sample()).isfinite().all()


def test_wrappers_go_on_in_the_middle_of_an_episode(things):
    (stack, action), (dial, bins) = things["wrappers"]
    with pytest.raises(ValueError, match="At step 1: The action 0 is illegal"):
        stack.env.step(0)
    obs, _, done, _, _ = stack.step(action)
    assert (obs["action_mask"].tolist(), done) == ([0, 1, 0, 1, 0, 0], True)
    assert np.array(stack.unwrapped.actions).tolist() == [[0, 1], [1, 0]]
    assert stack.reset()[0]["action_mask"].tolist() == [0, 1, 0, 0, 0, 1]
    assert dial.step(bins)[0].tolist() == [-1, 0.5]


def test_bins_force_and_a_users_subclass(things):
    assert things["bins"].to_value([1, 3]).tolist() == [0.5, 0.5]
    assert things["force"] == FORCE
    head, params, logits = things["subclass"]
    for each in (head, pickle.loads(pickle.dumps(head))):
        torch.testing.assert_close(each.logits(params), logits)
        assert each(params, [0, 0, 0]).probs[0].tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["ppo-own-filtered", "ppo-nested", "ppo-old", "appo-own", "dqn-own", "sac-own"],
        "ppo-own-filtered",
        "ppo-old",
        "dqn-own",
    ),
)
def test_an_algorithm_trains_on(checkpoints, name, request):
    if "appo" in name:
        request.getfixturevalue("local_ray")
    obs, expected = torch.load(checkpoints / "expected.pt")[name]
    algorithm = Algorithm.from_checkpoint(str(checkpoints / name))
    try:
        torch.testing.assert_close(logits_of(algorithm, obs), expected)
        if "filtered" in name:
            (state,) = algorithm.env_runner._env_to_module.get_state()["FeatureFilter"].values()
            assert state["running_stats"][0]["num_pushes"] >= 256
        algorithm.train()
    finally:
        algorithm.stop()


@pytest.mark.parametrize("name", ["ppo-own-filtered", "appo-own", "dqn-own", "sac-own", "bc", "bc-own"])
def test_a_lone_module(checkpoints, name):
    obs, expected = torch.load(checkpoints / "expected.pt")[name]
    inside = "" if "bc" in name else "learner_group/learner/rl_module/default_policy"
    torch.testing.assert_close(module_logits(RLModule.from_checkpoint(checkpoints / name / inside), obs), expected)


@pytest.mark.parametrize(
    ("pipeline", "path", "ours"),
    [
        (EnvToModulePipeline, "env_runner/env_to_module_connector", {"FeatureFilter", "MarkLive"}),
        (ModuleToEnvPipeline, "env_runner/module_to_env_connector", {"ClipContinuous"}),
    ],
)
def test_a_lone_pipeline(checkpoints, pipeline, path, ours):
    connectors = pipeline.from_checkpoint(checkpoints / "ppo-own-filtered" / path).connectors
    assert ours <= {type(connector).__name__ for connector in connectors}


def test_an_old_stack_model_pickled_whole(checkpoints):
    obs, expected = torch.load(checkpoints / "expected.pt")["ppo-old"]
    torch.testing.assert_close(torch.load(checkpoints / "old-model.pt", weights_only=False)({"obs": obs})[0], expected)


def test_an_sb3_policy_alone(checkpoints):
    obs, expected = pickle.loads((checkpoints / "sb3-expected.pkl").read_bytes())
    policy = policy_for().load(checkpoints / "sb3-policy.pt")
    torch.testing.assert_close(policy.get_distribution(obs).distribution.logits, expected)


@pytest.mark.parametrize("name", ["ppo-own-filtered", "ppo-nested", "ppo-old", "appo-own", "dqn-own", "sac-own", "bc"])
def test_load_policy(checkpoints, name):
    obs, expected = torch.load(checkpoints / "expected.pt")[name]
    policy = load_policy(checkpoints / name)
    if "filtered" in name:  # whose expected logits are for made-up normalised features
        legal = policy.distribution(obs["actiondist_raw"]).logits.isfinite()
        assert torch.equal(legal, expected.isfinite())
    elif name == "dqn-own":
        assert policy.act(obs).tolist() == [list(divmod(index, 4)) for index in expected.argmax(-1).tolist()]
    else:
        stored = policy._network.decoder.distribution(expected)
        torch.testing.assert_close(policy.distribution(obs).log_prob(stored.mode), stored.log_prob(stored.mode))
