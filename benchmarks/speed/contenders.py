"""Each library's masked distribution behind one interface, used as its own docs say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchMultiCategorical
from ray.rllib.utils.torch_utils import FLOAT_MIN
from sb3_contrib.common.maskable import distributions as sb3
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl import modules as rl

from actiondist import MaskedCategorical, MultiCategorical

# Ours ignores this switch and keeps its checks.
torch.distributions.Distribution.set_default_validate_args(False)

Build = Callable[[Tensor, Tensor], Any]  # logits, mask -> something with sample, log_prob and entropy


def ours(nvec: list[int]) -> Build:
    return MaskedCategorical if len(nvec) == 1 else lambda logits, mask: MultiCategorical(logits, nvec, mask)


class _RLlibSingle(TorchCategorical):
    log_prob = TorchCategorical.logp


class _RLlibMulti(TorchMultiCategorical):
    log_prob = TorchMultiCategorical.logp


def rllib(nvec: list[int]) -> Build:
    def build(logits: Tensor, mask: Tensor) -> Any:
        logits = logits + torch.log(mask).clamp(min=FLOAT_MIN)
        return _RLlibSingle.from_logits(logits) if len(nvec) == 1 else _RLlibMulti.from_logits(logits, nvec)

    return build


def sb3_contrib(nvec: list[int]) -> Build:
    if len(nvec) == 1:
        distribution = sb3.MaskableCategoricalDistribution(nvec[0])
    else:
        distribution = sb3.MaskableMultiCategoricalDistribution(nvec)

    def build(logits: Tensor, mask: Tensor) -> Any:
        distribution.proba_distribution(logits).apply_masking(mask)
        return distribution

    return build


class _TorchRLAxes:
    def __init__(self, logits: Tensor, mask: Tensor, nvec: list[int]) -> None:
        pieces = zip(logits.split(nvec, -1), mask.split(nvec, -1), strict=True)
        self.axes = [rl.MaskedCategorical(logits=scores, mask=legal) for scores, legal in pieces]

    def sample(self) -> Tensor:
        return torch.stack([axis.sample() for axis in self.axes], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.stack([d.log_prob(a) for d, a in zip(self.axes, action.unbind(-1), strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([axis.entropy() for axis in self.axes]).sum(0)


class _TorchRLBatched:
    """Axes of one size, reshaped into the batch."""

    def __init__(self, logits: Tensor, mask: Tensor, nvec: list[int]) -> None:
        shape = (len(logits), len(nvec), nvec[0])
        self.all = rl.MaskedCategorical(logits=logits.view(shape), mask=mask.view(shape))

    def sample(self) -> Tensor:
        return self.all.sample()

    def log_prob(self, action: Tensor) -> Tensor:
        return self.all.log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        return self.all.entropy().sum(-1)


def torchrl(nvec: list[int]) -> Build:
    if len(nvec) == 1:
        return lambda logits, mask: rl.MaskedCategorical(logits=logits, mask=mask)
    kind = _TorchRLBatched if len(set(nvec)) == 1 else _TorchRLAxes
    return lambda logits, mask: kind(logits, mask, nvec)


class _Padded:
    """All axes padded into one softmax, which is PufferLib's method."""

    def __init__(self, logits: Tensor, mask: Tensor, nvec: list[int]) -> None:
        logits, self.one_axis = torch.where(mask, logits, -torch.inf), len(nvec) == 1
        if not self.one_axis:
            logits = pad_sequence([axis.T for axis in logits.split(nvec, -1)], padding_value=-torch.inf).permute(
                2, 1, 0
            )
        self.logp = logits - logits.logsumexp(-1, keepdim=True)

    def sample(self) -> Tensor:
        return self.logp.softmax(-1).flatten(0, -2).multinomial(1, replacement=True).view(self.logp.shape[:-1])

    def log_prob(self, action: Tensor) -> Tensor:
        picked = self.logp.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        return picked if self.one_axis else picked.sum(-1)

    def entropy(self) -> Tensor:
        terms = self.logp.clamp_min(torch.finfo(self.logp.dtype).min) * self.logp.softmax(-1)
        return -terms.sum(-1 if self.one_axis else (-2, -1))


def padded(nvec: list[int]) -> Build:
    return lambda logits, mask: _Padded(logits, mask, nvec)


CONTENDERS = {"actiondist": ours, "RLlib": rllib, "sb3-contrib": sb3_contrib, "TorchRL": torchrl, "padded": padded}


def assert_agreement(builds: dict[str, Build], logits: Tensor, mask: Tensor) -> None:
    action, logits = builds["actiondist"](logits, mask).sample(), logits.clone().requires_grad_()
    results = []
    for build in builds.values():
        policy = build(logits, mask)
        logp, entropy = policy.log_prob(action), policy.entropy()
        results.append((logp, entropy, torch.autograd.grad((logp + entropy).sum(), logits)[0]))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-4)
