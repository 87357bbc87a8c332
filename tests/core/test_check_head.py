"""`check_head` passes sound heads, and names the promise that a broken one breaks."""

import math
import random

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal, register_kl

from actiondist import (
    BoundedHead,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    Head,
    MaskedCategorical,
    MultiCategorical,
)
from actiondist.testing import check_head
from tests import heads
from tests.core import oracle

MASK = [1, 0, 1, 1]
pytestmark = pytest.mark.filterwarnings("ignore:The head cannot be pickled")  # the broken ones are built on the spot


@pytest.mark.parametrize("name", oracle.CASES)
def test_our_heads(name):
    case = oracle.CASES[name]
    check_head(case.make(), case.inputs((2,))[1])


@pytest.mark.parametrize(
    ("head", "mask"),
    [
        (GaussianHead((2, 2), center=3.0), None),
        (GaussianHead(1), None),
        (BoundedHead([0.0], [5.0]), {"high": [0.01]}),
        (heads.Plain(4), MASK),
        (heads.Plain(4), torch.tensor([MASK] * 4)),
        (heads.Duck(), [1, 0, 1, 0, 1, 1, 0]),
        (heads.UpTo(4), [0]),
        (heads.UpTo(4), [2]),
        (heads.Squashed(), None),
        (heads.Coins(), None),
        (heads.NeverFirst(4), MASK),
        (
            CompositeHead(
                {"kind": heads.Plain(3), "pair": heads.Duck(), "power": heads.Squashed(), "coins": heads.Coins()},
                only_if={"pair": ("kind", 1), "power": ("kind", [0, 2])},
                optional=["coins"],
            ),
            {"kind": [1, 0, 1], "pair": [0] * 7, "coins": [0, 0, 0]},
        ),
    ],
)
def test_sound_heads(head, mask):
    seed = torch.get_rng_state()
    check_head(head, mask)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(weight.dtype == torch.float32 for weight in getattr(head, "parameters", list)())


def fill(params, mask, value=-math.inf):
    return params if mask is None else params.masked_fill(mask == 0, value)


def head_with(**methods):
    sound = {
        "param_size": 4,
        "logits": lambda self, params, mask=None: fill(params, mask),
        "distribution": lambda self, logits: MaskedCategorical(logits),
    }
    head = type("Broken", (Head,), sound | methods)()
    head.weight = nn.Parameter(torch.ones(()))
    return head


def distribution_with(**methods):
    kind = type("Broken", (Categorical,), methods)
    return head_with(distribution=lambda self, logits: kind(logits=logits))


def remembering(self, params, mask=None):
    self.last_mask = mask
    return params


def inverted(self, params, mask=None):
    return fill(params, None if mask is None else mask == 0)


def wrong_kl():
    head = distribution_with()
    kind = type(head(torch.zeros(4)))
    register_kl(kind, kind)(lambda p, q: p.entropy())
    return head


def python_random(self, shape=()):
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    noise = torch.rand((*shape, *self.logits.shape), generator=generator)
    return (self.logits - (-noise.log()).log()).argmax(-1)


def doubled(self, shape=()):
    return Categorical(logits=2 * self.logits).sample(shape)


class Clipped(Normal):
    def sample(self, shape=()):
        return super().sample(shape).clamp_min(0)


class DoubledDensity(Normal):
    def log_prob(self, value):
        return super().log_prob(value) + math.log(2)


class NoJacobian(Normal):
    def sample(self, shape=()):
        return super().sample(shape).tanh()

    def log_prob(self, value):
        return super().log_prob(value.atanh())


class DoubledAtPositiveMeans(Normal):
    def log_prob(self, value):
        return super().log_prob(value) + (self.loc > 0) * math.log(2)


class NarrowAndShifted(Normal):
    def sample(self, shape=()):
        return super().sample(shape) + self.scale


BROKEN = [
    ("contract", lambda: object()),
    ("contract", lambda: head_with(param_size=None)),
    ("shapes", lambda: head_with(logits=lambda self, params, mask=None: fill(params, mask).reshape(-1, 4))),
    ("shapes", lambda: head_with(distribution=lambda self, logits: Normal(logits.exp(), 1.0))),
    ("shapes", lambda: head_with(distribution=lambda self, logits: logits.softmax(-1))),
    ("rows", lambda: head_with(logits=lambda self, params, mask=None: fill(params / (1 + params.std()), mask))),
    (
        "rows",
        lambda: head_with(logits=lambda s, x, mask=None: fill(x, None if mask is None else mask.reshape(-1, 4)[0])),
    ),
    ("rows", lambda: head_with(logits=lambda s, x, mask=None: fill(nn.functional.dropout(x, 0.5, s.training), mask))),
    ("gradients", lambda: head_with(logits=lambda s, x, mask=None: fill(x * s.weight.detach(), mask))),
    ("mask", lambda: head_with(logits=inverted, distribution=lambda self, logits: MultiCategorical(logits, (4,)))),
    ("mask", lambda: head_with(logits=lambda s, x, m=None: x, distribution=lambda s, x: Independent(Normal(x, 1), 1))),
    ("inputs", lambda: head_with(logits=lambda self, params, mask=None: fill(params.mul_(2), mask))),
    ("two stages", lambda: head_with(forward=lambda self, params, mask=None: MaskedCategorical(2 * params, mask))),
    ("two stages", lambda: head_with(distribution=lambda self, logits: MaskedCategorical(logits * self.weight))),
    ("two stages", lambda: head_with(logits=remembering, distribution=lambda s, x: MaskedCategorical(x, s.last_mask))),
    ("sampling", lambda: distribution_with(sample=doubled)),
    ("sampling", lambda: distribution_with(sample=python_random)),
    ("sampling", lambda: distribution_with(log_prob=lambda self, a: Categorical.log_prob(self, a) + 0.1)),
    ("sampling", lambda: head_with(distribution=lambda self, logits: Independent(Clipped(logits.tanh(), 1.0), 1))),
    ("sampling", lambda: head_with(distribution=lambda self, logits: DoubledDensity(logits[..., 0].tanh(), 1.0))),
    ("sampling", lambda: head_with(distribution=lambda self, logits: NoJacobian(logits[..., 0].tanh(), 1.0))),
    ("sampling", lambda: head_with(distribution=lambda self, x: Independent(NarrowAndShifted(x.tanh(), 0.001), 1))),
    ("mode", lambda: distribution_with(mode=property(lambda self: self.logits.argmin(-1)))),
    ("entropy", lambda: distribution_with(entropy=lambda self: Categorical.entropy(self) / math.log(2))),
    ("KL", wrong_kl),
    ("gradients", lambda: head_with(logits=lambda self, params, mask=None: fill(params.detach(), mask))),
    ("gradients", lambda: head_with(logits=lambda self, params, mask=None: fill(params + params.detach(), mask))),
    ("gradients", lambda: distribution_with(entropy=lambda s: -(s.probs * s.logits).nan_to_num().sum(-1))),
    ("mask", lambda: head_with(logits=lambda self, params, mask=None: params)),
    ("mask", lambda: head_with(logits=lambda self, params, mask=None: fill(params, mask, -1e9))),
    ("mask", lambda: head_with(logits=lambda self, params, mask=None: fill(params, mask, -20.0))),
    ("mask", lambda: head_with(logits=lambda s, x, mask=None: fill(x, None if mask is None else mask.flip(-1)))),
    ("padding", lambda: head_with(padding_logits=lambda self, like: like.new_full((4,), -math.inf))),
    ("padding", lambda: head_with(is_empty=lambda self, params, mask=None: params.isfinite().all(-1))),
    ("force", lambda: head_with(force=lambda self, mask, action, where: mask)),
    ("force", lambda: head_with(force=lambda self, mask, action, where: CategoricalHead(4).force(mask, action, True))),
]


@pytest.mark.parametrize(("promise", "make"), BROKEN)
def test_broken_heads(promise, make):
    with pytest.raises(AssertionError, match=f"breaks the promise '{promise}'"):
        check_head(make(), MASK)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_density_that_is_wrong_at_only_some_scores(sign):
    head = head_with(distribution=lambda self, logits: DoubledAtPositiveMeans(sign * logits[..., 0], 1.0))
    with pytest.raises(AssertionError, match="log-Jacobian"):
        check_head(head)


@pytest.mark.parametrize("scale", [1e-2, 1e-4])
def test_a_narrow_density_passes(scale):
    check_head(head_with(distribution=lambda self, logits: Normal(logits[..., 0], scale)))
    check_head(head_with(distribution=lambda self, logits: Independent(Normal(logits, scale), 1)))


def test_each_promise_in_the_docstring_has_a_broken_head():
    rows = [line.split("|")[1].strip() for line in check_head.__doc__.splitlines() if line.strip().startswith("| ")]
    assert {name for row in rows[1:] for name in row.split(", ")} == {"legality", *dict(BROKEN)}


def below_two(action):
    return action < 2


def test_a_judge_passes_a_head_that_obeys_its_limit():
    check_head(heads.UpTo(4), [1], is_legal=below_two)


@pytest.mark.parametrize(("limit", "fault"), [(2, "it took 2"), (0, "it can never take 1")])
def test_a_judge_finds_a_mask_that_is_only_partly_obeyed(limit, fault):
    check_head(heads.UpTo(4), [limit])
    with pytest.raises(AssertionError, match=f"'legality': {fault}"):
        check_head(heads.UpTo(4), [limit], is_legal=below_two)


class UpToWhenSampling(heads.UpTo):
    """The limit is its last logit. Its log_prob is right for legal actions, and forgets to ban the others."""

    def logits(self, params, mask=None):
        limit = torch.full_like(params[..., :1], self.param_size) if mask is None else torch.as_tensor(mask)
        return torch.cat([params, limit.to(params).expand_as(params[..., :1])], -1)

    def distribution(self, logits):
        scores, limit = logits[..., :-1], logits[..., -1:]
        legal_scores = super().logits(scores, limit)
        policy = Categorical(logits=legal_scores)
        unbanned = scores - legal_scores.logsumexp(-1, keepdim=True)
        policy.log_prob = lambda action: (nn.functional.one_hot(action, self.param_size) * unbanned).sum(-1)
        return policy


def test_a_judge_finds_an_illegal_action_with_a_finite_log_prob():
    with pytest.raises(AssertionError, match="'legality': it gives a finite log_prob to [23]"):
        check_head(UpToWhenSampling(4), [1], is_legal=below_two)


def test_a_judge_needs_one_mask():
    with pytest.raises(ValueError, match="batch of 2"):
        check_head(CategoricalHead(4), [MASK, MASK], is_legal=below_two)
