"""Saving the user's connectors as they are.

RLlib saves a connector as the arguments that it finds on the call stack. Those of an inherited `__init__` are lost,
and so is any attribute that was set later.
"""

from __future__ import annotations

import io
import pickle
from typing import NoReturn

import gymnasium as gym
from ray import cloudpickle
from ray.rllib.connectors.connector_v2 import ConnectorV2

from actiondist_rllib._saved import NotReproducible

# The name of each connector's class, and the result of `take_snapshot`.
Snapshots = list[tuple[str, bytes | None]]


def is_users(connector_class: type) -> bool:
    return not connector_class.__module__.startswith(("ray.rllib.connectors", "actiondist_rllib"))


class NotGiven:
    """Stands where a connector had `what` in training. Any use of it raises."""

    finalized = False  # by which an episode tells if it holds lists

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotReproducible(f"a connector that reads {self._what}")

    __getitem__ = __iter__ = __len__ = __contains__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # as `copy` and `pickle` ask
            raise AttributeError(name)
        self._refuse()


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, obj: object) -> str | None:
        """Leaves an environment out, since a copy would not be in the state of the one that is served."""
        if isinstance(obj, (gym.Env, gym.vector.VectorEnv)):
            return "the environment"
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, what: str) -> NotGiven:
        return NotGiven(what)


def take_snapshot(connector: ConnectorV2) -> bytes | None:
    """None if it holds something that cannot be pickled, which must not keep the algorithm from being saved."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(connector)
    except Exception:
        return None
    return file.getvalue()


def open_snapshot(snapshot: bytes) -> ConnectorV2:
    return _Unpickler(io.BytesIO(snapshot)).load()
