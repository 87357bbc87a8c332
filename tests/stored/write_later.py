"""Adds what format 1 could not hold to a format: python -m tests.stored.write_later FOLDER"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from sb3_contrib import RecurrentPPO

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    BudgetHead,
    CategoricalHead,
    LegalIndices,
    PerEntityHead,
    RankingHead,
    SubsetHead,
)
from actiondist_gym import Decoder, ForceActions
from actiondist_rllib import configure, load_policy
from actiondist_sb3 import MaskedDQN, policy_for
from tests.envs import Pairs
from tests.rllib.helpers import FORCE, observations, quick
from tests.stored import programs
from tests.stored.write_whole import SMALL, scrub


def later_heads():
    parts = {"kind": CategoricalHead(2), "where": BoundedHead([0.0], [2.0]), "what": SubsetHead(3, 1)}
    return [
        AutoregressiveHead(parts, 2, only_if={"what": ("kind", 1)}),
        RankingHead(4, 2),
        PerEntityHead(CategoricalHead(3), 2),
        BudgetHead([3, 3], (1, 3)),
    ]


def main(folder):
    heads, env = [], ForceActions(Pairs(), programs.guide)
    for head in later_heads():
        policy = head(params := torch.randn(2, head.param_size))
        action = policy.sample()
        heads.append((head, head.state_dict(), params, policy, action, policy.log_prob(action).detach()))
    env.reset(seed=0)
    decoder = Decoder(env.observation_space, env.action_space, force=FORCE)
    things = {"heads": heads, "env": env, "decoder": decoder, "indices": LegalIndices([2, -1])}

    obs = {key: values.numpy() for key, values in observations(Pairs({"danger": True}), 8).items()}
    config = quick(model=SMALL, danger=True).rl_module(rl_module_spec=RLModuleSpec(programs.ByKeys))
    config.env_runners(env_to_module_connector=programs.normalise)
    small = {"net_arch": [2]}
    with tempfile.TemporaryDirectory() as scratch:
        algorithm = configure(config, head=AutoregressiveHead([3, 4], 2), force=FORCE, flatten=False).build_algo()
        algorithm.train()
        algorithm.save(f"{scratch}/by-keys")
        things["by-keys"] = obs, load_policy(f"{scratch}/by-keys").scores(obs)
        for model in (
            MaskedDQN(policy_for(force=FORCE), Pairs(), buffer_size=1, policy_kwargs=small),
            RecurrentPPO(policy_for(recurrent=True), Pairs(), policy_kwargs=small | {"lstm_hidden_size": 2}),
        ):
            model.save(f"{scratch}/{type(model).__name__}.zip")
            things[type(model).__name__] = obs, model.predict(obs, deterministic=True)[0]
        scrub(Path(scratch))
        shutil.make_archive(folder / "later", "xztar", scratch)
    (folder / "later.pkl").write_bytes(pickle.dumps(things))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
