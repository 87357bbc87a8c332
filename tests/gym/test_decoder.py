import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn
from torch.distributions import Categorical, kl_divergence

from actiondist import (
    Bins,
    CategoricalHead,
    CompositeHead,
    GaussianHead,
    LegalIndices,
    MaskedCategorical,
    MultiCategoricalHead,
    UnimodalHead,
)
from actiondist_gym import Decoder, Force, head_for, to_env_action
from tests import heads

OBS = Dict(x=Box(0, 1, (2,)), level=Discrete(3, start=1), action_mask=MultiBinary(3))


def observe(masks):
    masks = torch.tensor(masks)
    return {"x": torch.ones(*masks.shape[:-1], 2), "level": torch.full(masks.shape[:-1], 2), "action_mask": masks}


def test_features_are_all_but_the_mask_or_those_named():
    obs = observe([[1, 1, 0]])
    assert Decoder(OBS, Discrete(3)).features(obs).tolist() == [[1, 1, 0, 1, 0]]
    chosen = Decoder(OBS, Discrete(3), feature_keys=["action_mask", "x"])
    assert (chosen.features(obs).tolist(), chosen.feature_space.shape) == ([[1, 1, 1, 1, 0]], (5,))
    with pytest.raises(ValueError, match="feature_keys=.'y'. must name"):
        Decoder(OBS, Discrete(3), feature_keys=["y"])


@pytest.mark.parametrize("batch", [(), (1,), (3,), (2, 3)])
def test_rules_get_one_batch_dimension(batch):
    def shift(scores, obs):
        assert (scores.shape, obs["level"].shape) == ((math.prod(batch), 3), (math.prod(batch),))
        return scores + obs["level"][:, None]

    obs = observe(np.broadcast_to([1, 0, 1], (*batch, 3)).copy())
    logits = Decoder(OBS, Discrete(3), logits_fn=shift)(torch.zeros(*batch, 3), obs)
    assert (logits == torch.tensor([2, -math.inf, 2])).all()
    assert logits.shape == (*batch, 3)


@pytest.mark.parametrize("head", [None, heads.Plain(3), heads.NeverFirst(3)])
def test_rows_that_do_not_count_reach_neither_the_head_nor_a_gradient(head):
    decoder, params = Decoder(OBS, Discrete(3), head=head), torch.randn(3, 3)
    params[0] = math.nan
    obs, live = observe([[0, 0, 0], [0, 1, 1], [0, 0, 0]]), torch.tensor([False, True, False])
    policy = decoder.distribution(decoder(params.requires_grad_(), obs, live=live))
    (policy.entropy() + policy.log_prob(policy.sample())).sum().backward()
    assert params.grad[1].any()
    assert not params.grad[~live].any()
    assert all(weight.grad.isfinite() for weight in decoder.parameters())
    assert decoder.distribution(decoder(params, obs, live=live & False)).entropy().isfinite().all()


def test_an_error_names_the_live_row():
    with pytest.raises(ValueError, match="on a live step.*row 2, axis 0"):
        Decoder(OBS, Discrete(3))(torch.zeros(3, 3), observe([[0, 0, 0]] * 3), live=torch.tensor([0, 0, 1]))


@pytest.mark.parametrize("head", [None, heads.Plain(3)])
def test_a_caller_that_cannot_tell_padding_gets_the_error_later(head):
    force = None if head else Force(0, lambda obs: obs["action_mask"][:, 1] == 1)
    decoder, errors, params = Decoder(OBS, Discrete(3), head=head, force=force), [], torch.randn(3, 3)
    logits = decoder(params, observe([[0, 0, 0], [1, 0, 1], [0, 1, 0]]), on_error=errors.append)
    assert len(errors) == 1
    torch.testing.assert_close(logits[1], decoder(params[1], observe([1, 0, 1])))
    assert decoder.distribution(logits).entropy()[0].item() == pytest.approx(math.log(3))


def test_a_limit_of_zero_is_not_taken_for_an_empty_mask():
    decoder = Decoder(Dict(x=Box(0, 1), action_mask=Box(0, 3, (1,), int)), Discrete(4), head=heads.UpTo(4))
    policy = decoder.policy(torch.zeros(2, 4), {"action_mask": [[0], [1]]})
    assert policy.probs.tolist() == [[1, 0, 0, 0], [0.5, 0.5, 0, 0]]


@pytest.mark.parametrize(
    ("head", "space", "fits"),
    [
        (heads.Plain(3), Discrete(3), True),
        (heads.Plain(3), Discrete(3, start=5), True),
        (heads.Plain(3), Discrete(4), False),
        (heads.Plain(3), Box(0, 2), False),
        (heads.Duck(), MultiDiscrete([3, 4], np.int32), True),
        (heads.Duck(), MultiDiscrete([4, 3]), False),
        (heads.Coins(), MultiBinary(3), True),
        (heads.Coins(), MultiBinary(2), False),
        (heads.Coins(), MultiDiscrete([2, 2, 2], start=[1, 1, 1]), False),
        (heads.Squashed(), Box(-1, 1), True),
        (heads.Squashed(), Box(-1, 1, (2,)), False),
        (heads.Squashed(), MultiBinary(1), False),
        (CompositeHead((heads.Plain(3), heads.Squashed())), Tuple([Discrete(3), Box(-1, 1)]), True),
        (CompositeHead((heads.Plain(3), heads.Squashed())), Tuple([Discrete(2), Box(-1, 1)]), False),
    ],
)
def test_a_head_is_judged_by_the_actions_that_it_gives(head, space, fits):
    if not fits:
        with pytest.raises(ValueError, match="does not give actions of"):
            Decoder(Box(0, 1), space, head=head)
        return
    decoder = Decoder(Box(0, 1), space, head=head)
    action = decoder.policy(torch.randn(head.param_size), None).sample()
    assert space.contains(to_env_action(action, space))


def test_an_override_takes_effect_on_every_path():
    obs, params = observe([[1, 1, 1]]), torch.zeros(1, 3)
    patched = CategoricalHead(3)
    patched.logits = heads.NeverFirst(3).logits
    for head in (heads.NeverFirst(3), patched):
        plain, shifted = (Decoder(OBS, Discrete(3, start=start), head=head) for start in (0, 1))
        policies = [head(params), CompositeHead([head])(params).parts[0], plain.policy(params, obs)]
        policies += [each.distribution(each(params, obs)) for each in (plain, shifted)]
        assert [policy.probs.tolist() for policy in policies] == [[[0, 0.5, 0.5]]] * 5
        assert plain.q_values(params, obs).isfinite().tolist() == [[False, True, True]]
        assert not Decoder(Box(0, 1), Discrete(3), head=head).changes_nothing


def test_an_override_of_forward_is_told():
    class Sharper(CategoricalHead):
        def forward(self, params, mask=None):
            return super().forward(2 * params, mask)

    with pytest.warns(UserWarning, match="Sharper overrides forward"):
        Decoder(OBS, Discrete(3), head=Sharper(3))


def test_estimates_stand_in_for_missing_closed_forms():
    class Bare(Categorical):
        def entropy(self):
            raise NotImplementedError

    class Estimated(CategoricalHead):
        def distribution(self, logits):
            return Bare(logits=logits)

    params = torch.tensor([1.0, 0.0, -1.0], requires_grad=True)
    estimate = Decoder(Box(0, 1), Discrete(3), head=Estimated(3)).policy(params.expand(200_000, 3), None).entropy()
    exact = Categorical(logits=params).entropy()
    results = [(value, *torch.autograd.grad(value, params)) for value in (estimate.mean(), exact)]
    torch.testing.assert_close(*results, atol=0.01, rtol=0)


def test_copies_keep_shared_weights_and_the_declared_form():
    shared = nn.Linear(2, 2)
    head = head_for(MultiBinary(2), mask_space=MultiBinary([2, 2]), transforms=[shared])
    decoder = Decoder(Box(0, 1), MultiBinary(2), head=head).eval()
    for layer, clone in (copy.deepcopy((shared, decoder)), pickle.loads(pickle.dumps((shared, decoder)))):
        assert next(clone.parameters()) is layer.weight is not shared.weight
        assert not any(module.training for module in clone.modules())
        assert clone.head(torch.zeros(2, 4), [[1, 0], [0, 1]]).probs.tolist() == [[1, 0, 0, 1]] * 2


def test_a_wrapped_distribution_has_a_support_a_mean_and_a_kl():
    policy = head_for(MultiDiscrete([2, 3], np.int32, start=[1, 5]))(torch.zeros(5))
    assert policy.support.check(torch.tensor([[1, 7], [0, 7], [2, 8]])).tolist() == [True, False, False]
    assert Bins(0.0, [1.0, 4.0], [2, 3]).mean(policy).tolist() == pytest.approx([0.5, 2])
    narrow, shifted = (head_for(space)(torch.zeros(2)) for space in (Box(0, 1, (), np.int32), Discrete(2, start=1)))
    assert kl_divergence(narrow, MaskedCategorical([0.0, 0.0])) == 0
    with pytest.raises(ValueError, match="same actions"):
        kl_divergence(narrow, shifted)


def test_heads_can_be_built_on_the_meta_device():
    space = Dict(a=Discrete(2, start=1), b=Box(3, 5), c=MultiBinary(2))
    with torch.device("meta"):
        built = [head_for(space), GaussianHead(2, center=4.0), UnimodalHead([3, 4]), MultiCategoricalHead([2, 2])]
        built.append(CompositeHead([CategoricalHead(2), GaussianHead(1)], only_if={1: (0, 1)}))
    for head in built:
        policy = head.to_empty(device="cpu")(torch.zeros(head.param_size))
        assert policy.log_prob(policy.mode).isfinite()
    assert built[1](torch.zeros(4)).mode.tolist() == [4, 4]


@pytest.mark.parametrize("space", [MultiBinary(3), Box(0, 1, (3,))])
def test_a_normalised_mask_never_reaches_an_own_head(space):
    decoder = Decoder(Dict(x=Box(0, 1), action_mask=space), Discrete(3), head=heads.Plain(3))
    with pytest.raises(ValueError, match="outside its space.*normalisation"):
        decoder(torch.zeros(3), {"action_mask": [0.7, -1.3, 0.7]})


def test_a_head_with_no_base_class_keeps_its_weights():
    head = heads.Duck()
    head.layer, head.bias = nn.Linear(1, 1), nn.Parameter(torch.zeros(1))
    assert len(list(Decoder(Box(0, 1), MultiDiscrete([3, 4]), head=head).parameters())) == 3


def test_an_own_heads_mask_broadcasts_in_a_conditional_part_or_is_refused():
    head = CompositeHead([CategoricalHead(2), heads.Plain(3)], only_if={1: (0, 1)})
    for steps in (2, 3):
        assert head(torch.zeros(steps, 2, 5), (None, [[0, 0, 1], [0, 1, 0]])).mode[1].tolist() == [[2, 1]] * steps

    class Limit(heads.UpTo):
        def logits(self, params, mask=None):
            return super().logits(params, None if mask is None else mask.unsqueeze(-1))

    with pytest.raises(ValueError, match="one number per row needs a last dimension"):
        CompositeHead([CategoricalHead(2), Limit(3)], only_if={1: (0, 1)})(torch.zeros(3, 5), (None, [0, 1, 2]))


def test_kl_of_torchs_own_distributions():
    decoder, obs = Decoder(OBS, Discrete(3), head=heads.Plain(3)), observe([0, 1, 1])
    params = torch.randn(3, requires_grad=True)
    policy, other = decoder.policy(params, obs), decoder.head(torch.zeros(3), obs["action_mask"])
    assert torch.autograd.grad(kl_divergence(policy.expand((2,)), other).sum(), params)[0].isfinite().all()


def test_q_values_refuse_a_head_that_does_more_than_mask():
    with pytest.raises(ValueError, match="mean nothing for DQN"):
        Decoder(OBS, Discrete(3), transforms=[torch.tanh]).q_values(torch.zeros(3), observe([1, 1, 1]))


@pytest.mark.parametrize(("key", "message"), [("one", r"indices\[:, None\]"), ("action_mask", "mask_key=None")])
def test_indices_that_would_be_misread(key, message):
    observations = Dict(one=Discrete(4), action_mask=Box(-1, 3, (4,), int))
    with pytest.raises(ValueError, match=message):
        Decoder(observations, Discrete(4), mask_fn=lambda obs: LegalIndices(obs[key]))
