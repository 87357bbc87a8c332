"""Small, quick settings for each algorithm, and ways to look inside one on either stack."""

import numpy as np
import pytest
import ray
import torch
import tree
from ray.rllib.algorithms import appo, bc, dqn, impala, marwil, ppo, sac

from actiondist_rllib import Force
from actiondist_rllib._compat import HAS_DISCRETE_SAC, REPLAYS_NESTED_OBSERVATIONS
from tests.envs import FORCED, Pairs, in_danger

IS_RAY_2_48 = ray.__version__.startswith("2.48.")
FORCE = Force(FORCED, in_danger)
needs_sac = pytest.mark.skipif(not HAS_DISCRETE_SAC, reason="this Ray has no discrete SAC")
SAC = pytest.param("SAC", marks=needs_sac)

CONFIGS = {
    "PPO": ppo.PPOConfig,
    "APPO": appo.APPOConfig,
    "IMPALA": impala.IMPALAConfig,
    "DQN": dqn.DQNConfig,
    "SAC": sac.SACConfig,
    "BC": bc.BCConfig,
    "MARWIL": marwil.MARWILConfig,
}


def quick(algorithm="PPO", stack="new", env=Pairs, model=None, **env_config):
    if algorithm == "DQN" and not REPLAYS_NESTED_OBSERVATIONS and env_config.get("mask", True):
        pytest.skip("this Ray cannot replay Dict observations")
    config = CONFIGS[algorithm]().environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=4).learners(num_learners=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=256)
    config.reporting(metrics_num_episodes_for_smoothing=20).training(gamma=0.3)
    model = {"fcnet_hiddens": [32], **(model or {})}
    if stack == "old":
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        config.resources(num_gpus=0).training(model=model)
    else:
        config.rl_module(model_config=model)
    size = "train_batch_size" if stack == "old" else "train_batch_size_per_learner"
    if algorithm == "PPO":
        config.training(lr=1e-2, num_epochs=4, minibatch_size=128, **{size: 256})
    elif algorithm in ("APPO", "IMPALA"):
        config.training(lr=1e-2, **{size: 64}).env_runners(rollout_fragment_length=16)
    elif algorithm in ("DQN", "SAC"):
        config.training(num_steps_sampled_before_learning_starts=64, **{size: 32})
        config.env_runners(rollout_fragment_length=3)
        if algorithm == "DQN":
            config.training(lr=1e-2, epsilon=[[0, 1.0], [500, 0.05]], target_network_update_freq=64)
            config.rl_module(model_config={"head_fcnet_hiddens": [], **model})
        else:
            config.training(actor_lr=1e-2, critic_lr=1e-2, alpha_lr=1e-2, initial_alpha=0.1, target_entropy=0.2)
    return config


def learns(algorithm, goal=6.0, iterations=60):
    """Whether the mean return in training reaches `goal`."""
    return any(
        algorithm.train().get("env_runners", {}).get("episode_return_mean", 0) >= goal for _ in range(iterations)
    )


def updates(algorithm, iterations=60):
    """Whether training changes the weights and leaves them finite. It stops at the first change."""
    before = weights_of(algorithm)
    for _ in range(iterations):  # APPO and IMPALA learn in a thread, which may lag behind `train`
        algorithm.train()
        after = weights_of(algorithm)
        if not np.array_equal(after, before):
            return np.isfinite(after).all()
    return False


def weights_of(algorithm):
    """A copy of the weights of all its policies, as one vector."""
    return np.concatenate([np.ravel(weight) for weight in tree.flatten(algorithm.get_weights())])


def observations(env, count=32):
    return tree.map_structure(lambda *rows: torch.tensor(np.stack(rows)), *[env.reset(seed=s)[0] for s in range(count)])


def logits_of(algorithm, obs):
    if not algorithm.config.enable_rl_module_and_learner:
        return algorithm.get_policy().model({"obs": obs})[0].detach()
    return module_logits(algorithm.get_module(), obs)


def module_logits(module, obs):
    if hasattr(module, "epsilon_schedule"):
        return module.compute_q_values({"obs": obs})["qf_preds"].detach()
    return module.forward_inference({"obs": obs})["action_dist_inputs"]


def learner_of(algorithm):
    return algorithm.learner_group._learner


def lone_module(config, env):
    """The module that a config would build for an environment, with no algorithm and no Ray."""
    spaces = {"default_policy": (env.observation_space, env.action_space)}
    return config.get_multi_rl_module_spec(spaces=spaces).build()["default_policy"]
