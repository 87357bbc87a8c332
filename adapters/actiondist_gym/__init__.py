"""Gymnasium spaces to heads, and wrappers that put masks where a policy can find them."""

import importlib.util

if importlib.util.find_spec("gymnasium") is None:
    raise ImportError("actiondist_gym needs Gymnasium: pip install 'actiondist[gym]'")

from actiondist_gym._decoder import Decoder
from actiondist_gym._force import Force
from actiondist_gym._head_for import head_for
from actiondist_gym._spaces import to_env_action
from actiondist_gym.serving._loaded_policy import LoadedPolicy
from actiondist_gym.serving._network import TrainedNetwork
from actiondist_gym.wrappers._bin_actions import BinActions
from actiondist_gym.wrappers._check_mask import CheckMask
from actiondist_gym.wrappers._flatten_actions import FlattenActions
from actiondist_gym.wrappers._force_actions import ForceActions
from actiondist_gym.wrappers._mask_in_observation import MaskInObservation
from actiondist_gym.wrappers._pack_actions import PackActions
from actiondist_gym.wrappers._skip_forced_steps import SkipForcedSteps

__all__ = [
    "BinActions",
    "CheckMask",
    "Decoder",
    "FlattenActions",
    "Force",
    "ForceActions",
    "LoadedPolicy",
    "MaskInObservation",
    "PackActions",
    "SkipForcedSteps",
    "TrainedNetwork",
    "head_for",
    "to_env_action",
]
