"""Ray pickles classes by their module and name. This lets them all give one module that never moves, `_stored`."""

from __future__ import annotations

import abc
import copyreg
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_STORED_MODULE = "actiondist_rllib._stored"
_RECIPE = "_actiondist_recipe"
_Named = TypeVar("_Named", bound=Callable[..., object])


def permanent(class_or_function: _Named) -> _Named:
    """Has pickles look for it in `_stored`, which must import it. Its own module stays free to move."""
    class_or_function.__module__ = _STORED_MODULE
    return class_or_function


@permanent
class Remade(abc.ABCMeta):
    """The type of a class that is made at run time. Its pickle says how to make it again."""


@permanent
def make_class(name: str, bases: tuple[type, ...], attributes: Mapping[str, object]) -> Any:
    """Like `type(name, bases, attributes)`, but the class can be pickled."""
    users_metaclasses = [type(base) for base in bases if not issubclass(Remade, type(base))]
    metaclass = next(iter(users_metaclasses), Remade)
    recipe = (name, bases, attributes)
    return metaclass(name, bases, {"__module__": _STORED_MODULE, **attributes, _RECIPE: recipe})


def _reduce(cls: type) -> Any:
    recipe = vars(cls).get(_RECIPE)
    if recipe is None:
        return cls.__qualname__  # which tells pickle to store it as it would any class
    return make_class, recipe


copyreg.pickle(Remade, _reduce)
