import atexit
import collections
import gc
import inspect
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

# Keep Ray, here and in every subprocess, on the loopback address. Unless it finds this file in the home
# folder, it asks cloud metadata services where it runs.
_home = tempfile.mkdtemp(prefix="actiondist-home-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
Path(_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ.update(
    HOME=_home,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # by default a worker all but stops while another test has the core
    OMP_NUM_THREADS="1",
    PYTHONPATH=str(Path(__file__).parent.parent),  # Ray's workers import the tests' environments
)
torch.set_num_threads(1)  # pytest-xdist already has a process per core


def pytest_collection_finish():
    """Removes two costs that grow with the thousands of modules that the tests import."""
    gc.freeze()  # so that the garbage collector does not walk them again and again

    # Every RLlib connector calls `inspect.stack()`. For each frame that has no file, such as those that start a
    # pytest-xdist worker, that searches all modules, unless it has been told which one the frame belongs to.
    for frame in inspect.stack(context=0):
        if not os.path.exists(frame.filename):
            inspect.modulesbyfile[frame.filename] = "__main__"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def local_ray():
    import ray  # only now, so that the core's tests run without it

    ray.shutdown()  # in case RLlib started one by itself, with too few CPUs for these tests
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, object_store_memory=2**28)
    yield
    ray.shutdown()


@pytest.fixture
def build(local_ray):
    """Builds RLlib algorithms, and stops them after the test.

    Ray starts before the test does, because a new cluster has lost the names that were registered with an earlier one.
    """
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        learner = getattr(getattr(algorithm, "learner_group", None), "_learner", None)
        algorithm.stop()
        end_learner_thread(learner)


def end_learner_thread(learner):
    """On Ray 2.48, that of APPO and IMPALA goes on polling its queue, and slows every later test."""
    from ray.rllib.policy.sample_batch import MultiAgentBatch

    from tests.rllib.helpers import IS_RAY_2_48

    thread = getattr(learner, "_learner_thread", None)
    if thread is None or not IS_RAY_2_48:
        return
    thread.stopped = True
    queue = thread._in_queue  # it looks at `stopped` only once it has a batch
    put = queue.append if isinstance(queue, collections.deque) else queue.add
    put(MultiAgentBatch({}, 0))
