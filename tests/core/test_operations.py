"""What a step costs off the CPU: operations, waits for the device, and uploads. None of that depends on timing."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from actiondist import JointHead, MultiCategoricalHead, _tuning

WAITS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero"}


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter(operations=0, waits=0, uploads=0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.counts.update(operations=not func.is_view, waits=name in WAITS, uploads=name.startswith("lift_fresh"))
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def as_on_another_device(monkeypatch):
    monkeypatch.setattr(_tuning, "is_cpu", lambda tensor: False)


def counts(head, learns):
    params = torch.randn(8, head.param_size, requires_grad=learns)
    mask = torch.ones(8, len(head.padding_logits(params)), dtype=torch.bool)
    stored = head(params, mask).sample().clone()  # as from a buffer
    for _ in range(2):  # the first call may upload
        params.grad = None
        with Count() as count:
            policy = head(params, mask)
            if learns:
                (policy.log_prob(stored) + policy.entropy()).sum().backward()
            else:
                policy.log_prob(policy.sample())
    return tuple(count.counts.values())


@pytest.mark.parametrize(("learns", "expected"), [(False, (12, 1, 0)), (True, (32, 2, 0))])
def test_equal_axes(learns, expected):
    """The figures in the manual. Another torch may split a step differently, within these limits."""
    operations, *rest = counts(MultiCategoricalHead([11] * 17), learns)
    assert rest == list(expected[1:])
    assert operations <= (36 if learns else 15)
    assert operations == expected[0] or not torch.__version__.startswith("2.13")


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("on_empty", ["raise", "uniform"])
@pytest.mark.parametrize(
    ("kind", "nvec"), [(MultiCategoricalHead, [3, 3]), (MultiCategoricalHead, [2, 9000]), (JointHead, [3, 4])]
)
def test_waits(kind, nvec, on_empty, learns):
    assert counts(kind(nvec, on_empty=on_empty), learns)[1:] == (1 + learns, 0)
    assert counts(kind(nvec, on_empty=on_empty, validate_args=False), learns)[1:] == (0, 0)


def test_a_sample_that_was_edited_is_checked():
    policy = JointHead([3, 4])(torch.zeros(12))
    with pytest.raises(ValueError, match="out of range"):
        policy.log_prob(policy.sample().copy_(torch.tensor([0, 4])))
