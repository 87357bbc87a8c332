"""The greedy policy as an ONNX graph, from raw observations to the environment's action."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from actiondist._nested import map_tensors, parts_in
from actiondist_gym._spaces import clip_to_box, is_continuous, map_leaves, torch_dtype
from actiondist_gym._types import Observation
from actiondist_gym.serving._network import State, TrainedNetwork, greedy_action

_EXAMPLE_ROWS = 37  # unlike any size that a mask is likely to have

# Arrays in dicts and tuples.
Nested: TypeAlias = Any


def export_onnx(network: TrainedNetwork, path: str | os.PathLike[str]) -> None:
    from onnx_ir.passes.common import NameFixPass  # which comes with the extra `onnx`

    network.check_exportable()
    obs = map_leaves(_example, None, network.observation_space)
    action = map_leaves(_example, None, network.decoder.action_space)
    state = network.initial_state(_EXAMPLE_ROWS)

    inputs = _in_key_order((obs, state))
    dynamic_shapes = map_tensors(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    with torch.no_grad():
        program = torch.export.export(_Greedy(network).eval(), inputs, dynamic_shapes=dynamic_shapes, strict=False)

    obs_prefix: tuple[str, ...] = ("obs",)
    if isinstance(obs, Mapping):
        obs_prefix = ()
    taken: set[str] = set()
    input_names = _unique([*_names(obs, *obs_prefix), *_names(state, "state_in")], taken)
    output_names = _unique([*_names(action, "action"), *_names(state, "state_out")], taken)
    exported = torch.onnx.export(program, input_names=input_names, output_names=output_names, verbose=False)
    assert exported is not None
    NameFixPass()(exported.model)  # a key such as "linear" is also the name of a value inside the graph
    exported.save(path, external_data=False)


class _Greedy(nn.Module):
    def __init__(self, network: TrainedNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Observation, state: State) -> Nested:
        scores, seen, state = self.network(self.network.normalize(obs), state)
        action = greedy_action(self.network, scores, seen)
        action = map_leaves(_clip, action, self.network.decoder.action_space)
        return _in_key_order((action, state))


def _clip(action: Tensor, space: Space[Any]) -> Tensor:
    """What `to_env_action` does to a continuous part."""
    if isinstance(space, spaces.Box) and is_continuous(space):
        action = action.to(torch_dtype(space))
    return clip_to_box(action, space)


def _example(_: None, space: Space[Any]) -> Tensor:
    shape = space.shape or ()
    return torch.from_numpy(np.zeros((_EXAMPLE_ROWS, *shape), space.dtype))


# The graph's inputs and outputs are in the order of their sorted keys.


def _in_key_order(value: Nested) -> Nested:
    if isinstance(value, Mapping):
        return {key: _in_key_order(value[key]) for key in sorted(value)}
    if isinstance(value, (tuple, list)):
        return tuple(map(_in_key_order, value))
    return value


def _leaves(value: Nested, *path: Hashable) -> Iterator[tuple[tuple[Hashable, ...], Tensor]]:
    """Each tensor with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    for key, part in parts_in(value).items():
        yield from _leaves(part, *path, key)


def _names(value: Nested, *prefix: str) -> list[str]:
    return [".".join(map(str, path)) for path, _ in _leaves(_in_key_order(value), *prefix)]


def _unique(names: Iterable[str], taken: set[str]) -> list[str]:
    """A graph is invalid if two values share a name, so underscores are added to one that is `taken`."""
    unique = []
    for name in names:
        while name in taken:
            name += "_"
        taken.add(name)
        unique.append(name)
    return unique
