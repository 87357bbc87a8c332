"""From a network's output and the observation to a policy, with no framework in it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from actiondist import CategoricalHead, Head, LegalIndices, MultiCategoricalHead, Ordinal
from actiondist._checks import FaultyIndices, NoLegalAction, first_true, name_row
from actiondist._stored import Stored
from actiondist._tensors import Action, Mask, as_scores, as_tensor, can_check
from actiondist.distributions._foreign import complete
from actiondist.distributions._masking import final_logits
from actiondist.heads._adopted import AdoptedHead
from actiondist.heads._axis_transforms import Transforms, as_transforms
from actiondist.heads._discrete import DiscreteHead
from actiondist.heads._head import zero_params
from actiondist.heads._padding import live_logits, with_stand_ins
from actiondist.masks._flags import map_tensors
from actiondist_gym import _rules
from actiondist_gym._features import Features, feature_keys_of
from actiondist_gym._fit import fit
from actiondist_gym._force import Force
from actiondist_gym._head_for import head_for
from actiondist_gym._mask_keys import KEY_IF_PRESENT, declared_mask, report_unseen_mask
from actiondist_gym._meter import Meter
from actiondist_gym._rows import as_rows, usable_rows
from actiondist_gym._spaces import Observation, map_leaves, parts_of
from actiondist_gym._table import ActionTable

OnError = Callable[[ValueError], object]
_Step = Callable[[Tensor, Observation, Tensor | None], Tensor]


class Decoder(Stored, nn.Module):
    """All that an adapter needs: it splits an observation into features and a mask, and applies the user's rules.

    Build a network from `feature_space` to `head.param_size`, feed it `features(obs)`, and call the decoder on its
    output. The functions that you pass get the observation as a batch of tensors, and whatever they or the head
    learn is among the decoder's parameters.

    Args:
        observation_space: The environment's.
        action_space: The environment's.
        head: By default what `head_for` gives.
        transforms: For the default head.
        mask_key: The observation's key for the mask. The default may be absent, and None ignores any mask.
        mask_fn: `mask_fn(obs)` gives the mask. If the observation has one too, both apply.
        logits_fn: `logits_fn(scores, obs)` edits the network's output, before transforms and mask.
        force: Takes an action whenever a condition holds.
        feature_keys: The observation's keys that the network sees; by default all but the mask's.

    Attributes:
        head: The head, in the action space's coordinates.
        feature_space: The Box that `features` gives values from.
        feature_keys: The keys of the features, or None if the observation has no keys.
        mask_key: The mask's key, or None if the observation holds no mask.

    Examples:
        >>> from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
        >>> decoder = Decoder(Dict(speed=Box(0, 1), action_mask=MultiBinary(3)), Discrete(3))
        >>> obs = {"speed": [0.5], "action_mask": [1, 0, 1]}
        >>> decoder.features(obs), decoder(torch.ones(3), obs)
        (tensor([0.5000]), tensor([1., -inf, 1.]))
    """

    KEY_IF_PRESENT = KEY_IF_PRESENT
    """The default of `mask_key`, for an adapter to pass on."""

    _features: Features
    _wants_mask: bool
    _has_rules: bool
    _is_ours: bool
    _table: ActionTable | None
    _meter: Meter

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        head: Head | None = None,
        transforms: Transforms = (),
        mask_key: str | None = KEY_IF_PRESENT,
        mask_fn: Callable[[Observation], Mask] | None = None,
        logits_fn: Callable[[Tensor, Observation], Tensor] | None = None,
        force: Force | None = None,
        feature_keys: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        transforms = as_transforms(transforms)
        if head is not None and transforms:
            raise ValueError("A head brings its own transforms. Pass them to the head, and not beside it.")
        for name, value in (("mask_fn", mask_fn), ("logits_fn", logits_fn), ("force", force)):
            if value is not None and not (isinstance(value, Force) if name == "force" else callable(value)):
                raise TypeError(f"{name} must be a {'Force' if name == 'force' else 'Callable'}, not {value!r}.")
        self.observation_space, self.action_space = observation_space, action_space
        self.mask_fn, self.logits_fn, self.force = mask_fn, logits_fn, force
        mask_space = declared_mask(observation_space, mask_key, other_source=mask_fn is not None)
        self.mask_key = None if mask_space is None else mask_key
        self.feature_keys = feature_keys_of(observation_space, self.mask_key, feature_keys)
        self._features, self._table = Features(observation_space, self.feature_keys), None
        self.feature_space, self._meter = self._features.space, Meter()
        self._wants_mask = mask_key is not None and mask_space is None
        self._has_rules = any(rule is not None for rule in (mask_fn, logits_fn, force))
        if mask_fn is not None and getattr(head, "follows_paths", False):
            mask_space = None  # its mask may hold functions
        elif mask_fn is not None:
            given = _rules.call("mask_fn", mask_fn, probe := _rules.probe(observation_space))
            if not isinstance(given, LegalIndices):
                mask_space = _rules.row_space(self._given_mask(probe), action_space)
            elif self.mask_key is not None and given.indices is probe[self.mask_key]:
                raise ValueError(f"obs[{mask_key!r}] is also read as flags. If it holds indices, pass mask_key=None.")
            elif mask_space is None and (head is None or given.indices.dim() <= 2):
                mask_space = _rules.row_space(given, action_space)
            else:
                _rules.check_rows_of(given)
        if head is None:
            self.head = head_for(action_space, mask_space=mask_space, transforms=transforms)
        else:
            self.head = fit(head, action_space, mask_space)
        kinds = {type(module) for module in self.head.modules() if isinstance(module, Head)}
        self._is_ours = AdoptedHead not in kinds and all(kind.__module__.startswith("actiondist") for kind in kinds)

    def _arguments(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "head", "mask_fn", "logits_fn", "force", "feature_keys")
        mask_key = KEY_IF_PRESENT if self._wants_mask else self.mask_key
        return {name: getattr(self, name) for name in names} | {"mask_key": mask_key}

    def features(self, obs: Observation) -> Tensor:
        """What the network sees: a lone image as it is, or else the features one-hot where discrete, and joined."""
        return self._features(obs)

    def forward(
        self,
        params: Tensor,
        obs: Observation,
        *,
        action: Action = None,
        greedy: bool = False,
        live: Tensor | None = None,
        on_error: OnError | None = None,
    ) -> Tensor:
        """The final logits for the network's output, with any batch shape.

        Args:
            params: Shaped `(..., head.param_size)`.
            obs: With the same batch dimensions.
            action: In a learner, the stored action. A head that follows paths gives the logits along its path.
            greedy: With no `action`, such a head takes the greedy path, and not one that it draws.
            live: False in rows that do not count, such as padding and final observations. They get
                `head.padding_logits`, and neither the head nor the user's functions see them.
            on_error: For a caller that cannot tell which rows count. Those that have no legal action are then
                taken not to, and this function gets the error, which otherwise is raised.
        """
        params = as_scores(params, self.head.param_size, "The model's output")
        rows = params.dim() - 1
        action = map_tensors(lambda a: a.reshape(-1, *a.shape[rows:]), action) if self.head.follows_paths else None
        return self._by_rows(functools.partial(self._logits, action, greedy), params, obs, live, on_error)

    def distribution(self, logits: Tensor) -> Any:
        """The head's distribution. If it has no closed form for its entropy or KL, a sample estimates them."""
        return complete(self.head.distribution(logits))

    def policy(self, params: Tensor, obs: Observation) -> Any:
        """Both stages at once, for a framework that stores no logits."""
        params = as_scores(params, self.head.param_size, "The model's output")
        checks_itself = self._is_ours or isinstance(self.head, DiscreteHead)
        if params.dim() != 2 or not (checks_itself or self.head.follows_paths):
            return self.distribution(self(params, obs))
        obs = self._rows(obs, params)
        with _advice():
            params = _rules.edit(self.logits_fn, params, obs)
            return complete(self.head(params, self._mask(params, obs, None)))

    @property
    def table(self) -> ActionTable:
        """The actions by number: its `size`, `action(index)`, `index(action)`, `policy(q, epsilon)` and `log_probs`."""
        self._table = self._table or ActionTable(self.action_space, self.head)
        return self._table

    @property
    def meter(self) -> Meter:
        """For the metrics: `add(decoder.distribution, logits)` as the policy acts, then `read().metrics()`."""
        return self._meter

    def q_values(
        self, q: Tensor, obs: Observation, *, live: Tensor | None = None, on_error: OnError | None = None
    ) -> Tensor:
        """Edits Q-values `(..., table.size)`, and makes them -inf where illegal. Rows that do not count are kept."""
        self.table.check_only_masks(self.head)
        return self._by_rows(self._q_values, as_scores(q, self.table.size, "The Q-values"), obs, live, on_error)

    def rehearse(self, *, q_values: bool = False) -> None:
        """Tries the user's functions on a made-up batch, so that a fault shows before the first step."""
        obs, params = _rules.probe(self.observation_space), zero_params(self.head, _rules.PROBE_ROWS)
        scores = params.new_zeros(len(params), self.table.size) if q_values else params
        if q_values:
            self.table.check_only_masks(self.head)
        _rules.edit(self.logits_fn, scores, obs)
        with contextlib.suppress(NoLegalAction):  # only shapes count here, not values
            self._mask(params, obs, None)

    @property
    def changes_nothing(self) -> bool:
        """Whether a network's output already is the final logits."""
        head = self.head
        plain = type(head) in (CategoricalHead, MultiCategoricalHead) and "logits" not in vars(head)
        return plain and not head.get_submodule("transforms.steps") and self.mask_key is None and not self._has_rules

    def start_near_uniform(self, network: Any) -> None:
        """Shrinks a network's last layer if the head is ordinal, whose logits are a running sum of that layer's."""
        layers = [m for m in getattr(network, "modules", list)() if isinstance(m, (nn.Linear, nn.Conv2d))]
        is_ordinal = any(isinstance(module, Ordinal) for module in self.head.modules())
        if layers and is_ordinal and not self.head.follows_paths:
            weight, bias = layers[-1].weight.data, layers[-1].bias
            weight.copy_(0.01 * nn.functional.normalize(weight.flatten(1)).view_as(weight))
            if bias is not None:
                bias.data.zero_()

    def check_stored(self, log_prob: Tensor, actions: Action, *, offline: bool = False) -> None:
        """Raises if a learner finds one of its stored actions illegal, which would make its loss infinite."""
        if not can_check(log_prob) or math.isfinite(log_prob.detach().sum()) or log_prob.isfinite().all():
            return
        row = tuple(first_true(~log_prob.isfinite()))
        action = map_tensors(lambda values: values[row].tolist(), actions)
        raise ValueError(
            f"The offline data holds the action {action} where the mask, or Force, makes it illegal. Its loss would "
            "be infinite: drop such steps from the data, or correct their masks."
            if offline
            else f"The stored action {action} is illegal under the mask that the learner computes, so its loss would "
            "be infinite. Force's when, mask_fn, and any -inf from logits_fn or a transform must depend on the "
            "observation alone: not on chance, a schedule or the network's scores. For a coin or a schedule, use "
            "ForceActions. Or else something changed the action or the observation after it was taken."
        )

    def check_environment(self, env: Any = None, info: Any = None) -> None:
        """Raises or warns if the observation has no mask, while an environment or its info seems to give one."""
        if self._wants_mask:
            report_unseen_mask(env, info, has_other=self.mask_fn is not None)

    def _rows(self, obs: Observation, params: Tensor) -> Observation:
        """What is needed of the observation, as tensors with one batch dimension."""
        if self._has_rules:
            return as_rows(obs, self.observation_space, params)
        key = self.mask_key
        return {} if key is None else {key: as_rows(obs[key], (parts_of(self.observation_space) or {})[key], params)}

    def _by_rows(
        self, step: _Step, scores: Tensor, obs: Observation, live: Tensor | None, on_error: OnError | None
    ) -> Tensor:
        batch, obs = scores.shape[:-1], self._rows(obs, scores)
        scores = scores.reshape(-1, scores.shape[-1])
        if live is not None:
            live = as_tensor(live, scores.device).bool().reshape(-1)
            live = None if can_check(live) and live.all() else live
        if on_error is None:
            with _advice():
                result = step(scores, obs, live)
        else:
            result = self._tolerate(step, scores, obs, live, on_error)
        return result if len(batch) == 1 else result.view(*batch, result.shape[-1])

    def _tolerate(
        self, step: _Step, scores: Tensor, obs: Observation, live: Tensor | None, on_error: OnError
    ) -> Tensor:
        fault = NoLegalAction if self._is_ours else ValueError  # of another head we can only see that it fails

        def run(rows: Tensor | None) -> Tensor:
            result = step(scores, obs, rows)
            is_unchecked = not self._is_ours and step != self._q_values and can_check(result)
            if is_unchecked and self.distribution(result.detach()).entropy().isnan().any():
                raise NoLegalAction("The head's distribution is NaN.")
            return result

        def works(rows: Tensor) -> bool:
            with contextlib.suppress(fault), torch.no_grad():
                return run(rows) is not None
            return False

        try:
            with _advice():
                return run(live)
        except fault as error:
            on_error(error)
        params = scores if step != self._q_values else scores.new_zeros(len(scores), self.head.param_size)
        rows = ~self.head.is_empty(params, self._given_mask(obs))
        return run(usable_rows(works, rows if live is None else rows & live))

    def _logits(self, action: Action, greedy: bool, params: Tensor, obs: Observation, live: Tensor | None) -> Tensor:
        obs = obs if live is None else with_stand_ins(obs, live)
        return self._masked(_rules.edit(self.logits_fn, params, obs), obs, live, action, greedy)

    def _q_values(self, q: Tensor, obs: Observation, live: Tensor | None) -> Tensor:
        obs = obs if live is None else with_stand_ins(obs, live)
        edited = _rules.edit(self.logits_fn, q, obs)
        logits = self._masked(q.new_zeros(q.shape[0], self.head.param_size), obs, live)
        legal = self.table.log_probs(self.distribution(logits), q) > -math.inf
        if live is not None:
            edited, legal = torch.where(live.unsqueeze(-1), edited, q), legal | ~live.unsqueeze(-1)
        return final_logits(edited, legal, (self.table.size,), "raise", True)

    def _masked(
        self, params: Tensor, obs: Observation, live: Tensor | None, action: Action = None, greedy: bool = False
    ) -> Tensor:
        none_live = live is not None and can_check(live) and not live.any()  # so no row could stand in
        mask = None if none_live else self._mask(params, obs, live)
        logits = live_logits(self.head, params, mask, live, action, greedy)
        if not self._is_ours and can_check(logits):  # its distribution may have no checks, or have them switched off
            broken = logits.isnan().any(-1) | logits.isneginf().all(-1)
            if broken.any() and (empty := broken & self.head.is_empty(params, mask)).any():
                raise NoLegalAction(f"No legal action in {name_row(first_true(empty))}.")
        return logits

    def _mask(self, params: Tensor, obs: Observation, live: Tensor | None) -> Mask:
        if not self._is_ours and (key := self.mask_key) is not None:
            map_leaves(_rules.check_within, obs[key], (parts_of(self.observation_space) or {})[key])
        mask = self._given_mask(obs)
        return mask if self.force is None else _rules.narrow(self.force, self.head, mask, obs, params, live)

    def _given_mask(self, obs: Observation) -> Mask:
        given = None if self.mask_key is None else obs[self.mask_key]
        if self.mask_fn is None:
            return given
        computed = _rules.call("mask_fn", self.mask_fn, obs)
        return computed if given is None else _rules.both(given, computed, self.mask_key)


@contextlib.contextmanager
def _advice() -> Iterator[None]:
    try:
        yield
    except FaultyIndices:
        raise
    except NoLegalAction as error:
        raise NoLegalAction(
            f"The mask leaves no legal action on a live step, or forbids the forced one. {error} "
            "actiondist_gym.CheckMask finds the step."
        ) from None
