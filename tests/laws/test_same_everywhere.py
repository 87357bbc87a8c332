"""The sampler, the learner, the environment, the metrics, a loaded policy and its ONNX graph agree."""

import math
import pickle

import onnxruntime
import pytest
import torch
from torch import nn

from actiondist_gym import Decoder, Force, PackActions, to_env_action
from tests.envs import More
from tests.laws import oracle
from tests.laws.cases import (
    ROUND,
    ROWS,
    Case,
    check_modes,
    every_other_seed,
    exact_log_prob,
    fallible_case,
    random_case,
    seeds,
)
from tests.laws.checks import assert_close
from tests.laws.deployment import Flat, act_and_measure, make_decoder, observation, refill
from tests.laws.leaves import KINDS
from tests.laws.nestings import build
from tests.laws.oracle import Entities, Leaf, arrays_in, map_arrays, pick


def learner_log_prob(decoder, params, obs, action, **options):
    return decoder.distribution(decoder(params, obs, action=action, **options)).log_prob(action)


@seeds(ROUND)
def test_the_sampler_the_learner_and_the_environment(seed):
    case = random_case(seed)
    decoder = make_decoder(case)
    obs = observation(case.mask)
    stored_logits = decoder(case.params, obs).detach()
    action = decoder.distribution(stored_logits).sample()
    expected = exact_log_prob(case, action)
    assert expected.isfinite().all()
    assert_close(decoder.distribution(stored_logits).log_prob(action), expected)
    assert_close(decoder.policy(case.params, obs).log_prob(action), expected)
    assert_close(learner_log_prob(decoder, case.params, obs, action), expected)

    for row in range(ROWS):
        env_action = to_env_action(pick(action, row), decoder.action_space)
        assert decoder.action_space.contains(env_action)
        assert_close(map_arrays(torch.as_tensor, env_action), pick(action, row), 1e-6)


@every_other_seed(0)
def test_packed_actions_and_a_spread_mask(seed):
    case = random_case(seed)
    nested = make_decoder(case)
    env = More({"actions": nested.action_space})
    env.observation_space = nested.observation_space
    env = PackActions(env)
    decoder = Decoder(env.observation_space, env.action_space, head=build(case.model))
    obs = env.observation(observation(case.mask))

    action = decoder.policy(case.params, obs).sample()
    env_actions = [map_arrays(torch.as_tensor, env.action(row)) for row in action.numpy()]
    expected = torch.tensor([case.identify(row, env_actions[row])[1] for row in range(ROWS)])
    assert expected.isfinite().all()
    assert_close(learner_log_prob(decoder, case.params, obs, action), expected.double(), 1e-5)


@every_other_seed(1)
def test_the_metrics(seed):
    case = random_case(seed)
    decoder = make_decoder(case)
    _, action, metrics = act_and_measure(case, decoder)
    counts = [math.exp(case.identify(row, pick(action, row))[0].log_count) for row in range(ROWS)]
    assert metrics["forced_fraction"] == counts.count(1) / ROWS
    if case.counts_exactly:
        assert metrics.get("legal_actions", math.inf) == pytest.approx(sum(counts) / ROWS)

    is_estimated = decoder.head.follows_paths or any(kind.is_estimated for kind in case.kinds)
    rows_with_a_choice = [row for row in range(ROWS) if 1 < counts[row] < math.inf]
    if rows_with_a_choice and not is_estimated:
        shares = [oracle.entropy(case.outcomes[row]) / math.log(counts[row]) for row in rows_with_a_choice]
        assert metrics["normalized_entropy"] == pytest.approx(sum(shares) / len(shares))


@pytest.mark.parametrize("is_known", [True, False], ids=["live", "on_error"])
@every_other_seed(0)
def test_rows_that_do_not_count_leave_the_others_alone(seed, is_known):
    case = fallible_case(seed)
    decoder = make_decoder(case)
    listed = case.random_listed()
    obs = observation(case.mask_with_infeasible(0, 3))
    live = torch.tensor([False, True, True, False, True])
    errors = []
    options = {"on_error": errors.append}
    if is_known:
        options = {"live": live}
    action = pick(case.actions, listed)
    logits = decoder(case.params, obs, action=action, **options)
    log_prob = decoder.distribution(logits[live]).log_prob(pick(action, live))
    assert_close(log_prob, case.expected("log_prob")[listed][live])
    assert decoder.distribution(logits).entropy().isfinite().all()
    assert len(errors) == (not is_known)


class Greedy(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, params, obs):
        return self.decoder.distribution(self.decoder(params, obs, greedy=True)).mode


@every_other_seed(1)
def test_a_loaded_policy(seed):
    case = random_case(seed)
    loaded = pickle.loads(pickle.dumps(make_decoder(case)))
    params, mask = case.listed_inputs()
    assert_close(learner_log_prob(loaded, params, observation(mask), case.actions), case.expected("log_prob"))
    check_modes(case, Greedy(loaded)(case.params, observation(case.mask)))


def onnx_modes(case, decoder):
    greedy = Greedy(decoder).float()
    inputs = (case.params.float(), observation(case.mask))
    example = tuple(arrays_in(pick(inputs, [0] * 7)))
    batch = tuple([{0: torch.export.Dim.DYNAMIC} for _ in example])
    program = torch.export.export(Flat(greedy, inputs).eval(), example, dynamic_shapes=(batch,))
    names = [f"input_{i}" for i in range(len(example))]
    graph = torch.onnx.export(program, input_names=names, verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())

    arrays = [tensor.numpy() for tensor in arrays_in(inputs)]
    outputs = session.run(None, dict(zip(names, arrays, strict=True)))
    return refill(greedy(*inputs), map(torch.tensor, outputs))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@seeds(0, ROUND)
def test_the_onnx_graph(seed):
    case = random_case(seed)
    check_modes(case, onnx_modes(case, make_decoder(case)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.can_force], ids=lambda kind: kind.name)
def test_the_onnx_graph_with_a_rule_that_forces_no_row(kind):
    case = Case(Entities(Leaf(kind), 2))
    action = pick(case.actions, 0)
    decoder = make_decoder(case, force=Force(action, when=lambda obs: obs["x"][:, 0] > 0.5))
    check_modes(case, onnx_modes(case, decoder))
