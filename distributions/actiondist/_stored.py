"""How our classes are pickled. Stored files name this module, `load` and `StoredByName`, so those never move.

A class is stored by its name, and an instance by its version and its constructor's arguments. Every other
module and private attribute is thus free to change.
"""

from __future__ import annotations

import abc
import copyreg
import importlib
from collections.abc import Callable
from typing import Any, ClassVar

from actiondist import _format_1
from actiondist._random import private_rng

_PACKAGES = ("actiondist", "actiondist_gym")
_RECIPE = "_actiondist_recipe"
_CLASSES: dict[str, type] = {}


def load(name: str) -> type:
    """The class that was stored under this name."""
    package, _, _ = name.partition(".")
    importlib.import_module(package)
    if name not in _CLASSES:
        raise ValueError(f"This was stored by a later release, which has {name}. Upgrade actiondist.")
    return _CLASSES[name]


def _stored_name(cls: type) -> str | None:
    """None for a user's subclass."""
    package, _, _ = cls.__module__.partition(".")
    if package not in _PACKAGES:
        return None
    return f"{package}.{cls.__name__}"


class StoredByName(abc.ABCMeta):
    """A metaclass, since classes get pickled too: as the base of a user's head, say."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name = _stored_name(cls)
        if name is not None:
            _CLASSES[name] = cls


def _reduce_class(cls: type) -> str | tuple[Callable[[str], Any], tuple[str]]:
    name = _stored_name(cls)
    if name is None:
        return cls.__qualname__  # which tells pickle to store it as it would any class
    return load, (name,)


copyreg.pickle(StoredByName, _reduce_class)


class Stored(metaclass=StoredByName):
    """An object that is pickled as a recipe, `(class, version, constructor's arguments)`, and its other attributes.

    Loading runs our constructor again, and then restores the attributes: weights, public ones, and whatever a user's
    subclass has added. A class without `_arguments` has no recipe, and is pickled attribute by attribute.
    """

    # Raise it when the arguments change, and migrate in `__setstate__`.
    _stored_version: ClassVar[int] = 1
    # The attributes that are not stored, because the constructor rebuilds them or they are a cache. Each class lists
    # its own, and inherits the rest.
    _derived: ClassVar[tuple[str, ...]] = ("_compiled_call_impl",)  # which nn.Module leaves out too

    def _arguments(self) -> dict[str, Any]:
        """What our constructor needs to build this object as it is now."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        cls = _our_classes(self)[0]
        state = _without_derived(vars(self), self)
        if _has_recipe(cls):
            state[_RECIPE] = (cls, self._stored_version, cls._arguments(self))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        cls = _our_classes(self)[0]
        if _RECIPE in state:
            cls, version, arguments = state.pop(_RECIPE)
            if version > cls._stored_version:
                raise ValueError(f"This {cls.__name__} was stored by a later release. Upgrade actiondist.")
        elif _has_recipe(cls):  # only format 1 stored such a class without one
            arguments = _format_1.upgrade(cls.__name__, state)
        else:
            restore = getattr(super(), "__setstate__", vars(self).update)
            restore(state)
            return

        with private_rng():  # a constructor may draw weights, which the stored ones replace
            cls.__init__(self, **arguments)
        vars(self).update(_without_derived(state, self))


def _our_classes(instance: Stored) -> list[type[Stored]]:
    """The instance's class and its bases, without a user's subclasses."""
    return [cls for cls in type(instance).__mro__ if issubclass(cls, Stored) and _stored_name(cls)]


def _has_recipe(cls: type[Stored]) -> bool:
    return cls._arguments is not Stored._arguments


def _without_derived(state: dict[str, Any], instance: Stored) -> dict[str, Any]:
    derived = {name for cls in _our_classes(instance) for name in cls._derived}
    return {name: value for name, value in state.items() if name not in derived}
