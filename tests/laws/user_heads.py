"""Heads as a user would write them, with public names only."""

import math

import torch
from torch import nn
from torch.distributions import Categorical

from actiondist import Head, MaskedCategorical


class Minimal(Head):
    """The three things that a head must have."""

    def __init__(self, n):
        super().__init__()
        self.param_size = n

    def logits(self, params, mask=None):
        if mask is None:
            return params
        return params.masked_fill(mask == 0, -math.inf)

    def distribution(self, logits):
        return MaskedCategorical(logits)


class OnTorch(Minimal):
    """Its distribution is torch's own, and checks nothing."""

    def distribution(self, logits):
        return Categorical(logits=logits, validate_args=False)


class Sharpened(Minimal):
    """It has a weight, and can be forced."""

    def __init__(self, n):
        super().__init__(n)
        self.sharpness = nn.Parameter(torch.tensor(2.0))

    def logits(self, params, mask=None):
        return super().logits(self.sharpness * params, mask)

    def force(self, mask, action, where):
        is_action = torch.arange(self.param_size) == torch.as_tensor(action).unsqueeze(-1)
        flags = is_action | ~torch.as_tensor(where).unsqueeze(-1)
        if mask is None:
            return flags
        return flags & torch.as_tensor(mask).bool()


class ReleasedForwarder(Head):
    """Forwards the members that a head had in version 0.2."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.param_size = inner.param_size
        self.follows_paths = inner.follows_paths

    def forward(self, params, mask=None):
        return self.inner(params, mask)

    def logits(self, params, mask=None):
        return self.inner.logits(params, mask)

    def distribution(self, logits):
        return self.inner.distribution(logits)

    def force(self, mask, action, where):
        return self.inner.force(mask, action, where)

    def read_mask(self, mask, params):
        return self.inner.read_mask(mask, params)

    def is_empty(self, params, mask=None):
        return self.inner.is_empty(params, mask)

    def padding_logits(self, like):
        return self.inner.padding_logits(like)


class Forwarder(ReleasedForwarder):
    """Forwards every public member."""

    @property
    def spec(self):
        return self.inner.spec

    @property
    def has_greedy_mode(self):
        return self.inner.has_greedy_mode

    def is_idle(self, params, mask=None):
        return self.inner.is_idle(params, mask)

    def declare_mask(self, example):
        return self.inner.declare_mask(example)


class PlainForwarder:
    """Forwards every public member, and is neither a `Head` nor a module."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, params, mask=None):
        return self.inner(params, mask)

    def __getattr__(self, name):
        if name not in PUBLIC_MEMBERS:
            raise AttributeError(name)
        return getattr(self.inner, name)


PUBLIC_MEMBERS = {name for name in [*vars(Head), "param_size"] if not name.startswith("_")}
FORWARDERS = [Forwarder, PlainForwarder, ReleasedForwarder]
