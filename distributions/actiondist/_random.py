"""Random numbers for our own bookkeeping, which must not change the user's training."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# By name, since the functions, the methods and the initialisers of `nn.init` share them.
_TAKE_A_GENERATOR = frozenset(
    {
        *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "binomial", "multinomial", "poisson"),
        *("uniform_", "normal_", "bernoulli_", "exponential_", "cauchy_", "geometric_", "log_normal_", "random_"),
        *("_standard_gamma", "_sample_dirichlet", nn.init.kaiming_uniform_.__name__),
    }
)
# These take a generator only in recent versions of torch.
_FILL_IN_PLACE = {"rand_like": Tensor.uniform_, "randn_like": Tensor.normal_}


def private_rng(seed: int = 0) -> TorchFunctionMode:
    """A context in which this thread's draws on the CPU come from a generator of their own.

    `torch.random.fork_rng` would rewind the global generator, so another thread would repeat its draws.
    """
    return _PrivateGenerator(seed)


class _PrivateGenerator(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_random = name in _TAKE_A_GENERATOR or name in _FILL_IN_PLACE
        if not is_random or kwargs.get("generator") is not None or not _is_on_cpu(args, kwargs):
            return func(*args, **kwargs)
        if name in _FILL_IN_PLACE:
            return _FILL_IN_PLACE[name](torch.empty_like(*args, **kwargs), generator=self._generator)
        return func(*args, **{**kwargs, "generator": self._generator})


def _is_on_cpu(args: Sequence[object], kwargs: dict[str, Any]) -> bool:
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type == "cpu"
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            return argument.is_cpu
    return torch.get_default_device().type == "cpu"
