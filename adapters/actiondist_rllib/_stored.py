"""Everything that Ray pickles by reference. Checkpoints name this module, so nothing in it may move or go.

Each class only gives a permanent name to one that is written elsewhere, and that stays free to move.
"""

from __future__ import annotations

import abc
import copyreg
import functools
import importlib
from typing import Any

from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule

from actiondist_rllib import _compat, _guard, _settings
from actiondist_rllib.new_stack import _connectors, _distribution, _dqn, _features, _module, _pipeline, _sac
from actiondist_rllib.old_stack import _model


# fmt: off
class Options(_settings.Options): ...
class Guard(_guard.Guard): ...

class PolicyModule(_module.PolicyModule): ...
class ActorCriticModule(_module.ActorCriticModule): ...
class TargetPolicyModule(_module.TargetPolicyModule): ...
class QModule(_dqn.QModule): ...
class SoftQModule(_sac.SoftQModule): ...
class PPOModule(ActorCriticModule, DefaultPPOTorchRLModule): ...
class APPOModule(TargetPolicyModule, DefaultAPPOTorchRLModule): ...
class BCModule(PolicyModule, DefaultBCTorchRLModule): ...
class DQNModule(QModule, DefaultDQNTorchRLModule): ...
class SACModule(SoftQModule, DefaultSACTorchRLModule): ...
class ModuleDistribution(_distribution.ModuleDistribution): ...

class QLearner(_dqn.QLearner): ...
class SoftQLearner(_sac.SoftQLearner): ...
class SoftQInputs(_sac.SoftQInputs): ...
class DiscreteSAC(_compat.DiscreteSAC): ...
class ReportingLearner(_compat.ReportingLearner): ...

class Pipeline(_pipeline.Pipeline): ...
class KeepMask(_connectors.KeepMask): ...
class MarkLive(_connectors.MarkLive): ...
class ClipContinuous(_connectors.ClipContinuous): ...
class FeatureFilter(_features.FeatureFilter): ...
class FeatureStacking(_features.FeatureStacking): ...
class LiftMask(_features.LiftMask): ...

class HeadModel(_model.HeadModel): ...
class Inner(_model.Inner): ...
# fmt: on


class Remade(abc.ABCMeta):
    """The type of a class that is made at run time. Its pickle says how to make it again."""


def make_class(name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
    recipe = (name, bases, attributes)
    meta = next((type(base) for base in bases if not issubclass(Remade, type(base))), Remade)
    return meta(name, bases, {"__module__": __name__, **attributes, "_actiondist_recipe": recipe})


def _reduce(cls: type) -> Any:
    recipe = vars(cls).get("_actiondist_recipe")
    return (make_class, recipe) if recipe else cls.__qualname__


copyreg.pickle(Remade, _reduce)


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
