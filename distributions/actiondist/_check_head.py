"""`check_head`. It knows nothing of a head's layout, so it goes by outcomes, and by samples where it must."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, kl_divergence

from actiondist._tensors import Action, Mask
from actiondist.distributions._categorical import DiscreteDistribution
from actiondist.distributions._composite import Composite, by_part
from actiondist.distributions._distribution import is_continuous
from actiondist.distributions._foreign import complete
from actiondist.heads._adopted import as_head
from actiondist.heads._head import Head, zero_params
from actiondist.heads._padding import live_logits
from actiondist.masks._flags import map_tensors, tensors_in

_SAMPLES, _SIGMAS = 4000, 6.0  # a sound head fails one comparison in hundreds of millions
_SCALE = 30.0  # scores large enough that a fill value or a clamp shows


def check_head(head: Any, mask: Mask = None) -> None:
    """Tries a head on random scores, with no mask and with `mask`. It changes neither the head nor the seed.

    | Promise | What is checked |
    |---|---|
    | contract | It has `param_size`, `logits` and `distribution`, and can be copied. |
    | shapes | Any batch shape works. It gives a torch `Distribution` with one log-probability for each row. |
    | rows | A row's policy does not depend on the other rows or their masks, in training mode. |
    | inputs | Neither stage changes its arguments. |
    | two stages | `head(params, mask)` is `distribution(logits(params, mask))`, which uses no weights or state. |
    | sampling | Samples follow `log_prob`, and repeat under a seed. |
    | mode | It is legal and, if the action is discrete and has no path, no sample is more probable. |
    | entropy, KL | They are the means that `log_prob` implies. |
    | gradients | They are finite and agree with finite differences, for `params` and for the head's weights. |
    | mask | It has an effect, no scores overcome it, and what it forbids has a log-probability of exactly -inf. |
    | padding | `padding_logits` are a policy, and `is_empty` is False where there is a legal action. |
    | force | If the head has it, a forced row takes that action, with a log-probability of 0. |

    It cannot know what a mask means, unless that is a flag for each probability of a categorical distribution.

    Args:
        head: The head.
        mask: A mask that forbids something and leaves something legal: one row's, or a batch of them.

    Raises:
        AssertionError: It names the promise that the head breaks.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> check_head(CategoricalHead(3), mask=[1, 0, 1])
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        subject = _keep("contract", lambda: as_head(copy.deepcopy(head)).double().train())
        rows = [None] if mask is None else [None, *_keep("shapes", lambda: _rows_of(subject, mask))[:3]]
        for row in rows:
            trial = _Trial(subject, row)
            for promise, check in _CHECKS.items():
                _keep(promise, lambda: check(trial))  # noqa: B023


def _keep(promise: str, check: Callable[[], Any]) -> Any:
    try:
        return check()
    except Exception as error:
        cause = error if isinstance(error, AssertionError) else f"it raised {error!r}"
        raise AssertionError(f"The head breaks the promise {promise!r}: {cause}") from error


def _require(holds: Any, fault: str) -> None:
    if not bool(torch.as_tensor(holds).all()):
        raise AssertionError(fault)  # not `assert`, which python -O would drop


def _rows_of(head: Head, mask: Mask) -> list[Mask]:
    """The mask as single rows. Only the head can say whether it is a batch."""
    params = zero_params(head).double()
    mask = (
        Head.read_mask(head, mask, params) if not head._overrides(Head, "read_mask") else head.read_mask(mask, params)
    )
    try:
        if head(params, mask).batch_shape == ():
            return [mask]
    except (ValueError, RuntimeError, IndexError):
        if min(tensor.dim() for tensor in tensors_in(mask)) < 2:
            raise
    return [map_tensors(lambda values: values[i], mask) for i in range(len(tensors_in(mask)[0]))]  # noqa: B023


class _Trial:
    """A head under one row's mask."""

    def __init__(self, head: Head, row: Mask) -> None:
        self.head, self.row = head, row

    def params(self, *batch: int) -> Tensor:
        return zero_params(self.head, *batch).double().normal_()

    def mask(self, params: Tensor) -> Mask:
        """As an adapter passes it: a tensor with the batch's dimensions."""
        return map_tensors(lambda values: values.expand(params.shape[:-1] + values.shape).clone(), self.row)

    def policy(self, params: Tensor) -> Any:
        return complete(self.head(params, self.mask(params)))

    def draws(self, params: Tensor) -> tuple[Any, Action, Tensor]:
        policy = self.policy(params)
        actions = policy.sample(torch.Size([_SAMPLES]))
        return policy, actions, policy.log_prob(actions)


def _same(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-5, 1e-6, True) for a, b in pairs)


def _has_mean(values: Tensor, mean: Tensor | float) -> Tensor:
    values = values.detach()
    return (values.mean(0) - mean).abs() <= _SIGMAS * values.std(0) / math.sqrt(len(values)) + 1e-3


def _shapes(trial: _Trial) -> None:
    for batch in [(), (1,), (3,), (2, 3), (trial.head.param_size,)][: 5 if trial.head.param_size <= 64 else 4]:
        params = trial.params(*batch)
        logits = trial.head.logits(params, trial.mask(params))
        fits = isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape[:-1] == batch
        _require(
            fits and logits.dim(), f"logits must be a float tensor with one flat row for each of the batch {batch}."
        )
        _require(isinstance(trial.head.distribution(logits), Distribution), "distribution must give a Distribution.")
        policy = trial.policy(params)
        shapes = [policy.batch_shape, policy.log_prob(policy.sample()).shape, policy.entropy().shape]
        _require(
            shapes == [batch] * 3,
            f"for the batch {batch}, batch_shape, log_prob and entropy have the shapes {shapes}. "
            "torch.distributions.Independent sums over an action's dimensions.",
        )


def _rows(trial: _Trial) -> None:
    params = trial.params(3)
    policy = trial.policy(params)
    actions = policy.sample()
    alone = [trial.policy(params[i]).log_prob(map_tensors(lambda a: a[i], actions)) for i in range(3)]  # noqa: B023
    _require(_same(policy.log_prob(actions), torch.stack(alone)), "a row has another policy alone than in a batch.")
    if trial.row is None or trial.head.follows_paths:  # whose mask may hold functions
        return
    other = _Trial(trial.head, map_tensors(lambda values: values.roll(1, -1) if values.dim() else values, trial.row))
    try:
        expected = torch.stack([trial.head.logits(params[0], trial.row), trial.head.logits(params[1], other.row)])
    except ValueError:  # shifting it left no valid mask
        return
    pairs = iter(tensors_in(other.row))
    both = map_tensors(lambda values: torch.stack([values, next(pairs)]), trial.row)
    _require(_same(trial.head.logits(params[:2], both), expected), "a row is given another row's mask.")


def _inputs(trial: _Trial) -> None:
    params = trial.params(3)
    given = (params, trial.mask(params))
    before = copy.deepcopy(given)
    logits = trial.head.logits(*given)
    kept = logits.detach().clone()
    trial.head.distribution(logits).sample()
    _require(_same((given, logits), (before, kept)), "it changed params, the mask or the logits in place.")


def _two_stages(trial: _Trial) -> None:
    params, later = trial.params(3), copy.deepcopy(trial.head)
    policy = trial.policy(params)
    actions = policy.sample(torch.Size([] if later.follows_paths else [8]))
    logits = live_logits(later, params, trial.mask(params), None, actions).detach()
    expected = policy.log_prob(actions)
    _require(_same(later.distribution(logits).log_prob(actions), expected), "forward is not distribution(logits(...)).")
    with torch.no_grad():
        for weight in later.parameters():
            weight.mul_(torch.rand_like(weight) + 1).add_(torch.rand_like(weight))
    later.logits(trial.params(3), None)
    _require(
        _same(later.distribution(logits).log_prob(actions), expected),
        "stored logits gave another policy later. Apply all weights and the mask in logits, and keep no state.",
    )


def _sampling(trial: _Trial) -> None:
    params = trial.params()
    state = torch.get_rng_state()
    policy, actions, logp = trial.draws(params)
    _require(logp.isfinite(), "it sampled an action whose log_prob is not finite.")
    torch.set_rng_state(state)
    _require(_same(trial.draws(params)[1], actions), "samples do not repeat under torch.manual_seed.")
    if not is_continuous(policy, actions):
        flat = torch.cat([part.reshape(_SAMPLES, -1).double() for part in tensors_in(actions)], -1)
        _, which, counts = flat.unique(dim=0, return_inverse=True, return_counts=True)
        chances = logp.new_zeros(len(counts)).scatter(0, which, logp.detach().exp())
        _require(chances.sum() <= 1 + 1e-5, "the probabilities add up to more than 1.")
        excess = (counts - _SAMPLES * chances).abs() - _SIGMAS * (_SAMPLES * chances).sqrt()
        _require(excess <= _SIGMAS, "an action is sampled more or less often than log_prob says.")
    # Whatever the action: under one policy, the ratio of a near one's probability to its own has a mean of 1.
    for _ in range(4):
        near = trial.policy(params + trial.params() * 0.1 / math.sqrt(len(params)))
        _require(_has_mean((near.log_prob(actions) - logp).exp(), 1.0), "samples do not follow log_prob.")


def _mode(trial: _Trial) -> None:
    policy, actions, logp = trial.draws(trial.params())
    best = policy.log_prob(policy.mode)
    _require(best > -math.inf, "the mode is illegal.")
    may_be_less = trial.head.follows_paths or is_continuous(policy, actions)
    _require(may_be_less or best >= logp.max() - 1e-6, "a sample is more probable than the mode.")


def _entropy(trial: _Trial) -> None:
    params = trial.params()
    entropy = trial.policy(params.expand(_SAMPLES, -1)).entropy()  # many, since each may be an estimate
    _require(_has_mean(entropy + trial.draws(params)[2], 0.0), "it is not the mean of -log_prob.")


def _kl(trial: _Trial) -> None:
    params = trial.params()
    other = params + trial.params() / 4
    _, actions, logp = trial.draws(params)
    kl = kl_divergence(*[trial.policy(each.expand(_SAMPLES, -1)) for each in (params, other)])
    gap = logp - trial.policy(other).log_prob(actions)
    _require(_has_mean(kl - gap, 0.0), "kl_divergence(p, q) is not the mean of log p - log q.")


def _gradients(trial: _Trial) -> None:
    trial = _Trial(copy.deepcopy(trial.head), trial.row)  # its weights will move
    params, direction = trial.params(3).requires_grad_(), trial.params(3)
    policy = trial.policy(params)
    actions = policy.sample()
    logp = policy.log_prob(actions).sum()
    _require(logp.requires_grad, "log_prob has no gradient with respect to params.")
    inputs = [params, *[weight for weight in trial.head.parameters() if weight.requires_grad]]
    slopes = torch.autograd.grad(logp, inputs, retain_graph=True, materialize_grads=True)
    others = policy.entropy().sum() + kl_divergence(trial.policy(params.detach() + direction), policy).sum()
    _require(torch.autograd.grad(logp + others, params)[0].isfinite(), "a gradient is NaN or infinite.")
    for values, slope in zip(inputs, slopes, strict=True):
        step, start, ends = 1e-4 * torch.randn_like(values), values.detach().clone(), []
        for sign in (1, -1, 0):
            values.data = start + sign * step
            ends.append(trial.policy(params).log_prob(actions).sum())
        expected = (ends[0] - ends[1]).to(slope) / 2
        _require(torch.isclose((slope * step).sum(), expected, 0.02, 2e-6), "a part of log_prob is detached.")


def _mask(trial: _Trial) -> None:
    if trial.row is None:
        return
    params, parts = trial.params(), tensors_in(trial.row)
    masked, (_, free_actions, free_logp) = trial.policy(params), _Trial(trial.head, None).draws(params)
    if not all(_is_flags(part) and part.bool().all() for part in parts) and not trial.head.follows_paths:
        same = _same(trial.head.logits(params, trial.row), trial.head.logits(params, None))
        _require(not same, "the mask has no effect.")
    _flags_match(masked, trial.row)
    if is_continuous(masked, free_actions):
        return
    logp = masked.log_prob(free_actions)
    almost = logp.isfinite() & (logp < free_logp - 50)
    _require(~almost, "an illegal action has a finite log_prob. Fill with -inf, not with a large number.")
    extreme = trial.policy(_SCALE * trial.params(_SAMPLES // 10))
    for actions in (extreme.sample(), extreme.mode):
        _require(masked.log_prob(actions).isfinite(), "large scores make an illegal action legal.")


def _is_flags(mask: Tensor) -> bool:
    return bool(((mask == 0) | (mask == 1)).all())


def _flags_match(policy: Any, mask: Mask) -> None:
    """Where a mask has a flag for each probability of a categorical distribution, 0 must mean a probability of 0."""
    if isinstance(policy, Composite) and isinstance(mask, (dict, tuple)):
        for key, part in by_part(mask, list(policy.parts), "mask").items():
            _flags_match(policy.parts[key], part)
    elif isinstance(getattr(policy, "base", policy), (DiscreteDistribution, Categorical)) and isinstance(mask, Tensor):
        has_flags = mask.numel() == policy.probs.numel() and _is_flags(mask) and mask.any()
        _require(not has_flags or policy.probs.flatten()[mask.flatten() == 0] == 0, "an action flagged 0 is possible.")


def _padding(trial: _Trial) -> None:
    params = trial.params(3)
    logits = trial.head.padding_logits(params)
    _require(
        logits.shape == trial.head.logits(params, trial.mask(params)).shape[1:], "padding_logits has another width."
    )
    policy = complete(trial.head.distribution(logits))
    _require(policy.log_prob(policy.sample()).isfinite(), "padding_logits are no policy.")
    _require(
        ~trial.head.is_empty(params, trial.mask(params)),
        "is_empty holds where there is a legal action. If a mask of zeros allows something, override it.",
    )


def _force(trial: _Trial) -> None:
    params, where = trial.params(3), torch.tensor([True, False, True])
    policy = trial.policy(params)
    actions = policy.sample()
    try:
        forced = complete(trial.head(params, trial.head.force(trial.mask(params), actions, where)))
    except ValueError as error:
        if "cannot be forced" in str(error):
            return
        raise
    expected = torch.where(where, 0.0, policy.log_prob(actions))
    _require(_same(forced.log_prob(actions), expected), "a forced row must have log_prob 0, and others keep theirs.")
    _require(_same(forced.log_prob(forced.sample())[where], expected[where]), "a forced row took another action.")


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "shapes": _shapes,
    "inputs": _inputs,
    "rows": _rows,
    "two stages": _two_stages,
    "sampling": _sampling,
    "mode": _mode,
    "entropy": _entropy,
    "KL": _kl,
    "gradients": _gradients,
    "mask": _mask,
    "padding": _padding,
    "force": _force,
}
