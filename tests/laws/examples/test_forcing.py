"""Worked examples: `force` leaves the other rows as they were, and takes any action of the policy's own."""

import math

import pytest
import torch

from actiondist import CategoricalHead, CompositeHead, MultiCategoricalHead, PerEntityHead, SubsetHead
from tests.laws.checks import assert_values

FIRST_ROW = torch.tensor([True, False])


def log_prob_with_the_first_row_forced(head, mask):
    params = torch.zeros(2, head.param_size)
    action = head(params, mask).sample()
    forced = head.force(mask, action, FIRST_ROW)
    return head(params, forced).log_prob(action)


def in_two_rows(flags):
    return torch.tensor([flags, flags])


def test_forcing_does_not_wake_an_idle_entity():
    head = PerEntityHead({"s": SubsetHead(2, (0, 2)), "c": CategoricalHead(3)}, 2)
    mask = {"s": in_two_rows([[1, 1], [0, 0]])}
    assert_values(log_prob_with_the_first_row_forced(head, mask), [0, -math.log(4 * 3)])


def test_an_idle_subset_stays_idle():
    head = PerEntityHead(SubsetHead(3, 2), 2)
    mask = in_two_rows([[1, 1, 1], [0, 0, 0]])
    assert_values(log_prob_with_the_first_row_forced(head, mask), [0, -math.log(3)])


def test_an_optional_subset_stays_off():
    head = CompositeHead({"c": CategoricalHead(2), "s": SubsetHead(3, 2)}, optional=["s"])
    mask = {"s": in_two_rows([0, 0, 0])}
    assert_values(log_prob_with_the_first_row_forced(head, mask), [0, -math.log(2)])


@pytest.mark.parametrize("has_entities", [False, True])
def test_a_sample_with_an_empty_uniform_axis_can_be_forced(has_entities):
    head = MultiCategoricalHead([2, 3], on_empty="uniform")
    if has_entities:
        head = PerEntityHead(head, 1)
    mask = in_two_rows([1, 1, 0, 0, 0])
    assert_values(log_prob_with_the_first_row_forced(head, mask), [0, -math.log(2 * 3)])
