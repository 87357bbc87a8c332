import pytest

from tests.rllib.helpers import learns, updates


@pytest.fixture(params=["new", "old"])
def stack(request):
    return request.param


@pytest.fixture(params=["once", pytest.param("to the goal", marks=pytest.mark.slow)])
def trains(request):
    """Runs a test twice: with `learns`, which is slow, and with a stand-in that stops after one update.

    The environments raise on an illegal action, and so do our learners, so one update is enough to test a mask.
    """

    def trains_once(algorithm, goal=None, iterations=60):
        return updates(algorithm, iterations)

    return trains_once if request.param == "once" else learns
