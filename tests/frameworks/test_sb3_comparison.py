"""The sampler, the environment, the learner, the metrics, a loaded model and its graph, over all pairs of features."""

import copy
import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from actiondist_sb3 import MaskedDQN, VecMaskInObservation, export_onnx, policy_for
from tests.all_pairs import all_pairs, name_of
from tests.frameworks.exported import Exported
from tests.market import LENGTH, Market, assert_metrics_count, options_for, read_log
from tests.marks import slow_except

ALGORITHMS = {"PPO": PPO, "A2C": A2C, "TRPO": TRPO, "RecurrentPPO": RecurrentPPO, "DQN": MaskedDQN}
WRAPPERS = (None, "normalize", "frames")

pytestmark = pytest.mark.filterwarnings("ignore:This VecEnv resets a truncated episode")


class Case(NamedTuple):
    algorithm: str = "PPO"
    processes: bool = False
    dtype: str = "float32"
    actions: str = "item"
    mask: str | None = None
    inner: str | None = None
    outer: str | None = None

    @property
    def wrappers(self):
        return [name for name in (self.inner, self.outer) if name]


FACTORS = {
    "algorithm": ALGORITHMS,
    "processes": (False, True),
    "dtype": ("float32", "float64", "int32"),
    "actions": ("item", "amount"),
    "mask": ("observation", "method", "mask_fn", None),
    "inner": WRAPPERS,
    "outer": WRAPPERS,
}


def is_supported(case):
    """What the manual allows. Each of the others is refused in a test of its own, or is among the known limits."""
    is_ruled_out = [
        case.inner is not None and case.inner == case.outer,
        case.actions == "amount" and (case.algorithm == "DQN" or case.mask in ("observation", "method")),
        case.mask == "observation" and "frames" in case.wrappers,
        case.mask == "mask_fn" and "normalize" in case.wrappers,
        case.dtype == "int32" and "normalize" in case.wrappers and case.algorithm != "DQN",
        case.algorithm == "DQN" and case.wrappers == ["normalize", "frames"],
    ]
    return not any(is_ruled_out)


CASES = all_pairs(Case, FACTORS, is_supported)
SAMPLE = [Case(dtype="float64", mask="mask_fn"), Case("DQN", mask="method", inner="frames", outer="normalize")]
UNMASKED = list(dict.fromkeys(case._replace(mask=None, actions="item", processes=False) for case in CASES))


def market(config, index):
    return Monitor(Market(config, index))


def vec_env(case, log=None):
    config = {"dtype": case.dtype, "actions": case.actions, "mask": case.mask, "log": log}
    makers = [functools.partial(market, config, index) for index in range(2)]
    if case.processes:
        venv = SubprocVecEnv(makers, start_method="fork")
    else:
        venv = DummyVecEnv(makers)
    for name in case.wrappers:
        if name == "frames":
            venv = VecFrameStack(venv, 3)
        else:
            venv = VecNormalize(venv, norm_obs_keys=["features"] if case.mask == "observation" else None)
    if case.mask == "method":
        venv = VecMaskInObservation(venv)
    return venv


def our_model(case, venv):
    options = options_for(case.actions, case.mask)
    if case.mask is None:
        options["mask_key"] = None
    policy = policy_for(recurrent=case.algorithm == "RecurrentPPO", **options)
    return ALGORITHMS[case.algorithm](policy, venv, seed=0)


def one_rollout(model):
    """Its number of steps, at the algorithm's defaults."""
    return model.n_envs * max(model.n_steps, 128)


class Written(KVWriter):
    """Keeps each set of metrics with the environment's steps since the one before."""

    def __init__(self, log):
        self.log = log
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        ours = {key.removeprefix("actiondist/"): value for key, value in key_values.items() if "actiondist/" in key}
        self.rows.append((ours, read_log(self.log)))


def watch_first_update(model):
    """A list that gets the learner's log-probabilities for the whole rollout, and the sampler's, before an update."""
    seen = []

    def watched():
        seen.append(np.copy(model.rollout_buffer.actions))
        seen.append(relearnt(model))
        del model.train
        model.train()

    model.train = watched
    return seen


@torch.no_grad()
def relearnt(model):
    (batch,) = copy.deepcopy(model.rollout_buffer).get(None)
    if isinstance(model, RecurrentPPO):
        _, log_prob, _ = model.policy.evaluate_actions(
            batch.observations, batch.actions, batch.lstm_states, batch.episode_starts
        )
        return log_prob[batch.mask > 0], batch.old_log_prob[batch.mask > 0]
    return model.policy.evaluate_actions(batch.observations, batch.actions)[1], batch.old_log_prob


@pytest.mark.parametrize("case", slow_except(dict.fromkeys(SAMPLE + CASES), *SAMPLE), ids=name_of)
def test_all_agree(case, tmp_path):
    venv = vec_env(case, tmp_path)
    model = our_model(case, venv)
    written = Written(tmp_path)
    model.set_logger(Logger(None, [written]))

    if case.algorithm == "DQN":
        model.learn(one_rollout(model))
        stored = model.replay_buffer.actions[: model.replay_buffer.pos]
        for metrics, steps in written.rows:
            assert_metrics_count(metrics, steps)
    else:
        first_update = watch_first_update(model)
        model.learn(2 * model.n_envs * model.n_steps, log_interval=1)
        stored, (learners, samplers) = first_update
        torch.testing.assert_close(learners, samplers, atol=1e-4, rtol=0)
        assert_metrics_count(written.rows[1][0], written.rows[0][1])  # they lag by a rollout, as the losses do
    taken = [step.action for _, steps in written.rows for step in steps if step.agent == 0][: len(stored)]
    np.testing.assert_array_equal(np.ravel(taken), stored[: len(taken), 0].ravel())

    model.save(tmp_path / "model")
    assert_same_episode(model, type(model).load(tmp_path / "model"), venv)
    if case.wrappers != ["normalize", "frames"]:  # which is refused
        assert_exported_agrees(model, venv, tmp_path / "policy.onnx")
    venv.close()


def assert_same_episode(model, loaded, venv):
    obs = venv.reset()
    state = loaded_state = None
    for _ in range(LENGTH):
        actions, state = model.predict(obs, state, deterministic=True)
        loaded_actions, loaded_state = loaded.predict(obs, loaded_state, deterministic=True)
        np.testing.assert_array_equal(loaded_actions, actions)
        obs = venv.step(actions)[0]


def assert_exported_agrees(model, venv, path):
    export_onnx(model, path)
    exported = Exported(path)
    normalize = model.get_vec_normalize_env()
    if normalize is not None:
        normalize.training = False
    obs = venv.reset()
    state = None
    for _ in range(LENGTH):
        raw = obs
        if normalize is not None:
            raw = normalize.get_original_obs()
            if isinstance(venv, VecMaskInObservation):
                raw = obs | (raw if isinstance(raw, dict) else {"observations": raw})
        actions, state = model.predict(obs, state, deterministic=True)
        np.testing.assert_allclose(exported.act(raw), actions, atol=1e-4)
        obs = venv.step(actions)[0]


def first_inputs(model):
    """What the first layer gets while the model samples. No observation depends on an action."""
    inputs = []
    first = next(layer for layer in model.policy.modules() if isinstance(layer, (nn.Linear, nn.LSTM)))
    if isinstance(model, RecurrentPPO):
        first = model.policy.lstm_actor
    first.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, -2)))
    obs = model.env.reset()
    for _ in range(2 * LENGTH):
        obs = model.env.step(model.predict(obs, deterministic=True)[0])[0]
    return torch.cat(inputs)


@pytest.mark.parametrize("case", UNMASKED, ids=name_of)
def test_with_no_mask_the_network_gets_its_stock_input(case):
    stock = DQN if case.algorithm == "DQN" else ALGORITHMS[case.algorithm]
    name = "MlpLstmPolicy" if stock is RecurrentPPO else "MlpPolicy"
    ours = first_inputs(our_model(case, vec_env(case)))
    assert torch.equal(ours, first_inputs(stock(name, vec_env(case))))
