"""RLlib tells a model or a distribution nothing of the policy that builds it, so that is found on the call stack."""

from __future__ import annotations

import sys
import traceback
import warnings

from ray.rllib.policy import Policy


def calling_policy(unchecked: str) -> Policy | None:
    """The policy that is being built. If there is none, a warning says that `unchecked` could not be checked."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(frame.f_locals.get("self"), Policy):
            return frame.f_locals["self"]
    warnings.warn(f"This is not built by an RLlib policy, so actiondist cannot check that {unchecked}.", stacklevel=3)
    return None


def is_restoring() -> bool:
    """Whether the policy is being built to take a checkpoint's state."""
    names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    return bool(names & {"from_checkpoint", "from_state"})
