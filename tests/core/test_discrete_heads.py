"""What the heads with a flag per logit declare, and how they tell empty rows from invalid ones."""

import dataclasses
import math
import pickle

import pytest
import torch

from actiondist import (
    CategoricalHead,
    InvalidInput,
    JointHead,
    LegalIndices,
    MultiCategoricalHead,
    NoLegalAction,
    UnimodalHead,
)
from actiondist.heads._spec import find_spec

HEADS = {
    "choice": lambda **options: CategoricalHead(3, **options),
    "axes": lambda **options: MultiCategoricalHead([2, 3], **options),
    "table": lambda **options: JointHead([2, 3], **options),
    "one-axis table": lambda **options: JointHead([3], **options),
    "additive": lambda **options: JointHead([2, 3], factorization="additive", **options),
    "sequential": lambda **options: JointHead([2, 3], factorization="sequential", **options),
}


@pytest.mark.parametrize("on_empty", ["raise", "uniform"])
@pytest.mark.parametrize("name", HEADS)
def test_the_declared_spec_is_what_trying_the_head_finds(name, on_empty):
    head = HEADS[name](on_empty=on_empty)
    found = find_spec(head, knows_when_empty=True)
    torch.testing.assert_close(head.spec.example, found.example)
    for field in dataclasses.fields(found)[1:]:
        assert getattr(head.spec, field.name) == getattr(found, field.name), field.name


def test_a_head_that_squashes_its_scores_declares_on_empty_too():
    assert UnimodalHead(5, on_empty="uniform").spec.on_empty == "uniform"


def test_a_subclass_with_other_logits_is_described_afresh():
    class Wider(CategoricalHead):
        def logits(self, params, mask=None):
            return torch.cat([super().logits(params, mask), params], -1)

        def distribution(self, logits):
            return super().distribution(logits[..., :3])

    assert Wider(3).spec.logit_size == 6


def test_a_declared_mask_is_stored():
    head = MultiCategoricalHead([2, 2])
    head.declare_mask((torch.ones(2), torch.ones(2)))
    axes = [torch.tensor([[1, 0], [1, 0]]), torch.tensor([[0, 1], [0, 1]])]
    for each in (head, pickle.loads(pickle.dumps(head))):
        assert each(torch.zeros(2, 4), axes).mode.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("on_empty", "expected"), [("raise", [False, True, True]), ("uniform", [False, False, True])])
def test_one_empty_axis_empties_a_row_only_if_it_would_raise(on_empty, expected):
    mask = [[1, 0, 0, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]
    assert MultiCategoricalHead([2, 3], on_empty=on_empty).is_empty(torch.zeros(3, 5), mask).tolist() == expected


def test_an_invalid_row_is_not_empty():
    assert not MultiCategoricalHead([2, 2]).is_empty(torch.tensor([0, 0, math.nan, 0]), [0, 0, 1, 1])
    indices = LegalIndices([[-1, -1], [-2, -1], [0, 0]])
    assert CategoricalHead(3).is_empty(torch.zeros(3, 3), indices).tolist() == [True, False, False]


def test_indices_are_read_by_shape_and_judged_with_the_policy():
    head = CategoricalHead(3)
    params = torch.zeros(3, 3)
    assert head.read_mask(LegalIndices([2, 0]), params).indices.tolist() == [[2, 0]] * 3
    mask = head.read_mask(LegalIndices([[0, 1], [0, 0], [3, 1]]), params)
    for stage in (head, head.logits):
        with pytest.raises(InvalidInput, match="index 0 in row 1 comes twice") as caught:
            stage(params, mask)
        assert caught.value.rows.tolist() == [False, True, True]


def test_a_sample_with_an_empty_uniform_axis_can_be_forced():
    head = MultiCategoricalHead([2, 3], on_empty="uniform")
    params = torch.randn(3, 5)
    mask = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]).bool()
    action = head(params, mask).sample()
    forced = head.force(mask, action, [True, False, True])
    assert head(params, forced).log_prob(action)[[0, 2]].tolist() == [0, 0]
    assert torch.equal(forced[1], mask[1])


def test_a_forbidden_forced_action_names_all_its_rows():
    with pytest.raises(NoLegalAction, match="illegal in row 0") as caught:
        CategoricalHead(3).force(LegalIndices([[0, 1], [2, 1], [0, -1]]), 2, True)
    assert caught.value.rows.tolist() == [True, False, True]
