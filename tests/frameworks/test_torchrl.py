"""TorchRL needs no adapter: a head's final logits go to our distribution classes."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.modules import Ordinal as TheirOrdinal
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    CategoricalHead,
    CompositeHead,
    JointCategorical,
    JointHead,
    MaskedCategorical,
    MultiCategorical,
    MultiCategoricalHead,
    Ordinal,
    SubsetHead,
)
from actiondist_gym import head_for
from tests.envs import Pairs
from tests.tasks import Echo, Picks


@pytest.mark.parametrize(
    ("options", "head", "distribution"),
    [
        ({"mask": "joint"}, JointHead([3, 4]), JointCategorical),
        ({"mask": "axes"}, MultiCategoricalHead([3, 4], transforms=[Ordinal()]), MultiCategorical),
        ({"discrete": True}, CategoricalHead(12), MaskedCategorical),
    ],
)
def test_ppo_learns(options, head, distribution):
    pairs = Pairs(options | {"key": "legal"})
    env = GymWrapper(pairs, categorical_action_encoding=True)
    env.set_seed(0)
    actor = ProbabilisticActor(
        TensorDictSequential(
            TensorDictModule(nn.Linear(3, head.param_size), ["features"], ["params"]),
            TensorDictModule(head, ["params", "legal"], ["logits"], method="logits"),
        ),
        in_keys=["logits"],
        distribution_class=distribution,
        distribution_kwargs={} if distribution is MaskedCategorical else {"nvec": head.nvec},
        return_log_prob=True,
    )
    assert mean_reward_after_ppo(env, actor, "features") > 0.9


def mean_reward_after_ppo(env, actor, features_key):
    critic = nn.Linear(env.observation_spec[features_key].shape[-1], 1)
    loss = ClipPPOLoss(actor, ValueOperator(critic, in_keys=[features_key]))
    loss.make_value_estimator(gamma=0.3, lmbda=0.5)
    optimizer = torch.optim.Adam(loss.parameters(), 0.1)
    for _ in range(6):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = loss.value_estimator(env.rollout(96, actor, break_when_any_done=False))
        for _ in range(4):
            terms = loss(batch)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            optimizer.step()
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return env.rollout(40, actor, break_when_any_done=False)["next", "reward"].mean()


@pytest.mark.parametrize(
    ("make_env", "make_head", "features"),
    [
        (lambda: Pairs({"discrete": True, "key": "legal"}), lambda: CategoricalHead(12), "features"),
        (Picks, lambda: SubsetHead(6, 2), "x"),
        # The second choice can be learnt only by the head's own weights.
        (lambda: EchoByAxis(), lambda: AutoregressiveHead([4, 4], 16), "x"),
    ],
    ids=["categorical", "subset", "autoregressive"],
)
def test_a_head_serves_as_the_distribution_class(make_env, make_head, features):
    env, head = GymWrapper(make_env(), categorical_action_encoding=True), make_head()
    env.set_seed(0)
    network = nn.Linear(env.observation_spec[features].shape[-1], head.param_size)
    actor = ProbabilisticActor(
        TensorDictModule(network, [features], ["params"]),
        in_keys={"params": "params", "mask": "legal"},
        distribution_class=head,
        return_log_prob=True,
    )
    assert mean_reward_after_ppo(env, actor, features) > 0.9


class EchoByAxis(Echo):
    """Its mask is a grid, under a key that TorchRL leaves alone."""

    observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), legal=spaces.Box(0, 1, (4, 4), np.int8))

    def _observe(self, mask):
        return {"x": np.ones(1, np.float32), "legal": np.outer(np.eye(4, dtype=np.int8)[self.first], np.ones(4, "i1"))}


def test_ordinal_agrees_with_torchrls():
    scores = torch.randn(5, 11)
    torch.testing.assert_close(CategoricalHead(11, transforms=[Ordinal()])(scores).probs, TheirOrdinal(scores).probs)


@pytest.mark.parametrize(
    ("head", "nest"),
    [
        (MultiCategoricalHead([4, 4]), lambda limits: limits),
        (head_for(spaces.MultiDiscrete([4, 4], start=[-1, -1])), lambda limits: limits),
        (BoundedHead([0, 0], [3, 3]), lambda limits: limits),
        (CompositeHead({"a": MultiCategoricalHead([4, 4])}), lambda limits: {"a": limits}),
        (AutoregressiveHead({"a": MultiCategoricalHead([4, 4])}), lambda limits: {"a": limits}),
    ],
)
def test_a_tensordict_serves_as_a_mask(head, nest):
    mask = TensorDict(nest({"low": torch.ones(6, 2), "high": torch.ones(6, 2)}), batch_size=[6])
    policy = head(torch.randn(6, head.param_size), mask)
    assert policy.log_prob(nest(torch.ones(6, 2))).tolist() == [0] * 6
