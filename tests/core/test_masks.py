import math

import numpy as np
import pytest
import torch

from actiondist import JointCategorical, MaskedCategorical, MultiCategorical, mask_from_indices


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 1],
        (True, False, True),
        np.array([1, 0, 1], np.int8)[::-1],
        np.array([1.0, 0, 1]),
        torch.tensor([1, 0, 1], dtype=torch.uint8),
        torch.tensor([[1, 0, 1]], dtype=torch.float16),
    ],
)
def test_masks_of_any_type_broadcast(mask):
    assert MaskedCategorical(torch.zeros(2, 3), mask).probs.tolist() == [[0.5, 0, 0.5]] * 2


@pytest.mark.parametrize("value", [2, -1, 0.5, math.nan, -math.inf])
def test_other_values_suggest_the_usual_cause(value):
    with pytest.raises(ValueError, match="only 0 and 1.*observation filter"):
        MaskedCategorical(torch.zeros(2), [1, value])


@pytest.mark.parametrize("shape", [(3, 2), (6,), (2, 1), (4, 3), ()])
def test_a_wrong_shape_gives_both_shapes(shape):
    with pytest.raises(ValueError, match="does not fit") as error:
        MaskedCategorical(torch.zeros(2, 3), torch.ones(shape))
    assert str(shape) in str(error.value)
    assert "(2, 3)" in str(error.value)


def test_a_transposed_joint_mask_is_refused():
    with pytest.raises(ValueError, match=r"\(3, 2\).*\(2, 3\)"):
        JointCategorical(torch.zeros(6), (2, 3), torch.ones(3, 2))


@pytest.mark.parametrize(
    "mask", [[1, 0, 1, 0, 1], [[1, 0, 1], [0, 1]], (np.array([1, 0, 1], np.int8), np.array([0, 1], np.int8))]
)
def test_per_axis_forms_agree(mask):
    policy = MultiCategorical(torch.zeros(5), (3, 2), mask)
    assert policy.log_prob([[0, 1], [2, 1]]).exp().tolist() == [0.5, 0.5]


def test_an_axis_may_go_without_a_mask():
    assert MultiCategorical(torch.zeros(5), (3, 2), ([1, 0, 0], None)).probs.tolist() == [1, 0, 0, 0.5, 0.5]


def test_a_stacked_per_axis_mask():
    mask = torch.tensor([[[1, 0, 0], [0, 0, 1]]] * 4)
    assert MultiCategorical(torch.zeros(4, 6), (3, 3), mask).sample().tolist() == [[0, 2]] * 4


def test_a_ragged_mask_names_the_wrong_axis():
    with pytest.raises(ValueError, match="axis 1"):
        MultiCategorical(torch.zeros(5), (3, 2), [[1, 0, 1], [1]])


def test_a_grid_of_pairs_is_not_read_per_axis():
    with pytest.raises(ValueError, match="JointHead"):
        MultiCategorical(torch.zeros(4), (2, 2), torch.eye(2))


def test_one_legal_pair_in_a_grid():
    mask = torch.zeros(5, 5)
    mask[1, 3] = 1
    policy = JointCategorical(torch.zeros(25), (5, 5), mask)
    assert policy.sample().tolist() == [1, 3]
    assert policy.log_prob([1, 3]) == 0


def test_legal_indices():
    policy = MaskedCategorical(torch.zeros(2, 32_000), mask_from_indices([[5, 31_999], [7]], 32_000))
    assert policy.log_prob([[5, 7], [31_999, 7]]).exp().tolist() == [[0.5, 1], [0.5, 1]]
    assert mask_from_indices([[], {1}], 2).tolist() == [[False, False], [False, True]]
    assert mask_from_indices([[(0, 1)], [(1, 0), (1, 1)]], (2, 2)).flatten(1).tolist() == [
        [False, True, False, False],
        [False, False, True, True],
    ]


@pytest.mark.parametrize("indices", [[3], [-1], [0.5], [True, False, True], 1])
def test_bad_indices(indices):
    with pytest.raises(ValueError, match="out of range|integer|list"):
        mask_from_indices(indices, 3)


def test_a_list_of_rows_is_never_taken_for_a_list_of_axes():
    rows = [np.array([[1, 0, 0], [0, 1, 0]]), np.array([[0, 0, 1], [1, 0, 0]])]
    with pytest.raises(ValueError, match="for each row or for each axis"):
        MultiCategorical(torch.zeros(2, 6), (3, 3), rows)
    assert MultiCategorical(torch.zeros(2, 6), (3, 3), list(map(tuple, rows))).mode.tolist() == [[0, 1], [2, 0]]
    assert MultiCategorical(torch.zeros(2, 6), (3, 3), tuple(rows)).mode.tolist() == [[0, 2], [1, 0]]


@pytest.mark.parametrize("n", [0, 2.5])
def test_a_bad_number_of_actions_is_named_as_it_was_given(n):
    with pytest.raises(ValueError, match=f"n must be a positive integer, not {n}"):
        mask_from_indices([0], n)
