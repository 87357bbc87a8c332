"""The types of masks and actions. Those that end in `Like`, and `Mask`, are what users pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from actiondist.masks._legal_indices import LegalIndices
    from actiondist.masks._parsed import Limits

OnEmpty: TypeAlias = Literal["raise", "uniform"]
Sizes: TypeAlias = tuple[int, ...]
Shape: TypeAlias = tuple[int, ...]

# Anything that reads as one tensor.
ArrayLike: TypeAlias = "Tensor | NDArray[Any] | np.generic | float | Sequence[ArrayLike]"

# What `sample` gives: a tensor, or a dict or tuple with an action for each part.
Action: TypeAlias = "Tensor | dict[Hashable, Action] | tuple[Action, ...]"
ActionLike: TypeAlias = "ArrayLike | Mapping[Any, ActionLike] | Sequence[ActionLike] | None"

# From the earlier choices of an autoregressive head to the mask of the next part.
MaskFunction: TypeAlias = "Callable[[dict[Any, Any]], Mask]"
Mask: TypeAlias = "ArrayLike | LegalIndices | Mapping[Any, Mask] | Sequence[Mask] | MaskFunction | None"

# What `Head.read_mask` gives. Its tensors start with the batch dimensions, and its type says what it is: flags,
# indices, limits, or a mask for each part.
ParsedMask: TypeAlias = (
    "Tensor | LegalIndices | Limits | dict[Hashable, ParsedMask] | tuple[ParsedMask, ...] | MaskFunction | None"
)

__all__ = ["Action", "ActionLike", "ArrayLike", "Mask", "MaskFunction", "OnEmpty", "ParsedMask", "Shape", "Sizes"]
