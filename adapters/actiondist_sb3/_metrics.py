"""Bringing a policy's counts to Stable-Baselines3's logger."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common.logger import Logger

from actiondist_gym import Decoder

_PREFIX = "actiondist/"
_SOMETIMES_UNDEFINED = ("legal_actions", "normalized_entropy")


class MetricsLog:
    """Each time that the logger writes, it holds the metrics of all the steps since it last did."""

    def __init__(self) -> None:
        self._totals: Any = None  # those behind the latest metrics
        self._is_preview = False  # whether the meter still holds them

    def record_rollout(self, decoder: Decoder, logger: Logger) -> None:
        """For an algorithm that does not say when it writes, which may be after several rollouts."""
        totals = _take(decoder)
        if self._totals is not None and _holds_metrics(logger):
            totals += self._totals
        self._record(totals, logger)

    def record_before_writing(self, decoder: Decoder, logger: Logger) -> None:
        self._forget_if_written(decoder, logger)
        self._record(_take(decoder), logger)
        self._is_preview = False

    def preview(self, decoder: Decoder, logger: Logger, exact: bool) -> None:
        """Keeps figures in the logger for callbacks to read or write. Unless `exact`, they lack the latest steps."""
        self._forget_if_written(decoder, logger)
        self._is_preview = True
        totals = decoder.meter.read(exact=exact or not _holds_metrics(logger))
        if totals.rows or self._totals is None:
            self._record(totals, logger)
        else:
            self._record(self._totals, logger)

    def _forget_if_written(self, decoder: Decoder, logger: Logger) -> None:
        if self._is_preview and not _holds_metrics(logger):
            decoder.meter.clear()

    def _record(self, totals: Any, logger: Logger) -> None:
        self._totals = totals
        for name in _SOMETIMES_UNDEFINED:
            logger.name_to_value.pop(_PREFIX + name, None)
            logger.name_to_excluded.pop(_PREFIX + name, None)
        for name, value in totals.metrics().items():
            logger.record(_PREFIX + name, value)


def _take(decoder: Decoder) -> Any:
    totals = decoder.meter.read()
    decoder.meter.clear()
    return totals


def _holds_metrics(logger: Logger) -> bool:
    """Writing empties it."""
    return f"{_PREFIX}forced_fraction" in logger.name_to_value
