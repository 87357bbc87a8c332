"""A nesting as torch's tools for deployment meet it, and as an environment declares it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from actiondist_gym import Decoder
from tests.laws.cases import ROWS
from tests.laws.checks import assert_close
from tests.laws.nestings import build
from tests.laws.oracle import Entities, Leaf, arrays_in, map_arrays, pick

allows_tracing = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning"
)


def refill(nested, arrays):
    """The inverse of `arrays_in`."""
    remaining = list(arrays)
    return map_arrays(lambda _: remaining.pop(0), nested)


class Flat(nn.Module):
    """Gives a module its nested inputs from a flat list of tensors, which is all that tracing and ONNX take."""

    def __init__(self, module, example):
        super().__init__()
        self.module = module
        self.example = example

    def forward(self, *tensors):
        return tuple(arrays_in(self.module(*refill(self.example, tensors))))


class Evaluator(nn.Module):
    """Gives an action's log-probability, and the mode."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, params, mask, action):
        policy = self.head(params, mask)
        return policy.log_prob(action), policy.mode


def check_trace(case):
    """A trace of one batch gives the values of another, in which each row has another's mask."""
    listed = case.random_listed()
    inputs = (case.params, case.mask, pick(case.actions, listed))
    network = Flat(Evaluator(build(case.model)), inputs)
    traced = torch.jit.trace(network, tuple(arrays_in(inputs)), check_trace=False)

    order = torch.arange(ROWS).roll(1)
    other_inputs = arrays_in(pick(inputs, order))
    outputs = traced(*other_inputs)
    assert_close(outputs[0], case.expected("log_prob")[listed[order]])
    assert_close(outputs, network(*other_inputs))


def action_space(model, entities=()):
    """`entities` has the number of them in each `PerEntityHead` around the model."""
    if isinstance(model, Entities):
        return action_space(model.part, (*entities, model.n))
    if isinstance(model, Leaf):
        shape = entities + model.kind.shape
        if model.kind.is_continuous:
            return spaces.Box(-np.inf, np.inf, shape)
        if not shape:
            return spaces.Discrete(model.kind.sizes)
        return spaces.MultiDiscrete(np.broadcast_to(model.kind.sizes, shape))
    parts = [action_space(part, entities) for part in model.parts]
    if model.names is None:
        return spaces.Tuple(parts)
    return spaces.Dict(dict(zip(model.names, parts, strict=True)))


def without_none(mask):
    """No space holds None, so a tuple with an unmasked part becomes a dict by position."""
    if isinstance(mask, dict):
        return {key: without_none(part) for key, part in mask.items()}
    if not isinstance(mask, tuple):
        return mask
    parts = {position: without_none(part) for position, part in enumerate(mask) if part is not None}
    if len(parts) < len(mask):
        return parts
    return tuple(parts.values())


def mask_space(row_mask):
    if isinstance(row_mask, dict):
        return spaces.Dict({key: mask_space(part) for key, part in row_mask.items()})
    if isinstance(row_mask, tuple):
        return spaces.Tuple([mask_space(part) for part in row_mask])
    if row_mask.dtype == bool:
        return spaces.MultiBinary(row_mask.shape)
    return spaces.Box(-9, 9, row_mask.shape, row_mask.dtype)


def make_decoder(case, head=None, **options):
    observation_space = spaces.Dict(x=spaces.Box(0, 1), action_mask=mask_space(without_none(case.row_masks[0])))
    return Decoder(observation_space, action_space(case.model), head=head or build(case.model), **options)


def observation(mask):
    rows = len(arrays_in(mask)[0])
    return {"x": torch.zeros(rows, 1), "action_mask": without_none(mask)}


def act_and_measure(case, decoder):
    """As a sampler does: the final logits, an action for each row, and the metrics."""
    torch.manual_seed(0)
    logits = decoder(case.params, observation(case.mask))
    action = decoder.distribution(logits).sample()
    decoder.meter.add(decoder.distribution, logits)
    return logits, action, decoder.meter.read().metrics()
