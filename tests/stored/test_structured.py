"""What can be stored from format 3 on opens today."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

from actiondist_rllib import load_policy
from tests.stored.write_structured import structured_heads

FILES = sorted(Path(__file__).parent.glob("format-*/structured.pkl"))


@pytest.fixture(params=FILES, ids=lambda path: path.parent.name)
def things(request, tmp_path):
    shutil.unpack_archive(request.param.with_name("structured.tar.xz"), tmp_path)
    return pickle.loads(request.param.read_bytes())


def test_heads_and_their_distributions(things):
    for (fresh, mask), stored in zip(structured_heads(), things["heads"], strict=True):
        head, state, spec, params, policy, action, log_prob = stored
        fresh.load_state_dict(state)
        for each in (policy, head(params, mask), fresh(params, mask)):
            torch.testing.assert_close(each.log_prob(action), log_prob)
        assert spec.ranges == head.spec.ranges == fresh.spec.ranges


def test_an_sb3_model_on_packed_actions(things, tmp_path):
    obs, expected = things["packed"]
    env = things["env"]
    action, _ = PPO.load(tmp_path / "packed.zip").predict(obs, deterministic=True)
    np.testing.assert_allclose(action, expected, atol=1e-6)
    assert env.action(action) in env.unwrapped.action_space
    env.step(action)  # which raises if the action is illegal


def test_an_rllib_checkpoint_with_constraints(things, tmp_path):
    obs, probs = things["constrained"]
    torch.testing.assert_close(load_policy(tmp_path / "constrained").distribution(obs).probs, probs)
