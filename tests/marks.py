"""Splitting a test's cases between `make test` and tox."""

import pytest


def slow_except(cases, *quick):
    """The cases for `parametrize`, all marked as slow but those in `quick`. Tox runs them all."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
