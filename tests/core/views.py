"""Shows a wrapped or composite head to the contract suite as flat axes that count from 0. It only relabels."""

import copy

import torch
from torch.distributions import Distribution, kl_divergence, register_kl

from actiondist import Head


class Shifted:
    """A space's own shape, start and dtype."""

    def __init__(self, start):
        self.start = torch.tensor(start)

    def mask(self, flat):
        return flat

    def flat_mask(self, mask):
        return mask

    def action(self, flat):
        return flat.reshape(flat.shape[:-1] + self.start.shape) + self.start.to(flat.device)

    def flat_action(self, action):
        batch = action.shape[: action.dim() - self.start.dim()]
        return (action.long() - self.start.to(action.device)).reshape(*batch, self.start.numel())

    def probs(self, policy):
        return policy.probs


class Nested:
    """Each axis is a part: {"a": first, "b": (second, third)}."""

    def __init__(self, nvec):
        self.nvec = list(nvec)

    def mask(self, flat):
        return self.nest(torch.split(flat, self.nvec, -1))

    def flat_mask(self, mask):
        return torch.cat(self.leaves(mask), -1)

    def action(self, flat):
        return self.nest(flat.unbind(-1))

    def flat_action(self, action):
        return torch.stack(self.leaves(action), -1)

    def probs(self, policy):
        return torch.cat(self.leaves(policy.probs), -1)

    def nest(self, parts):
        return {"a": parts[0], "b": (parts[1], parts[2])}

    def leaves(self, nested):
        return [nested["a"], *nested["b"]]


class View(Head):
    def __init__(self, head, labels, axes):
        super().__init__()
        self.head, self.labels, self.axes, self.param_size = head, labels, axes, head.param_size

    def forward(self, params, mask=None):
        return Viewed(self.head(params, self.inward(mask)), self.labels, self.axes)

    def logits(self, params, mask=None):
        return self.head.logits(params, self.inward(mask))

    def distribution(self, logits):
        return Viewed(self.head.distribution(logits), self.labels, self.axes)

    def force(self, mask, action, where):
        return self.labels.flat_mask(self.head.force(self.inward(mask), self.labels.action(action), where))

    def inward(self, mask):
        return None if mask is None else self.labels.mask(mask)


class Viewed(Distribution):
    arg_constraints = {}

    def __init__(self, policy, labels, axes):
        self.policy, self.labels, self.axes = policy, labels, axes
        self._batch_shape, self._event_shape = policy.batch_shape, torch.Size([axes])

    def __deepcopy__(self, memo):
        return Viewed(copy.deepcopy(self.policy), self.labels, self.axes)

    @property
    def probs(self):
        return self.labels.probs(self.policy)

    @property
    def logits(self):
        return self.policy.logits if isinstance(self.labels, Shifted) else self.probs.log()

    @property
    def mode(self):
        return self.labels.flat_action(self.policy.mode)

    def sample(self, shape=()):
        return self.labels.flat_action(self.policy.sample(shape))

    def log_prob(self, value):
        return self.policy.log_prob(self.labels.action(value))

    def entropy(self):
        return self.policy.entropy()

    def expand(self, shape):
        return Viewed(self.policy.expand(shape), self.labels, self.axes)


register_kl(Viewed, Viewed)(lambda p, q: kl_divergence(p.policy, q.policy))
