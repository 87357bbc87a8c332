"""Each accepted form of mask means the same at every batch size, also where sizes coincide."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from actiondist import (
    Bias,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    JointHead,
    MultiCategorical,
    MultiCategoricalHead,
)
from actiondist_gym import Decoder, head_for


def flags(random, shape):
    values = random.random(shape)
    return ((values < 0.5) | (values == values.max())).astype(np.int8)


def one_row(form, space, random):
    """A mask, and whether each action is legal under it, in row-major order."""
    nvec = [2] * int(np.prod(space.shape)) if isinstance(space, MultiBinary) else np.ravel(space.nvec).tolist()
    if form in ("grid", "flat grid"):
        grid = flags(random, nvec)
        return grid if form == "grid" else grid.ravel(), grid.ravel().astype(bool)
    axes = [flags(random, n) for n in nvec]
    if form == "bits":
        axes = [np.int8([1, axis[1]]) for axis in axes]
    mask = {
        "flat": lambda: np.concatenate(axes),
        "stacked": lambda: np.stack(axes).reshape(*space.shape, -1),
        "tuple": lambda: tuple(axes),
        "bits": lambda: np.int8([axis[1] for axis in axes]).reshape(space.shape),
        "gymnasium": lambda: np.int8([2 if axis.all() else axis[1] for axis in axes]).reshape(space.shape),
    }[form]()
    return mask, np.array([all(flag) for flag in itertools.product(*axes)])


FORMS = [
    *[(MultiDiscrete(nvec), form) for nvec in ([3], [3, 3], [2, 2, 2], [3, 3, 3]) for form in ("flat", "stacked")],
    *[(MultiDiscrete(nvec), "tuple") for nvec in ([3], [2, 2], [3, 3], [2, 3], [3, 3, 3])],
    *[(MultiDiscrete(nvec), "grid") for nvec in ([2, 2], [3, 3], [2, 3], [1, 3], [3, 1], [2, 2, 2])],
    *[(MultiDiscrete(nvec), form) for nvec in ([2, 3], [1, 3]) for form in ("flat", "flat grid")],
    *[(MultiDiscrete([[2, 2], [2, 2]]), form) for form in ("flat", "stacked", "grid", "flat grid")],
    *[(MultiBinary(n), f) for n in (1, 2, 3, [2, 2]) for f in ("flat", "stacked", "tuple", "bits", "gymnasium")],
]
# How a batch of masks arrives. "shared" is one row's mask for all rows, and "call" is what envs.call() returns.
CONTAINERS = ["array", "tensor", "lists", "list of rows", "call", "shared"]


def batch_of(masks, container):
    if container == "shared":
        return masks[0]
    if isinstance(masks[0], tuple):
        axes = [np.stack(axis) for axis in zip(*masks, strict=True)]
        return tuple({"tensor": torch.tensor, "lists": np.ndarray.tolist}.get(container, np.asarray)(a) for a in axes)
    array = np.stack(masks)
    return {"array": array, "tensor": torch.tensor(array), "lists": array.tolist(), "call": tuple(masks)}.get(
        container, masks
    )


def legal_under(head, space, mask, batch):
    nvec = [2] * int(np.prod(space.shape)) if isinstance(space, MultiBinary) else np.ravel(space.nvec)
    actions = torch.tensor(list(itertools.product(*map(range, nvec)))).view(-1, *[1] * len(batch), *space.shape)
    policy = head(torch.zeros(*batch, head.param_size), mask)
    assert policy.batch_shape == batch
    return policy.log_prob(actions).isfinite().movedim(0, -1).numpy()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("space", "form"), FORMS, ids=str)
@settings(derandomize=True, deadline=None, max_examples=3, database=None)
@given(seed=st.integers(0, 10**6))
def test_a_declared_form_means_the_same_at_every_batch_size(space, form, seed):
    random = np.random.default_rng(seed)
    first, _ = one_row(form, space, random)
    if form == "tuple":
        declared = Tuple([MultiBinary(len(axis)) for axis in first])
    else:
        declared = Box(0, 2 if form == "gymnasium" else 1, first.shape, np.int8)
    head = head_for(space, mask_space=declared)
    for rows, container in itertools.product([1, 2, 3, 4, 6, 9], CONTAINERS):
        masks, legal = zip(*[one_row(form, space, random) for _ in range(rows)], strict=True)
        expected = np.stack(legal[:1] * rows if container == "shared" else legal)
        assert (legal_under(head, space, batch_of(list(masks), container), (rows,)) == expected).all(), container
    for batch in [(), (2, 2), (3, 2), (1, 3)]:
        assert (legal_under(head, space, masks[0], batch) == legal[0]).all()


@pytest.mark.parametrize("nvec", [(3, 3), (2, 2, 2), (3, 3, 3), (2, 3)])
@pytest.mark.parametrize("form", ["flat", "stacked", "tuple"])
def test_an_undeclared_form_means_the_same_or_is_told(nvec, form):
    random, space, head = np.random.default_rng(0), MultiDiscrete(nvec), MultiCategoricalHead(nvec)
    form = "flat" if form == "stacked" and len(set(nvec)) > 1 else form
    for rows, container in itertools.product([1, 2, 3, 4, 6], [*CONTAINERS, "axes in a list"]):
        masks, legal = zip(*[one_row(form, space, random) for _ in range(rows)], strict=True)
        mask = batch_of(list(masks), container)
        if container == "axes in a list":
            mask = [axis.tolist() for axis in mask] if form == "tuple" else mask
        expected = np.stack(legal[:1] * rows if container == "shared" else legal)
        may_be_told = rows == len(nvec) and container not in ("tensor", "shared") and form != "flat"
        with warnings.catch_warnings(), contextlib.suppress(*[ValueError, UserWarning] * may_be_told):
            warnings.simplefilter("error")
            assert (legal_under(head, space, mask, (rows,)) == expected).all(), (rows, container)


def test_a_nested_list_per_axis_is_told_where_it_could_be_rows():
    with pytest.warns(UserWarning, match="for each row or for each axis"):
        MultiCategorical(torch.zeros(2, 6), (3, 3), [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [1, 0, 0]]])


@pytest.mark.parametrize("batch", [(), (1,), (2,), (3,), (2, 2)])
def test_a_bias_with_a_row_per_axis_has_one_meaning(batch):
    with pytest.warns(UserWarning, match="each row goes to an axis"):
        head = MultiCategoricalHead((3, 3), transforms=[Bias([[9, 0, 0], [0, 0, 9]])])
    assert (head(torch.zeros(*batch, 6)).mode == torch.tensor([0, 2])).all()


@pytest.mark.parametrize("only_if", [None, {"power": ("kind", 1)}])
def test_a_gaussians_rows_are_not_taken_for_its_dimensions(only_if):
    head = CompositeHead({"kind": CategoricalHead(2), "power": GaussianHead(1)}, only_if=only_if)
    with pytest.raises(ValueError, match=r"part 'power'.*shape \(3,\) do not end in the shape \(1,\)"):
        head(torch.zeros(3, 4)).log_prob({"kind": [1, 1, 1], "power": torch.zeros(3)})


@pytest.mark.parametrize("axes", [1792, 5000])
def test_messages_stay_short_with_thousands_of_axes(axes):
    space, wrong = MultiDiscrete([7] * axes), MultiBinary(5)
    calls = [
        lambda: head_for(space, mask_space=wrong),
        lambda: head_for(space)(torch.zeros(7 * axes), np.ones(5)),
        lambda: Decoder(Dict(x=Discrete(2), action_mask=wrong), space, head=MultiCategoricalHead([7] * axes)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="does not fit") as error:
            call()
        assert len(str(error.value)) < 400


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_an_axis_of_size_1_is_no_batch_dimension(steps):
    policy = JointHead((1, 3))(torch.zeros(steps, 2, 3), torch.tensor([[[1, 0, 0]], [[0, 0, 1]]]))
    assert policy.mode[..., 1].tolist() == [[0, 2]] * steps
