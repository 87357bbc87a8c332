"""actiondist for Stable-Baselines3."""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ImportError("actiondist_sb3 needs Stable-Baselines3: pip install 'actiondist[sb3]'")

from actiondist_sb3._dqn import MaskedDQN
from actiondist_sb3._export import export_onnx
from actiondist_sb3._policy_for import policy_for
from actiondist_sb3._vec_mask import VecMaskInObservation

__all__ = ["MaskedDQN", "VecMaskInObservation", "export_onnx", "policy_for"]
