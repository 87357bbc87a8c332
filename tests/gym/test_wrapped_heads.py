"""The wrappers know a head only by its public members, so one that forwards them is the same as the built-in one."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from actiondist import (
    AutoregressiveHead,
    BoundedHead,
    BudgetHead,
    CategoricalHead,
    CompositeHead,
    JointHead,
    MultiCategoricalHead,
    NoLegalAction,
    PerEntityHead,
    SubsetHead,
)
from actiondist_gym import CheckMask, ForceActions, MaskInObservation, SkipForcedSteps
from tests.envs import Scripted
from tests.laws.user_heads import Forwarder


def conditional():
    return CompositeHead({"a": CategoricalHead(2), "b": CategoricalHead(3)}, only_if={"b": ("a", 1)})


# The head, the action space, a mask, a mask that allows nothing, a legal action and an illegal one.
CASES = {
    "choice": (lambda: CategoricalHead(3), Discrete(3, start=-1), [1, 0, 1], [0, 0, 0], 1, 0),
    "axes": (
        lambda: MultiCategoricalHead([3, 2]),
        MultiDiscrete([3, 2], start=[1, 1]),
        [1, 1, 1, 1, 0],
        [1, 1, 1, 0, 0],
        [3, 1],
        [3, 2],
    ),
    "bits": (lambda: MultiCategoricalHead([2] * 3), MultiBinary(3), [1, 0, 1], None, [1, 0, 1], [0, 1, 0]),
    "pairs": (lambda: JointHead([2, 2]), MultiDiscrete([2, 2]), [[1, 0], [0, 1]], [[0, 0], [0, 0]], [1, 1], [0, 1]),
    "subset": (lambda: SubsetHead(3, 2), MultiBinary(3), [1, 0, 1], [1, 0, 0], [1, 0, 1], [1, 1, 0]),
    "budget": (lambda: BudgetHead([3, 3], (0, 4)), MultiDiscrete([3, 3]), {"high": 2}, None, [1, 1], [1, 2]),
    "bounded": (lambda: BoundedHead([0], [9]), Box(0, 9), {"low": [1], "high": [2]}, None, [1.5], [3.0]),
    "entities": (
        lambda: PerEntityHead(CategoricalHead(3), 2),
        MultiDiscrete([3, 3]),
        [[1, 0, 1], [0, 1, 1]],
        None,
        [2, 1],
        [1, 1],
    ),
    "parts": (
        conditional,
        Dict(a=Discrete(2), b=Discrete(3)),
        {"a": [1, 1], "b": [1, 0, 1]},
        {"a": [0, 0], "b": [1, 1, 1]},
        {"a": 0, "b": 1},
        {"a": 1, "b": 1},
    ),
    "path": (
        lambda: AutoregressiveHead([2, 3], 4),
        MultiDiscrete([2, 3]),
        [[1, 0, 0], [0, 1, 1]],
        [[0, 0, 0], [0, 0, 0]],
        [1, 2],
        [0, 2],
    ),
}


def as_arrays(mask):
    if isinstance(mask, dict):
        return {key: np.array(part) for key, part in mask.items()}
    return np.int8(mask)


def outcome(wrap, head, space, mask, action):
    """All that one step shows: the spaces, observations and warnings, or else the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            env = wrap(Scripted(space, [as_arrays(mask)] * 3), head)
            observations = [env.reset()[0], env.step(action)[0]]
        except ValueError as error:
            return {"error": str(error)}
    return {"space": env.observation_space, "obs": observations, "warnings": [str(each.message) for each in caught]}


def same_outcome(wrap, build, *step):
    built_in = outcome(wrap, build(), *step)
    np.testing.assert_equal(outcome(wrap, Forwarder(build()), *step), built_in)
    return built_in


@pytest.mark.parametrize("name", CASES)
def test_check_mask(name):
    build, space, mask, empty, legal, illegal = CASES[name]

    def wrap(env, head):
        return CheckMask(env, head=head)

    assert same_outcome(wrap, build, space, mask, legal)["warnings"] == []
    assert "is illegal" in same_outcome(wrap, build, space, mask, illegal)["error"]
    if empty is not None:
        assert "No legal action" in same_outcome(wrap, build, space, empty, legal)["error"]


@pytest.mark.parametrize("name", CASES)
def test_force_actions(name):
    build, space, mask, _, legal, illegal = CASES[name]

    def forcing(action):
        return lambda env, head: ForceActions(env, lambda t, info: None if t else action, head=head)

    obeyed = same_outcome(forcing(legal), build, space, mask, legal)
    if name == "path":
        assert "cannot force the actions of an autoregressive head" in obeyed["error"]
        return
    assert obeyed["warnings"] == []
    assert all(obeyed["space"].contains(obs) for obs in obeyed["obs"])
    assert "another action" in same_outcome(forcing(legal), build, space, mask, illegal)["warnings"][0]
    assert "which the mask forbids" in same_outcome(forcing(illegal), build, space, mask, illegal)["error"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("axes", r"\[3, 2\] is illegal on axis 1\."), ("parts", "In part 'b': The action 1 is illegal")],
)
def test_the_error_names_the_axis_or_part(name, message):
    build, space, mask, _, _, illegal = CASES[name]
    env = CheckMask(Scripted(space, [as_arrays(mask)] * 2), head=Forwarder(build()))
    env.reset()
    with pytest.raises(ValueError, match=message):
        env.step(illegal)


@pytest.mark.parametrize("head", [None, conditional()])
def test_an_empty_mask_keeps_its_type_and_part(head):
    _, space, _, empty, _, _ = CASES["parts"]
    with pytest.raises(NoLegalAction, match="At step 0: In part 'a'") as caught:
        CheckMask(Scripted(space, [empty]), head=head).reset()
    assert caught.value.part == ("a",)


@pytest.mark.parametrize("wrap", [CheckMask, lambda env: SkipForcedSteps(env, 0, lambda t: True)])
def test_an_error_survives_the_trip_from_a_vector_environments_process(wrap):
    with pytest.raises(ValueError, match="No legal action") as caught:
        wrap(Scripted(Discrete(2), [[0, 0]] * 2)).reset()
    sent = pickle.loads(pickle.dumps(caught.value))
    assert str(type(sent)(sent)) == str(caught.value)  # as AsyncVectorEnv raises it again


def test_parts_may_be_named_like_limits():
    space = Dict(high=Discrete(2), low=Discrete(3))
    env = MaskInObservation(Scripted(space, [{"high": [1, 0], "low": [0, 1, 1]}] * 3))
    assert env.reset()[0]["action_mask"]["high"].dtype == np.int8
    with pytest.warns(UserWarning, match="In part 'low'"):
        env.step({"high": 0, "low": 0})


def test_the_limits_of_a_part_are_carried():
    space = Dict(gear=Discrete(2), power=Box(0, 9))
    env = MaskInObservation(Scripted(space, [{"gear": [1, 0], "power": {"high": [2.5]}}] * 3))
    assert env.reset()[0]["action_mask"]["power"]["high"].tolist() == [2.5]
    with pytest.warns(UserWarning, match="In part 'power'"):
        env.step({"gear": 0, "power": [3.0]})


def test_forced_flags_get_their_own_space_beside_limits_of_the_same_size():
    mask = {"costs": [1, 1], "low": 0, "high": 2}
    env = ForceActions(Scripted(MultiBinary(2), [mask] * 2), lambda t, info: [1, 0], head=SubsetHead(2, (0, 2)))
    assert isinstance(env.observation_space["action_mask"]["legal"], Box)
    assert env.reset()[0]["action_mask"]["legal"].ravel().tolist() == [0, 1, 1, 0]


def test_a_forced_tuple_keeps_its_order_when_only_a_later_part_has_a_mask():
    space = Tuple([Discrete(2), Discrete(3)])
    env = ForceActions(Scripted(space, [(None, [1, 0, 1])] * 2), lambda t, info: (1, 2))
    assert [part.tolist() for part in env.reset()[0]["action_mask"]] == [[0, 1], [0, 0, 1]]


def test_a_budget_with_a_mask_per_axis_can_be_forced():
    masks = Tuple([MultiBinary(2), MultiBinary(3)])
    scripted = Scripted(MultiDiscrete([2, 3]), [(np.int8([1, 1]), np.int8([1, 0, 1]))] * 2)
    env = ForceActions(scripted, lambda t, info: [1, 2], mask_space=masks, head=BudgetHead([2, 3], (0, 3)))
    assert gym.spaces.flatten(env.observation_space, env.reset()[0])[-5:].tolist() == [0, 1, 0, 0, 1]
