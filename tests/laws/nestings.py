"""Seeded random nestings of heads, up to three containers deep, and the library's head for each."""

import itertools
import math

import numpy as np
import torch
from torch import nn

from actiondist import AutoregressiveHead, CompositeHead, PerEntityHead
from tests.laws.leaves import KINDS
from tests.laws.oracle import Entities, Leaf, Parts, Sequence, is_choice, is_idle, map_arrays, pick

NAMES = ("a", "b", "c")


def draw_model(seed, kinds=KINDS, names=NAMES, *, allows_sequence=True, innermost=None, max_depth=3, max_actions=300):
    """A nesting whose depth, outermost container and, unless it is given, innermost leaf all cycle with the seed.

    With no mask it has at most `max_actions`, which bounds the cost of enumeration.
    """
    rng = np.random.default_rng(seed)
    depth = min(max_depth, (3, 2, 3, 1, 3, 2, 3)[seed % 7])
    outermost = (Sequence, Parts, Sequence, Entities, Parts)[seed % 5]
    if outermost is Sequence and not allows_sequence:
        outermost = Parts
    while True:
        containers = [outermost]
        while len(containers) < depth:
            options = [Parts, Entities]
            if containers[-1] is Sequence:
                options.append(Sequence)
            containers.append(_one_of(rng, options))
        model = innermost or Leaf(kinds[seed % len(kinds)])
        for container in reversed(containers):
            model = _draw_container(rng, container, model, kinds, names)
        if math.prod(map(_count_actions, model.leaves().values())) <= max_actions:
            return model


def _one_of(rng, options):
    return options[rng.integers(len(options))]


def _count_actions(kind):
    return len(kind.scores(np.zeros(kind.param_size), None))


def _draw_container(rng, container, inner, kinds, names):
    if container is Entities:
        return Entities(inner, _one_of(rng, [1, 2, 2, 2, 3]))
    choices = [kind for kind in kinds if is_choice(Leaf(kind))]
    parts = [inner]
    if rng.random() < 0.5:
        parts.insert(rng.integers(2), Leaf(_one_of(rng, kinds), rng.random() < 0.7))
    if rng.random() < 0.85:
        parts.insert(0, Leaf(_one_of(rng, choices), rng.random() < 0.7))
    model = container(parts, _one_of(rng, [names[: len(parts)], names[: len(parts)], None]))

    for position in range(len(parts)):
        parents = [i for i in range(position) if is_choice(parts[i])]
        if parents and rng.random() < 0.6:
            parent = _one_of(rng, parents)
            size = parts[parent].kind.sizes
            model.only_if[position] = (parent, rng.permutation(size)[: rng.integers(1, size)].tolist())
    for position, part in enumerate(parts):
        if container is Parts and rng.random() < 0.4:
            model.optional += (position,)
        if container is Sequence and _fits_a_table(part):
            parents = tuple(i for i in model.drivers(position) if rng.random() < 0.7)
            if parents:
                model.given[position] = parents
    return model


def _fits_a_table(model):
    """A `given` table holds a flat mask for each value of the earlier parts."""
    return isinstance(model, Leaf) or (isinstance(model, Parts) and all(isinstance(p, Leaf) for p in model.parts))


class Scorer(nn.Module):
    """Scores a part as `oracle.Sequence` does."""

    def __init__(self, span, drivers):
        super().__init__()
        self.start = span.start
        self.stop = span.stop
        self.drivers = drivers
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, context, chosen):
        scores = self.gain * context[..., self.start : self.stop]
        total = torch.zeros_like(context[..., 0])
        for key in self.drivers:
            total = total + chosen[key]
        return scores * (1 + total.unsqueeze(-1) / 4)


def unwrapped(head):
    return head


def build(model, wrap=unwrapped, *, default_scorers=False):
    """The library's head in float64, with each of its parts at any depth passed through `wrap`.

    With `default_scorers` an `AutoregressiveHead` has its own random layers, which the oracle knows nothing of.
    """

    def visit(node):
        if isinstance(node, Leaf):
            return node.kind.make()
        if isinstance(node, Entities):
            return PerEntityHead(wrap(visit(node.part)), node.n)
        keys = node.keys
        heads = node.nest([wrap(visit(part)) for part in node.parts])
        only_if = {keys[i]: (keys[parent], values) for i, (parent, values) in node.only_if.items()}
        if isinstance(node, Parts):
            return CompositeHead(heads, only_if=only_if, optional=[keys[i] for i in node.optional])
        given = {keys[i]: tuple(keys[parent] for parent in parents) for i, parents in node.given.items()}
        scorers = {key: Scorer(node.span(i), [keys[d] for d in node.drivers(i)]) for i, key in enumerate(keys)}
        if default_scorers:
            scorers = None
        return AutoregressiveHead(heads, node.param_size, given=given, scorers=scorers, only_if=only_if)

    return visit(model).double()


def by_place(model, action):
    """A batch of the library's actions, as a dict from each leaf's place to its values."""
    if isinstance(model, Leaf):
        return {(): action}
    if isinstance(model, Entities):
        parts = [(model.part, pick(action, (slice(None), i))) for i in range(model.n)]
    else:
        parts = zip(model.parts, model.unnest(action), strict=True)
    return {(i, *place): values for i, part in enumerate(parts) for place, values in by_place(*part).items()}


def from_places(model, values, place=()):
    """The inverse of `by_place`."""
    if isinstance(model, Leaf):
        return values[place]
    if isinstance(model, Entities):
        entities = [from_places(model.part, values, (*place, i)) for i in range(model.n)]
        return map_arrays(lambda *each: torch.stack(each, 1), *entities)
    return model.nest([from_places(part, values, (*place, i)) for i, part in enumerate(model.parts)])


def edit_masks(model, mask, leaf, edit):
    """The mask, with `edit` applied to that of this `Leaf`."""
    if model is leaf:
        return edit(mask)
    if isinstance(model, Leaf):
        return mask
    if isinstance(model, Entities):
        return edit_masks(model.part, mask, leaf, edit)
    parts = zip(model.parts, model.unnest(mask), strict=True)
    return model.nest([edit_masks(part, own_mask, leaf, edit) for part, own_mask in parts])


def params_of(model, leaf):
    """For each of a row's parameters, whether a leaf of this very `Kind` reads it."""
    return [kind is leaf.kind for kind in model.leaves().values() for _ in range(kind.param_size)]


def idle_params(model, mask):
    """For each of a row's parameters, whether it belongs to an idle entity or to an optional part that is off."""
    if isinstance(model, Leaf):
        return [False] * model.param_size
    if isinstance(model, Entities):
        parts = [(model.part, pick(mask, i), True) for i in range(model.n)]
    else:
        masks = model.unnest(mask)
        parts = [(part, masks[i], i in model.optional) for i, part in enumerate(model.parts)]
    flags = []
    for part, own_mask, may_be_idle in parts:
        if may_be_idle and is_idle(own_mask):
            flags += [True] * part.param_size
        else:
            flags += idle_params(part, own_mask)
    return flags


def needs_sampling(model):
    """Whether a mean over the listed actions is not the mean over the policy.

    `along` need not follow a composite's part that may not apply. And a listed action has one point for a continuous
    part, while the gradient of the later parts' estimates is right only on average over that part.
    """
    if isinstance(model, Leaf):
        return model.kind.is_random
    if isinstance(model, Entities):
        return needs_sampling(model.part)
    if isinstance(model, Parts):
        switched = [model.parts[i] for i in itertools.chain(model.only_if, model.optional)]
        if any(kind.is_estimated for part in switched for kind in part.leaves().values()):
            return True
    earlier_kinds = [kind for part in model.parts[:-1] for kind in part.leaves().values()]
    if isinstance(model, Sequence) and any(kind.is_continuous for kind in earlier_kinds):
        return True
    return any(needs_sampling(part) for part in model.parts)
