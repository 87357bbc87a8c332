"""Applying a head's transforms to its axes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from actiondist._stored import Stored
from actiondist._types import Sizes
from actiondist.distributions._layout import layout_for
from actiondist.heads._transforms import Bias, Ordinal, Temperature

Transform = Callable[[Tensor], Tensor]
Transforms = Transform | Iterable[Transform] | Mapping[Any, Any]

_BUILT_IN = (Ordinal, Temperature, Bias)


class _Function(Stored, nn.Module):
    def __init__(self, function: Transform) -> None:
        super().__init__()
        self.function = function

    def _arguments(self) -> dict[str, Any]:
        return {"function": self.function}

    def forward(self, scores: Tensor) -> Tensor:
        return self.function(scores)


def as_chain(transforms: Any) -> list[Transform]:
    single = not isinstance(transforms, Iterable) or isinstance(transforms, nn.Sequential)
    chain = [transforms] if single else list(transforms)
    for transform in chain:
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(f"A transform must be a callable instance such as Ordinal(), not {transform!r}.")
    return chain


def as_transforms(transforms: Transforms) -> Any:
    """A list or a mapping, which unlike a generator can be read twice."""
    return transforms if isinstance(transforms, Mapping) else as_chain(transforms)


def needs_axes(transforms: Transforms) -> bool:
    """Whether these transforms would mean nothing on a flattened table of tuples."""
    if isinstance(transforms, Mapping):
        return bool(transforms)
    modules = [m for t in as_chain(transforms) if isinstance(t, nn.Module) for m in t.modules()]
    return any(isinstance(module, Ordinal) for module in modules)


def _has_row_per_axis(chain: list[Transform], axes: int) -> bool:
    """Whether a Bias or Temperature is shaped `(axes, ...)`. Settled here, the batch size cannot change it."""
    modules = [module for step in chain if isinstance(step, nn.Module) for module in step.modules()]
    values = [m.b if isinstance(m, Bias) else m.t for m in modules if isinstance(m, (Bias, Temperature))]
    found = axes > 1 and any(isinstance(value, Tensor) and value.shape[:-1] == (axes,) for value in values)
    if found:
        warnings.warn(
            f"A Bias or Temperature with {axes} rows acts on {axes} axes, so each row goes to an axis, and not to a "
            "row of the batch. Make that explicit with transforms={axis: ...}, or add a value per row to the "
            "network's output.",
            stacklevel=2,
        )
    return found


def _takes_axes_as_rows(chain: list[Transform], axes: int) -> bool:
    """Whether the chain gets its axes as `(..., axes, size)`, and not in front of the batch."""
    is_only_ordinal = all(type(step) is Ordinal for step in chain)  # which gives the same either way
    return _has_row_per_axis(chain, axes) or is_only_ordinal


def _chain_for_each_axis(transforms: Transforms, num_axes: int) -> list[list[Transform]]:
    if not isinstance(transforms, Mapping):
        return [as_chain(transforms)] * num_axes
    for axis in transforms:
        if axis not in range(num_axes):
            raise ValueError(f"transforms names axis {axis!r}, but the axes are 0 to {num_axes - 1}.")
    return [as_chain(transforms.get(axis, ())) for axis in range(num_axes)]


def _as_module(transform: Transform) -> nn.Module:
    if isinstance(transform, nn.Module):
        return transform
    return _Function(transform)


class AxisTransforms(Stored, nn.Module):
    """Runs a chain of transforms on each axis. Axes of one size with one chain go through it together."""

    _derived = ("_per_axis",)

    def __init__(self, transforms: Transforms, sizes: Sizes) -> None:
        super().__init__()
        chains = _chain_for_each_axis(transforms, len(sizes))

        # A transform that several axes share is held once, so that its weights have one name.
        distinct = {id(transform): transform for chain in chains for transform in chain}
        position_of = {identity: position for position, identity in enumerate(distinct)}
        self.steps = nn.ModuleList(map(_as_module, distinct.values()))

        axes_by_size_and_chain: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for axis, chain in enumerate(chains):
            positions = tuple(position_of[id(transform)] for transform in chain)
            axes_by_size_and_chain.setdefault((sizes[axis], positions), []).append(axis)

        self.sizes = sizes
        self.groups = tuple(tuple(axes) for axes in axes_by_size_and_chain.values())
        self.chains = tuple(positions for _, positions in axes_by_size_and_chain)  # of each group, in `steps`
        self._per_axis = [_takes_axes_as_rows(chains[axes[0]], len(axes)) for axes in self.groups]

    def _arguments(self) -> dict[str, Any]:
        return {"transforms": self.as_given(), "sizes": self.sizes}

    def as_given(self) -> Transforms:
        """One chain if all axes share it, or else a chain for each."""
        chains = [[self.steps[position] for position in chain] for chain in self.chains]
        if len(set(self.chains)) == 1:
            return chains[0]
        return {axis: chain for axes, chain in zip(self.groups, chains, strict=True) for axis in axes}

    def wants_float64(self) -> bool:
        """Whether there is a running sum, and nothing that might not take float64."""
        kinds = [type(step) for step in self.steps] if any(self.chains) else []
        return Ordinal in kinds and all(kind in _BUILT_IN for kind in kinds)

    def forward(self, scores: Tensor) -> Tensor:
        if not any(self.chains):
            return scores
        if len(self.sizes) == 1:
            return self._run(self.chains[0], scores)
        if self._per_axis == [True] and not scores.requires_grad:  # the same, in the fewest calls
            return self._run(
                self.chains[0], scores.reshape(*scores.shape[:-1], len(self.sizes), self.sizes[0])
            ).flatten(-2)
        layout = layout_for(scores, self.sizes, self.groups)
        scores = scores.clone() if scores.requires_grad else scores  # a gather keeps it, and the caller may edit it
        # The axes go first, so that a value per batch row still broadcasts as it would for one axis.
        blocks = [
            self._run(chain, block) if per_axis else self._run(chain, block.movedim(-2, 0)).movedim(0, -2)
            for chain, per_axis, block in zip(self.chains, self._per_axis, layout.split(scores), strict=True)
        ]
        return layout.join(blocks)

    def _run(self, chain: tuple[int, ...], scores: Tensor) -> Tensor:
        for position in chain:
            step: Any = self._modules["steps"]._modules[str(position)]  # type: ignore[union-attr]  # indexing costs ten times this
            result = step(scores if type(step) in _BUILT_IN else scores.clone())  # it may write in place
            if not isinstance(result, Tensor) or result.shape != scores.shape:
                got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
                raise ValueError(
                    f"The transform {getattr(step, 'function', step)!r} must return scores of the shape it "
                    f"was given, {tuple(scores.shape)}, but it returned {got}."
                )
            scores = result if result.dtype == scores.dtype else result.to(scores.dtype)
        return scores
