"""A trained policy, from a checkpoint to an action."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space
from torch import Tensor, nn

from actiondist_gym import to_env_action
from actiondist_rllib._network import Memory, Network
from actiondist_rllib.new_stack._network import ModuleNetwork
from actiondist_rllib.old_stack._network import ModelNetwork


def load_policy(
    checkpoint: str | os.PathLike[str], policy_id: str | None = None, *, agent_id: Any = None
) -> LoadedPolicy:
    """Opens a policy that was trained through `configure`. It starts no Ray cluster and builds no environment.

    A checkpoint holds pickles, so open only those that you trust.

    Args:
        checkpoint: The folder that `algorithm.save` wrote, or a Tune checkpoint.
        policy_id: Which policy, if there are several.
        agent_id: Whose running statistics to use, if a filter kept them for several agents.
    """
    folder = Path(getattr(checkpoint, "path", checkpoint)).expanduser().resolve()
    old, new = (
        {each.name: each for each in sorted((folder / inside).glob("*")) if each.is_dir()}
        for inside in ("policies", "learner_group/learner/rl_module")
    )
    if not old and not new and (folder / "module_state.pkl").exists():
        whole = folder.parents[3] if folder.match("learner_group/learner/rl_module/*") else None
        return LoadedPolicy(ModuleNetwork(folder, whole, agent_id))
    if not (policies := old or new):
        inside = [str(each.parent) for each in sorted(folder.glob("*/rllib_checkpoint.json"))]
        raise FileNotFoundError(
            f"{folder} is not an RLlib checkpoint. Pass the folder that algorithm.save() wrote"
            + (f", such as {inside[-1]}." if inside else ".")
        )
    policy_id = next(iter(policies)) if policy_id is None and len(policies) == 1 else policy_id
    if policy_id not in policies:
        raise ValueError(f"policy_id must be one of {list(policies)}, not {policy_id!r}.")
    path = policies[policy_id]
    return LoadedPolicy(ModelNetwork(path) if old else ModuleNetwork(path, folder, agent_id))


class LoadedPolicy:
    """What `load_policy` gives. Its methods take one observation as the environment gives it, or a stacked batch.

    Attributes:
        observation_space: The environment's.
        action_space: The environment's.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._memory = network.eval(), Memory()
        self.observation_space, self.action_space = network.observation_space, network.decoder.action_space

    def act(self, obs: Any, *, greedy: bool = True) -> Any:
        """The action as the environment takes it. With an LSTM or a connector, each call is an episode's step."""
        scores, seen, memory, is_one = self._step(obs)
        action = self._network.choose(scores, seen, greedy)
        self._memory = memory._replace(action=action) if memory.rows else memory
        return to_env_action(_first(action) if is_one else action, self.action_space)

    def distribution(self, obs: Any) -> Any:
        """The final policy, which leaves the episode where it is. That of DQN has its schedule's last epsilon."""
        scores, seen, _, is_one = self._step(obs)
        with torch.no_grad():
            return self._network.policy(*(_first((scores, seen)) if is_one else (scores, seen)))

    def scores(self, obs: Any) -> Tensor:
        """The network's output before `logits_fn`, transforms and mask. It leaves the episode where it is."""
        scores, _, _, is_one = self._step(obs)
        return scores[0] if is_one else scores

    def reset(self) -> None:
        """Starts a new episode, in every row of a batch."""
        self._memory = Memory()

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the greedy policy with a dynamic batch. It needs `pip install 'actiondist[onnx]'`.

        The inputs are named by the observation's keys, joined by "." where they nest, or else "obs". The first output
        is "action", or those are "action.KEY" for its parts. An LSTM's state comes last, as "state_in..." and
        "state_out...". The graph cannot raise, so make sure yourself that each row has a legal action.
        """
        network = self._network
        network.check_exportable()
        obs = tree.map_structure(_example, get_base_struct_from_space(self.observation_space))
        action, state = get_base_struct_from_space(self.action_space), network.initial_state(_EXAMPLE_ROWS)
        inputs = _in_key_order((obs, state))
        batch = tree.map_structure(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
        with torch.no_grad():
            program = torch.export.export(_Greedy(network).eval(), inputs, dynamic_shapes=batch, strict=False)
        names = {
            "input_names": _names(obs, "" if isinstance(obs, Mapping) else "obs") + _names(state, "state_in"),
            "output_names": _names(action, "action") + _names(state, "state_out"),
        }
        torch.onnx.export(program, f=os.fspath(path), external_data=False, verbose=False, **names)  # type: ignore[arg-type]

    @torch.no_grad()
    def _step(self, obs: Any) -> tuple[Tensor, Any, Memory, bool]:
        batches: set[tuple[int, ...]] = set()
        obs = _read(obs, self.observation_space, "obs", batches)
        if len(batches) > 1:
            raise ValueError(f"The parts of the observation have different batch shapes: {sorted(batches)}.")
        (batch,) = batches
        rows = batch[0] if batch else 1
        if self._memory.rows not in (0, rows):
            raise ValueError(f"The policy is in {self._memory.rows} episodes, and this is {rows}. Call reset() first.")
        return *self._network.step(obs, rows, self._memory), not batch


def _read(value: Any, space: Any, name: str, batches: set[tuple[int, ...]]) -> Any:
    """A copy in the space's dtypes, with one batch dimension."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        inner: dict[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space))
        keys = list(inner)
        given = dict(enumerate(value)) if isinstance(value, (tuple, list)) and keys == [*range(len(value))] else value
        if not isinstance(given, Mapping) or set(given) != set(keys):
            got = f"has {list(given)}" if isinstance(given, Mapping) else f"is a {type(value).__name__}"
            raise ValueError(
                f"{name} must have the parts {keys}, but it {got}. Pass what the training environment gave, with its "
                "wrappers on, and stack a batch part by part."
            )
        parts = {key: _read(given[key], inner[key], f"{name}[{key!r}]", batches) for key in keys}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    values, shape = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value), space.shape or ()
    batch = values.shape[: values.ndim - len(shape)]
    if values.dtype.kind not in "biuf" or len(batch) > 1 or values.shape != (*batch, *shape) or batch == (0,):
        raise ValueError(
            f"{name} must be numbers shaped {shape}, or a batch of those, not {values.shape} of {values.dtype}."
        )
    with np.errstate(invalid="ignore"):
        cast = values.astype(space.dtype)
    outside = cast != values if cast.dtype.kind != "f" else np.isnan(cast)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        outside |= (cast < space.start) | (cast - space.start >= count)
    if outside.any():
        raise ValueError(f"{name} holds {values[outside].flat[0]}, which is not in {space}. Pass it raw, unnormalised.")
    batches.add(batch)
    return cast if batch else cast[None]


def _first(batch: Any) -> Any:
    return tree.map_structure(lambda values: values[0], batch)


_EXAMPLE_ROWS = 37  # unlike any size that a mask is likely to have


def _example(space: Space[Any]) -> Tensor:
    return torch.from_numpy(np.zeros((_EXAMPLE_ROWS, *(space.shape or ())), space.dtype))


def _in_key_order(value: Any) -> Any:
    """torch flattens a dict as it comes, and `tree` by its sorted keys."""
    if isinstance(value, Mapping):
        return {key: _in_key_order(value[key]) for key in sorted(value)}
    return tuple(map(_in_key_order, value)) if isinstance(value, (tuple, list)) else value


def _names(value: Any, prefix: str) -> list[str]:
    return [".".join(map(str, (prefix, *path) if prefix else path)) for path, _ in tree.flatten_with_path(value)]


class _Greedy(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Any, state: Any) -> Any:
        scores, seen, state = self.network(self.network.normalise(obs), state)
        action, space = self.network.choose(scores, seen, greedy=True), self.network.decoder.action_space
        clipped = tree.map_structure(_for_env, action, get_base_struct_from_space(space), check_types=False)
        return _in_key_order((clipped, state))


def _for_env(action: Tensor, space: Space[Any]) -> Tensor:
    if not action.is_floating_point() or not isinstance(space, spaces.Box):
        return action
    low, high = torch.tensor(space.low), torch.tensor(space.high)
    return action.to(low.dtype).clamp(low, high)
