"""Adds whole checkpoints, distributions and wrappers to a format: python -m tests.stored.write_whole FOLDER"""

import os
import pickle
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from stable_baselines3 import PPO

from actiondist import Bins, JointCategorical, MaskedCategorical, MultiCategorical, Ordinal
from actiondist_gym import BinActions, CheckMask, FlattenActions, MaskInObservation, SkipForcedSteps, head_for
from actiondist_rllib import configure
from actiondist_sb3 import policy_for
from tests.envs import Mixed, Pairs, Scripted
from tests.rllib.helpers import FORCE, logits_of, module_logits, observations, quick
from tests.stored import programs
from tests.stored.write import every_head, learned

SMALL = {"fcnet_hiddens": [2], "head_fcnet_hiddens": [2]}


def distributions():
    head, bits = every_head(), head_for(spaces.MultiBinary([2, 2]))
    return [
        MaskedCategorical(torch.randn(2, 3), [1, 0, 1]),
        MaskedCategorical(torch.randn(200, 3), [1, 0, 1], validate_args=False),
        MultiCategorical(torch.randn(2, 7), (2, 3, 2), [1, 1, 0, 1, 1, 1, 0]),
        JointCategorical(torch.randn(6), (2, 3), [[1, 0, 1], [0, 1, 1]]),
        bits(torch.randn(2, 8), np.int8([1, 1, 1, 0, 1, 1, 1, 1])),
        head(torch.randn(2, head.param_size), {"level": [[0] * 7, [1] * 7]}),
    ]


def wrappers():
    """Each in the middle of an episode, with the action to go on with."""
    masks = [[1, 0, 1, 0, 1], [0, 1, 0, 1, 0], [1, 1, 0, 0, 1]]
    scripted = Scripted(spaces.MultiDiscrete([3, 2]), masks)
    stack = MaskInObservation(CheckMask(SkipForcedSteps(FlattenActions(scripted), 0, programs.never)))
    dial = BinActions(programs.Dial(), [3, 5])
    stack.reset(), stack.step(1), dial.reset()
    return [(stack, 2), (dial, [0, 3])]


def own(algorithm, module):
    return quick(algorithm, model=SMALL, danger=True).rl_module(rl_module_spec=RLModuleSpec(module))


def configs():
    filtered = own("PPO", programs.OwnPPO).env_runners(env_to_module_connector=programs.normalise)
    dqn = own("DQN", programs.OwnDQN)
    dqn._learner_class = programs.OwnDQNLearner
    return {
        "ppo-own-filtered": configure(filtered, force=FORCE, transforms=learned()),
        "ppo-nested": configure(quick(env=Mixed, model=SMALL)),
        "ppo-old": configure(quick("PPO", "old", model={"fcnet_hiddens": [2]}, danger=True), force=FORCE),
        "appo-own": configure(own("APPO", programs.OwnAPPO), force=FORCE, logits_fn=programs.Prior()),
        "dqn-own": configure(dqn, force=FORCE, logits_fn=programs.Prior()),
        "sac-own": configure(own("SAC", programs.OwnSAC), force=FORCE),
    }


def observations_for(name):
    obs = observations(Mixed() if "nested" in name else Pairs({"danger": True}), 4)
    return {"actiondist_raw": obs, "actiondist_normalised": obs["features"]} if "filtered" in name else obs


def write_checkpoints(folder):
    expected = {}
    for name, config in configs().items():
        algorithm, obs = config.build_algo(), observations_for(name)
        if name.startswith("ppo"):  # which gives the filter and the optimiser a state
            algorithm.train()
        algorithm.save(str(folder / name))
        expected[name] = obs, logits_of(algorithm, obs)
        if name == "ppo-old":
            torch.save(algorithm.get_policy().model, folder / "old-model.pt")
        algorithm.stop()
    env = Pairs({"danger": True})
    for name, config in (("bc", quick("BC", model=SMALL)), ("bc-own", own("BC", programs.OwnBC))):
        spec = configure(config, force=FORCE).get_multi_rl_module_spec(
            spaces={"default_policy": (env.observation_space, env.action_space)}
        )
        module, obs = spec.build()["default_policy"], observations_for(name)
        module.save_to_path(folder / name)
        expected[name] = obs, module_logits(module, obs)
    torch.save(expected, folder / "expected.pt")


def scrub(folder):
    """RLlib's old stack records where it was installed and where it saved. Neither is read back."""
    for file in filter(Path.is_file, folder.rglob("*")):
        content = file.read_bytes()
        for path in map(os.fsencode, (sysconfig.get_path("purelib"), folder)):
            content = content.replace(path, b"_" * len(path))
        file.write_bytes(content)


def main(folder):
    policies = [(policy, policy.mode, policy.log_prob(policy.mode), policy.entropy()) for policy in distributions()]
    head, params = programs.Shifted(2.0), torch.randn(2, 3)
    things = {
        "distributions": policies,
        "wrappers": wrappers(),
        "bins": Bins([0.0, -1.0], [1.0, 1.0], [3, 5]),
        "subclass": (head, params, head.logits(params)),
        "force": FORCE,
    }
    (folder / "things.pkl").write_bytes(pickle.dumps(things))

    policy = PPO(policy_for(transforms=[Ordinal()]), Pairs(), policy_kwargs={"net_arch": [2]}).policy
    obs = observations_for("sb3")
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(Path(scratch))
        policy.save(Path(scratch, "sb3-policy.pt"))
        expected = pickle.dumps((obs, policy.get_distribution(obs).distribution.logits.detach()))
        Path(scratch, "sb3-expected.pkl").write_bytes(expected)
        scrub(Path(scratch))
        shutil.make_archive(folder / "checkpoints", "xztar", scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
