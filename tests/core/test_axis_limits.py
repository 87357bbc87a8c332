"""`low` and `high` on each axis of an integer action."""

import itertools
import math

import pytest
import torch

from actiondist import (
    AutoregressiveHead,
    CategoricalHead,
    CompositeHead,
    InvalidInput,
    JointHead,
    MultiCategoricalHead,
    NoLegalAction,
    Ordinal,
    PerEntityHead,
    UnimodalHead,
)
from actiondist.testing import check_head

HEADS = {
    "axes": MultiCategoricalHead([4, 3]),
    "ordinal": MultiCategoricalHead([4, 3], transforms=[Ordinal()]),
    "unimodal": UnimodalHead([4, 3]),
    "table": JointHead([4, 3]),
    "additive": JointHead([4, 3], factorization="additive"),
}
ACTIONS = torch.tensor(list(itertools.product(range(4), range(3))))


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32, torch.float64])
def test_the_policy_is_the_free_one_within_the_limits(name, dtype):
    head = HEADS[name]
    params = torch.randn(50, head.param_size, dtype=torch.float64)
    low = torch.randint(-2, 3, (50, 2))
    high = low.clamp_min(0) + torch.randint(0, 4, (50, 2))
    is_within = ((low <= ACTIONS[:, None]) & (ACTIONS[:, None] <= high)).all(-1)
    expected = head(params).log_prob(ACTIONS[:, None]).masked_fill(~is_within, -math.inf).log_softmax(0)

    mask = {"low": low.to(dtype), "high": high.to(dtype)}
    twice_read = head.read_mask(head.read_mask(mask, params), params)
    for policy in (head(params, mask), head.distribution(head.logits(params, twice_read))):
        torch.testing.assert_close(policy.log_prob(ACTIONS[:, None]), expected)


@pytest.mark.parametrize("name", HEADS)
def test_check_head(name):
    check_head(HEADS[name], {"low": [1, 0], "high": [2, 1]}, is_legal=lambda a: 1 <= a[0] <= 2 and a[1] <= 1)


def test_one_choice_with_flags_and_an_infinite_limit():
    policy = CategoricalHead(4)(torch.zeros(2, 4), {"low": 1, "high": [[2], [math.inf]], "legal": [1, 1, 0, 1]})
    assert (policy.probs > 0).int().tolist() == [[0, 1, 0, 0], [0, 1, 0, 1]]


@pytest.mark.parametrize("on_empty", ["raise", "uniform"])
@pytest.mark.parametrize("limit", [0.7, math.nan, -0.5])
def test_a_limit_that_is_no_whole_number_is_invalid_and_not_empty(on_empty, limit):
    head, mask = CategoricalHead(3, on_empty=on_empty), {"high": [1, limit]}
    assert not head.is_empty(torch.zeros(2, 3), mask).any()
    with pytest.raises(InvalidInput, match="whole numbers, but in row 1"):
        head(torch.zeros(2, 3), mask)
    with pytest.raises(InvalidInput, match="row 1"):
        head.force(mask, 0, [False, True])
    with pytest.raises(InvalidInput, match="row 1"):
        head(torch.zeros(2, 3), head.force(mask, 0, [True, False]))


@pytest.mark.parametrize(
    ("head", "nest"),
    [
        (CategoricalHead(3), lambda value: value),
        (PerEntityHead(CategoricalHead(3), 1), lambda value: value),
        (CompositeHead({"a": CategoricalHead(3)}, optional=["a"]), lambda value: {"a": value}),
    ],
)
def test_a_limit_never_switches_a_part_off(head, nest):
    params = torch.zeros(2, 3)
    assert head(params, nest({"low": torch.tensor([[0], [1]]), "high": torch.tensor([[0], [2]])})).entropy()[1] > 0
    crossed = nest({"low": torch.tensor([[0], [2]]), "high": torch.tensor([[2], [1]])})
    for mask in (crossed, head.force(crossed, head.spec.example, [True, False])):
        with pytest.raises(NoLegalAction, match="row 1"):
            head(params, mask)


@pytest.mark.parametrize("name", HEADS)
def test_forcing_keeps_the_other_rows_and_the_limits(name):
    head = HEADS[name]
    params = torch.randn(2, head.param_size)
    mask = {"high": [2, 1], "legal": ([1, 0, 1, 1], [1, 1, 1])}
    forced = head(params, head.force(mask, [2, 0], [True, False]))
    assert forced.log_prob([2, 0])[0] == 0
    torch.testing.assert_close(forced.logits[1], head(params, mask).logits[1])
    for illegal in ([3, 0], [1, 0]):
        with pytest.raises(NoLegalAction, match="forced action is illegal in row 0"):
            head.force(mask, illegal, [True, False])


def test_limits_in_a_table_prune_the_earlier_choice():
    head = AutoregressiveHead({"item": CategoricalHead(3), "count": CategoricalHead(5)}, 4, given={"count": "item"})
    stock = torch.tensor([[0], [2], [4]])
    action = head(torch.zeros(4), {"count": {"low": torch.ones(3, 1), "high": stock}}).sample([2000])
    drawn = set(zip(action["item"].tolist(), action["count"].tolist(), strict=True))
    assert drawn == {(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (2, 4)}


def test_other_keys_are_refused():
    with pytest.raises(ValueError, match="'costs', use SubsetHead or BudgetHead"):
        MultiCategoricalHead([2, 2])(torch.zeros(4), {"costs": [1, 1]})


def test_limits_on_a_parent_whose_values_lead_to_dead_ends():
    head = AutoregressiveHead([3, 2], 4, given={1: 0})
    mask = {0: {"high": 1}, 1: [[1, 0], [0, 1], [0, 0]]}
    with pytest.warns(UserWarning, match="cannot be pruned"):
        policy = head(torch.zeros(4), mask)
    assert set(map(tuple, policy.sample([200]).tolist())) == {(0, 0), (1, 1)}
