"""Building flags from a bitmask, as the engines for grammar-constrained decoding give it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from actiondist._tensors import as_size, as_tensor, constant, is_plain
from actiondist._types import ArrayLike

_WORD = 32
# The value of each bit of an int32, whose last bit is its sign.
_BITS = (*[1 << bit for bit in range(_WORD - 1)], -(1 << (_WORD - 1)))


def mask_from_bits(words: ArrayLike, n: int) -> Tensor:
    """Unpacks a bitmask into bool flags `(..., n)`. Action `i` is legal if bit `i % 32` of word `i // 32` is set.

    Args:
        words: An int32 or uint32 tensor or array, shaped `(..., ceil(n / 32))`. Bits past the last action are ignored.
        n: The number of actions.

    Examples:
        >>> mask_from_bits(torch.tensor([0b1101], dtype=torch.int32), 5)
        tensor([ True, False,  True,  True, False])
    """
    n = as_size(n, "n")
    if isinstance(words, (list, tuple)):  # Python's integers have no width
        words = np.asarray(words, np.int64).astype(np.int32)
    words = as_tensor(words)
    if words.dtype not in (torch.int32, torch.uint32):
        raise ValueError(
            f"words must be int32 or uint32, not {words.dtype}. If each holds 32 bits, convert them to int32. If each "
            "is one flag, pass them as the mask."
        )
    num_words = (n + _WORD - 1) // _WORD
    if words.dim() == 0 or words.shape[-1] != num_words:
        raise ValueError(
            f"{n} actions need words shaped (..., {num_words}), but the shape is {tuple(words.shape)}. Build the "
            "bitmask for the width of the model's last layer, which may exceed the tokenizer's vocabulary."
        )

    if is_plain(words):  # NumPy is many times faster, and makes no integer for each bit
        octets = np.ascontiguousarray(words.numpy().astype("<u4")).view(np.uint8)
        return torch.from_numpy(np.unpackbits(octets, axis=-1, count=n, bitorder="little").view(bool))
    bits = words.to(torch.int32).unsqueeze(-1) & constant(_BITS, words, torch.int32)
    return (bits != 0).flatten(-2)[..., :n]
