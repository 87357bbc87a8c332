"""Every discrete head beside a brute-force float64 version of it that shares no code with it."""

import importlib.util
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from actiondist import (
    Bias,
    CategoricalHead,
    CompositeHead,
    JointHead,
    MultiCategoricalHead,
    Ordinal,
    Temperature,
    UnimodalHead,
)
from tests.core.views import Nested, Shifted, View


def normalise(scores):
    """From a dict of scores to a dict of log-probabilities."""
    top = max(scores.values())
    total = math.log(math.fsum(math.exp(score - top) for score in scores.values()))
    return {key: score - top - total for key, score in scores.items()}


def ordinal(scores):
    """The equation as the paper writes it."""
    log_s, log_not_s = -np.logaddexp(0, -scores), -np.logaddexp(0, scores)
    return np.array([log_s[: i + 1].sum() + log_not_s[i + 1 :].sum() for i in range(len(scores))])


def split(row, nvec):
    return np.split(np.asarray(row), np.cumsum(nvec)[:-1])


def tuples(nvec):
    return list(itertools.product(*map(range, nvec)))


def additive(transform=lambda scores: scores):
    def log_probs(params, legal, nvec):
        axes = [transform(axis) for axis in split(params, nvec)]
        return normalise({a: sum(axis[i] for axis, i in zip(axes, a, strict=True)) for a in legal})

    return log_probs


def table(params, legal, nvec):
    return normalise({a: score for a, score in zip(tuples(nvec), params, strict=True) if a in legal})


def sequential(transform=lambda scores: scores):
    def log_probs(params, legal, nvec):
        axes = [transform(axis) for axis in split(params, nvec)]

        def step(action, k):
            options = {other[k] for other in legal if other[:k] == action[:k]}
            return normalise({value: axes[k][value] for value in options})[action[k]]

        return {a: sum(step(a, k) for k in range(len(nvec))) for a in legal}

    return log_probs


def unimodal(params, legal, nvec):
    axes = [
        stats.poisson(n / 2 * math.log2(1 + math.exp(a))).logpmf(range(n)) / (n / 2 * math.exp(b))
        for n, a, b in zip(nvec, *np.split(params, 2), strict=True)
    ]
    return additive()(np.concatenate(axes), legal, nvec)


def entropy(logp):
    return -math.fsum(math.exp(value) * value for value in logp.values())


def kl(logp, logq):
    if logp.keys() - logq.keys():
        return math.inf
    return math.fsum(math.exp(value) * (value - logq[action]) for action, value in logp.items())


@dataclass
class Case:
    make: Callable  # keyword options -> head
    nvec: tuple
    oracle: Callable
    joint: bool = False
    scalar: bool = False
    slotwise: bool = False  # each parameter is the score of one slot of the mask
    nested: bool = False  # each axis is a part of its own

    @property
    def mask_size(self):
        return math.prod(self.nvec) if self.joint else sum(self.nvec)

    def legal(self, mask):
        if self.joint:
            return [a for a, flag in zip(tuples(self.nvec), mask, strict=True) if flag]
        return list(itertools.product(*[np.flatnonzero(axis).tolist() for axis in split(mask, self.nvec)]))

    def log_probs(self, params, mask):
        return self.oracle(params.detach().double().numpy(), self.legal(mask.numpy()), self.nvec)

    def as_action(self, values):
        values = torch.tensor(values)
        return values.squeeze(-1) if self.scalar else values

    def as_tuple(self, action):
        return tuple(action.reshape(-1).tolist())

    def inputs(self, batch, dtype=torch.float64):
        """Random parameters, and a random mask with something legal in every row and axis."""
        sizes = [self.mask_size] if self.joint else self.nvec
        draws = [torch.rand(*batch, n) for n in sizes]
        mask = torch.cat([(draw < 0.5) | (draw == draw.amax(-1, keepdim=True)) for draw in draws], -1)
        return torch.randn(*batch, self.make().param_size).to(dtype), mask


def _case(head, nvec, oracle, *, slotwise=False, **fixed):
    sizes = (nvec,) if isinstance(nvec, int) else nvec
    make = lambda **options: head(nvec, **fixed, **options)  # noqa: E731
    return Case(make, sizes, oracle, head is JointHead, isinstance(nvec, int), slotwise)


CASES = {
    "categorical": _case(CategoricalHead, 5, additive(), slotwise=True),
    "categorical-long": _case(CategoricalHead, 20, additive(), slotwise=True),
    "categorical-chain": _case(
        CategoricalHead,
        3,
        additive(lambda scores: ordinal(scores / 2) + np.array([1, 0, -1])),
        transforms=[Temperature(2.0), Ordinal(), Bias([1, 0, -1])],
    ),
    "multi-one-axis": _case(MultiCategoricalHead, (4,), additive(), slotwise=True),
    "multi-equal": _case(MultiCategoricalHead, (3, 3), additive(), slotwise=True),
    "multi-ragged": _case(MultiCategoricalHead, (2, 4, 1, 2), additive(), slotwise=True),
    "multi-ordinal": _case(MultiCategoricalHead, (4, 2, 4), additive(ordinal), transforms=[Ordinal()]),
    "joint-table": _case(JointHead, (2, 3, 2), table, slotwise=True),
    "joint-additive": _case(JointHead, (2, 3, 2), additive(), factorization="additive"),
    "joint-sequential": _case(JointHead, (2, 3, 2), sequential(), factorization="sequential"),
    "joint-additive-ordinal": _case(
        JointHead, (3, 4), additive(ordinal), factorization="additive", transforms=[Ordinal()]
    ),
    "joint-sequential-ordinal": _case(
        JointHead, (3, 4), sequential(ordinal), factorization="sequential", transforms=[Ordinal()]
    ),
    "unimodal": _case(UnimodalHead, 5, unimodal),
    "unimodal-multi": _case(UnimodalHead, (3, 5), unimodal),
}


def _composite(**options):
    a, b, c = (CategoricalHead(n, **options) for n in (3, 2, 4))
    return View(CompositeHead({"a": a, "b": (b, c)}), Nested((3, 2, 4)), 3)


CASES["composite"] = Case(_composite, (3, 2, 4), additive(), slotwise=True, nested=True)


def _wrapped(name, make_space, start):
    """Another case's head, in the coordinates of a space."""
    case = CASES[name]

    def make(**options):
        from gymnasium import spaces

        from actiondist_gym import Decoder

        head = Decoder(spaces.Discrete(1), make_space(spaces), head=case.make(**options)).head
        return View(head, Shifted(start), len(case.nvec))

    return Case(make, case.nvec, case.oracle, case.joint, slotwise=case.slotwise)


if importlib.util.find_spec("gymnasium"):
    _START = [[1, -2], [0, 5]]
    CASES["wrapped-choice"] = _wrapped("categorical", lambda spaces: spaces.Discrete(5, start=-2), -2)
    CASES["wrapped-grid"] = _wrapped(
        "multi-ragged", lambda spaces: spaces.MultiDiscrete([[2, 4], [1, 2]], np.int32, start=_START), _START
    )
    CASES["wrapped-joint"] = _wrapped(
        "joint-sequential", lambda spaces: spaces.MultiDiscrete([2, 3, 2], start=[1, 1, 1]), [1, 1, 1]
    )
