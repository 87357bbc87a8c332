"""What can be stored from format 2 on opens today."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from ray.rllib.algorithms import Algorithm
from sb3_contrib import RecurrentPPO

from actiondist import MaskedCategorical
from actiondist_rllib import load_policy
from actiondist_sb3 import MaskedDQN
from tests.stored.write_later import later_heads


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*/later.pkl")), ids=lambda path: path.parent.name)
def things(request, tmp_path):
    shutil.unpack_archive(request.param.with_name("later.tar.xz"), tmp_path)
    return pickle.loads(request.param.read_bytes())


def test_heads_and_their_distributions(things):
    for fresh, (head, state, params, policy, action, log_prob) in zip(later_heads(), things["heads"], strict=True):
        fresh.load_state_dict(state)
        for each in (policy, head(params), fresh(params)):
            torch.testing.assert_close(each.log_prob(action), log_prob)


def test_a_wrapper_a_decoder_and_indices(things):
    obs = things["env"].step((2, 0))[0]
    assert things["decoder"].policy(torch.zeros(12), obs).sample().tolist() == [2, 0]
    assert MaskedCategorical(torch.zeros(3), things["indices"]).sample() == 2


def test_an_rllib_checkpoint(things, tmp_path):
    obs, scores = things["by-keys"]
    torch.testing.assert_close(load_policy(tmp_path / "by-keys").scores(obs), scores)
    algorithm = Algorithm.from_checkpoint(str(tmp_path / "by-keys"))
    assert algorithm.train()["actiondist"]["default_policy"]["forced_fraction"] > 0
    algorithm.stop()


@pytest.mark.parametrize("algorithm", [MaskedDQN, RecurrentPPO])
def test_sb3_models(things, tmp_path, algorithm):
    obs, actions = things[algorithm.__name__]
    model = algorithm.load(tmp_path / f"{algorithm.__name__}.zip")
    assert model.predict(obs, deterministic=True)[0].tolist() == actions.tolist()
