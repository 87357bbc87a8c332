"""Bringing the user's connectors back from a remote env runner, since the ones that RLlib saves have never run."""

from __future__ import annotations

from typing import Any

from actiondist_rllib._compat import setting
from actiondist_rllib.new_stack.connectors._last import MarkLive
from actiondist_rllib.new_stack.connectors._snapshot import Snapshots, is_users


def fetch_snapshots(algorithm: Any) -> None:
    """Has the next checkpoint hold the first remote env runner's connectors, with whatever they have learnt."""
    own = _mark_live_of(setting(algorithm.env_runner, "env_to_module") or algorithm.env_to_module_connector)
    if own is None or not any(is_users(type(each)) for each in own.earlier):
        return
    runners = algorithm.env_runner_group
    first = runners.healthy_worker_ids()[:1]
    if first:
        found = runners.foreach_env_runner(_take_snapshots, local_env_runner=False, remote_worker_ids=first)
        own.remote_snapshots = next(iter(found), own.remote_snapshots)


def _take_snapshots(runner: Any) -> Snapshots | None:
    last = _mark_live_of(setting(runner, "env_to_module"))
    if last is None:
        return None
    return last.take_snapshots()


def _mark_live_of(pipeline: Any) -> MarkLive | None:
    connectors = getattr(pipeline, "connectors", ())
    return next((each for each in connectors if isinstance(each, MarkLive)), None)
