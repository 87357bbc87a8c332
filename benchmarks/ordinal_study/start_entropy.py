"""How near uniform an untrained ordinal policy is in RLlib: python -m benchmarks.ordinal_study.start_entropy"""

from __future__ import annotations

import itertools
import math

import gymnasium as gym
import numpy as np
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from actiondist import CategoricalHead, MaskedCategorical, Ordinal
from actiondist_gym import BinActions
from actiondist_rllib import configure

BINS = (11, 101)


def stock(stack: str, lstm: bool, bins: int) -> PPOConfig:
    config = PPOConfig().environment("binned", env_config={"bins": bins}).debugging(seed=0)
    config.env_runners(num_env_runners=0, rollout_fragment_length=200)
    if stack == "new":
        return config.rl_module(model_config={"use_lstm": lstm})
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    return config.training(model={"use_lstm": lstm})


def first_logits(config: PPOConfig) -> torch.Tensor:
    algorithm = config.build_algo()
    sample = algorithm.env_runner.sample()
    algorithm.stop()
    if config.enable_rl_module_and_learner:
        return torch.tensor(np.concatenate([part.get_extra_model_outputs("action_dist_inputs") for part in sample]))
    return torch.tensor(sample.as_multi_agent()["default_policy"]["action_dist_inputs"])


def main() -> None:
    tune.register_env("binned", lambda config: BinActions(gym.make("Pendulum-v1"), config["bins"]))
    print("stack | model | bins | RLlib's last layer | `configure`")
    for stack, lstm, bins in itertools.product(("new", "old"), (False, True), BINS):
        before = CategoricalHead(bins, transforms=[Ordinal()])(first_logits(stock(stack, lstm, bins)))
        after = MaskedCategorical(first_logits(configure(stock(stack, lstm, bins), transforms=[Ordinal()])))
        shares = [f"{policy.entropy().mean() / math.log(bins):.1%}" for policy in (before, after)]
        print(stack, "LSTM" if lstm else "default", bins, *shares, sep=" | ")


if __name__ == "__main__":
    main()
