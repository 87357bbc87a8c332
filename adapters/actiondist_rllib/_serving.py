"""Finding a policy in an RLlib checkpoint."""

from __future__ import annotations

import os
import pickle
from collections.abc import Hashable
from pathlib import Path

from actiondist_gym import LoadedPolicy
from actiondist_rllib.new_stack._network import ModuleNetwork
from actiondist_rllib.old_stack._network import ModelNetwork

# Where a checkpoint has a folder for each policy.
_OLD_STACK_POLICIES = "policies"
_NEW_STACK_POLICIES = "learner_group/learner/rl_module"


def load_policy(
    checkpoint: str | os.PathLike[str], policy_id: str | None = None, *, agent_id: Hashable | None = None
) -> LoadedPolicy:
    """Opens a policy that was trained through `configure`. It starts no Ray cluster and builds no environment.

    A checkpoint holds pickles, so open only those that you trust.

    Args:
        checkpoint: The folder that `algorithm.save` wrote, or a Tune checkpoint.
        policy_id: Which policy, if there are several.
        agent_id: Whose running statistics to use, if a filter kept them for several agents.

    Raises:
        ValueError: If the policy's input in training cannot be reproduced from the observations alone.
    """
    folder = Path(getattr(checkpoint, "path", checkpoint)).expanduser().resolve()
    if _is_old_stack(folder):
        return LoadedPolicy(ModelNetwork(_choose(folder / _OLD_STACK_POLICIES, policy_id)))
    if (folder / _NEW_STACK_POLICIES).is_dir():
        return LoadedPolicy(ModuleNetwork(_choose(folder / _NEW_STACK_POLICIES, policy_id), folder, agent_id))
    if (folder / "module_state.pkl").exists():
        return LoadedPolicy(ModuleNetwork(folder, _checkpoint_around(folder), agent_id))

    advice = "Pass the folder that algorithm.save() wrote"
    inside = sorted(folder.glob("*/rllib_checkpoint.json"))
    if inside:
        advice += f", such as {inside[-1].parent}"
    raise FileNotFoundError(f"{folder} is not an RLlib checkpoint. {advice}.")


def _is_old_stack(folder: Path) -> bool:
    if not (folder / _OLD_STACK_POLICIES).is_dir():
        return False
    if not (folder / _NEW_STACK_POLICIES).is_dir():
        return True
    # One run was saved over the other. Both stacks write this file, so it is the later run's.
    if (folder / "algorithm_state.msgpack").exists():
        raise ValueError(f"{folder} holds runs of both API stacks. Save the one that you want to an empty folder.")
    return "worker" in pickle.loads((folder / "algorithm_state.pkl").read_bytes())


def _choose(policies: Path, policy_id: str | None) -> Path:
    names = sorted(each.name for each in policies.iterdir() if each.is_dir())
    if policy_id is None and len(names) == 1:
        policy_id = names[0]
    if policy_id is None or policy_id not in names:
        raise ValueError(f"policy_id must be one of {names}, not {policy_id!r}.")
    return policies / policy_id


def _checkpoint_around(module: Path) -> Path | None:
    """The algorithm's checkpoint that a module's folder is a part of, if any."""
    if module.match(f"{_NEW_STACK_POLICIES}/*"):
        return module.parents[3]
    return None
