"""What users of a release wrote. Stored files name this module, so nothing in it may move."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

from actiondist import CategoricalHead, Ordinal


class OwnPPO(DefaultPPOTorchRLModule): ...


class OwnAPPO(DefaultAPPOTorchRLModule): ...


class OwnBC(DefaultBCTorchRLModule): ...


class OwnDQN(DefaultDQNTorchRLModule): ...


class OwnSAC(DefaultSACTorchRLModule): ...


class OwnDQNLearner(DQNTorchLearner): ...


class Prior(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(12))

    def forward(self, scores, obs):
        return scores + self.weight


class Shifted(CategoricalHead):
    """A subclass with a constructor, weights and private attributes of its own."""

    def __init__(self, scale):
        super().__init__(3, transforms=[Ordinal()], on_empty="uniform")
        self.shift, self._scale = nn.Parameter(torch.randn(3)), scale

    def logits(self, params, mask=None):
        return super().logits(self._scale * params + self.shift, mask)


def normalise(*args):
    return MeanStdFilter()


def never(obs):
    return False


class Dial(gym.Env):
    """Has a continuous action, and gives it back as the observation."""

    observation_space = action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return action, 0.0, False, False, {}


def guide(obs, info):
    return 2, 0


class ByKeys(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = nn.Linear(3, self.decoder.head.param_size + 1)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"]["features"])[..., 1:]}

    def compute_values(self, batch, embeddings=None):
        return self.layer(batch["obs"]["features"])[..., 0]
