"""Opens pickles of format 1, which name classes by the private modules of that release and hold raw attributes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

State = dict[str, Any]

_RLLIB = ("connectors", "distributions", "dqn", "filter", "model", "module", "new_stack", "options", "refusals", "sac")

# From a module of format 1, or one name in it, to where that is now. A module that is still there is not listed.
ALIASES = {
    "actiondist._axis_transforms": "actiondist.heads._axis_transforms",
    "actiondist._categorical_heads": "actiondist.heads._categorical",
    "actiondist._composite": "actiondist.distributions._composite",
    "actiondist._composite_head": "actiondist.heads._composite",
    "actiondist._distributions": "actiondist.distributions._categorical",
    "actiondist._gaussian_head": "actiondist.heads._gaussian",
    "actiondist._head": "actiondist.heads._discrete",
    "actiondist._joint_head": "actiondist.heads._joint",
    "actiondist._layout": "actiondist.distributions._layout",
    "actiondist._layout:Layout": "actiondist._format_1:Relic",
    "actiondist._masks": "actiondist",
    "actiondist._softmax": "actiondist.distributions._softmax",
    "actiondist._softmax:Softmax": "actiondist._format_1:Relic",
    "actiondist._transforms": "actiondist",
    "actiondist._unimodal_head": "actiondist",
    "actiondist_gym._bin_actions": "actiondist_gym",
    "actiondist_gym._check_mask": "actiondist_gym",
    "actiondist_gym._flatten_actions": "actiondist_gym",
    "actiondist_gym._mask_in_observation": "actiondist_gym",
    "actiondist_gym._masks": "actiondist_gym._mask_keys",
    "actiondist_gym._masks:_Unchosen": "actiondist_gym._mask_keys:OptionalKey",
    "actiondist_gym._skip_forced_steps": "actiondist_gym",
    **{f"actiondist_rllib._{name}": "actiondist_rllib._stored" for name in _RLLIB},
    "actiondist_rllib._model:FinalLogits": "actiondist_rllib.old_stack._model:FinalLogits",
    "actiondist_rllib._model:CopyObservation": "actiondist_rllib.old_stack._policy:CopyObservation",
    "actiondist_rllib._decoder": "actiondist_gym",
    "actiondist_rllib._features": "actiondist._format_1",
    "actiondist_rllib._features:Features": "actiondist._format_1:Relic",
    "actiondist_rllib._options:Force": "actiondist_gym:Force",
    "actiondist_rllib._table": "actiondist._format_1",
    "actiondist_rllib._table:Table": "actiondist._format_1:Relic",
}


class Relic(SimpleNamespace):
    """The attributes of a helper object, which its owner's upgrade may read."""


class _Importer:
    """Makes the modules of format 1 importable, for any unpickler."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in ALIASES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            home, _, renamed = ALIASES.get(f"{module.__name__}:{name}", ALIASES[module.__name__]).partition(":")
            return getattr(importlib.import_module(home), renamed or name)

        vars(module)["__getattr__"] = find


sys.meta_path.append(_Importer())


def upgrade(name: str, state: State) -> State:
    """The constructor's arguments for an instance of this class. It takes what is outdated out of `state`."""
    arguments = _ARGUMENTS[name](state)
    for outdated in ("_center", "_scale", "_axis", "_rank", "_count"):
        if outdated in state.get("_non_persistent_buffers_set", ()):
            state["_non_persistent_buffers_set"].remove(outdated)
            del state["_buffers"][outdated]
    state.pop("_logit_size", None)
    return arguments


def _pick(state: State, *names: str) -> State:
    return {name.lstrip("_"): state[name] for name in names}


def _policy(state: State) -> State:
    logp = [block.logp.movedim(block.dim, -1) for block in state["_blocks"]]
    logits, layout = logp[0], state["_layout"]
    if layout is not None:
        logits = torch.cat([block.flatten(-2) for block in logp], -1)
        logits = logits if layout._columns_out is None else logits[..., layout._columns_out]
    return {"logits": logits, **_pick(state, "_validate_args")}


def _checks(state: State) -> State:
    return {"on_empty": state["_on_empty"], "validate_args": state["_validate"]}


def _discrete(state: State) -> State:
    return {"transforms": state["_modules"]["transforms"].as_given(), **_checks(state)}


def _axis_transforms(state: State) -> State:
    steps = list(state["_modules"]["steps"])
    chains = zip(state["groups"], state["chains"], strict=True)
    by_axis = {axis: [steps[step] for step in chain] for axes, chain in chains for axis in axes}
    return {"transforms": by_axis, "sizes": state["sizes"]}


def _composite_head(state: State) -> State:
    heads = state["_modules"]["heads"]
    state.pop("_on_empty", None)
    return {
        "heads": tuple(heads) if state["_is_tuple"] else dict(zip(state["_keys"], heads, strict=True)),
        "only_if": state["_conditions"],
        "optional": state["_optional"],
    }


def _gaussian(state: State) -> State:
    center, scale = (state["_buffers"][name].view(state["shape"]) for name in ("_center", "_scale"))
    return {"shape": state["shape"], "center": center, "scale": scale}


def _held(state: State, name: str) -> Any:
    """An attribute of an nn.Module, in whichever of its dicts it is."""
    return {**state, **state["_parameters"], **state["_buffers"], **state["_modules"]}[name]


def _grid_head(state: State) -> State:
    state.pop("_on_empty")
    return {"base": _held(state, "base"), "grid": state["grid"], "bits": state.pop("_bits")}


def _decoder(state: State) -> State:
    arguments = {name: _held(state, name) for name in ("head", "mask_fn", "logits_fn", "force", "mask_key")}
    del state["has_callables"], state["wants_mask"], state["features"]
    return {**arguments, **_pick(state, "observation_space", "action_space")}


def _check_mask(state: State) -> State:
    return {**_wrapper(state), "head": state["_given"]}


def _wrapper(state: State) -> State:
    state.pop("_head", None)
    return {"env": state["env"], **state["_saved_kwargs"]}


_ARGUMENTS: dict[str, Callable[[State], State]] = {
    "MaskedCategorical": _policy,
    "MultiCategorical": lambda state: {**_policy(state), "nvec": state["nvec"]},
    "JointCategorical": lambda state: {**_policy(state), "nvec": state["nvec"]},
    "Composite": lambda state: _pick(state, "logits", "parts", "_is_tuple", "_switches", "_conditions"),
    "CategoricalHead": lambda state: {"n": state["nvec"][0], **_discrete(state)},
    "MultiCategoricalHead": lambda state: {"nvec": state["nvec"], **_discrete(state)},
    "JointHead": lambda state: {**_pick(state, "nvec", "factorization"), **_discrete(state)},
    "UnimodalHead": lambda state: {"nvec": state["nvec"][0] if state["_scalar"] else state["nvec"], **_checks(state)},
    "CompositeHead": _composite_head,
    "GaussianHead": _gaussian,
    "AxisTransforms": _axis_transforms,
    "_Function": lambda state: _pick(state, "function"),
    "Ordinal": lambda state: {},
    "Temperature": lambda state: {"t": _held(state, "t")},
    "Bias": lambda state: {"b": _held(state, "b")},
    "Bins": lambda state: {**_pick(state, "_low", "_high"), "bins": state["nvec"]},
    "Grid": lambda state: _pick(state, "shape", "nvec", "start", "dtype"),
    "GridHead": _grid_head,
    "GridDistribution": lambda state: _pick(state, "base", "grid"),
    "Decoder": _decoder,
    "Force": lambda state: _pick(state, "action", "when"),
    "BinActions": _wrapper,
    "CheckMask": _check_mask,
    "FlattenActions": _wrapper,
    "MaskInObservation": lambda state: {
        **_wrapper(state),
        "mask_space": state.pop("_mask_space"),
        "nest": state.pop("_nest"),
    },
    "SkipForcedSteps": _wrapper,
}
