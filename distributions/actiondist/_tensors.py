"""Reading arguments into tensors, and knowing when their values may be looked at."""

from __future__ import annotations

import functools
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actiondist._torch_private import in_fake_mode, in_func_transform, in_jit_trace, in_vmap, may_be_batched_gradient

OnEmpty = Literal["raise", "uniform"]
Sizes = tuple[int, ...]
# Each is a tensor, or something that reads as one, or a dict or tuple of such. Only a head knows which.
Mask: TypeAlias = Any
Action: TypeAlias = Any

# Not torch.compiler.is_compiling, which is also true while another thread compiles or exports.
_in_dynamo = torch.compiler.is_dynamo_compiling


def _is_traced(tensor: Tensor) -> bool:
    """Whether operations on this tensor are being recorded, or run without values."""
    return _in_dynamo() or in_fake_mode() or in_jit_trace() or tensor.is_meta


def is_eager(tensor: Tensor) -> bool:
    """Whether operations simply run, so that shortcuts and caches are safe: no tracing and no `torch.func`."""
    return not (_is_traced(tensor) or in_func_transform())


def is_plain(tensor: Tensor) -> bool:
    """Whether NumPy may read this tensor's memory."""
    is_ordinary = tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)
    return is_ordinary and is_eager(tensor) and not may_be_batched_gradient(tensor)


def can_check(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's values: not under compile, export, tracing or vmap."""
    return not (_is_traced(tensor) or in_vmap())


def constant(values: tuple[Any, ...] | float, like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """These numbers on the device of `like`. The result may be shared, so never write to it or hand it out."""
    if is_eager(like):
        return _cached_constant(values, dtype, like.device)
    return torch.tensor(values, dtype=dtype, device=like.device)


@functools.lru_cache(maxsize=512)
def _cached_constant(values: tuple[Any, ...] | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd could not use a tensor made in inference mode
        return torch.tensor(values, dtype=dtype, device=device)


def widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def as_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value if device is None or value.device == device else value.to(device)
    if isinstance(value, (list, tuple)) and value:
        if isinstance(value[0], Tensor):
            return torch.stack([as_tensor(row, device) for row in value])
        if isinstance(value[0], np.ndarray):
            value = np.stack(value)
    if isinstance(value, np.ndarray) and not torch.compiler.is_dynamo_compiling():
        # A copy: torch rejects reversed arrays, and environments reuse theirs. Some true bytes are not 1.
        value = np.asarray(value.view(np.uint8) != 0) if value.dtype == bool else value.copy()
    return torch.as_tensor(value, device=device)


def as_scores(scores: Any, width: int | None = None, name: str = "logits") -> Tensor:
    """A float32 or float64 tensor whose last dimension is `width`."""
    tensor = scores if isinstance(scores, Tensor) else as_tensor(scores)
    shape = tensor.shape
    if not shape or (shape[-1] == 0 if width is None else shape[-1] != width):
        raise ValueError(
            f"{name} must have shape (..., {width or 'n >= 1'}), but the shape is {tuple(shape)}. "
            "A network's output must be head.param_size wide."
        )
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def as_sizes(nvec: Any, name: str = "nvec") -> Sizes:
    try:
        sizes = tuple(map(operator.index, nvec.tolist() if hasattr(nvec, "tolist") else nvec))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} must be a flat, non-empty sequence of positive integers, not {brief(nvec)}.")
    return sizes


def as_on_empty(on_empty: OnEmpty) -> OnEmpty:
    if on_empty not in ("raise", "uniform"):
        raise ValueError(f"on_empty must be 'raise' or 'uniform', not {on_empty!r}.")
    return on_empty


def broadcast(first: Sequence[int], second: Sequence[int]) -> torch.Size | None:
    """The shape both broadcast to, or None."""
    if first == second:
        return torch.Size(first)
    if all(first[i] == second[i] or first[i] == 1 or second[i] == 1 for i in range(-min(len(first), len(second)), 0)):
        return torch.Size(torch.broadcast_shapes(first, second))
    return None


def brief(value: Any) -> str:
    """For messages, which must stay short with thousands of axes."""
    return reprlib.repr(value)
