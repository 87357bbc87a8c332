"""Worked examples: a part means in a container what it means alone."""

import math

import pytest
import torch

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    LegalIndices,
    MultiCategoricalHead,
    PerEntityHead,
    SubsetHead,
)
from actiondist.testing import check_head
from tests.laws.checks import assert_close, assert_values
from tests.laws.user_heads import Minimal

each_container = pytest.mark.parametrize("container", [CompositeHead, AutoregressiveHead])


def switched(container, part):
    """The part applies only if "kind" is 1. At `params` of zeros both kinds are equally likely."""
    return container({"kind": CategoricalHead(2), "part": part}, only_if={"part": ("kind", 1)})


def at_zeros(head, mask, batch=()):
    return head(torch.zeros(*batch, head.param_size), mask)


@each_container
@pytest.mark.parametrize("high", [5.001, math.nan, math.inf])
def test_an_invalid_limit_raises_under_only_if(container, high):
    head = switched(container, BoundedHead([0], [5]))
    with pytest.raises(ValueError, match="within the head's"):
        at_zeros(head, {"part": {"high": [high]}}).sample()


def test_an_invalid_limit_is_not_made_uniform():
    head = SubsetHead(4, (0, 10), on_empty="uniform")
    with pytest.raises(ValueError, match="within the head's"):
        at_zeros(head, {"legal": [1, 1, 0, 0], "high": 11})


@each_container
def test_an_empty_uniform_axis_is_no_dead_end(container):
    head = switched(container, PerEntityHead(MultiCategoricalHead([2, 2], on_empty="uniform"), 2))
    policy = at_zeros(head, {"part": [[1, 0, 0, 0], [1, 1, 1, 1]]})
    without_the_part = {"kind": torch.tensor(0), "part": torch.zeros(2, 2, dtype=torch.long)}
    assert_values(policy.log_prob(without_the_part).exp(), 0.5)


def test_a_uniform_part_with_nothing_legal_leaves_the_earlier_mask_in_force():
    parts = {"u": CategoricalHead(3, on_empty="uniform"), "t": CategoricalHead(2, on_empty="uniform")}
    head = AutoregressiveHead(parts, only_if={"t": ("u", 1)})
    policy = at_zeros(head, {"u": [0, 1, 0], "t": [0, 0]})
    assert policy.sample((100,))["u"].unique().tolist() == [1]


@pytest.mark.parametrize("nest", [CompositeHead, lambda parts: PerEntityHead(parts, 1)], ids=["composite", "entities"])
@pytest.mark.parametrize(("score", "kind"), [(2.0, 0), (2.5, 1)])
def test_mode_weighs_the_discrete_half_of_a_mixed_part(nest, score, kind):
    """Kind 1 shares its mass among ten values of "c", so it wins from a score of log 10 = 2.3."""
    head = switched(CompositeHead, nest({"c": CategoricalHead(10), "g": GaussianHead(1)}))
    params = torch.zeros(head.param_size)
    params[1] = score
    assert head(params).mode["kind"] == kind


INDICES = LegalIndices([[[0, 2, -1], [3, 1, 2]]])


@pytest.mark.parametrize(
    ("part", "as_mask", "count"),
    [
        pytest.param({"a": CategoricalHead(4), "b": CategoricalHead(2)}, lambda legal: {"a": legal}, 4 * 6, id="part"),
        pytest.param(MultiCategoricalHead([4, 4]), lambda legal: (legal, legal), 4 * 9, id="axis"),
        pytest.param(SubsetHead(4, 2), lambda legal: {"legal": legal}, 1 * 3, id="legal"),
    ],
)
def test_entities_take_indices_wherever_their_head_does(part, as_mask, count):
    head = PerEntityHead(part, 2)
    assert_values(at_zeros(head, as_mask(INDICES), [1]).entropy(), [math.log(count)])


def test_a_tuple_part_takes_a_tuple_of_tables():
    parts = {"first": CategoricalHead(3), "pair": (CategoricalHead(2), CategoricalHead(3))}
    head = AutoregressiveHead(parts, given={"pair": "first"})
    left = torch.tensor([[0, 0], [1, 1], [0, 1]])
    right = torch.tensor([[1, 1, 1], [0, 0, 0], [1, 0, 0]])
    policy = at_zeros(head, {"pair": (left, right)})
    only_action = {"first": torch.tensor(2), "pair": (torch.tensor(1), torch.tensor(0))}
    assert_values(policy.log_prob(only_action), 0)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_nested_mask_function_may_be_empty_where_its_part_does_not_apply(order):
    head = switched(AutoregressiveHead, AutoregressiveHead({"x": CategoricalHead(2), "y": CategoricalHead(3)}))
    kinds = torch.tensor([[0, 1], [1, 0]])[order]
    flags = torch.tensor([[0, 0, 1], [0, 0, 0]])[order]
    mask = {"kind": kinds, "part": {"x": [0, 1], "y": lambda chosen: flags}}
    policy = at_zeros(head, mask, [2])
    action = policy.sample()
    assert action["part"]["y"][order][0] == 2
    assert_values(policy.log_prob(action), [0, 0])


ENTITY_MASKS = torch.tensor([[[1, 1, 0], [0, 0, 0]], [[1, 0, 1], [1, 1, 1]], [[0, 0, 0], [0, 0, 1]]])


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_entities_broadcast_a_batch_of_masks_over_time(steps):
    policy = at_zeros(PerEntityHead(CategoricalHead(3), 2), ENTITY_MASKS, [steps, 3])
    assert_close(policy.entropy().exp(), torch.tensor([2.0, 6.0, 1.0]).expand(steps, 3), 1e-5)


@pytest.mark.parametrize("high", [[0.125, 0.25, 1.0], [[0.125, 0.25, 1.0]] * 2], ids=["shared", "per_row"])
def test_entities_take_limits_for_a_scalar_action(high):
    policy = at_zeros(PerEntityHead(BoundedHead(0.0, 1.0), 3), {"high": torch.tensor(high)}, [2])
    assert policy.mode.tolist() == [[0.125, 0.25, 0.5]] * 2


def test_one_condition_forces_a_batch_of_entity_masks():
    head = PerEntityHead(CategoricalHead(3), 2)
    action = torch.tensor([0, 2])
    policy = at_zeros(head, head.force(ENTITY_MASKS, action, True), [3])
    assert_values(policy.log_prob(action), [0, 0, 0])


def test_check_head_takes_a_batch_of_entity_masks():
    check_head(PerEntityHead(CategoricalHead(3), 2), ENTITY_MASKS)


def switched_pair(container):
    return container({"a": CategoricalHead(2), "b": CategoricalHead(3)}, only_if={"b": ("a", 1)})


@pytest.mark.parametrize(
    ("part", "mask", "holding"),
    [
        (switched_pair(CompositeHead), None, lambda b: {"a": 0, "b": b}),
        (switched_pair(AutoregressiveHead), None, lambda b: {"a": 0, "b": b}),
        (CompositeHead({"b": CategoricalHead(3)}, optional=["b"]), {"b": [0, 0, 0]}, lambda b: {"b": b}),
        (PerEntityHead(CategoricalHead(3), 2), [[1, 1, 1], [0, 0, 0]], lambda b: [1, b]),
        (PerEntityHead(switched_pair(CompositeHead), 2), None, lambda b: {"a": [1, 0], "b": [2, b]}),
    ],
    ids=["only_if", "autoregressive", "optional", "idle", "entity's only_if"],
)
def test_a_nested_placeholder_has_no_effect_on_later_parts(part, mask, holding):
    policy = AutoregressiveHead({"x": part, "last": CategoricalHead(2)}, 4)(torch.randn(4), {"x": mask})
    log_probs = [policy.log_prob({"x": holding(b), "last": 0}).item() for b in (0, 1, 2, 99)]
    assert log_probs == [log_probs[0]] * 4
    assert log_probs[0] > -math.inf


def test_the_mask_of_a_nested_part_that_does_not_apply_has_no_effect_on_later_samples():
    head = AutoregressiveHead({"x": switched_pair(CompositeHead), "last": GaussianHead(1)}, 4)
    modes = [head(torch.zeros(4), {"x": {"a": [1, 0], "b": flags}}).mode["last"].item() for flags in torch.eye(3)]
    assert modes == [modes[0]] * 3


def test_continuous_entities_take_a_flat_mask():
    policy = PerEntityHead(GaussianHead(2), 3)(torch.zeros(3, 12), [[1, 0, 0], [1, 1, 0], [1, 1, 1]])
    assert_values(policy.entropy() / math.log(2 * math.pi * math.e), [1, 2, 3])


@pytest.mark.parametrize("seed", range(8))
def test_check_head_accepts_a_deep_part_that_cannot_be_forced(seed):
    torch.manual_seed(seed)
    inner = AutoregressiveHead({"a": CategoricalHead(2), "x": Minimal(3)}, 4)
    head = AutoregressiveHead({"k": CategoricalHead(3), "y": inner}, 4, only_if={"y": ("k", 1)})
    assert check_head(head) is None
