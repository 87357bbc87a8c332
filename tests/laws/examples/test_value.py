"""Worked examples: a policy is a value, which nothing that happens later can change."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.distributions import kl_divergence
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from actiondist import AutoregressiveHead, BoundedHead, CategoricalHead, GaussianHead, SubsetHead
from tests.laws.checks import assert_close

ACTIONS = torch.tensor([[0, 2], [1, 0], [1, 1]])


def test_a_policy_keeps_the_weights_of_functional_call():
    head = AutoregressiveHead((2, 3), 4)
    donor = AutoregressiveHead((2, 3), 4)
    context = torch.randn(3, 4)
    weights = dict(donor.named_parameters())
    log_prob = functional_call(head, weights, context).log_prob(ACTIONS)
    expected = donor(context).log_prob(ACTIONS)
    assert_close(log_prob, expected)
    inputs = list(weights.values())
    assert_close(torch.autograd.grad(log_prob.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


def test_a_deep_copy_of_a_policy_is_a_snapshot():
    head = AutoregressiveHead((2, 3), 4)
    context = torch.randn(3, 4)
    old = copy.deepcopy(head(context))
    before = head(context).log_prob(ACTIONS)
    before.sum().backward()
    torch.optim.SGD(head.parameters(), lr=1.0).step()
    assert_close(old.log_prob(ACTIONS), before)
    assert (kl_divergence(old, head(context)) > 1e-3).all()


@pytest.fixture
def process_group(monkeypatch):
    """Of this process alone, on the loopback address."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(2, 4)
        self.critic = nn.Linear(4, 1)
        self.head = AutoregressiveHead((2, 3), 4)

    def forward(self, obs):
        context = self.body(obs)
        return self.head(context), self.critic(context)


@pytest.mark.usefixtures("process_group")
def test_ddp_finds_the_weights_that_a_policy_uses():
    plain = ActorCritic()
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), find_unused_parameters=True)
    for obs in torch.randn(2, 3, 2):
        for model in (plain, parallel):
            policy, value = model(obs)
            loss = policy.log_prob(ACTIONS).sum() + value.sum()
            loss.backward()
    assert_close([weight.grad for weight in parallel.parameters()], [weight.grad for weight in plain.parameters()])


class RandomlyInitialised(GaussianHead):
    def __init__(self):
        super().__init__(1)
        self.offset = nn.Parameter(torch.randn(2))

    def logits(self, params, mask=None):
        return super().logits(params + self.offset, mask)


def test_a_state_dict_holds_all_that_a_policy_depends_on():
    saved, loaded = [AutoregressiveHead((RandomlyInitialised(), CategoricalHead(3)), 4) for _ in range(2)]
    loaded.load_state_dict(saved.state_dict())
    context = torch.randn(20, 4)
    action = saved(context).sample()
    assert_close(loaded(context).log_prob(action), saved(context).log_prob(action))


@pytest.mark.parametrize("head", [SubsetHead(4, 2), BoundedHead([0.0], [1.0])], ids=["subset", "bounded"])
@pytest.mark.parametrize(
    "rebuild",
    [lambda policy: policy.expand((2, 3)), lambda policy: pickle.loads(pickle.dumps(policy))],
    ids=["expand", "pickle"],
)
def test_a_buffer_of_final_logits_may_be_reused(head, rebuild):
    buffer = head.logits(torch.randn(3, head.param_size))
    policy = head.distribution(buffer)
    action = policy.sample()
    expected = policy.log_prob(action)
    buffer.copy_(head.logits(torch.randn(3, head.param_size)))
    log_prob = rebuild(policy).log_prob(action)
    assert_close(log_prob, expected.expand_as(log_prob))


class Interleaved(TorchFunctionMode):
    """Lets another thread call `function` before each of this thread's operations, so that a race is repeatable."""

    def __init__(self, pool, function):
        super().__init__()
        self.pool = pool
        self.function = function
        self.results = []

    def __torch_function__(self, operation, types, args=(), kwargs=None):
        self.results.append(self.pool.submit(self.function).result())
        return operation(*args, **(kwargs or {}))


def test_copying_a_head_does_not_rewind_the_draws_of_another_thread():
    head = AutoregressiveHead((2, 3), 4)
    policy = GaussianHead(2)(torch.zeros(4))
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool, Interleaved(pool, policy.sample) as draws:
        copy.deepcopy(head)
    assert len(draws.results) > 1
    torch.manual_seed(0)
    assert_close(draws.results, [policy.sample() for _ in draws.results])
