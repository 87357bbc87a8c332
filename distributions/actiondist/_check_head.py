"""`check_head`, which holds a head to each of the promises in `_promises`."""

from __future__ import annotations

import copy
import operator
import pickle
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from actiondist._nested import map_tensors, tensors_in
from actiondist._promises import PROMISES, Judge, Trial
from actiondist._types import Mask, ParsedMask
from actiondist.heads._adopted import as_head
from actiondist.heads._head import Head
from actiondist.heads._spec import zero_params

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MAX_ROWS = 3  # of a batch of masks, that are tried


def check_head(head: object, mask: Mask = None, *, is_legal: Judge | None = None) -> None:
    """Tries a head on random scores, with no mask and with `mask`. It changes neither the head nor the seed.

    | Promise | What is checked |
    |---|---|
    | contract | It has `param_size`, `logits` and `distribution`, and can be copied. It warns if pickling fails. |
    | shapes | Any batch shape works. It gives a torch `Distribution` with one log-probability for each row. |
    | rows | A row's policy does not depend on the other rows or their masks, in training mode. |
    | inputs | Neither stage changes its arguments. |
    | two stages | `head(params, mask)` is `distribution(logits(params, mask))`, which uses no weights or state. |
    | sampling | Samples follow `log_prob`, and repeat under a seed. |
    | mode | It is legal and, unless it is greedy or continuous, no sample is more probable. |
    | entropy, KL | They are the means that `log_prob` implies. |
    | gradients | They are finite and agree with finite differences, for `params` and for the head's weights. |
    | mask | It has an effect, no scores overcome it, and what it forbids has a log-probability of exactly -inf. |
    | legality | With `is_legal`: every sample is legal, and the mask gives -inf to the illegal actions and no others. |
    | padding | `padding_logits` are a policy, and `is_empty` is False where there is a legal action. |
    | force | If the head has it, a forced row takes that action, with a log-probability of 0. |

    Without `is_legal` it cannot know what a mask means, unless that is a flag for each probability of a categorical
    distribution. So it can miss a mask that is only partly obeyed. With it, it judges only actions that the head
    samples, with the mask or without, and so never one that is illegal under every mask.

    It checks that a density is normalised only if the action is a single number, and only to within about 15%. For a
    larger continuous action it can miss a constant factor or a Jacobian, so also check your head at size 1.

    Args:
        head: The head.
        mask: A mask that forbids something and leaves something legal: one row's, or a batch of them.
        is_legal: `is_legal(action)` says whether one action, as tensors without batch dimensions, is legal under
            `mask`. That must then be one row's mask, or None.

    Raises:
        AssertionError: It names the promise that the head breaks.

    Examples:
        >>> from actiondist import CategoricalHead
        >>> check_head(CategoricalHead(3), mask=[1, 0, 1], is_legal=lambda action: action != 1)
    """
    # Samples must be seen to follow the global seed, so this cannot use a generator of its own.
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        subject = _as_part_of("contract", _copy_in_float64, head)
        _warn_if_not_picklable(head)
        for trial in _trials(subject, mask, is_legal):
            for promise, check in PROMISES.items():
                _as_part_of(promise, check, trial)


def _as_part_of(
    promise: str, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Calls `function`. Any exception means that the head breaks this promise."""
    try:
        return function(*args, **kwargs)
    except AssertionError as error:
        raise AssertionError(f"The head breaks the promise {promise!r}: {error}") from error
    except Exception as error:
        raise AssertionError(f"The head breaks the promise {promise!r}: it raised {error!r}") from error


def _copy_in_float64(head: object) -> Head:
    return as_head(copy.deepcopy(head)).double().train()


def _warn_if_not_picklable(head: object) -> None:
    try:
        pickle.dumps(head)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        warnings.warn(
            f"The head cannot be pickled ({error}). Its state_dict can be saved, but torch.save(head) will fail. "
            "Define its classes and functions at the top level of a module.",
            stacklevel=3,
        )


def _trials(head: Head, mask: Mask, is_legal: Judge | None) -> list[Trial]:
    if mask is None:
        return [Trial(head, None, is_legal)]
    rows = _as_part_of("shapes", _rows_of, head, mask)
    if is_legal is not None and len(rows) > 1:
        raise ValueError(f"is_legal judges actions under one mask, but this is a batch of {len(rows)}. Pass one row.")
    return [Trial(head, None), *[Trial(head, row, is_legal) for row in rows[:_MAX_ROWS]]]


def _rows_of(head: Head, mask: Mask) -> list[ParsedMask]:
    """The mask as single rows. Only the head can say whether it is a batch."""
    params = zero_params(head).double()
    parsed = head.read_mask(mask, params)
    tensors = tensors_in(parsed)
    try:
        if head(params, parsed).batch_shape == ():
            return [parsed]
    except (ValueError, RuntimeError, IndexError):  # a head need not broadcast one row of scores against many masks
        if min(tensor.dim() for tensor in tensors) < 2:
            raise
    return [map_tensors(operator.itemgetter(row), parsed) for row in range(len(tensors[0]))]
