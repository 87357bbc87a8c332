"""Adding the columns in which float64 observations get past RLlib's rounding."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import AddNextObservationsFromEpisodesToTrainBatch, AddObservationsFromEpisodesToBatch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule

from actiondist_rllib._batches import Observation
from actiondist_rllib._float64 import Path, part_at
from actiondist_rllib.new_stack._module import modules_of
from actiondist_rllib.new_stack._wiring import FLOAT64_BITS, Batch


def add_float64_bits(batch: Batch, episodes: list[Any], rl_module: RLModule, is_learner: bool) -> None:
    """Adds them for the modules that need them."""
    wirings = {name: module._actiondist for name, module in modules_of(rl_module).items()}
    paths = {name: wiring.kept_paths for name, wiring in wirings.items() if wiring.kept_paths}
    if not paths:
        return

    columns = [Columns.OBS]
    if is_learner and any(wiring.options.replays for wiring in wirings.values()):
        columns.append(Columns.NEXT_OBS)
    for column in columns:
        # RLlib would do this next, and then skips it.
        _adds_observations(column, is_learner)(rl_module=rl_module, batch=batch, episodes=episodes)
        for key, items in batch.get(column, {}).items():
            module_id = DEFAULT_MODULE_ID
            if len(key) == 3:  # the ids of the episode, the agent and the module
                module_id = key[2]
            if module_id in paths:
                bits = [_bits_of(obs, paths[module_id]) for obs in items]
                batch.setdefault(FLOAT64_BITS[column], {})[key] = bits


@functools.cache
def _adds_observations(column: str, is_learner: bool) -> ConnectorV2:
    if column == Columns.NEXT_OBS:
        return AddNextObservationsFromEpisodesToTrainBatch()
    return AddObservationsFromEpisodesToBatch(as_learner_connector=is_learner)


def _bits_of(obs: Observation, paths: list[Path]) -> dict[str, NDArray[np.int64]]:
    # RLlib marks an array that holds several steps by its subclass, which `asanyarray` keeps.
    arrays = [np.asanyarray(part_at(obs, path), np.float64) for path in paths]
    return {str(index): array.view(np.int64) for index, array in enumerate(arrays)}
