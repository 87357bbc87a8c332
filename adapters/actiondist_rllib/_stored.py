"""Everything that Ray pickles by reference. Checkpoints name this module, so nothing in it may move or go.

What it imports is marked `permanent` where it is written.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule

from actiondist_rllib._compat import DiscreteSAC, ReportingLearner
from actiondist_rllib._guard import Guard
from actiondist_rllib._permanent import Remade, make_class
from actiondist_rllib._settings import Options
from actiondist_rllib.new_stack._distribution import ModuleDistribution
from actiondist_rllib.new_stack._dqn import QLearner, QModule
from actiondist_rllib.new_stack._module import ActorCriticModule, PolicyModule, TargetPolicyModule
from actiondist_rllib.new_stack._sac import SoftQInputs, SoftQLearner, SoftQModule
from actiondist_rllib.new_stack.connectors._filter import FeatureFilter, HideRaw, RestoreRaw
from actiondist_rllib.new_stack.connectors._last import ClipContinuous, KeepMask, MarkLive
from actiondist_rllib.new_stack.connectors._pipeline import Pipeline
from actiondist_rllib.new_stack.connectors._stand_ins import FeatureStacking, FlattenUnlessRead, LiftMask, StateMerger
from actiondist_rllib.old_stack._model import HeadModel, Inner

__all__ = [
    "APPOModule",
    "ActorCriticModule",
    "BCModule",
    "ClipContinuous",
    "DQNModule",
    "DiscreteSAC",
    "FeatureFilter",
    "FeatureStacking",
    "FlattenUnlessRead",
    "Guard",
    "HeadModel",
    "HideRaw",
    "Inner",
    "KeepMask",
    "LiftMask",
    "MarkLive",
    "ModuleDistribution",
    "Options",
    "PPOModule",
    "Pipeline",
    "PolicyModule",
    "QLearner",
    "QModule",
    "Remade",
    "ReportingLearner",
    "RestoreRaw",
    "SACModule",
    "SoftQInputs",
    "SoftQLearner",
    "SoftQModule",
    "StateMerger",
    "TargetPolicyModule",
    "make_class",
]


# fmt: off
class PPOModule(ActorCriticModule, DefaultPPOTorchRLModule): ...
class APPOModule(TargetPolicyModule, DefaultAPPOTorchRLModule): ...
class BCModule(PolicyModule, DefaultBCTorchRLModule): ...
class DQNModule(QModule, DefaultDQNTorchRLModule): ...
class SACModule(SoftQModule, DefaultSACTorchRLModule): ...
# fmt: on


def wrap(mixin: type, own: type, *beneath: type) -> Any:
    """The user's class with ours in front. `__getattr__` can read its name, which is all that `to_dict` keeps."""
    path = f"{own.__module__}/{own.__qualname__}".replace(".", ":")
    return make_class(own.__name__, (mixin, own, *beneath), {"__qualname__": f"{mixin.__name__}[{path}]"})


def __getattr__(name: str) -> Any:
    mixin, _, path = name.removesuffix("]").replace(":", ".").partition("[")
    if not path:
        raise AttributeError(name)
    module, _, qualname = path.partition("/")
    try:
        own = functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    except ImportError as error:
        raise AttributeError(name) from error
    return wrap(globals()[mixin], own)  # type: ignore[arg-type]
