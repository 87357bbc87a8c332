"""Reading arguments into tensors, and knowing when their values may be looked at."""

from __future__ import annotations

import functools
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist._torch_private import (
    has_tangents,
    in_fake_mode,
    in_func_transform,
    in_jit_trace,
    in_vmap,
    may_be_batched_gradient,
)
from actiondist._types import OnEmpty, Sizes

# Not torch.compiler.is_compiling, which is also true while another thread compiles or exports.
_in_dynamo = torch.compiler.is_dynamo_compiling

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_FULL_FLOATS = (torch.float32, torch.float64)


def _is_traced(tensor: Tensor) -> bool:
    """Whether operations on this tensor are being recorded, or run without values."""
    return _in_dynamo() or in_fake_mode() or in_jit_trace() or tensor.is_meta


def is_jit_traced() -> bool:
    """Whether `torch.jit.trace` is recording."""
    return not _in_dynamo() and in_jit_trace()


def is_eager(tensor: Tensor) -> bool:
    """Whether operations simply run, so that shortcuts and caches are safe: no tracing and no `torch.func`."""
    # `_is_traced` is written out, because every step asks this several times.
    return not (_in_dynamo() or in_fake_mode() or in_jit_trace() or tensor.is_meta or in_func_transform())


def is_ordinary(tensor: Tensor) -> bool:
    """Whether this is on a CPU and of no subclass, as a quantised or sharded tensor is."""
    return tensor.is_cpu and type(tensor) in _ORDINARY_TYPES


def is_plain(tensor: Tensor) -> bool:
    """Whether NumPy may read this tensor's memory."""
    return is_ordinary(tensor) and is_eager(tensor) and not may_be_batched_gradient(tensor)


def can_check(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's values: not under compile, export, tracing or vmap."""
    return not (_is_traced(tensor) or in_vmap())


def has_derivative(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through this tensor.

    `requires_grad` alone does not tell: it is False under vmap and forward-mode AD, and a graph that is traced without
    gradients may be run with them.
    """
    return tensor.requires_grad or has_tangents() or not is_eager(tensor)


def constant(values: tuple[float, ...] | float, like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """These numbers on the device of `like`, uploaded only once. The result is shared, so never modify or return it."""
    if is_eager(like):
        return _cached_constant(values, dtype, like.device)
    return torch.tensor(values, dtype=dtype, device=like.device)


@functools.lru_cache(maxsize=512)
def _cached_constant(values: tuple[float, ...] | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd could not use a tensor made in inference mode
        return torch.tensor(values, dtype=dtype, device=device)


def on_device_of(fixed: Tensor, like: Tensor) -> Tensor:
    """As `constant`, for a tensor that never changes, such as a head's example action."""
    if fixed.device == like.device or not is_eager(like):
        return fixed.to(like.device)
    return _cached_copy(fixed, like.device)


@functools.lru_cache(maxsize=512)
def _cached_copy(fixed: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return fixed.to(device)


def widest_float(tensor: Tensor) -> torch.dtype:
    """float64, if the tensor's device has it."""
    return torch.float32 if tensor.is_mps else torch.float64


def as_tensor(value: object, device: torch.device | None = None) -> Tensor:
    """A tensor, array, number or nested sequence as a tensor. It never shares memory with an array."""
    if isinstance(value, Tensor):
        if device is None or value.device == device:
            return value
        return value.to(device)
    if isinstance(value, (list, tuple)) and value:
        if isinstance(value[0], Tensor):
            return torch.stack([as_tensor(row, device) for row in value])
        if isinstance(value[0], np.ndarray):
            value = np.stack(value)
    if isinstance(value, np.ndarray) and not _in_dynamo():
        value = _copy_of(value)
    return torch.as_tensor(value, device=device)


def _copy_of(array: NDArray[Any]) -> NDArray[Any]:
    """Torch rejects reversed arrays, and environments reuse theirs."""
    if array.dtype == bool:  # a byte other than 1 may stand for True
        return np.asarray(array.view(np.uint8) != 0)
    return array.copy()


def as_scores(scores: object, width: int | None = None, name: str = "logits") -> Tensor:
    """A float32 or float64 tensor `(..., width)`. Without `width`, its last dimension may have any size but 0."""
    tensor = scores if isinstance(scores, Tensor) else as_tensor(scores)
    shape = tensor.shape
    if not shape:
        fits = False
    elif width is None:
        fits = shape[-1] != 0
    else:
        fits = shape[-1] == width
    if not fits:
        raise ValueError(
            f"{name} must have shape (..., {width or 'n >= 1'}), but the shape is {tuple(shape)}. "
            "A network's output must be head.param_size wide."
        )
    if tensor.dtype in _FULL_FLOATS:
        return tensor
    return tensor.float()


def as_sizes(nvec: Any, name: str = "nvec") -> Sizes:
    """A sequence, array or tensor of positive integers as a tuple. It raises for anything else."""
    values = nvec.tolist() if hasattr(nvec, "tolist") else nvec
    try:
        sizes = tuple(map(operator.index, values))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} must be a flat, non-empty sequence of positive integers, not {brief(nvec)}.")
    return sizes


def as_size(size: SupportsIndex, name: str) -> int:
    """One positive integer as an int. It raises for anything else."""
    try:
        value = operator.index(size)
    except TypeError:
        value = 0
    if value < 1:
        raise ValueError(f"{name} must be a positive integer, not {brief(size)}.")
    return value


def as_on_empty(on_empty: OnEmpty) -> OnEmpty:
    if on_empty not in ("raise", "uniform"):
        raise ValueError(f"on_empty must be 'raise' or 'uniform', not {on_empty!r}.")
    return on_empty


def broadcast(first: Sequence[int], second: Sequence[int]) -> torch.Size | None:
    """The shape both broadcast to, or None."""
    if first == second:
        return torch.Size(first)
    for dim in range(-min(len(first), len(second)), 0):
        if first[dim] != second[dim] and first[dim] != 1 and second[dim] != 1:
            return None
    return torch.Size(torch.broadcast_shapes(first, second))


def brief(value: object) -> str:
    """For messages, which must stay short with thousands of axes."""
    return reprlib.repr(value)
