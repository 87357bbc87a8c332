"""A network that was written for the observation as the environment gives it."""

import numpy as np
import pytest
import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from actiondist_rllib import configure
from tests.envs import Mixed
from tests.rllib.helpers import quick


class ByKeys(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        assert "action_mask" not in self.observation_space.spaces
        self.layer, self.seen = nn.Linear(self.observation_space["features"].shape[0], 13), []

    def _forward(self, batch, **kwargs):
        assert list(batch["obs"]) == ["features"]
        if not torch.compiler.is_exporting():
            self.seen.append(batch["obs"]["features"])
        return {"action_dist_inputs": 3 * self.layer(batch["obs"]["features"])[..., 1:]}

    def compute_values(self, batch, embeddings=None):
        return self.layer(batch["obs"]["features"])[..., 0]


class OnlyInForward(ByKeys):
    def setup(self):
        self.layer = nn.Linear(3, 13)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch[self.model_config.get("key", "obs")]["features"])[..., 1:]}


class ModelByKeys(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.layer = nn.Linear(obs_space["features"].shape[0], num_outputs + 1)

    def forward(self, input_dict, state, seq_lens):
        assert list(input_dict["obs"]) == ["features"]
        self.output = self.layer(input_dict["obs"]["features"])
        return 3 * self.output[:, 1:], state

    def value_function(self):
        return self.output[:, 0]


def with_module(config, module):
    return config.rl_module(rl_module_spec=RLModuleSpec(module_class=module))


def by_keys(stack):
    return with_module(quick(), ByKeys) if stack == "new" else quick(stack="old", model={"custom_model": ModelByKeys})


def with_filter(config):
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def test_it_learns(build, trains, stack):
    assert trains(build(configure(by_keys(stack), flatten=False)))


def test_the_features_are_normalised(build):
    algorithm = build(configure(with_filter(by_keys("new")), flatten=False))
    algorithm.train()
    seen = torch.cat(algorithm.get_module().seen)[100:, :2]
    np.testing.assert_allclose([seen.mean(0), seen.std(0)], [[0, 0], [1, 1]], atol=0.25)


def test_a_discrete_feature_is_left_as_it_is(build):
    class Clock(ByKeys):
        def setup(self):
            self.layer = nn.Embedding(self.observation_space["clock"].n, self.decoder.head.param_size + 1)

        def _forward(self, batch, **kwargs):
            assert torch.equal(batch["obs"]["clock"], batch["full_obs"]["clock"])
            return {"action_dist_inputs": self.layer(batch["obs"]["clock"])[..., 1:]}

        def compute_values(self, batch, embeddings=None):
            return self.layer(batch["obs"]["clock"])[..., 0]

    result = build(configure(with_filter(with_module(quick(env=Mixed), Clock)), flatten=False)).train()
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])


def test_without_the_option_the_error_points_to_it(build, stack):
    for config in [by_keys(stack), *[with_module(quick(), OnlyInForward)] * (stack == "new")]:
        with pytest.raises(ValueError, match="flatten=False"):
            build(configure(config)).train()


def test_a_module_that_goes_round_the_filter_is_told(build):
    algorithm = build(configure(with_filter(with_module(quick(model={"key": "full_obs"}), OnlyInForward))))
    with pytest.warns(UserWarning, match="raw observation.*flatten=False"):
        algorithm.env_runner.sample(num_timesteps=4)


def test_a_stock_module_is_refused(build):
    with pytest.raises(ValueError, match="RLModule of your own"):
        build(configure(quick(), flatten=False))
