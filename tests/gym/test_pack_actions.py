"""`PackActions`, and heads with parts on a flat space."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import kl_divergence

from actiondist import (
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    InvalidInput,
    JointHead,
    MultiCategoricalHead,
    PerEntityHead,
    SubsetHead,
)
from actiondist._nested import map_tensors, tensors_in
from actiondist.testing import check_head
from actiondist_gym import (
    CheckMask,
    Decoder,
    Force,
    ForceActions,
    MaskInObservation,
    PackActions,
    head_for,
    to_env_action,
)
from tests.envs import Mixed, More, Scripted
from tests.hybrid import HEADS, Moves, Stock, Suppliers, suppliers

SPACES = {
    "hybrid": spaces.Tuple([spaces.Discrete(4), spaces.Discrete(4), spaces.Box(-1, 1, (2,))]),
    "every kind": Mixed().action_space,
    "discrete": spaces.Dict(b=spaces.Discrete(3, start=-1), a=spaces.MultiDiscrete([[2, 3], [4, 5]])),
    "unbounded": spaces.Tuple([spaces.Box(-np.inf, np.inf, ()), spaces.Box(0, 1, (2,), bool)]),
    "bits": spaces.MultiBinary((3, 5)),
}


def decoder_for(env, **options):
    return Decoder(env.observation_space, env.action_space, **options)


def batch_of(env, rows=16):
    observations = [as_tensors(env.reset(seed=seed)[0]) for seed in range(rows)]
    return map_tensors(lambda *each: torch.stack(each), *observations)


def as_tensors(value):
    if isinstance(value, dict):
        return {key: as_tensors(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_tensors, value))
    return torch.tensor(value)


def play(env, steps=40, **options):
    decoder = decoder_for(env, **options)
    obs, info = env.reset(seed=0)
    infos = []
    for _ in range(steps):
        assert env.observation_space.contains(obs)
        infos.append(info)
        action = decoder.policy(torch.randn(decoder.head.param_size), obs).sample()
        obs, _, done, _, info = env.step(to_env_action(action, env.action_space))
        if done:
            obs, info = env.reset()
    return infos


@pytest.mark.parametrize("name", SPACES)
def test_an_action_comes_back_as_it_was(name):
    space = SPACES[name]
    env = pickle.loads(pickle.dumps(PackActions(More({"actions": space}))))
    assert len(env.action_space.shape) == 1
    for _ in range(20):
        action = space.sample()
        packed = env.reverse_action(action)
        assert env.action_space.contains(packed)
        np.testing.assert_allclose(spaces.flatten(space, env.action(packed)), spaces.flatten(space, action), rtol=1e-6)
        assert space.contains(env.action(env.action_space.sample()))


@pytest.mark.parametrize(
    ("make_env", "head"), [(Mixed, lambda: None), *[(Moves, head) for head in HEADS.values()]], ids=["mixed", *HEADS]
)
def test_the_packed_policy_is_the_nested_one(make_env, head):
    head, env = head(), PackActions(make_env())
    nested, packed = decoder_for(env.env, head=head), pickle.loads(pickle.dumps(decoder_for(env, head=head)))
    nested_obs, packed_obs = batch_of(env.env), batch_of(env)
    assert torch.equal(packed.features(packed_obs), nested.features(nested_obs))

    params, other = torch.randn(2, 16, nested.head.param_size)
    p, q = packed.policy(params, packed_obs), nested.policy(params, nested_obs)
    action = p.sample()
    rows = [as_tensors(env.action(row)) for row in action.numpy()]
    unpacked = map_tensors(lambda *each: torch.stack(each), *rows)
    is_unclipped = [np.allclose(env.reverse_action(env.action(row)), row) for row in action.numpy()]
    assert sum(is_unclipped) > 4
    torch.testing.assert_close(
        p.log_prob(action)[is_unclipped], q.log_prob(unpacked)[is_unclipped], check_dtype=False, atol=1e-4, rtol=0
    )
    p, q = p.along(action), q.along(unpacked)
    torch.testing.assert_close(p.entropy(), q.entropy())
    packed_kl = kl_divergence(p, packed.policy(other, packed_obs).along(action))
    torch.testing.assert_close(packed_kl, kl_divergence(q, nested.policy(other, nested_obs).along(unpacked)))
    stored = packed.distribution(packed(params, packed_obs, action=action))
    torch.testing.assert_close(stored.log_prob(action), p.log_prob(action))
    assert p.applies(action).sum() == sum(flags.sum() for flags in tensors_in(q.applies(unpacked)))
    assert p.stddev.shape == action.shape


@pytest.mark.parametrize("name", ["hybrid", "discrete", "bits"])
def test_the_head_for_a_packed_space_keeps_the_promises(name):
    check_head(head_for(PackActions(More({"actions": SPACES[name]})).action_space))


@pytest.mark.parametrize(
    "mask_space",
    [
        spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]),
        spaces.Dict({1: spaces.MultiBinary(3)}),
    ],
)
@pytest.mark.parametrize("key", ["a", "arm/joint", "[0]", "0", "{1}"])
def test_any_keys_of_a_mask_survive(mask_space, key):
    env = More({"actions": spaces.Dict({key: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])})})
    env.observation_space = spaces.Dict(x=spaces.Box(0, 1), legal=spaces.Dict({key: mask_space}))
    packed = PackActions(env, mask_key="legal")
    decoder = decoder_for(packed, mask_key="legal")
    obs = packed.observation({"x": [0.0], "legal": {key: ([1, 1], [0, 0, 1])}})
    assert decoder.feature_keys == ["x"]
    assert decoder.policy(torch.zeros(5), obs).sample([20])[:, 1].tolist() == [2] * 20


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("action", [{"kind": 1, "walk": [2.0], "turn": [0.0], "kick": [14.0]}, [2.0, 0.0, 14.0, 1.0]])
def test_force_takes_a_nested_or_a_packed_action(head, action):
    env = PackActions(Moves())
    force = Force(action, when=lambda obs: obs["action_mask"]["kind"][:, 1] == 1)
    decoder, obs = decoder_for(env, head=HEADS[head](), force=force), batch_of(env)
    policy = decoder.policy(torch.randn(16, decoder.head.param_size), obs)
    drawn = policy.sample()
    is_forced = obs["action_mask/kind"][:, 1] == 1
    assert torch.equal((drawn[:, [1, 3]] == torch.tensor([0, 1])).all(-1), is_forced)
    assert torch.equal(policy.log_prob(drawn) == 0, is_forced)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", ["default", "only_if"])
@pytest.mark.parametrize("order", ["underneath", "outside", "outside, packed"])
def test_force_actions_on_either_side(head, order):
    def rule(obs, info):
        if obs["cue"][1] < 100.5:
            return None
        return np.float32([2, 7, 14, 1]) if "packed" in order else {"kind": 1, "turn": [7.0]}

    if order == "underneath":
        env = PackActions(ForceActions(Moves(), rule, head=HEADS[head]()))
    else:
        env = ForceActions(PackActions(Moves()), rule, head=HEADS[head]())
    assert not any(isinstance(part, spaces.Dict) for part in env.observation_space.values())
    infos = play(env, head=HEADS[head]())
    for info, (cue, action) in zip(infos, env.unwrapped.taken, strict=True):
        assert ("forced_action" in info) == (cue == 1) == (action["kind"] == 1 and action["turn"] == 7)
        assert cue != 1 or info["unforced_mask"]["kind"].sum() == 2


@pytest.mark.parametrize("head", ["default", "only_if"])
def test_check_mask_outside_it(head):
    env = CheckMask(PackActions(Moves()), head=HEADS[head]())
    play(env, head=HEADS[head]())
    illegal = env.reset()[0]["action_mask/kind"].argmin()
    with pytest.raises(ValueError, match="At step 0.*illegal"):
        env.step(np.float32([2, 0, 14, illegal]))


@pytest.mark.parametrize("packed", [[0.5, 1, 0, 0], [4, 1, 0, 0], [np.nan, 1, 0, 0]])
def test_a_discrete_part_is_never_rounded(packed):
    env = PackActions(More({"actions": SPACES["hybrid"]}))
    with pytest.raises(ValueError, match=r"for the part \[0\], which is not in Discrete\(4\)"):
        env.step(np.float32(packed))
    with pytest.raises(InvalidInput, match="whole number"):
        head_for(env.action_space)(torch.zeros(12)).log_prob(packed)


@pytest.mark.parametrize("part", [spaces.Discrete(2**24 + 2), spaces.Discrete(3, start=-(2**24) - 1)])
def test_a_range_that_float32_cannot_hold_is_refused(part):
    with pytest.raises(ValueError, match=r"part \['id'\].*cannot hold exactly"):
        PackActions(More({"actions": spaces.Dict(id=part, x=spaces.Box(0, 1))}))
    env = PackActions(More({"actions": spaces.Tuple([spaces.Discrete(3, start=2**24 - 2), spaces.Box(0, 1)])}))
    assert env.action(env.reverse_action((2**24 - 1, [0.5])))[0] == 2**24 - 1


@pytest.mark.parametrize("method", [False, True])
def test_a_mask_outside_the_observation_is_not_lost(method):
    def scripted():
        return Scripted(SPACES["hybrid"], [([0, 0, 1, 0], None, None)] * 41, method)

    with pytest.raises(ValueError, match="MaskInObservation.*underneath PackActions"):
        PackActions(scripted()).reset()
    PackActions(scripted(), mask_key=None).reset()
    env = PackActions(MaskInObservation(scripted()))
    play(env)
    assert {action[0] for action in env.unwrapped.actions} == {2}


@pytest.mark.parametrize(
    "lose",
    [
        gym.wrappers.FlattenObservation,
        lambda env: gym.wrappers.FilterObservation(env, ["clock", "action_mask/type"]),
    ],
)
def test_a_mask_that_is_lost_further_out_is_refused(lose):
    env = lose(PackActions(Mixed()))
    with pytest.raises(ValueError, match=r"PackActions left the mask in .*action_mask/pair"):
        decoder_for(env)
    assert decoder_for(env, mask_key=None).mask_keys == []


@pytest.mark.parametrize(("key", "message"), [("mask", "Pass mask_key='mask'"), ("open", "the same mask_key")])
def test_a_key_that_only_the_wrapper_was_given_is_refused(key, message):
    env = Mixed()
    env.observation_space = spaces.Dict({key: env.observation_space["action_mask"]})
    with pytest.raises(ValueError, match=message):
        decoder_for(PackActions(env, mask_key=key))


def test_mask_fn_narrows_a_nested_mask_part_by_part():
    env = PackActions(Moves())
    obs = batch_of(env)
    decoder = decoder_for(env, mask_fn=lambda obs: {"kind": obs["cue"] < 100.5})
    drawn = decoder.policy(torch.randn(16, 9), obs).sample()
    assert torch.equal(drawn[:, 3], ((obs["cue"] < 100.5) * obs["action_mask/kind"]).argmax(-1).float())
    assert (drawn[:, :1] <= obs["action_mask/walk/high"]).all()
    with pytest.raises(ValueError, match="only flags can be combined"):
        decoder_for(env, mask_fn=lambda obs: {"walk": {"high": obs["cue"][:, :1]}})


def test_a_gymnasium_vector_keeps_the_packed_space():
    envs = gym.vector.SyncVectorEnv([lambda: PackActions(Moves())] * 3)
    decoder = Decoder(envs.single_observation_space, copy.deepcopy(envs.single_action_space))
    obs, _ = envs.reset(seed=0)
    action = decoder.policy(torch.randn(3, decoder.head.param_size), obs).sample()
    assert (envs.step(action.numpy())[1] >= 0).all()


# A head with parts on a space that is flat already


def test_budgets_side_by_side_with_flat_flags():
    assert len(play(Suppliers(), head=suppliers())) == 40


@pytest.mark.parametrize("space", [spaces.MultiBinary(6), spaces.MultiBinary((2, 3))])
def test_subsets_side_by_side_with_a_flag_per_bit(space):
    head = CompositeHead([SubsetHead(3, 1), SubsetHead(3, 2)])
    decoder = Decoder(spaces.Dict(action_mask=space), space, head=head)
    obs = {"action_mask": np.reshape([0, 0, 1, 1, 0, 1], space.shape)}
    action = decoder.policy(torch.randn(6), obs).sample().numpy()
    assert space.contains(action)
    assert action.ravel().tolist() == [0, 0, 1, 1, 0, 1]


def test_a_box_may_hold_a_discrete_part():
    head = CompositeHead({"kind": CategoricalHead(3), "power": GaussianHead(2)})
    decoder = Decoder(spaces.Dict(action_mask=spaces.MultiBinary(3)), spaces.Box(0, 2, (3,)), head=head)
    assert decoder.policy(torch.randn(7), {"action_mask": [0, 0, 1]}).sample()[0] == 2


@pytest.mark.parametrize(
    ("head", "space"),
    [
        (CompositeHead([CategoricalHead(3), CategoricalHead(2)]), spaces.MultiDiscrete([2, 3])),
        (CompositeHead([CategoricalHead(2), CategoricalHead(2)]), spaces.MultiDiscrete([2, 2], start=[1, 1])),
        (CompositeHead([CategoricalHead(2), GaussianHead(1)]), spaces.MultiDiscrete([2, 2])),
        (CompositeHead([CategoricalHead(3), GaussianHead(1)]), spaces.Box(0, 5, (2,))),
        (CompositeHead([SubsetHead(3, 1), SubsetHead(3, 1)]), spaces.MultiBinary((3, 2))),
        (PerEntityHead(CompositeHead([CategoricalHead(2), CategoricalHead(3)]), 2), spaces.MultiDiscrete([2, 3, 2, 3])),
    ],
)
def test_parts_that_do_not_fit_are_refused(head, space):
    with pytest.raises(ValueError, match="does not give actions of"):
        Decoder(spaces.Box(0, 1), space, head=head)


def test_flat_flags_that_a_part_would_read_as_tuples_are_refused():
    head = CompositeHead([JointHead([2, 2]), MultiCategoricalHead([3])])
    with pytest.raises(ValueError, match="reads its flags in another way"):
        Decoder(spaces.Dict(action_mask=spaces.MultiBinary(7)), spaces.MultiDiscrete([2, 2, 3]), head=head)


# Limits on each axis, in a space's coordinates

INTEGER_SPACES = [spaces.MultiDiscrete([6, 6], start=[1, 1]), spaces.Box(1, 6, (2,), np.uint8)]


@pytest.mark.parametrize("space", INTEGER_SPACES)
def test_limits_are_in_the_spaces_coordinates(space):
    env = CheckMask(Stock({"actions": space}))
    play(env)
    head = decoder_for(env).head
    params = torch.zeros(12)
    mask = head.read_mask(head.read_mask({"low": np.uint8([0, 3]), "high": np.uint8([2, 9])}, params), params)
    assert (head(params, mask).probs > 0).int().tolist() == [1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1]
    assert head(params, head.force(mask, [2, 6], True)).log_prob([2, 6]) == 0

    high = env.reset(seed=3)[0]["action_mask"]["high"]
    assert high.min() < 6
    with pytest.raises(ValueError, match="At step 0.*illegal on axis"):
        env.step(np.minimum(high + 1, 6))


def test_limits_of_entities_are_in_the_spaces_coordinates():
    assert len(play(Stock(), head=PerEntityHead(CategoricalHead(6), 2))) == 40


def test_force_actions_narrows_limits():
    env = ForceActions(Stock(), lambda obs, info: [2, 3] if obs["action_mask"]["high"][0] > 5 else None)
    infos = play(CheckMask(env))
    assert 0 < sum("forced_action" in info for info in infos) < 40


def test_a_limit_on_a_total_still_needs_its_head():
    with pytest.raises(ValueError, match=r"the action's shape, \(3,\).*BudgetHead"):
        head_for(spaces.MultiDiscrete([4] * 3), mask_space=spaces.Dict(high=spaces.Box(0, 3, (1,))))


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2), SPACES["bits"], SPACES["discrete"]])
def test_what_head_for_gives_has_a_cross_entropy(space):
    for head in (head_for(space), head_for(PackActions(More({"actions": space})).action_space)):
        policy = head(torch.randn(4, head.param_size))
        torch.testing.assert_close(policy.cross_entropy(policy.probs), policy.entropy())
