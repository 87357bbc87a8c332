"""Opening the connectors that a checkpoint's policy was trained behind."""

from __future__ import annotations

import collections
import copy
import inspect
import pickle
import warnings
from pathlib import Path
from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import EnvToModulePipeline

from actiondist_rllib.new_stack.connectors._last import MarkLive
from actiondist_rllib.new_stack.connectors._snapshot import is_users, open_snapshot

# How RLlib saves a connector: its class, and the positional and keyword arguments to build it with.
Recipe = tuple[type, tuple[Any, ...], dict[str, Any]]


def open_pipeline(checkpoint: Path, is_offline: bool) -> EnvToModulePipeline | None:
    """The env-to-module pipeline with its state, or None if the policy needs none."""
    _refuse_action_connectors(checkpoint, is_offline)
    path = _find(checkpoint, "env_to_module", is_offline)
    if path is None:
        _refuse_unsaved(checkpoint)
        return None
    recipes = _arguments(path)[1]["connectors"]
    connectors = _with_snapshots(recipes)
    # A snapshot comes from where the sampling is done, so its state is never older than the one that RLlib restores.
    states = [(each, copy.deepcopy(each.get_state())) for each in connectors if isinstance(each, ConnectorV2)]
    pipeline = EnvToModulePipeline.from_checkpoint(path, connectors=connectors)
    for connector, state in states:
        if state:
            connector.set_state(state)
    _refuse_shared_state(pipeline.connectors)
    return pipeline


def _find(checkpoint: Path, stage: str, is_offline: bool) -> Path | None:
    """It is the local env runner's, or else the algorithm's own. BC and MARWIL have one only for evaluation."""
    owners = ["env_runner", ""]
    if is_offline:
        owners = ["eval_env_runner"]
    paths = [checkpoint / owner / f"{stage}_connector" for owner in owners]
    found = [path for path in paths if path.exists()]
    if len(found) > 1:
        raise ValueError(
            f"{checkpoint} holds the connectors of two runs, one of which had remote env runners. Save the run that "
            "you want to an empty folder."
        )
    return next(iter(found), None)


def _arguments(path: Path) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What RLlib saved to construct the component in this folder."""
    saved = pickle.loads((path / EnvToModulePipeline.CLASS_AND_CTOR_ARGS_FILE_NAME).read_bytes())
    return saved["ctor_args_and_kwargs"]


def _with_snapshots(recipes: list[Recipe]) -> list[Recipe | ConnectorV2]:
    """Each of the user's connectors as it was when it was saved, if the checkpoint has that."""
    snapshots = collections.defaultdict(list)
    for cls, _, keywords in recipes:
        if cls is MarkLive:
            for name, snapshot in keywords.get("snapshots", ()):
                snapshots[name].append(snapshot)

    connectors: list[Recipe | ConnectorV2] = []
    for recipe in recipes:
        cls = recipe[0]
        snapshot = None
        if is_users(cls) and snapshots[cls.__name__]:
            snapshot = snapshots[cls.__name__].pop(0)
        if snapshot is None:
            _warn_of_lost_arguments(recipe)
            connectors.append(recipe)
        else:
            connectors.append(open_snapshot(snapshot))
    return connectors


def _warn_of_lost_arguments(recipe: Recipe) -> None:
    cls, positional, keywords = recipe
    if not is_users(cls) or positional:
        return
    parameters = inspect.signature(cls).parameters.values()
    names = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    lost = names - set(keywords) - {"input_observation_space", "input_action_space"}
    if lost:
        warnings.warn(
            f"RLlib did not save the arguments {sorted(lost)} of {cls.__name__}, so it is served with their defaults. "
            "If it had others, open the checkpoint with Algorithm.from_checkpoint and save it again; a connector that "
            "cannot be pickled must define get_ctor_args_and_kwargs.",
            stacklevel=1,
        )


def _refuse_shared_state(connectors: list[ConnectorV2]) -> None:
    names = collections.Counter(type(each).__name__ for each in connectors if is_users(type(each)) and each.get_state())
    for name, count in names.items():
        if count > 1:
            raise ValueError(
                f"RLlib saves one state for all {count} connectors of the class {name}. Give each a subclass of its "
                "own, and train again."
            )


def _refuse_action_connectors(checkpoint: Path, is_offline: bool) -> None:
    path = _find(checkpoint, "module_to_env", is_offline)
    if path is None:
        return
    for cls, _, _ in _arguments(path)[1]["connectors"]:
        if is_users(cls):
            raise ValueError(f"load_policy cannot apply {cls.__name__} to actions. Do that in an environment wrapper.")


def _refuse_unsaved(checkpoint: Path) -> None:
    """For a checkpoint without connectors, whose config may have had some."""
    advice = "Give it a local evaluation runner, with config.evaluation(evaluation_interval=1), and save again."
    try:
        (config,), _ = _arguments(checkpoint)
    except (ImportError, AttributeError, FileNotFoundError) as error:
        warnings.warn(
            f"{checkpoint} holds no connectors, and its config cannot tell if it had any: {error} If so: {advice}",
            stacklevel=1,
        )
        return
    for stage in ("env_to_module", "module_to_env"):
        if _has_connectors(config[f"_{stage}_connector"]):
            raise ValueError(f"The algorithm has an {stage}_connector, which RLlib did not save. {advice}")


def _has_connectors(pipeline: Any) -> bool:
    """Whether one of our `Pipeline`s builds more than its own last connector."""
    if pipeline.theirs is None:
        return False
    try:
        return len(pipeline(None, None, None)) > 1
    except Exception:  # the user's function needs the environment or its spaces
        return True
