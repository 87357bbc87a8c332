"""Heads as a user would write them, with public names only."""

import math

import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal, TanhTransform, TransformedDistribution

from actiondist import CategoricalHead, Head, MultiCategorical


class Plain(Head):
    """Nothing of ours but the base class. Its final logits are probabilities, so zeros are no policy."""

    def __init__(self, n):
        super().__init__()
        self.param_size, self.sharpness = n, nn.Parameter(torch.ones(()))

    def logits(self, params, mask=None):
        scores = params * self.sharpness
        return (scores if mask is None else scores.masked_fill(mask == 0, -math.inf)).softmax(-1)

    def distribution(self, logits):
        possible = logits > 0
        return Categorical(logits=torch.where(possible, logits, 1.0).log().masked_fill(~possible, -math.inf))


class Duck:
    """The three things, and no base class at all."""

    param_size = 7

    def logits(self, params, mask=None):
        return params if mask is None else params.masked_fill(mask == 0, -math.inf)

    def distribution(self, logits):
        return MultiCategorical(logits, (3, 4))


class UpTo(Head):
    """Its mask is a limit, the highest legal value, so a mask of zeros is not empty."""

    def __init__(self, n):
        super().__init__()
        self.param_size = n

    def logits(self, params, mask=None):
        return params if mask is None else params.masked_fill(torch.arange(self.param_size) > mask, -math.inf)

    def distribution(self, logits):
        return Categorical(logits=logits)

    def is_empty(self, params, mask=None):
        return params.new_zeros(params.shape[:-1], dtype=torch.bool)


class Squashed(Head):
    """Its distribution has neither an entropy nor a mode."""

    param_size = 2

    def logits(self, params, mask=None):
        return torch.cat([params[..., :1].tanh(), 0.1 + 0.4 * params[..., 1:].sigmoid()], -1)

    def distribution(self, logits):
        return TransformedDistribution(Independent(Normal(logits[..., :1], logits[..., 1:]), 1), TanhTransform())


class Coins(Head):
    """Discrete, but its actions are floats."""

    param_size = 3

    def logits(self, params, mask=None):
        return params

    def distribution(self, logits):
        return Independent(Bernoulli(logits=logits), 1)


class NeverFirst(CategoricalHead):
    """An override on a built-in head."""

    def logits(self, params, mask=None):
        return super().logits(params.masked_fill(torch.arange(self.param_size) == 0, -math.inf), mask)
