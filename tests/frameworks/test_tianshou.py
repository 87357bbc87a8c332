"""The manual's recipe for Tianshou, as it stands there, learns with each kind of head."""

import numpy as np
import pytest

from actiondist import AutoregressiveHead, SubsetHead
from actiondist_gym import PackActions
from tests.envs import Pairs
from tests.hybrid import HEADS, Moves
from tests.tasks import RULES, Echo, Picks

data = pytest.importorskip("tianshou.data", reason="the tox environment `ecosystem` has it")


class Centred(Moves):
    """The recipe's network is linear, and nothing normalises its input."""

    def _deal(self):
        obs = super()._deal()
        return obs | {"cue": obs["cue"] - 100}


@pytest.fixture(scope="module")
def recipe():
    from tests.test_docs import BLOCKS  # only now, since it needs packages that not every environment has

    names = {}
    exec(BLOCKS["docs/tianshou.md"][0], names)
    return names


@pytest.mark.parametrize(
    ("make_env", "options", "goal"),
    [
        (lambda: Pairs({"discrete": True}), dict, 7),
        (Picks, lambda: {"head": SubsetHead(6, 2), **RULES}, 3.4),
        (Echo, lambda: {"head": AutoregressiveHead([4, 4], 16)}, 0.9),
        (lambda: PackActions(Centred()), lambda: {"head": HEADS["only_if"]()}, 3),
    ],
    ids=["categorical", "subset", "autoregressive", "hybrid"],
)
def test_ppo_learns(recipe, make_env, options, goal):
    np.random.seed(0)
    algorithm = recipe["train"](make_env, steps=4096, **options())
    collector = data.Collector(algorithm, recipe["DummyVectorEnv"]([make_env]))
    assert collector.collect(n_episode=30, reset_before_collect=True).returns.mean() > goal
    env = make_env()
    obs, _ = env.reset()
    assert env.step(algorithm.policy(data.Batch(obs=data.Batch([obs]), info={})).act[0].detach().numpy())[1] >= 0
