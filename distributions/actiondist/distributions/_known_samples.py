"""Spares `log_prob` a wait for the device when it is given a sample, which is in range by construction.

This knowledge belongs to the sample and not to a policy: it holds for any policy with the same axes, and it ends when
the tensor is edited or freed. It decides only whether a check that would pass is run. On a CPU there is no wait to
spare, and NumPy could edit a tensor without a trace, so there every action is checked.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

from torch import Tensor

from actiondist import _tuning
from actiondist._tensors import is_eager
from actiondist._torch_private import edit_count
from actiondist._types import Sizes

_Key = tuple[int, int, Sizes]
_samples: WeakValueDictionary[_Key, Tensor] = WeakValueDictionary()


def _key(actions: Tensor, nvec: Sizes) -> _Key | None:
    """What identifies these very values, or None if an edit could go unnoticed."""
    if _tuning.is_cpu(actions) or not is_eager(actions):
        return None
    edits = edit_count(actions)
    if edits is None:
        return None
    return id(actions), edits, nvec


def note_sample(actions: Tensor, nvec: Sizes) -> None:
    key = _key(actions, nvec)
    if key is not None:
        _samples[key] = actions


def is_known_sample(actions: Tensor, nvec: Sizes) -> bool:
    key = _key(actions, nvec)
    return key is not None and _samples.get(key) is actions
