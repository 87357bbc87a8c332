"""The masked softmax behind every discrete distribution. Its tuning is here, in `_masking` and in `_layout`.

On a CPU, five facts shape this code:

- `where` branches on each element, so an irregular mask makes it far slower than an addition.
- `threshold` is the vectorised `where`, forwards and backwards. It is what keeps -inf out of
  products and gradients out of illegal slots.
- `exp` has a slow path for -inf; `exp2` and `softmax` have none.
- Reductions over a short last dimension are not vectorised; over a leading dimension they are.
- A large temporary costs more to allocate than to fill, and autograd makes many.

For small inputs only the number of calls matters, Python's included. On other
devices it is the number of operations and waits at any size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actiondist._tensors import is_eager, widest_float
from actiondist._torch_private import has_tangents, in_func_transform, may_be_rerun

_SMALL = 2048  # elements; below this, a torch call costs more than its arithmetic
_HUGE = 32768  # elements; above this, saving passes over them pays for a backward pass in Python
_SHORT = 16  # float32 lanes in the widest vector register
_UNDERFLOW = -1000.0  # exp() of anything lower is 0, in float64 too
# As tensors, because torch would wrap and convert a Python number anew on each call.
_LOG2_E = {kind: torch.tensor(math.log2(math.e), dtype=kind, device="cpu") for kind in (torch.float32, torch.float64)}


def _is_tunable(tensor: Tensor) -> bool:
    """Whether to try the quick path first. Looking at its result would make a GPU wait."""
    return tensor.is_cpu and is_eager(tensor) and not has_tangents()


def cut_gradient_at_illegal(logits: Tensor) -> Tensor:
    return torch.threshold(logits, -math.inf, -math.inf) if logits.requires_grad else logits


def log_uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Minus an exponential draw, finite and below 0."""
    return torch.rand(tuple(shape), dtype=widest_float(like), device=like.device).clamp_min(1e-37).log()


def gumbel(shape: Sequence[int], like: Tensor) -> Tensor:
    """Noise that makes the highest of some logits a sample of their softmax."""
    return log_uniform(shape, like).neg().log().neg()


class Softmax:
    """Softmaxes of one length, held as log-probabilities with the choices along `dim`.

    `dim` is an internal matter: arguments and results have the choices last, or not at all. A `stacked`
    block is `(..., axes, size)`, and its log-probability, entropy and KL are summed over the axes.
    """

    def __init__(self, logits: Tensor, stacked: bool, tuned: bool) -> None:
        size = logits.numel() if tuned else 0
        self.tuned, self.tiny, self.large, self.dim = tuned, size <= _SMALL // 8, size > _SMALL, -1
        if size > _SMALL // 4 and logits.shape[-1] < _SHORT:
            self.dim = -logits.dim()
            logits = logits.movedim(-1, 0)
        self.logp = logp = logits.log_softmax(self.dim)
        self._stacked, self._summed = stacked, (self.dim, -2 if self.dim == -1 else -1) if stacked else self.dim
        self._shortcut = logits if size > _HUGE and logp.requires_grad else None
        self._version = None if self._shortcut is None else logits._version
        self._probs: Tensor | None = None
        self._entropy: Tensor | None = None

    def weights(self) -> Tensor:
        """The probabilities, along `dim`. They may be shared, so never write to them."""
        logp = self.logp
        if not self.large or (logp.requires_grad and torch.is_grad_enabled()) or not is_eager(logp):
            return logp.softmax(self.dim)
        probs = (logp * _LOG2_E[logp.dtype]).exp2_() if self._probs is None else self._probs
        if not probs.is_inference():  # which a later backward pass could not use
            self._probs = probs
        return probs

    def logits(self) -> Tensor:
        return torch.threshold(self.logp, -math.inf, -math.inf).movedim(self.dim, -1)  # a copy, free to be edited

    def probs(self) -> Tensor:
        probs = self.logp.softmax(self.dim)
        return (probs.clone() if probs.requires_grad else probs).movedim(self.dim, -1)  # autograd keeps the first

    def mode(self) -> Tensor:
        return self.logp.argmax(self.dim)

    def sample(self, shape: Sequence[int]) -> Tensor:
        logp = self.logp
        if not self.tuned or in_func_transform():
            # A race of exponential clocks: a parallel cumulative sum may step by a rounding error at an illegal slot.
            return (log_uniform((*shape, *logp.shape), logp) / logp.detach().exp()).argmax(self.dim)
        if self.tiny and not shape:  # the same race, which takes the fewest calls
            clocks = torch.empty_like(logp, dtype=torch.float64).uniform_(1e-300, 1.0).log_()
            return clocks.div_((logp.detach() if logp.requires_grad else logp).exp()).argmax(-1)
        # Inverse CDF. The sum is flat across an illegal slot, so no point can land there.
        p = self.weights() if self.large else logp.softmax(self.dim)
        cdf = (p.detach() if p.requires_grad else p).cumsum(self.dim, dtype=torch.float64)
        if self.dim != -1:
            if not shape:  # on a short axis, counting beats a binary search
                return cdf.le_(torch.rand_like(cdf[-1]).mul_(cdf[-1])).sum(0).long()
            cdf = cdf.movedim(0, -1).contiguous()
        totals = cdf.narrow(-1, -1, 1)
        if not shape:
            return torch.searchsorted(cdf, torch.rand_like(totals).mul_(totals), right=True).squeeze(-1)
        rows = cdf.shape[:-1]
        points = cdf.new_empty(*rows, math.prod(shape)).uniform_().mul_(totals)
        return torch.searchsorted(cdf, points, right=True).movedim(-1, 0).reshape((*shape, *rows))

    def log_prob(self, choices: Tensor) -> Tensor:
        """`choices` has a value per softmax, after any number of sample dimensions."""
        logp, dim = self.logp, self.dim
        if logp.requires_grad:
            choices = choices.clone()  # the backward pass reads them, and the caller may edit theirs
        extra = choices.dim() + 1 - logp.dim()
        if extra:  # gather all samples along `dim`; expanding `logp` would copy it in the backward pass
            index = choices.flatten(0, extra - 1).movedim(0, dim)
            picked = logp.gather(dim, index).movedim(dim, 0).reshape(choices.shape)
            return self._total(cut_gradient_at_illegal(picked))
        index = choices.unsqueeze(dim)
        if self._takes_shortcut():
            total, entropy = _log_prob_and_entropy(self._shortcut, self, index)
            self._entropy = None if may_be_rerun() else entropy
            return total
        picked = cut_gradient_at_illegal(logp.gather(dim, index))
        return picked.sum(self._summed) if self._stacked else picked.squeeze(dim)

    def entropy(self) -> Tensor:
        if self._takes_shortcut():
            entropy, self._entropy = self._entropy, None  # each caller gets one of their own
            if entropy is not None and not may_be_rerun() and _LogProbAndEntropy.share(entropy.grad_fn):
                return entropy
            return _log_prob_and_entropy(self._shortcut, self, None)[1]
        if self._stacked and self.dim != -1:  # summing both at once would loop over the few axes, forwards and back
            return self.p_log_p().sum(self.dim).neg().sum(-1)
        return self.p_log_p().sum(self._summed).neg()

    def log_count(self) -> Tensor:
        return self._total((self.logp > -math.inf).sum(self.dim, dtype=widest_float(self.logp)).log())

    def p_log_p(self) -> Tensor:
        finite = torch.threshold(self.logp, _UNDERFLOW, 0.0)
        return finite * self.weights() if finite.requires_grad else finite.mul_(self.weights())

    def kl(self, other: Softmax) -> Tensor:
        logp, logq, dim = self.logp, other.logp, self.dim
        p = self.weights()
        gap = torch.threshold(logp, -math.inf, 0.0) - torch.threshold(logq, -math.inf, 0.0)
        # Where p underflows, a huge gap times a loss weight could still overflow in the backward pass.
        kl = (p * (gap * p.detach().sign())).sum(dim)
        forbidden = (logq.isneginf() & ~logp.isneginf()).any(dim)
        return self._total(kl.masked_fill(forbidden, math.inf))

    def is_like(self, other: Softmax) -> bool:
        """Whether the two have the same slot in each place."""
        return type(self) is type(other) and self.tuned == other.tuned

    def _takes_shortcut(self) -> bool:
        """One that was built eagerly may yet be used under vmap or in a compiled loss, or have its logits edited."""
        if (logits := self._shortcut) is None or not (is_eager(logits) and torch.is_grad_enabled()):
            return False
        return logits._version == self._version and logits.requires_grad

    def _total(self, values: Tensor) -> Tensor:
        return values.sum(-1) if self._stacked else values


class _LogProbAndEntropy(torch.autograd.Function):
    """Both at once, since a learner wants both, with one closed-form gradient that goes straight to the logits.

    For higher derivatives that gradient is written in terms of `logp`, which autograd still tracks. It writes in place
    only to what was made from both incoming gradients, since either may be batched.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, softmax: Softmax, index: Tensor | None) -> tuple[Tensor | None, Tensor]:
        logp, probs, terms = softmax.logp, softmax.weights(), softmax.p_log_p()
        total, picked = terms.sum(softmax.dim, keepdim=True), None if index is None else logp.gather(softmax.dim, index)
        ctx.save_for_backward(logp, probs, terms, total, index, picked)
        ctx.set_materialize_grads(False)
        ctx.dim, ctx.shape, ctx.kept, ctx.is_shared, ctx.has_run = softmax.dim, list(total.shape), None, False, False
        if isinstance(softmax._summed, tuple):  # the axes share each row's gradient
            ctx.shape[softmax._summed[1]] = 1
        return None if picked is None else picked.sum(softmax._summed), total.sum(softmax._summed).neg_()

    @staticmethod
    def backward(ctx: Any, of_log_prob: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, None, None]:
        logp, probs, terms, total, index, picked = saved = ctx.kept or ctx.saved_tensors
        ctx.has_run = True
        if ctx.is_shared and (of_log_prob is None or of_entropy is None):
            ctx.kept = saved  # autograd frees them now, and the other result may yet get a backward pass of its own
        if torch.is_grad_enabled():
            probs = logp.softmax(ctx.dim)
            terms = torch.threshold(logp, _UNDERFLOW, 0.0) * probs
            total = terms.sum(ctx.dim, keepdim=True)
        if of_entropy is not None:
            of_entropy = of_entropy.reshape(ctx.shape)
        if of_log_prob is None:
            return None if of_entropy is None else (probs * total - terms) * of_entropy, None, None
        of_log_prob = of_log_prob.reshape(ctx.shape).masked_fill(picked.isneginf(), 0.0)
        if of_entropy is None:
            gradient = probs * -of_log_prob
        else:
            gradient = (probs * (total * of_entropy - of_log_prob)).addcmul_(terms, of_entropy, value=-1)
        return gradient.scatter_add_(ctx.dim, index, of_log_prob), None, None

    @staticmethod
    def share(ctx: Any) -> bool:
        """Notes that the entropy is in use too, unless a backward pass has already freed what it needs."""
        ctx.is_shared = True
        return not ctx.has_run


_log_prob_and_entropy: Callable[..., tuple[Tensor, Tensor]] = _LogProbAndEntropy.apply
