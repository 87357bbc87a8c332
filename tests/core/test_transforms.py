import math

import pytest
import torch
from torch import nn

from actiondist import Bias, CategoricalHead, JointHead, MultiCategoricalHead, Ordinal, Temperature, UnimodalHead
from tests.core import oracle


@pytest.mark.parametrize(
    ("scores", "expected"), [([1, 1, 1], [0.0900, 0.2447, 0.6652]), ([2, 0, -1], [0.4223, 0.4223, 0.1554])]
)
def test_ordinal_values(scores, expected):
    assert CategoricalHead(3, transforms=[Ordinal()])(scores).probs.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("legal", [slice(None), slice(0, 5)])
def test_ordinal_keeps_its_digits_over_1001_bins(legal):
    scores, mask = torch.randn(1001) + torch.linspace(100, -100, 1001), torch.zeros(1001)
    mask[legal] = 1
    expected = torch.tensor(oracle.ordinal(scores.double().numpy()))[legal].log_softmax(0)
    logits = CategoricalHead(1001, transforms=[Ordinal()])(scores, mask).logits[legal]
    torch.testing.assert_close(logits, expected.float(), atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("banned", [-math.inf, torch.finfo().min])
def test_a_banned_score_bans_only_its_own_bin(banned):
    assert CategoricalHead(3, transforms=[Ordinal()])([0, banned, 0]).probs.tolist() == [0.5, 0, 0.5]


def test_a_transform_cannot_undo_the_mask_or_write_to_the_input():
    params = torch.zeros(2)
    assert CategoricalHead(2, transforms=[lambda scores: scores.add_(1e9)])(params, [0, 1]).mode == 1
    assert not params.any()


def test_each_axis_may_have_its_own_transforms():
    head = MultiCategoricalHead((3, 3, 2), transforms={0: Ordinal(), 2: [Bias([0, math.log(3)])]})
    expected = [0.0900, 0.2447, 0.6652, 1 / 3, 1 / 3, 1 / 3, 0.25, 0.75]
    assert head(torch.ones(8)).probs.tolist() == pytest.approx(expected, abs=1e-4)


def test_learned_transforms_train_and_are_saved():
    def make():
        return CategoricalHead(
            3, transforms=[Temperature(nn.Parameter(torch.ones(()))), Bias(nn.Parameter(torch.zeros(3)))]
        )

    head, fresh, params = make(), make(), torch.tensor([1.0, 2.0, math.nan])
    head(params, [1, 1, 0]).log_prob(0).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in head.parameters())
    torch.optim.SGD(head.parameters(), 0.1).step()
    fresh.load_state_dict(head.state_dict())
    assert torch.equal(fresh.logits(params, [1, 1, 0]), head.logits(params, [1, 1, 0]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Temperature(0.0), "positive"),
        (lambda: CategoricalHead(3, transforms=[Ordinal]), "instance"),
        (lambda: CategoricalHead(3, transforms=[lambda s: s[:2]])(torch.zeros(3)), "shape it was given"),
        (lambda: MultiCategoricalHead((3, 2), transforms=[Bias([0, 1, 2])])(torch.zeros(5)), "one axis"),
        (lambda: MultiCategoricalHead((3, 2), transforms={2: Ordinal()}), "axes are 0 to 1"),
        (lambda: JointHead((3, 2), transforms=[Ordinal()]), "additive"),
        (lambda: JointHead((3, 2), factorization="sum"), "factorization must be"),
        (lambda: CategoricalHead(3, on_empty="ignore"), "on_empty must be"),
        (lambda: CategoricalHead(3)(torch.zeros(4)), "param_size"),
        (lambda: MultiCategoricalHead((3, 0)), "positive integers"),
        (lambda: CategoricalHead(0), "n must be a positive integer, not 0"),
        (lambda: CategoricalHead(2.5), "n must be a positive integer, not 2.5"),
        (lambda: UnimodalHead(0), "nvec must be a positive integer, not 0"),
        (lambda: UnimodalHead(2.5), "nvec must be a positive integer, not 2.5"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("scale", [0.1, 3.0, 1e6])
def test_unimodal_head_never_rises_after_it_falls(scale):
    steps = UnimodalHead(21)(torch.randn(2000, 2) * scale).probs.diff()
    assert not ((steps < 0).cumsum(-1).bool() & (steps > 0)).any()
