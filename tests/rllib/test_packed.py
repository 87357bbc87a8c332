"""RLlib needs no `PackActions`, but an environment may have it for another framework."""

import pytest
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

from actiondist_gym import PackActions
from actiondist_rllib import configure, load_policy
from tests.hybrid import HEADS, Moves, Stock, Suppliers, suppliers
from tests.rllib.helpers import quick, updates


class Packed(PackActions):
    def __init__(self, config=None):
        super().__init__(Moves())


@pytest.mark.parametrize(
    ("head", "connector"),
    [
        ("only_if", None),
        ("autoregressive", MeanStdFilter),
        ("default", FlattenObservations),
    ],
)
@pytest.mark.slow
def test_packed_actions_train_and_are_served(build, head, connector, tmp_path):
    config = quick(env=Packed)
    if connector is not None:
        config.env_runners(env_to_module_connector=lambda *_: connector())
    algorithm = build(configure(config, head=HEADS[head]()))
    assert updates(algorithm)
    algorithm.save(str(tmp_path))
    env, policy = Packed(), load_policy(tmp_path)
    for seed in range(8):
        assert env.step(policy.act(env.reset(seed=seed)[0]))[1] >= 0


@pytest.mark.parametrize(("env", "head"), [(Suppliers, suppliers), (Stock, lambda: None)])
def test_parts_side_by_side_and_limits_on_each_axis(build, env, head):
    assert updates(build(configure(quick(env=env), head=head())))


def test_the_old_stack_refuses_them(build):
    with pytest.raises(ValueError, match="saves a space without the parts"):
        build(configure(quick(stack="old", env=Packed)))
