"""How our classes are pickled. Stored files name this module, `load` and `StoredByName`, so those never move.

A class is stored by its name, and an instance by its version and its constructor's arguments. Every other
module and private attribute is thus free to change.
"""

from __future__ import annotations

import abc
import copyreg
import importlib
from typing import Any, ClassVar

import torch

from actiondist import _format_1

PACKAGES = ("actiondist", "actiondist_gym")
_RECIPE = "_actiondist_recipe"
_CLASSES: dict[str, type] = {}


def load(name: str) -> Any:
    """The class that was stored under this name."""
    importlib.import_module(name.partition(".")[0])
    if name not in _CLASSES:
        raise ValueError(f"This was stored by a later release, which has {name}. Upgrade actiondist.")
    return _CLASSES[name]


def _stored_name(cls: type) -> str | None:
    """None for a user's subclass."""
    package = cls.__module__.partition(".")[0]
    return f"{package}.{cls.__name__}" if package in PACKAGES else None


class StoredByName(abc.ABCMeta):
    """A metaclass, since classes get pickled too: as the base of a user's head, say."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if name := _stored_name(cls):
            _CLASSES[name] = cls


copyreg.pickle(StoredByName, lambda cls: (load, (name,)) if (name := _stored_name(cls)) else cls.__qualname__)


class Stored(metaclass=StoredByName):
    """Loading runs our constructor again, and then restores every attribute that is not derived.

    An attribute is derived if it is private and annotated in the body of one of our classes. Weights,
    public attributes and whatever a user's subclass adds are stored as they are.
    """

    _stored_version: ClassVar[int] = 1  # raise it when the arguments change, and migrate in `__setstate__`

    def _arguments(self) -> dict[str, Any]:
        """What our constructor needs to build this object as it is now."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        ours = _our_classes(self)
        return {**_without_derived(vars(self), ours), _RECIPE: (ours[0], self._stored_version, self._arguments())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, ours = dict(state), _our_classes(self)
        cls, version, arguments = state.pop(_RECIPE, None) or (ours[0], 1, None)
        if version > cls._stored_version:
            raise ValueError(f"This {cls.__name__} was stored by a later release. Upgrade actiondist.")
        if arguments is None:
            arguments = _format_1.upgrade(cls.__name__, state)
        with torch.random.fork_rng(devices=[]):  # a constructor may draw weights, which the stored ones replace
            cls.__init__(self, **arguments)
        vars(self).update(_without_derived(state, ours))


def _our_classes(instance: Stored) -> list[Any]:
    return [cls for cls in type(instance).__mro__ if _stored_name(cls)]


def _without_derived(state: dict[str, Any], classes: list[Any]) -> dict[str, Any]:
    derived = {name for cls in classes for name in cls.__annotations__ if name.startswith("_")}
    derived.add("_compiled_call_impl")  # which nn.Module leaves out too
    return {name: value for name, value in state.items() if name not in derived}
