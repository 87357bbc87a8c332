"""Worked examples that belong to no one law: values at the edge of a range, and what a refusal says."""

import math
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete

from actiondist import BoundedHead, BudgetHead, CompositeHead, MaskedCategorical, SubsetHead
from actiondist.testing import check_head
from actiondist_gym import Decoder
from tests.laws.checks import assert_values, right_or_told
from tests.laws.user_heads import Minimal


@pytest.mark.parametrize("action", [[0.4], [-0.4], torch.tensor([0.4]), np.float32([-0.4])])
def test_an_action_clipped_to_the_box_has_a_density(action):
    """The box reaches one standard deviation, 0.4, to each side of the mean."""
    density = math.exp(-1 / 2) / (0.4 * math.sqrt(2 * math.pi))
    mass = math.erf(1 / math.sqrt(2))
    assert_values(BoundedHead([-0.4], [0.4])(torch.zeros(2)).log_prob(action), math.log(density / mass))


def test_a_learned_epsilon_has_a_gradient_under_a_mask():
    epsilon = torch.tensor(0.2, requires_grad=True)
    policy = MaskedCategorical(torch.tensor([1.0, 2.0, 0.0]), [1, 0, 1]).epsilon_greedy(epsilon)
    policy.log_prob(torch.tensor(2)).backward()
    assert_values(epsilon.grad, 1 / 0.2)  # of log(epsilon / 2)


class WithoutEntropyGradient(MaskedCategorical):
    def entropy(self):
        return super().entropy().detach()


class DetachesItsEntropy(Minimal):
    def distribution(self, logits):
        return WithoutEntropyGradient(logits)


def complaints_of_check_head(head):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_head(head)
        except AssertionError as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught)


def test_check_head_finds_a_detached_entropy():
    assert "entropy" in complaints_of_check_head(DetachesItsEntropy(3))


def test_check_head_says_that_a_head_does_not_pickle():
    head = Minimal(3)
    head.squash = lambda scores: scores.tanh()
    assert "pickl" in complaints_of_check_head(head)


def test_a_box_that_spans_float32_works_or_names_the_real_limit():
    widest = np.finfo(np.float32).max
    with right_or_told(r"\b1(\.0)?e\+?\d+"):
        head = BoundedHead([-widest], [widest])
        policy = head(torch.zeros(100, 2), {"low": [-1.0], "high": [3.0]})
        action = policy.sample()
        assert ((action >= -1) & (action <= 3)).all()
        assert_values(policy.log_prob(action), [-math.log(4)] * 100)


def test_costs_for_another_batch_are_refused_by_their_own_shape():
    with pytest.raises(ValueError, match=r"\(3, 5\)") as caught:
        SubsetHead(5, (0, 9))(torch.zeros(4, 5), {"costs": torch.ones(3, 5)})
    assert "10" not in str(caught.value)


BUDGET = BudgetHead([4] * 3, 5)


@pytest.mark.parametrize("head", [BUDGET, CompositeHead(dict.fromkeys("abcdef", BUDGET))], ids=["budget", "composite"])
def test_a_head_that_does_not_fit_is_refused_briefly_and_keeps_its_constraint(head):
    with pytest.raises(ValueError, match=r"MultiDiscrete\(\[4 4\]\)") as caught:
        Decoder(Box(0, 1), MultiDiscrete([4, 4]), head=head)
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) < 400
    assert "head_for(space) builds a head that does" not in message
