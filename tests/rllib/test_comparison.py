"""The sampler, the environment, the learner, the metrics and the served policy, compared over all pairs of features.

The environment keeps a log of its own, and hooks on the network's layers record what goes in and out of it.
"""

import logging
import re
import threading

import numpy as np
import onnxruntime
import pytest
import torch
import tree
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.policy import Policy
from torch import nn

from actiondist_rllib import load_policy
from tests.all_pairs import name_of
from tests.market import ITEMS, LENGTH, assert_metrics_count, assert_rows_among, read_log, whole_episodes
from tests.marks import slow_except
from tests.rllib.combinations import CASES, Case, our_config, refusals_of, stock_config
from tests.rllib.helpers import IS_RAY_2_48, learner_of

WORKING = [case for case in CASES if not refusals_of(case)]
REFUSED = [case for case in CASES if refusals_of(case)]
UNMASKED = [
    case._replace(mask=None, actions="item", remote=False)
    for case in WORKING
    if case.connectors
    not in (["actions", "frames"], ["frames", "flatten"], ["flatten", "frames"])  # which stock RLlib cannot run
]

# What `make test` runs.
SAMPLE = [
    Case("IMPALA", remote=True, dtype="float64", mask="observation", first="actions", second="filter"),
    Case("old_IMPALA", dtype="float64", actions="amount", mask="mask_fn", lstm=True),
    Case("IMPALA", dtype="int32", mask="mask_fn", first="filter", second="own", agents=True),
]
UNMASKED_SAMPLE = [Case(dtype="float64", first="filter", second="own")]


class Tap:
    """Records the rows that enter a network's first layers, and the scores that leave its last."""

    def __init__(self, network):
        self.inputs = []
        self.scores = []
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(self._record)
            if isinstance(layer, (nn.Linear, nn.LSTM, nn.Conv2d)):
                layer.register_forward_pre_hook(self._record_input)

    def _record_input(self, layer, inputs):
        if isinstance(layer, nn.Conv2d):
            self.inputs.append(inputs[0].detach().flatten(1).clone())
        elif inputs[0].shape[-1] < 256:  # which is the width of every hidden layer
            self.inputs.append(inputs[0].detach().flatten(0, -2).clone())

    def _record(self, layer, inputs, output):
        if layer.out_features in (ITEMS, 2):
            self.scores.append(output.detach().flatten(0, -2).clone())


def network_of(runner):
    if hasattr(runner, "module"):
        module = runner.module
        return module if isinstance(module, nn.Module) else module["shared"]
    (policy,) = runner.policy_map.values()
    return policy.model


def on_sampler(algorithm, function):
    """Calls it with the one env runner that samples."""
    is_local = algorithm.config.num_env_runners == 0
    (result,) = algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=is_local)
    return result


def install_tap(runner):
    runner.tap = Tap(network_of(runner))


def hold_filters_still(runner):
    if hasattr(runner, "module"):
        for connector in runner._env_to_module.connectors:
            connector._update_stats = False
        runner._env_runner_state_server = None  # from which it would pull a newer state
        return
    for policy in runner.policy_map.values():
        policy.agent_connectors.in_eval()


def skip_if_rllib_cannot_play(case):
    """For several agents, `sample(num_episodes=...)` of Ray 2.48 runs the connectors twice on the last observation."""
    if case.agents and "actions" in case.connectors and IS_RAY_2_48:
        pytest.skip("PrevActionsPrevRewards then fails, also in stock RLlib")


def play_greedily(runner):
    """Returns the network's inputs and scores, and the actions that were stored."""
    runner.tap.inputs.clear()
    runner.tap.scores.clear()
    if hasattr(runner, "module"):
        episodes = runner.sample(num_episodes=2, explore=False)
        if hasattr(episodes[0], "agent_episodes"):
            episodes = [each for episode in episodes for each in episode.agent_episodes.values()]
        actions = [episode.get_actions() for episode in episodes]
    else:
        for policy in runner.policy_map.values():
            policy.config["explore"] = False
        actions = []
        while sum(map(len, actions)) < 6 * LENGTH:
            actions += [batch["actions"] for batch in runner.sample().as_multi_agent().policy_batches.values()]
    return torch.cat(runner.tap.inputs), torch.cat(runner.tap.scores), np.concatenate(actions)


def watch_first_loss(algorithm, case):
    """A list that gets the learner's and the sampler's log-probabilities, from before any update.

    DQN and SAC store none, so for them it gets the network's input.
    """
    seen = []
    if case.is_old:
        (policy,) = algorithm.env_runner.policy_map.values()
        loss = policy.loss

        def watched_loss(model, dist_class, batch):
            if not seen:
                logp = dist_class(model(batch)[0], model).logp(batch["actions"]).detach()
                is_live = batch["rewards"] != 0
                stored = batch.get("action_logp")
                if stored is None:  # APPO keeps only the logits
                    stored = dist_class(batch["action_dist_inputs"], model).logp(batch["actions"])
                seen.append((logp[is_live], stored[is_live]))
            return loss(model, dist_class, batch)

        policy.loss = watched_loss
        return seen

    learner = learner_of(algorithm)
    (module,) = learner.module.values()
    tap = Tap(module)
    compute_loss = learner.compute_loss_for_module

    def watched(*, batch, fwd_out, **kwargs):
        if not seen and case.replays:
            seen.append(tap.inputs[0][: batch["actions"].numel()][batch["rewards"].flatten() != 0])
        elif not seen:
            policy = module.get_train_action_dist_cls().from_logits(fwd_out["action_dist_inputs"].detach())
            is_live = batch["loss_mask"]
            seen.append((policy.logp(batch["actions"])[is_live], batch["action_logp"][is_live]))
        return compute_loss(batch=batch, fwd_out=fwd_out, **kwargs)

    learner.compute_loss_for_module = watched
    return seen


def watch_first_update(algorithm, case):
    """An event that is set once it is safe to save.

    Adam creates its state in its first step, and RLlib fails to save while a learner's thread is doing that.
    """
    has_updated = threading.Event()
    if case.is_old:  # which has no Learner to watch
        has_updated.set()
        return has_updated

    learner = learner_of(algorithm)
    apply_gradients = learner.apply_gradients

    def watched(gradients):
        apply_gradients(gradients)
        has_updated.set()

    learner.apply_gradients = watched
    return has_updated


def centred(scores):
    """DQN's last layer gives its Q-values only up to a constant in each row."""
    return scores - scores.mean(-1, keepdim=True)


def assert_serves(policy, episodes, scores):
    for episode in episodes:
        policy.reset()
        for step in episode:
            assert_rows_among(centred(policy.scores(step.obs)[None]), centred(scores), tolerance=1e-5)
            np.testing.assert_allclose(policy.act(step.obs), step.action, rtol=1e-5)


def assert_exports(policy, episodes, path):
    policy.export_onnx(path)
    session = onnxruntime.InferenceSession(path)
    state_inputs = [each for each in session.get_inputs() if each.name.startswith("state_in")]
    for episode in episodes:
        state = {each.name: np.zeros([1, *each.shape[1:]], np.float32) for each in state_inputs}
        for step in episode:
            inputs = {".".join(keys) or "obs": values[None] for keys, values in tree.flatten_with_path(step.obs)}
            actions, *next_state = session.run(None, inputs | state)
            np.testing.assert_allclose(actions[0], step.action, rtol=1e-4)
            state = dict(zip(state, next_state, strict=True))


@pytest.mark.parametrize("case", slow_except(SAMPLE + WORKING, SAMPLE[-1]), ids=name_of)
def test_all_agree(build, case, tmp_path):
    algorithm = build(our_config(case, log=str(tmp_path)))
    if case.is_old:  # whose remote workers start with weights of their own
        algorithm.env_runner_group.sync_weights()
    on_sampler(algorithm, install_tap)
    first_loss = watch_first_loss(algorithm, case)
    has_updated = watch_first_update(algorithm, case)

    for _ in range(30):  # APPO and IMPALA sample and learn in the background
        result = algorithm.train()
        if (tmp_path / "steps.pkl").exists() and not case.bare:
            (metrics,) = result["actiondist"].values()
            assert_metrics_count(metrics, read_log(tmp_path))
        if first_loss:
            break
    if case.replays:
        assert_rows_among(first_loss[0], on_sampler(algorithm, lambda runner: torch.cat(runner.tap.inputs)), 0)
    else:
        torch.testing.assert_close(*first_loss[0], atol=1e-4, rtol=0)

    skip_if_rllib_cannot_play(case)
    assert has_updated.wait(timeout=60)
    checkpoint = save_what_the_sampler_has(algorithm, tmp_path / "checkpoint")
    (tmp_path / "steps.pkl").unlink(missing_ok=True)
    _, scores, chosen = on_sampler(algorithm, play_greedily)
    steps = read_log(tmp_path)
    taken = torch.tensor(np.array([step.action for step in steps])).reshape(-1, 1)
    assert_rows_among(torch.tensor(chosen[-LENGTH:]).reshape(-1, 1), taken, 0)

    if case.bare:
        with pytest.raises(ValueError, match="not trained through configure"):
            load_policy(checkpoint)
        return
    episodes = whole_episodes(steps)
    agent = episodes[-1][0].agent
    episodes = [episode for episode in episodes if episode[0].agent == agent][-2:]
    policy = load_policy(checkpoint, agent_id=agent)
    assert_serves(policy, episodes, scores)
    if set(case.connectors) <= {"filter", "flatten"}:
        assert_exports(policy, episodes, tmp_path / "policy.onnx")
    else:
        with pytest.raises(ValueError, match="only MeanStdFilter can be exported"):
            policy.export_onnx(tmp_path / "policy.onnx")


def save_what_the_sampler_has(algorithm, folder):
    """The weights go from the checkpoint to the sampler, which lags behind a learner in a thread. Filters do not."""
    algorithm.env_runner_group.foreach_env_runner(hold_filters_still)
    config = algorithm.config
    if config.num_env_runners and not config.enable_rl_module_and_learner:
        algorithm.train()  # which merges what was counted while the last iteration ended
    elif config.num_env_runners and isinstance(config, IMPALAConfig):  # which merges only now and then
        algorithm.env_runner_group.sync_env_runner_states(
            config=config,
            env_to_module=algorithm.env_to_module_connector,
            module_to_env=algorithm.module_to_env_connector,
        )
    algorithm.save(str(folder))
    if config.enable_rl_module_and_learner:
        (path,) = (each for each in (folder / "learner_group/learner/rl_module").iterdir() if each.is_dir())
        on_sampler(algorithm, lambda runner: network_of(runner).restore_from_path(path))
    else:
        weights = {name: policy.get_weights() for name, policy in Policy.from_checkpoint(str(folder)).items()}
        on_sampler(algorithm, lambda runner: runner.set_weights(weights))
    return folder


def always_pick_the_last_item(network):
    for layer in network.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == ITEMS:
            layer.weight.data.zero_()
            layer.bias.data.copy_(torch.arange(ITEMS))


def inputs_under(algorithm):
    always_pick_the_last_item(network_of(algorithm.env_runner))
    install_tap(algorithm.env_runner)
    return play_greedily(algorithm.env_runner)[0]


@pytest.mark.parametrize("case", slow_except(UNMASKED_SAMPLE + UNMASKED, *UNMASKED_SAMPLE), ids=name_of)
def test_with_no_mask_the_network_gets_its_stock_input(build, case):
    skip_if_rllib_cannot_play(case)
    connectors = case.connectors
    if connectors == ["filter", "frames"]:  # which stock RLlib runs only for one agent
        case = case._replace(agents=False)
    if connectors == ["actions", "filter"]:  # RLlib's filter does not take that Dict
        connectors = ["actions", "flatten", "filter"]
    elif "actions" in connectors and connectors[-1] != "flatten":  # and its encoders take none
        connectors = [*connectors, "flatten"]
    env_config = {"weather_map": "frames" in connectors}  # it stacks only images
    stock_case = case
    if case.dtype == "int32" and not case.is_old:  # its encoders take no integers, and its filter would round to them
        stock_case = case._replace(dtype="whole float32")
    stock = stock_config(stock_case, connectors, **env_config)

    # The check would take a step of its own.
    ours = inputs_under(build(our_config(case, **env_config).environment(disable_env_checking=True)))
    theirs = inputs_under(build(stock.environment(disable_env_checking=True)))
    torch.testing.assert_close(ours, theirs, check_dtype=False)


@pytest.mark.filterwarnings("error:.*comes after FrameStacking", "error:.*cannot replay")
@pytest.mark.parametrize("case", slow_except(REFUSED), ids=name_of)
def test_what_cannot_work_is_refused(build, case, caplog):
    """If a remote env runner cannot be built, RLlib logs its error, and then raises one of its own."""
    logger = logging.getLogger("ray.rllib.env.env_runner_group")
    logger.addHandler(caplog.handler)
    with pytest.raises((ValueError, UserWarning, IndexError)) as error:
        build(our_config(case)).train()
    logger.removeHandler(caplog.handler)
    (pattern,) = refusals_of(case)
    assert re.search(pattern, caplog.text if error.type is IndexError else str(error.value))
