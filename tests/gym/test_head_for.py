import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import kl_divergence

from actiondist import BoundedHead, CategoricalHead, JointHead, MultiCategoricalHead, Ordinal
from actiondist_gym import head_for, to_env_action

LN2 = math.log(2)


def uniform(space, mask, mask_space=None):
    head = head_for(space, mask_space=mask_space)
    return head(torch.zeros(head.param_size), mask)


@pytest.mark.parametrize(
    ("space", "mask_shape", "kind", "width"),
    [
        (Discrete(4), (4,), CategoricalHead, 4),
        (MultiDiscrete([3, 4]), None, MultiCategoricalHead, 7),
        (MultiDiscrete([3, 4]), (7,), MultiCategoricalHead, 7),
        (MultiDiscrete([3, 3]), (2, 3), MultiCategoricalHead, 6),
        (MultiDiscrete([3, 4]), (3, 4), JointHead, 12),
        (MultiDiscrete([3, 4]), (12,), JointHead, 12),
        (MultiDiscrete([2, 2]), (2, 2), JointHead, 4),
    ],
)
def test_the_mask_picks_the_head(space, mask_shape, kind, width):
    head = head_for(space, mask_space=mask_shape and Box(0, 1, mask_shape))
    assert (type(head), head.param_size) == (kind, width)


@pytest.mark.parametrize(
    ("space", "mask_space", "message"),
    [
        (MultiDiscrete([2, 2]), MultiBinary(4), "per axis or over tuples.*Shape it"),
        (MultiDiscrete([3, 4]), MultiBinary([4, 3]), r"\(4, 3\) does not fit"),
        (Discrete(4), MultiBinary(5), "does not fit"),
        (Discrete(4), MultiBinary([2, 4]), "does not fit"),
        (Dict(a=Tuple([Discrete(2), spaces.Text(3)])), None, "part 'a': In part 1: Text is not supported"),
        (Dict(a=Discrete(2)), Dict(b=MultiBinary(2)), "must nest"),
        (Dict(a=Discrete(2)), MultiBinary(2), "must nest"),
        (Box(0, 2**40, (1,), np.int64), None, "too many values"),
    ],
)
def test_refusals(space, mask_space, message):
    with pytest.raises(ValueError, match=message):
        head_for(space, mask_space=mask_space)


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0],
        np.array([[[1, 0, 0], [0, 1, 1]], [[0, 0, 1], [0, 1, 0]]]),
        ((np.int8([1, 0, 0]), np.int8([0, 1, 1])), (np.int8([0, 0, 1]), np.int8([0, 1, 0]))),
        [[1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0]],
    ],
)
def test_forms_for_a_two_dimensional_space_agree(mask):
    policy = uniform(MultiDiscrete([[3, 3], [3, 3]], start=[[0, 10], [-5, 0]]), mask)
    assert policy.log_prob([[[0, 11], [-3, 1]], [[0, 12], [-3, 1]]]).exp().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("mask", "mask_space"),
    [
        ([1, 0, 1, 1], None),
        ([1, 1, 1, 0, 1, 1, 1, 1], None),
        (np.array([[1, 1], [1, 0], [1, 1], [1, 1]]), MultiBinary([4, 2])),
        (np.int8([2, 0, 2, 2]), Box(0, 2, (4,), np.int8)),
    ],
)
def test_multi_binary_forms_agree(mask, mask_space):
    policy = uniform(MultiBinary(4), mask, mask_space)
    assert not policy.sample((200,))[:, 1].any()
    assert policy.entropy().item() == pytest.approx(3 * LN2)


def test_gymnasium_bit_masks_mean_what_gymnasium_means_or_raise():
    space, mask = MultiBinary(3), np.int8([0, 1, 2])
    ours = uniform(space, mask, MultiDiscrete([3, 3, 3])).sample((100,))
    assert set(map(tuple, ours.tolist())) == {tuple(space.sample(mask)) for _ in range(100)}
    with pytest.raises(ValueError, match="holds a 2.*mask_space"):
        uniform(space, mask)


def test_a_batch_of_bit_masks_is_not_taken_for_one_mask():
    head = head_for(MultiBinary(2))
    assert head(torch.ones(2, 4).cumsum(-1), np.array([[1, 0], [0, 1]])).mode.tolist() == [[1, 0], [0, 1]]


def test_a_tuple_of_choices():
    policy = uniform(Tuple([Discrete(2), Discrete(3)]), ([0, 1], [1, 0, 1]))
    assert policy.log_prob(([1, 1], [0, 2])).exp().tolist() == [0.5, 0.5]


def test_a_box_beside_a_settled_choice():
    policy = uniform(Dict(a=Discrete(2), b=Box(0, 4)), {"a": [0, 1]})
    assert policy.log_prob({"a": 1, "b": [2.0]}).item() == pytest.approx(-math.log(2 * math.sqrt(2 * math.pi)))


def test_a_flag_switches_a_box_off():
    policy = uniform(Dict(a=Discrete(2), b=Box(0, 4)), {"b": [0]}, Dict(b=MultiBinary(1)))
    assert policy.entropy().item() == pytest.approx(LN2)


def test_key_order_follows_the_space():
    head = pickle.loads(pickle.dumps(head_for(Dict(z=Discrete(2), a=Discrete(3)))))
    assert [(key, int(value)) for key, value in head(torch.tensor([0, 1, 0, 0, 1.0])).mode.items()] == [
        ("z", 1),
        ("a", 2),
    ]


def test_transforms_by_part_and_axis():
    head = head_for(
        Dict(speed=MultiDiscrete([3, 2]), tool=Discrete(3), x=Box(0, 1)), transforms={"speed": {0: Ordinal()}}
    )
    probs = head(torch.ones(head.param_size)).probs
    assert probs["speed"].tolist() == pytest.approx([0.0900, 0.2447, 0.6652, 0.5, 0.5], abs=1e-4)
    assert probs["tool"].tolist() == pytest.approx([1 / 3] * 3)
    with pytest.raises(ValueError, match="BinActions"):
        head_for(Box(0, 1), transforms=[Ordinal()])


def test_force_takes_the_spaces_coordinates():
    head = head_for(Box(5, 7, (2, 1), np.int32))
    assert head(torch.zeros(1, 6), head.force(None, [[7], [5]], [True])).sample().tolist() == [[[7], [5]]]


@st.composite
def leaves(draw):
    """A space, its mask's space, a mask, and every action with whether it is legal."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    kind = draw(st.sampled_from(["discrete", "axes", "joint", "grid", "bits", "box"]))

    def flags(shape):
        values = random.random(shape)
        return ((values < 0.6) | (values == values.max())).astype(np.int8)

    shape = {"discrete": (), "grid": (2, 1), "box": (1, 2)}.get(kind, (2,))
    nvec = np.full(shape, 2) if kind == "bits" else np.array(random.integers(1, 4, shape))
    start = np.zeros(shape, int) if kind == "bits" else np.array(random.integers(-2, 3, shape))
    if kind in ("discrete", "bits"):
        space = Discrete(int(nvec), start=int(start)) if kind == "discrete" else MultiBinary(2)
    elif kind == "box":
        space = Box(start, start + nvec - 1, dtype=np.int16)
    else:
        space = MultiDiscrete(nvec, start=start, dtype=draw(st.sampled_from([np.int64, np.int32])))
    axes, table = [flags(n) for n in nvec.ravel()], flags(nvec.ravel())
    actions = [
        (
            np.reshape(index, shape) + start,
            table[index] if kind == "joint" else all(a[i] for a, i in zip(axes, index, strict=True)),
        )
        for index in itertools.product(*map(range, nvec.ravel()))
    ]
    if kind in ("discrete", "joint"):
        mask = table if kind == "joint" else axes[0]
        return space, MultiBinary(list(mask.shape)), mask, actions
    if kind == "bits":
        return space, MultiBinary(4), np.concatenate(axes), actions
    return space, Tuple([MultiBinary(len(axis)) for axis in axes]), tuple(axes), actions


@st.composite
def containers(draw, children):
    parts, as_dict = draw(st.lists(children, min_size=1, max_size=2)), draw(st.booleans())
    keys = ["z", "a"][: len(parts)]
    nest = (lambda values: dict(zip(keys, values, strict=True))) if as_dict else tuple
    space = (lambda values: Dict(**nest(values))) if as_dict else Tuple
    action_spaces, mask_spaces, masks, actions = zip(*parts, strict=True)
    combined = [(nest([a for a, _ in c]), all(legal for _, legal in c)) for c in itertools.product(*actions)]
    return space(action_spaces), space(mask_spaces), nest(masks), combined


def stack(values):
    if isinstance(values[0], dict):
        return {key: stack([value[key] for value in values]) for key in values[0]}
    return tuple(map(stack, zip(*values, strict=True))) if isinstance(values[0], tuple) else np.stack(values)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.recursive(leaves(), containers, max_leaves=4))
def test_random_nested_spaces(example):
    space, mask_space, mask, actions = example
    head = head_for(space, mask_space=mask_space)
    p, q = (head(torch.randn(head.param_size, dtype=torch.float64), mask) for _ in range(2))
    every, legal = stack([action for action, _ in actions]), torch.tensor([bool(flag) for _, flag in actions])
    assert torch.equal(p.log_prob(every).isfinite(), legal)
    logp, logq = p.log_prob(every)[legal], q.log_prob(every)[legal]
    assert logp.exp().sum().item() == pytest.approx(1)
    assert p.entropy().item() == pytest.approx(-(logp.exp() * logp).sum().item(), abs=1e-9)
    assert kl_divergence(p, q).item() == pytest.approx((logp.exp() * (logp - logq)).sum().item(), abs=1e-9)
    assert p.log_prob(p.mode).item() == pytest.approx(logp.max().item())
    for _ in range(5):
        action = to_env_action(p.sample(), space)
        assert space.contains(action)
        assert p.log_prob(action).isfinite()


def test_limits_pick_a_bounded_head():
    box = Box(0, 4)
    assert type(head_for(box, mask_space=Dict(low=box, high=box))) is BoundedHead
    policy = uniform(Dict(a=Discrete(2), b=box), {"b": {"low": [0], "high": [0]}}, Dict(b=Dict(low=box, high=box)))
    assert (policy.sample()["b"], policy.entropy().item()) == (0, pytest.approx(LN2))
    with pytest.raises(ValueError, match="SubsetHead or BudgetHead"):
        head_for(MultiBinary(3), mask_space=Dict(high=box))


def test_a_box_that_spans_float32_takes_its_scale_from_the_masks_space():
    widest = np.finfo(np.float32).max
    box = Box(-widest, widest, (1,))
    with pytest.raises(ValueError, match=r"finite bounds, below 1e\+30"):
        head_for(box, mask_space=Dict(low=box, high=box))
    limits = Dict(low=Box(-5, 5), high=Box(-5, 5))
    actions = uniform(box, {"low": [1.0], "high": [2.0]}, limits).sample((100,))
    assert ((actions >= 1) & (actions <= 2)).all()
