"""Adds what format 2 could not hold to a format: python -m tests.stored.write_structured FOLDER"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from stable_baselines3 import PPO
from torch import nn

from actiondist import (
    BudgetHead,
    CompositeHead,
    ConstrainedHead,
    LinearCategoricalHead,
    MatchingHead,
    RankingHead,
    SimplexHead,
    SubsetHead,
)
from actiondist.constraints import AllDifferent, Automaton, Forbid, Sum
from actiondist_gym import PackActions
from actiondist_rllib import configure, load_policy
from actiondist_sb3 import policy_for
from tests.envs import Mixed, Pairs
from tests.rllib.helpers import observations, quick
from tests.stored.write_whole import SMALL, scrub


def structured_heads():
    """Each with a mask."""
    rules = {
        "rising": Automaton(lambda last, axis, value: value if value >= last else None, starts=(0, 1)),
        "total": Sum([0, 1, 2] * 3, 2, 5),
        "ends": AllDifferent((0, 2)),
        "pair": Forbid((0, 1), [(0, 0)]),
    }
    resources = {"weight": (0, 4), "volume": (0, 3)}
    return [
        (ConstrainedHead([3] * 3, rules), {"start": {"rising": 1}}),
        (SubsetHead(4, resources), {"weight": {"costs": [1, 2, 3, 1]}}),
        (BudgetHead([3, 3], resources, costs={"weight": [0, 1, 2, 0, 2, 4]}), None),
        (MatchingHead(3, 2, rounds=4), [[1, 1], [0, 1], [1, 0]]),
        (MatchingHead(2, 3, idle=False), None),
        (SimplexHead(3, 2.0), {"high": 0.9}),
        (LinearCategoricalHead(nn.Linear(2, 4)), [1, 0, 1, 1]),
        (CompositeHead({"top": RankingHead(3, 2, validate_args=False)}, validate_args=False), None),
    ]


def main(folder):
    heads = []
    for head, mask in structured_heads():
        params = torch.randn(2, head.param_size)
        with torch.no_grad():
            policy = head(params, mask)
            action = policy.sample()
            heads.append((head, head.state_dict(), head.spec, params, policy, action, policy.log_prob(action)))

    env = PackActions(Mixed())
    packed_obs, _ = env.reset(seed=0)
    things = {"heads": heads, "env": env}
    with tempfile.TemporaryDirectory() as scratch:
        model = PPO(policy_for(), env, policy_kwargs={"net_arch": [2]})
        model.save(f"{scratch}/packed.zip")
        things["packed"] = packed_obs, model.predict(packed_obs, deterministic=True)[0]

        obs = {key: values.numpy() for key, values in observations(Pairs(), 8).items()}
        head = ConstrainedHead([3, 4], [AllDifferent()])
        algorithm = configure(quick(model=SMALL), head=head, mask_key=None).build_algo()
        algorithm.save(f"{scratch}/constrained")
        things["constrained"] = obs, load_policy(f"{scratch}/constrained").distribution(obs).probs
        algorithm.stop()

        scrub(Path(scratch))
        shutil.make_archive(folder / "structured", "xztar", scratch)
    (folder / "structured.pkl").write_bytes(pickle.dumps(things))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
