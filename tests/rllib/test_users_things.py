"""What is the user's is kept, or else named."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.impala.torch import impala_torch_learner
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.tune.search.variant_generator import generate_variants
from torch import nn

from actiondist import Bias
from actiondist_rllib import configure
from tests.envs import More, Pairs
from tests.rllib.helpers import learner_of, logits_of, lone_module, needs_sac, observations, quick
from tests.rllib.test_exactness import Three, first_batch, rows
from tests.rllib.test_surroundings import OwnModel
from tests.stored.programs import OwnPPO, Prior

STOCK = {"PPO": DefaultPPOTorchRLModule, "DQN": DefaultDQNTorchRLModule, "SAC": DefaultSACTorchRLModule}


def with_module(algorithm, **methods):
    return quick(algorithm).rl_module(rl_module_spec=RLModuleSpec(type("Own", (STOCK[algorithm],), methods)))


@pytest.mark.parametrize(
    ("algorithm", "method"),
    [
        *[("PPO", f"get_{stage}_action_dist_cls") for stage in ("inference", "exploration", "train")],
        ("DQN", "_forward_exploration"),
        ("DQN", "_forward_inference"),
        pytest.param("SAC", "_forward_train", marks=needs_sac),
    ],
)
def test_a_method_that_is_never_called_is_named(algorithm, method):
    with pytest.warns(UserWarning, match=f"never calls Own.{method}"):
        configure(with_module(algorithm, **{method: lambda self: None}))


def setting(name, value):
    def setup(self):
        DefaultPPOTorchRLModule.setup(self)
        setattr(self, name, value)

    return configure(with_module("PPO", setup=setup))


def test_attributes_that_clash_are_named():
    with pytest.raises(ValueError, match="self.decoder. Rename that attribute of Own"):
        lone_module(setting("decoder", nn.Linear(1, 1)), Pairs())
    with pytest.warns(UserWarning, match="ignores the action_dist_cls"):
        lone_module(setting("action_dist_cls", object), Pairs())


def test_a_public_forward_that_bypasses_the_mask():
    module = lone_module(configure(with_module("PPO", forward_inference=lambda self, batch: {})), Pairs())
    with pytest.raises(ValueError, match="forward_inference bypasses the mask"):
        module.forward_inference({"obs": observations(Pairs())})


def test_rllibs_own_masking_module_must_go():
    with pytest.raises(ValueError, match="remove that module"):
        lone_module(configure(quick().rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule))), Pairs())


@needs_sac
def test_a_sac_learners_own_loss_is_called(build):
    class Own(SACTorchLearner):
        def compute_loss_for_module(self, **kwargs):
            self.loss = super().compute_loss_for_module(**kwargs)
            return self.loss

    algorithm = build(configure(quick("SAC").learners(learner_class=Own)))
    algorithm.train()
    assert learner_of(algorithm).loss.isfinite()


def test_a_wrapped_spec_goes_through_a_dict():
    module = lone_module(configure(quick().rl_module(rl_module_spec=RLModuleSpec(OwnPPO))), Pairs())
    again = RLModuleSpec.from_dict(RLModuleSpec.from_module(module).to_dict()).build()
    assert isinstance(again, OwnPPO)
    assert again.decoder.head.param_size == 12


def test_tune_varies_the_old_stacks_model(build):
    own = {"custom_model": OwnModel, "custom_model_config": {"inputs": tune.grid_search([3, 5])}}
    for model, read, expected in [
        ({"use_lstm": tune.grid_search([False, True])}, lambda m: bool(m.get_initial_state()), [False, True]),
        (own, lambda m: m.layer.in_features, [3]),
    ]:
        config = configure(quick("PPO", "old", model=model))
        variants = [variant for _, variant in generate_variants(config.to_dict())]
        assert len(variants) == 2
        built = [build(config.copy().update_from_dict(variant)) for variant in variants[: len(expected)]]
        assert [read(algorithm.get_policy().model) for algorithm in built] == expected


def test_an_old_stack_model_keeps_its_methods_and_its_last_output(build):
    class Own(OwnModel):
        def my_method(self):
            return self.seen

        def custom_loss(self, policy_loss, loss_inputs):
            self.seen = self.last_output().shape
            return policy_loss

    algorithm = build(configure(quick("PPO", "old", model={"custom_model": Own, "custom_model_config": {"inputs": 3}})))
    algorithm.train()
    assert algorithm.get_policy().model.my_method() == (128, 12)


def test_old_stack_callbacks_keep_every_method(build):
    class Own(RLlibCallback):
        def on_env_runners_recreated(self, **kwargs):
            self.recreated = True

        def on_algorithm_init(self, **kwargs):
            self.started = True

    algorithm = build(configure(quick("PPO", "old").callbacks(Own)))
    callbacks = algorithm.callbacks
    callbacks.on_env_runners_recreated(
        algorithm=algorithm, env_runner_group=None, env_runner_indices=[], is_evaluation=False
    )
    assert (callbacks.recreated, callbacks.started) == (True, True)


def test_a_connector_builder_gets_all_its_arguments(build):
    counts = set()
    build(configure(quick().env_runners(env_to_module_connector=lambda *args: counts.add(len(args)) or [])))
    assert counts == {3}


def test_normalize_actions_after_configure(build, stack):
    config = configure(quick("PPO", stack, More, actions=gym.spaces.Box(10, 20)))
    with pytest.raises(ValueError, match="normalize_actions was set after configure"):
        build(config.environment(normalize_actions=True))
    build(configure(quick("PPO", stack)).environment(normalize_actions=True))  # which is harmless if all is discrete


class Secretive(gym.wrappers.TransformObservation):
    def __init__(self, config):
        env = Pairs(config)
        space = gym.spaces.Dict({**env.observation_space, "secret": gym.spaces.Box(0, 1, (5,))})
        super().__init__(env, lambda obs: {**obs, "secret": np.ones(5, np.float32)}, space)


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.slow
def test_removed_keys_stay_hidden_from_the_network(build, trains, filtered):
    def connectors(*args):
        space = Secretive({}).observation_space
        return [FlattenObservations(space, keys_to_remove=["secret"]), *[MeanStdFilter()] * filtered]

    if "keys_to_remove" not in inspect.signature(FlattenObservations).parameters:
        pytest.skip("this Ray removes no keys")
    config = quick(env=Secretive).env_runners(env_to_module_connector=connectors)
    algorithm = build(configure(config, logits_fn=lambda scores, obs: scores * obs["secret"][:, :1]))
    assert next(algorithm.get_module().encoder.parameters()).shape[1] == 3
    assert trains(algorithm)


def test_previous_actions_join_the_features(build, trains):
    config = quick(discrete=True).env_runners(env_to_module_connector=lambda *_: PrevActionsPrevRewards())
    algorithm = build(configure(config, logits_fn=lambda scores, obs: scores + obs["features"][:, :1]))
    assert next(algorithm.get_module().encoder.parameters()).shape[1] == 3 + 12 + 1
    assert trains(algorithm)


def test_frames_are_stacked_alike_in_the_sampler_and_the_learner(build):
    config = quick().env_runners(env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=3))
    configure(config.training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3)))
    batch, logp, _ = first_batch(build, config)
    assert (batch["obs"]["features"].shape[1:], batch["obs"]["action_mask"].shape[1:]) == ((9,), (3, 4))
    torch.testing.assert_close(batch["obs"]["features"][1, 3:6], batch["obs"]["features"][0, 6:])
    torch.testing.assert_close(logp, batch["action_logp"])


class Endless(Three):
    def reset(self, **kwargs):
        return {"x": np.zeros(1, np.float32), "action_mask": np.ones(3, np.int8)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_vtrace_targets_are_exact_where_an_episode_is_cut(build, monkeypatch):
    """With no reward, no discount and a value of 10 everywhere, every target is 10."""
    targets, vtrace = [], impala_torch_learner.vtrace_torch

    def recording(**arguments):
        result = vtrace(
            **arguments
            | {
                "values": arguments["values"] * 0 + 10,
                "bootstrap_values": torch.full_like(arguments["bootstrap_values"], 10),
            }
        )
        targets.append(result[0][arguments["discounts"] > 0])
        return result

    monkeypatch.setattr(impala_torch_learner, "vtrace_torch", recording)
    algorithm = build(configure(quick("IMPALA", env=Endless).training(gamma=1.0)))
    while not targets:
        algorithm.train()
    assert targets[0].unique().tolist() == [10]


def test_appo_with_a_banned_action(build):
    algorithm = build(configure(quick("APPO", env=Endless), transforms=[Bias([0, -np.inf, 0])]))
    for _ in range(3):
        algorithm.train()
    target = learner_of(algorithm).module["default_policy"].forward_target({"obs": rows([1, 1, 1], 1)})
    assert next(iter(target.values())).isfinite().tolist() == [[True, False, True]]


def test_dqns_target_has_its_own_copy_of_a_learned_logits_fn(build):
    algorithm = build(configure(quick("DQN"), logits_fn=Prior()))
    module, batch = learner_of(algorithm).module["default_policy"], {"obs": observations(Pairs())}
    before = [forward(batch)["qf_preds"] for forward in (module.compute_q_values, module.forward_target)]
    module.decoder.logits_fn.weight.data += 1
    torch.testing.assert_close(module.compute_q_values(batch)["qf_preds"], before[0] + 1)
    torch.testing.assert_close(module.forward_target(batch)["qf_preds"], before[1])


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bonus", torch.zeros(()))

    def forward(self, scores, obs):
        return scores + self.bonus


def test_a_rule_is_scheduled_through_the_learners_copy(build):
    rule = Scheduled()
    algorithm, obs = build(configure(quick().training(lr=0.0), logits_fn=rule)), observations(Pairs())
    before = logits_of(algorithm, obs)
    rule.bonus.fill_(5.0)  # the user's own object, of which each policy has a copy
    algorithm.learner_group.foreach_learner(
        lambda learner: learner.module["default_policy"].decoder.logits_fn.bonus.fill_(1.0)
    )
    algorithm.train()
    torch.testing.assert_close(logits_of(algorithm, obs), before + 1)
