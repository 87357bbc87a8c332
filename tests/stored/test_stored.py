"""What was stored in any format opens today."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from ray import cloudpickle
from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.core.rl_module import RLModule
from ray.rllib.models import ModelCatalog
from stable_baselines3 import PPO

from actiondist import Bins, CategoricalHead
from actiondist_rllib import register
from actiondist_sb3 import policy_for
from tests.envs import Pairs
from tests.rllib.helpers import logits_of, lone_module, module_logits, observations
from tests.stored.write import every_head
from tests.stored.write_whole import configs, distributions, wrappers


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def folder(request):
    return request.param


def test_a_heads_pickle_and_state_dict(folder):
    head, state, params, entropy = torch.load(folder / "head.pt", weights_only=False)
    fresh = every_head()
    fresh.load_state_dict(state)
    torch.testing.assert_close([head(params).entropy(), fresh(params).entropy()], [entropy] * 2)


def test_an_sb3_model(folder):
    expected = torch.load(folder / "expected.pt")
    policy = PPO.load(folder / "sb3.zip").policy
    torch.testing.assert_close(policy.get_distribution(expected["obs"]).distribution.logits, expected["sb3"])


def test_an_rl_module(folder):
    expected, module = torch.load(folder / "expected.pt"), RLModule.from_checkpoint(folder / "rl_module")
    torch.testing.assert_close(module_logits(module, expected["obs"]), expected["rl_module"])


def test_rllib_algorithms(folder, build):
    obs = torch.load(folder / "expected.pt")["obs"]
    for (_, stack), (config, weights, logits) in pickle.loads((folder / "algorithms.pkl").read_bytes()).items():
        algorithm = build(AlgorithmConfig.from_state(config))
        (algorithm.get_module() if stack == "new" else algorithm.get_policy().model).load_state_dict(weights)
        torch.testing.assert_close(logits_of(algorithm, obs), logits)


def names_in(thing):
    """The strings in a pickle: its modules, classes and attributes."""
    return {argument for _, argument, _ in pickletools.genops(cloudpickle.dumps(thing)) if isinstance(argument, str)}


def test_todays_pickles_name_only_the_permanent_modules():
    class OwnHead(CategoricalHead): ...

    things = [every_head(), OwnHead(2), distributions(), wrappers(), policy_for(every_head()), Bins(0, 1, 2)]
    for config in configs().values():
        things.append(config.get_state())
    module = lone_module(configs()["appo-own"], Pairs({"danger": True}))
    things += [type(module), module.get_ctor_args_and_kwargs(), module.get_train_action_dist_cls()]
    modules = {name for name in names_in(things) if name.startswith("actiondist") and "._" in name}
    assert modules - {"actiondist._Function"} == {
        "actiondist._stored",
        "actiondist_rllib._stored",
        "actiondist_sb3._policy",
    }
    assert not names_in(things) & {"_sizes", "_form", "_blocks", "_layout", "_widths", "_center"}


def test_a_later_release_is_told_apart(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(CategoricalHead, "_stored_version", 2)
        stored = pickle.dumps(CategoricalHead(2))
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(stored)


def test_classes_that_are_made_at_run_time_pickle():
    register()
    module = lone_module(configs()["appo-own"], Pairs({"danger": True}))
    clone, obs = pickle.loads(pickle.dumps(module)), observations(Pairs({"danger": True}))
    torch.testing.assert_close(module_logits(clone, obs), module_logits(module, obs))
    distribution = pickle.loads(pickle.dumps(module.get_inference_action_dist_cls()))
    assert distribution.from_logits(torch.arange(12.0)).to_deterministic().sample().tolist() == [2, 3]
    registered, _ = ModelCatalog.get_action_dist(
        Pairs().action_space, {"custom_action_dist": "ordinal"}, framework="torch"
    )
    assert pickle.loads(pickle.dumps(registered)).required_model_output_shape(Pairs().action_space, {}) == 7
    assert PPO(pickle.loads(pickle.dumps(policy_for())), Pairs()).policy.head.param_size == 12
