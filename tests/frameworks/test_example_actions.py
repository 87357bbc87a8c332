"""The framework adapters keep one action to put in padded rows. Finding it leaves the random stream alone."""

import threading

import pytest
import torch
from gymnasium import spaces
from torch.distributions import Beta, Independent

from actiondist import AutoregressiveHead, CategoricalHead, Head, RankingHead, SubsetHead
from actiondist_gym import Decoder
from actiondist_sb3 import policy_for

OBSERVATIONS = spaces.Box(0, 1, (2,))


def in_decoder(head, space):
    decoder = Decoder(OBSERVATIONS, space, head=head)
    return decoder, decoder.padding.action


def in_sb3(head, space):
    policy = policy_for(head)(OBSERVATIONS, space, lambda progress: 0.1)
    return policy.decoder, policy._example


class FlatBeta(Head):
    """At zeros it is Beta(1, 1), whose mode is NaN."""

    param_size = 2

    def logits(self, params, mask=None):
        return params.exp()

    def distribution(self, logits):
        return Independent(Beta(logits[..., :1], logits[..., 1:]), 1)


@pytest.mark.parametrize("build", [in_decoder, in_sb3])
def test_another_threads_draws_do_not_repeat(build):
    draws = []

    def draw():
        draws.append(torch.rand((), dtype=torch.float64).item())

    class Interrupted(CategoricalHead):
        def distribution(self, logits):
            other = threading.Thread(target=draw)
            other.start()
            other.join()
            return super().distribution(logits)

    build(Interrupted(3), spaces.Discrete(3))
    draw()
    assert len(set(draws)) == len(draws) > 1


@pytest.mark.parametrize(
    ("head", "space"), [(SubsetHead(4, 2), spaces.MultiBinary(4)), (RankingHead(4, 2), spaces.MultiDiscrete([4, 4]))]
)
def test_no_random_number_is_used(head, space):
    decoder = Decoder(OBSERVATIONS, space, head=head)
    before = torch.get_rng_state()
    padding = decoder.padding
    assert torch.equal(torch.get_rng_state(), before)
    assert decoder.distribution(padding.logits).log_prob(padding.action).isfinite()


def test_a_mode_that_is_nan_is_not_used():
    decoder, action = in_decoder(FlatBeta(), spaces.Box(0, 1))
    assert decoder.head(torch.zeros(2)).log_prob(action).isfinite()


def test_a_stored_path_gives_its_own_action():
    for _ in range(8):  # most paths are not the greedy one
        decoder = Decoder(OBSERVATIONS, spaces.MultiDiscrete([3, 3]), head=AutoregressiveHead([3, 3], 4))
        padding = decoder.padding
        assert decoder.distribution(padding.logits).log_prob(padding.action).isfinite()
