import subprocess
import sys

import pytest
import torch
from torch import nn

from actiondist import Bias, Ordinal
from actiondist_rllib import configure
from actiondist_rllib._compat import HAS_DISCRETE_SAC, REPLAYS_NESTED_OBSERVATIONS
from tests.envs import Mixed, Pairs
from tests.rllib.helpers import FORCE, logits_of, observations, quick

RESTORE = """
import sys
from pathlib import Path
import ray, torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.core.rl_module import RLModule

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2**27)
for folder in sorted(Path(sys.argv[1]).iterdir()):
    algorithm = Algorithm.from_checkpoint(str(folder))  # first, so that nothing of ours is imported yet
    from tests.rllib.helpers import logits_of, module_logits
    obs, expected = torch.load(folder / "expected.pt")
    torch.testing.assert_close(logits_of(algorithm, obs), expected, rtol=0, atol=0)
    if folder.name != "0-old":
        module = RLModule.from_checkpoint(folder / "learner_group/learner/rl_module/default_policy")
        torch.testing.assert_close(module_logits(module, obs), expected, rtol=0, atol=0)
    algorithm.train()
    algorithm.stop()
    print("restored", folder.name)
"""


@pytest.mark.slow
def test_a_new_process_restores_the_same_logits(build, tmp_path):
    scale = 3.0
    edits = {"logits_fn": lambda scores, obs: scores * scale, "force": FORCE}
    learned = {**edits, "transforms": {1: [Ordinal(), Bias(nn.Parameter(torch.zeros(4)))]}}
    configs = {
        "0-old": configure(quick("PPO", "old", danger=True), **learned),
        "ppo": configure(quick("PPO", danger=True), **learned),
        "nested": configure(quick(env=Mixed)),
    }
    if REPLAYS_NESTED_OBSERVATIONS:
        configs["dqn"] = configure(quick("DQN", danger=True), **edits)
    if HAS_DISCRETE_SAC:
        configs["sac"] = configure(quick("SAC", danger=True), **edits)
    for name, config in configs.items():
        algorithm = build(config)
        algorithm.train()
        if name in ("0-old", "ppo"):
            network = algorithm.get_module() if name == "ppo" else algorithm.get_policy().model
            assert next(network.decoder.parameters()).any()
        algorithm.save(str(tmp_path / name))
        obs = observations(Mixed() if name == "nested" else Pairs({"danger": True}))
        torch.save((obs, logits_of(algorithm, obs)), tmp_path / name / "expected.pt")
    result = subprocess.run([sys.executable, "-c", RESTORE, tmp_path], capture_output=True, text=True)
    if result.returncode:
        pytest.fail(result.stderr[-3000:])
    assert result.stdout.count("restored") == len(configs)
