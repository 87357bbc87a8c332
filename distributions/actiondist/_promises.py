"""A check for each promise of a head. They know nothing of its layout, so they go by outcomes, and by samples."""

from __future__ import annotations

import copy
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, kl_divergence

from actiondist._nested import by_part, map_tensors, tensors_in
from actiondist._types import Action, ParsedMask
from actiondist.distributions._categorical import DiscreteDistribution
from actiondist.distributions._composite import Composite
from actiondist.distributions._distribution import ActionDistribution, is_continuous
from actiondist.distributions._foreign import as_policy
from actiondist.heads._head import Head
from actiondist.heads._padding import live_logits
from actiondist.heads._spec import zero_params

# Whether one action is legal. It gets the head's own kind of action.
Judge = Callable[[Any], object]

_SAMPLES = 4000
_SIGMAS = 6.0  # a sound head fails one comparison in hundreds of millions
_LARGE_SCALE = 30.0  # of scores, so that a fill value or a clamp shows
_FEW_SAMPLES = 400  # where each needs scores or a call of its own
_DENSITY_TRIALS = 8  # a missing Jacobian can be close to 1 at some scores


@dataclasses.dataclass(frozen=True)
class Trial:
    """A head under one row's mask, and perhaps the user's judge of what that mask allows."""

    head: Head
    row: ParsedMask
    is_legal: Judge | None = None

    def params(self, *batch: int) -> Tensor:
        """Random scores."""
        return zero_params(self.head, *batch).double().normal_()

    def mask(self, params: Tensor) -> ParsedMask:
        """As an adapter passes it: with the batch's dimensions."""
        return map_tensors(lambda values: values.expand(params.shape[:-1] + values.shape).clone(), self.row)

    def policy(self, params: Tensor) -> ActionDistribution:
        return as_policy(self.head(params, self.mask(params)))

    def draws(self, params: Tensor) -> tuple[ActionDistribution, Tensor, Tensor]:
        """The policy, `_SAMPLES` of its actions, and their log-probabilities."""
        policy = self.policy(params)
        actions = policy.sample(torch.Size([_SAMPLES]))
        return policy, actions, policy.log_prob(actions)


def _require(holds: Tensor | bool, fault: str) -> None:
    if not torch.as_tensor(holds).all():
        raise AssertionError(fault)  # not `assert`, which python -O would drop


def _are_close(first: object, second: object) -> bool:
    for one, other in zip(tensors_in(first), tensors_in(second), strict=True):
        if one.shape != other.shape:
            return False
        if not torch.allclose(one.double(), other.double(), rtol=1e-5, atol=1e-6, equal_nan=True):
            return False
    return True


def _has_mean(samples: Tensor, mean: float) -> Tensor:
    samples = samples.detach()
    standard_error = samples.std(0) / math.sqrt(len(samples))
    return (samples.mean(0) - mean).abs() <= _SIGMAS * standard_error + 1e-3


def _row_of(actions: Tensor, row: int) -> Tensor:
    return map_tensors(operator.itemgetter(row), actions)


def _shapes(trial: Trial) -> None:
    batches: list[tuple[int, ...]] = [(), (1,), (3,), (2, 3)]
    if trial.head.param_size <= 64:  # with as many rows as columns, the two can be confused
        batches.append((trial.head.param_size,))
    for batch in batches:
        params = trial.params(*batch)
        logits = trial.head.logits(params, trial.mask(params))
        has_rows = isinstance(logits, Tensor) and logits.dim() > 0 and logits.shape[:-1] == batch
        _require(
            has_rows and logits.is_floating_point(),
            f"logits must be a float tensor with one flat row for each of the batch {batch}.",
        )
        _require(isinstance(trial.head.distribution(logits), Distribution), "distribution must give a Distribution.")

        policy = trial.policy(params)
        shapes = [policy.batch_shape, policy.log_prob(policy.sample()).shape, policy.entropy().shape]
        _require(
            shapes == [batch] * 3,
            f"for the batch {batch}, batch_shape, log_prob and entropy have the shapes {shapes}. "
            "torch.distributions.Independent sums over an action's dimensions.",
        )


def _inputs(trial: Trial) -> None:
    params = trial.params(3)
    arguments = (params, trial.mask(params))
    arguments_before = copy.deepcopy(arguments)
    logits = trial.head.logits(*arguments)
    logits_before = logits.detach().clone()
    trial.head.distribution(logits).sample()
    _require(
        _are_close((arguments, logits), (arguments_before, logits_before)),
        "it changed params, the mask or the logits in place.",
    )


def _rows(trial: Trial) -> None:
    params = trial.params(3)
    policy = trial.policy(params)
    actions = policy.sample()
    alone = torch.stack([trial.policy(params[row]).log_prob(_row_of(actions, row)) for row in range(3)])
    _require(_are_close(policy.log_prob(actions), alone), "a row has another policy alone than in a batch.")
    if trial.row is None or trial.head.follows_paths:  # whose mask may hold functions
        return

    other_row = map_tensors(lambda values: values.roll(1, -1) if values.dim() else values, trial.row)
    try:
        expected = torch.stack([trial.head.logits(params[0], trial.row), trial.head.logits(params[1], other_row)])
    except ValueError:  # shifting it left no valid mask
        return
    both_rows = map_tensors(lambda first, second: torch.stack([first, second]), trial.row, other_row)
    _require(_are_close(trial.head.logits(params[:2], both_rows), expected), "a row is given another row's mask.")


def _two_stages(trial: Trial) -> None:
    params = trial.params(3)
    head = copy.deepcopy(trial.head)  # its weights will move
    policy = trial.policy(params)
    if head.follows_paths:
        drawn = head.distribution(head.logits(params, trial.mask(params)))
        path = drawn.sample()
        _require(_are_close(drawn.log_prob(path), policy.log_prob(path)), "logits are of another policy than forward.")

    actions = policy.sample(torch.Size([] if head.follows_paths else [8]))
    expected = policy.log_prob(actions)
    logits = live_logits(head, params, trial.mask(params), None, actions).detach()
    _require(
        _are_close(head.distribution(logits).log_prob(actions), expected), "forward is not distribution(logits(...))."
    )

    with torch.no_grad():
        for weight in head.parameters():
            weight.mul_(torch.rand_like(weight) + 1).add_(torch.rand_like(weight))
    head.logits(trial.params(3), None)
    _require(
        _are_close(head.distribution(logits).log_prob(actions), expected),
        "stored logits gave another policy later. Apply all weights and the mask in logits, and keep no state.",
    )


def _sampling(trial: Trial) -> None:
    params = trial.params()
    seed = torch.get_rng_state()
    policy, actions, log_probs = trial.draws(params)
    _require(log_probs.isfinite(), "it sampled an action whose log_prob is not finite.")
    torch.set_rng_state(seed)
    _, actions_again, _ = trial.draws(params)
    _require(_are_close(actions_again, actions), "samples do not repeat under torch.manual_seed.")
    if not is_continuous(policy, actions):
        _frequencies(actions, log_probs)
    elif sum(part.numel() for part in tensors_in(actions)) == _SAMPLES:  # an action is one number
        for _ in range(_DENSITY_TRIALS):
            _density(trial)

    # For any kind of action and any nearby policy q, the mean of q(a) / p(a) over samples of p is 1.
    for _ in range(4):
        ratios = _ratios_to_nearby_policy(trial, params, actions, log_probs)
        _require(_has_mean(ratios, 1.0), "samples do not follow log_prob.")


def _ratios_to_nearby_policy(trial: Trial, params: Tensor, actions: Action, log_probs: Tensor) -> Tensor:
    """q(a) / p(a) for the samples of p, where q has slightly different scores. Shaped `(_SAMPLES,)`.

    The samples show the mean of these ratios only if q overlaps p, so a narrow density needs a shorter step.
    """
    direction = trial.params() / math.sqrt(len(params))
    for step in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6):
        nearby = trial.policy(params + step * direction)
        log_ratios = nearby.log_prob(actions) - log_probs
        if log_ratios.abs().median() < 0.5:
            break
    return log_ratios.exp()


def _frequencies(actions: Action, log_probs: Tensor) -> None:
    flat = torch.cat([part.reshape(_SAMPLES, -1).double() for part in tensors_in(actions)], -1)
    _, which, counts = flat.unique(dim=0, return_inverse=True, return_counts=True)
    probs = log_probs.new_zeros(len(counts)).scatter(0, which, log_probs.detach().exp())
    _require(probs.sum() <= 1 + 1e-5, "the probabilities add up to more than 1.")
    expected = _SAMPLES * probs
    _require(
        (counts - expected).abs() <= _SIGMAS * (expected.sqrt() + 1),
        "an action is sampled more or less often than log_prob says.",
    )


def _density(trial: Trial) -> None:
    """Finds a density of one number that is not normalised, as when a Jacobian is missing.

    The gap between neighbouring samples, times the density and their number, is exponential with a median of log 2.
    """
    _, actions, log_probs = trial.draws(trial.params())
    numbers = tensors_in(actions)[0].flatten()
    sorted_actions, order = numbers.detach().double().sort()
    gaps = sorted_actions.diff()
    if (gaps == 0).double().mean() > 0.01:  # it has a point mass, as a forced action does, and that has no density
        return
    log_densities = log_probs.detach()[order]
    masses = gaps * ((log_densities[1:] + log_densities[:-1]) / 2).exp()
    median = (_SAMPLES * masses).median()
    standard_error = 1 / math.sqrt(_SAMPLES)
    _require(
        (median - math.log(2)).abs() <= _SIGMAS * standard_error,
        "log_prob is not the density of the samples. If they are scaled or squashed, subtract the log-Jacobian.",
    )


def _mode(trial: Trial) -> None:
    policy, actions, log_probs = trial.draws(trial.params())
    best = policy.log_prob(policy.mode)
    _require(best > -math.inf, "the mode is illegal.")
    if not trial.head.has_greedy_mode and not is_continuous(policy, actions):
        _require(best >= log_probs.max() - 1e-6, "a sample is more probable than the mode.")


def _entropy(trial: Trial) -> None:
    params = trial.params()
    entropies = trial.policy(params.expand(_SAMPLES, -1)).entropy()  # many, since each may be an estimate
    _, _, log_probs = trial.draws(params)
    _require(_has_mean(entropies + log_probs, 0.0), "it is not the mean of -log_prob.")


def _kl(trial: Trial) -> None:
    params = trial.params()
    other_params = params + trial.params() / 4
    _, actions, log_probs = trial.draws(params)
    p = trial.policy(params.expand(_SAMPLES, -1))
    q = trial.policy(other_params.expand(_SAMPLES, -1))
    log_ratios = log_probs - trial.policy(other_params).log_prob(actions)
    _require(_has_mean(kl_divergence(p, q) - log_ratios, 0.0), "kl_divergence(p, q) is not the mean of log p - log q.")


def _gradients(trial: Trial) -> None:
    trial = Trial(copy.deepcopy(trial.head), trial.row)  # its weights will move
    params = trial.params(3).requires_grad_()
    other = trial.policy(params.detach() + trial.params(3))
    policy = trial.policy(params)
    actions = policy.sample()
    log_prob = policy.log_prob(actions).sum()
    _require(log_prob.requires_grad, "log_prob has no gradient with respect to params.")

    inputs = [params, *[weight for weight in trial.head.parameters() if weight.requires_grad]]
    gradients = torch.autograd.grad(log_prob, inputs, retain_graph=True, materialize_grads=True)
    loss = log_prob + policy.entropy().sum() + kl_divergence(other, policy).sum()
    _require(torch.autograd.grad(loss, params)[0].isfinite(), "a gradient is NaN or infinite.")

    for values, gradient in zip(inputs, gradients, strict=True):
        step = 1e-4 * torch.randn_like(values)
        change = _central_difference(lambda: trial.policy(params).log_prob(actions).sum(), values, step)
        _require(_is_same_slope((gradient * step).sum(), change), "a part of log_prob is detached.")
    _entropy_gradient(trial)


def _entropy_gradient(trial: Trial) -> None:
    params = trial.params(3).requires_grad_()
    step = 1e-4 * torch.randn_like(params)

    def entropy() -> Tensor:
        return trial.policy(params).entropy().sum()

    first = entropy()
    slope = params.new_zeros(())
    if first.requires_grad:
        (gradient,) = torch.autograd.grad(first, params, materialize_grads=True)
        slope = (gradient * step).sum()

    # An estimate changes from call to call, and its gradient is not the slope of any one draw.
    many = trial.policy(params.detach().expand(_FEW_SAMPLES, -1, -1)).entropy()
    is_estimate = not _are_close(many.amin(0), many.amax(0))
    if is_estimate:
        _require(first.requires_grad, "the entropy is detached.")
    else:
        change = _central_difference(entropy, params, step)
        _require(_is_same_slope(slope, change), "a part of the entropy is detached.")


def _central_difference(function: Callable[[], Tensor], values: Tensor, step: Tensor) -> Tensor:
    """Half the change in `function()` from `values - step` to `values + step`. It moves `values`, and moves it back."""
    start = values.detach().clone()
    values.data = start + step
    above = function()
    values.data = start - step
    below = function()
    values.data = start
    return (above - below).detach() / 2


def _is_same_slope(by_gradient: Tensor, by_difference: Tensor) -> Tensor:
    return torch.isclose(by_gradient, by_difference.to(by_gradient), rtol=0.02, atol=2e-6)


def _mask(trial: Trial) -> None:
    if trial.row is None:
        return
    params = trial.params()
    masked = trial.policy(params)
    allows_all = all(_is_flags(part) and part.bool().all() for part in tensors_in(trial.row))
    if not allows_all and not trial.head.follows_paths:
        is_same = _are_close(trial.head.logits(params, trial.row), trial.head.logits(params, None))
        _require(not is_same, "the mask has no effect.")
    _flags_match(masked, trial.row)

    _, unmasked_actions, unmasked_log_probs = Trial(trial.head, None).draws(params)
    if is_continuous(masked, unmasked_actions):
        return
    log_probs = masked.log_prob(unmasked_actions)
    is_almost_illegal = log_probs.isfinite() & (log_probs < unmasked_log_probs - 50)
    _require(~is_almost_illegal, "an illegal action has a finite log_prob. Fill with -inf, not with a large number.")
    extreme = trial.policy(_LARGE_SCALE * trial.params(_FEW_SAMPLES))
    for actions in (extreme.sample(), extreme.mode):
        _require(masked.log_prob(actions).isfinite(), "large scores make an illegal action legal.")


def _is_flags(mask: Tensor) -> bool:
    return bool(((mask == 0) | (mask == 1)).all())


def _flags_match(policy: Distribution, mask: object) -> None:
    """Where a mask has a flag for each probability of a categorical distribution, 0 must mean a probability of 0."""
    if isinstance(policy, Composite) and isinstance(mask, (dict, tuple)):
        for key, part in by_part(mask, list(policy.parts), "mask").items():
            _flags_match(policy.parts[key], part)
        return
    unwrapped = getattr(policy, "base", policy)
    if not isinstance(unwrapped, (DiscreteDistribution, Categorical)) or not isinstance(mask, Tensor):
        return
    probs = unwrapped.probs.flatten()
    if mask.numel() == probs.numel() and _is_flags(mask) and mask.any():
        _require(probs[mask.flatten() == 0] == 0, "an action flagged 0 is possible.")


def _legality(trial: Trial) -> None:
    if trial.is_legal is None:
        return
    for scale in (0.0, 1.0, _LARGE_SCALE):
        policy = trial.policy(scale * trial.params(_FEW_SAMPLES))
        for actions in (policy.sample(), policy.mode):
            for row in range(_FEW_SAMPLES):
                action = _row_of(actions, row)
                _require(bool(trial.is_legal(action)), f"it took {_as_lists(action)}, which is_legal refuses.")

    params = zero_params(trial.head, _FEW_SAMPLES).double()
    candidates = Trial(trial.head, None).policy(params).sample()
    log_probs = trial.policy(params).log_prob(candidates)
    for row, log_prob in enumerate(log_probs.tolist()):
        action = _row_of(candidates, row)
        if trial.is_legal(action):
            _require(log_prob != -math.inf, f"it can never take {_as_lists(action)}, which is_legal allows.")
        else:
            _require(
                not math.isfinite(log_prob),
                f"it gives a finite log_prob to {_as_lists(action)}, which is_legal refuses. Return -inf for an "
                "illegal action. If the mask switches a part off, is_legal must allow any value there.",
            )


def _as_lists(action: Action) -> object:
    return map_tensors(Tensor.tolist, action)


def _padding(trial: Trial) -> None:
    params = trial.params(3)
    padding = trial.head.padding_logits(params)
    logits = trial.head.logits(params, trial.mask(params))
    _require(padding.shape == logits.shape[1:], "padding_logits has another width.")
    policy = as_policy(trial.head.distribution(padding))
    _require(policy.log_prob(policy.sample()).isfinite(), "padding_logits are no policy.")
    _require(
        ~trial.head.is_empty(params, trial.mask(params)),
        "is_empty holds where there is a legal action. If a mask of zeros allows something, override it.",
    )


def _force(trial: Trial) -> None:
    params = trial.params(3)
    is_forced = torch.tensor([True, False, True])
    policy = trial.policy(params)
    actions = policy.sample()
    try:
        forced = as_policy(trial.head(params, trial.head.force(trial.mask(params), actions, is_forced)))
        forced_log_prob = forced.log_prob(actions)  # an autoregressive head forces a part only on reaching it
        of_samples = forced.log_prob(forced.sample())
    except ValueError as error:
        if "cannot be forced" in str(error):
            return
        raise
    expected = torch.where(is_forced, 0.0, policy.log_prob(actions))
    _require(_are_close(forced_log_prob, expected), "a forced row must have log_prob 0, and others keep theirs.")
    _require(_are_close(of_samples[is_forced], expected[is_forced]), "a forced row took another action.")


PROMISES: dict[str, Callable[[Trial], None]] = {
    "shapes": _shapes,
    "inputs": _inputs,
    "rows": _rows,
    "padding": _padding,
    "two stages": _two_stages,
    "sampling": _sampling,
    "mode": _mode,
    "entropy": _entropy,
    "KL": _kl,
    "gradients": _gradients,
    "mask": _mask,
    "legality": _legality,
    "force": _force,
}
