"""The old stack's model around RLlib's own, or the user's. It gives final logits."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from gymnasium import Space, spaces
from ray.rllib.connectors.registry import register_connector
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.space_utils import flatten_space
from torch import Tensor, nn

from actiondist import MultiCategorical
from actiondist_gym import Decoder
from actiondist_rllib._batches import Observation, features_of, own_features, pointing_to_flatten
from actiondist_rllib._compat import has_default_filters, policy_layers
from actiondist_rllib._float64 import Path, float64_paths, rounded
from actiondist_rllib._permanent import permanent
from actiondist_rllib._settings import Options, input_space
from actiondist_rllib.old_stack._distribution import ModelDistribution
from actiondist_rllib.old_stack._policy import CopyObservation, refuse_actions, refuse_unguarded, unrounded

DISTRIBUTION = "actiondist_final_logits"


class FinalLogits(ModelDistribution):
    def __init__(self, inputs: Any, model: HeadModel) -> None:
        super().__init__(inputs, model)
        self.decoder = model.decoder
        self.errors = model.actiondist_errors
        self.dist = self.decoder.distribution(self.decoder.padding.fill_logits(self.inputs))

    def _act(self, action: Tensor) -> Tensor:
        if self.model.actiondist_is_ready and not self.errors and not torch.is_grad_enabled():
            self.decoder.meter.add(self.decoder.distribution, self.inputs)
        return super()._act(action)

    @staticmethod
    def required_model_output_shape(action_space: Space[Any], model_config: Any) -> int:
        return 1  # unused: the width depends on the mask, so HeadModel sets its own


@permanent
class Inner:
    """Carries the options in a model's config."""

    options: Options
    model_config: dict[str, Any] = {}  # where format 1 kept the inner model's settings

    by_policy: dict[str, bool] = {}  # if this is the shared model: whether each policy should have had its own

    def __init__(self, options: Options, by_policy: dict[str, bool]) -> None:
        self.__setstate__({"options": options, "by_policy": by_policy})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A name is all that RLlib stores, so whoever unpickles a config must learn what it stands for.
        ModelCatalog.register_custom_action_dist(DISTRIBUTION, FinalLogits)
        register_connector(CopyObservation.__name__, CopyObservation)


@permanent
class HeadModel(TorchModelV2, nn.Module):
    """Whatever it does not define is the inner model's."""

    actiondist_errors: list[ValueError] = []  # of the last pass; they matter only if the policy acts on it
    actiondist_is_ready = False  # the dummy batches are over
    flattens = True

    def __init__(
        self,
        obs_space: Space[Any],
        action_space: Space[Any],
        num_outputs: int,
        model_config: dict[str, Any],
        name: str,
        **_: Any,  # also in custom_model_config, which is the only place that an LSTM wrapper leaves them
    ) -> None:
        nn.Module.__init__(self)
        ours, wrapped = model_config["custom_model_config"], model_config["use_lstm"] or model_config["use_attention"]
        if wrapped or "inner" not in ours or not model_config["_disable_preprocessor_api"]:
            raise ValueError("The model's settings changed after configure(), which would lose the mask. Call it last.")
        options = ours["inner"].options
        refuse_actions(action_space, options.head)
        refuse_unguarded()
        self.decoder: Decoder = options.decoder(obs_space, action_space)
        self.decoder.rehearse()
        logits = self.decoder.padding.logits
        if options.vtrace and not reads_as_plain(self.decoder, logits):
            raise ValueError(
                "On the old API stack, APPO and IMPALA take only Discrete actions, or independent axes that count "
                "from 0. Use the new stack, or wrap the environment in FlattenActions."
            )
        TorchModelV2.__init__(self, obs_space, action_space, len(logits), model_config, name)
        config = {**model_config, **ours["inner"].model_config, **ours.get("inner_settings", {})}
        self.flattens, width = options.flatten, self.decoder.head.param_size
        if self.flattens and config["custom_model"] is None:
            _warn_of_flattened_images(self.decoder)
        with pointing_to_flatten("The model", self.decoder, self.flattens and config["custom_model"] is not None):
            features = input_space(self.decoder, config, self.flattens)
            self.network = ModelCatalog.get_model_v2(features, action_space, width, config, "torch", name)
        if config["custom_model"] is None:  # a user's own weights are theirs to initialise
            self.decoder.start_near_uniform(policy_layers(self.network))
        self.view_requirements = {**self.network.view_requirements, "obs": ViewRequirement(space=obs_space)}
        self.time_major = self.network.time_major

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "network":
                raise
            return getattr(self.network, name)

    @functools.cached_property
    def actiondist_float64_paths(self) -> list[Path]:
        return float64_paths(self.decoder.observation_space)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("actiondist_")}

    def forward(self, input_dict: Any, state: list[Tensor], seq_lens: Any) -> tuple[Tensor, list[Tensor]]:
        obs = unrounded(input_dict, self.actiondist_float64_paths)
        params, state_out = self.actiondist_scores(input_dict, obs, state, seq_lens)  # RLlib gave us a copy
        # Only a training batch is padded. Other callers pass made-up lengths, such as one for each key of a Dict.
        live = self._live_rows(params, seq_lens) if "actions" in input_dict and "seq_lens" in input_dict else None
        errors: list[ValueError] = []
        logits = self.decoder(params, obs, live=live, on_error=errors.append)
        self.actiondist_errors = errors
        if self.actiondist_is_ready and torch.is_grad_enabled() and "actions" in input_dict and self.training:
            if errors:
                raise errors[0]
            actions = torch.as_tensor(input_dict["actions"], device=logits.device)
            log_prob = FinalLogits(logits.detach(), self).logp(actions)
            self.decoder.check_stored(log_prob if live is None else log_prob.where(live, 0.0), actions)
        return logits, state_out

    def actiondist_scores(
        self, input_dict: Any, obs: Observation, state: list[Tensor], seq_lens: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """The inner model's output. It puts the features of `obs` in `input_dict`."""
        obs = rounded(obs, self.actiondist_float64_paths)
        input_dict["obs"] = features_of(self.decoder, obs, self.network.obs_space, self.flattens)
        with pointing_to_flatten(
            type(self.network).__name__, self.decoder, self.flattens and not self.actiondist_is_ready
        ):
            return self.network(input_dict, state, seq_lens)

    def _live_rows(self, params: Tensor, seq_lens: Any) -> Tensor | None:
        """LSTMs pad their sequences, and so does V-trace. An export gets a made-up training batch, which has none."""
        if seq_lens is None or not 0 < len(seq_lens) < len(params) or torch.onnx.is_in_onnx_export():
            return None
        steps = torch.arange(len(params) // len(seq_lens), device=params.device)
        live = steps < torch.as_tensor(seq_lens, device=params.device).unsqueeze(-1)
        return (live.T if self.time_major else live).reshape(-1)

    def value_function(self) -> Tensor:
        return self.network.value_function()

    def get_initial_state(self) -> list[Any]:
        return self.network.get_initial_state()

    def custom_loss(self, policy_loss: Any, loss_inputs: Any) -> Any:
        return self.network.custom_loss(policy_loss, loss_inputs)

    def metrics(self) -> dict[str, Any]:
        return self.network.metrics()


def _warn_of_flattened_images(decoder: Decoder) -> None:
    parts = flatten_space(own_features(decoder, decoder.observation_space, spaces.Dict))
    if len(parts) > 1 and any(has_default_filters(part.shape) for part in parts):
        warnings.warn(
            "configure() joins an image with the other features, for an MLP. For RLlib's own model with a CNN for each "
            "image, pass configure(config, flatten=False).",
            stacklevel=1,
        )


def reads_as_plain(decoder: Decoder, logits: Tensor) -> bool:
    """APPO and IMPALA cut a MultiDiscrete's logits into axes and take a softmax of each, whatever the distribution."""
    space = decoder.action_space
    if not isinstance(space, spaces.MultiDiscrete):
        return isinstance(space, (spaces.Discrete, spaces.Box))
    if space.nvec.ndim != 1 or space.start.any() or len(logits) != space.nvec.sum() or not logits.isfinite().all():
        return False
    scores = torch.linspace(-1.0, 2.0, len(logits))
    plain = MultiCategorical(scores, space.nvec.tolist())
    return torch.allclose(decoder.distribution(scores).log_prob(plain.mode), plain.log_prob(plain.mode))
