"""actiondist for Ray RLlib, on both API stacks."""

import importlib.util

if any(importlib.util.find_spec(name) is None for name in ("ray", "tree", "gymnasium")):
    raise ImportError("actiondist_rllib needs Ray RLlib: pip install 'actiondist[rllib]'")

from actiondist_gym import Force
from actiondist_rllib._configure import configure
from actiondist_rllib._serving import load_policy
from actiondist_rllib.old_stack._register import register

__all__ = ["Force", "configure", "load_policy", "register"]
