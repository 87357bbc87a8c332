"""From a network's output and the observation to a policy, with no framework in it.

A step goes like this:

    network's output -> logits_fn ----------------------> head.logits -> final logits -> head.distribution
    observation      -> its mask, and mask_fn -> Force ---^
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from actiondist import ActionDistribution, Head, InvalidInput, LegalIndices, NoLegalAction, Ordinal
from actiondist._errors import first_true
from actiondist._nested import map_tensors
from actiondist._stored import Stored
from actiondist.authoring import Action, Mask, as_scores, can_check
from actiondist.distributions._foreign import as_policy
from actiondist.distributions._masking import final_logits
from actiondist.heads._axis_transforms import Transforms, as_transforms
from actiondist.heads._categorical import is_bare_softmax
from actiondist.heads._head import spec_of
from actiondist.heads._padding import live_logits
from actiondist.heads._spec import zero_params
from actiondist_gym import _head_checks, _rules
from actiondist_gym._features import Features, feature_keys_of
from actiondist_gym._fit import fit
from actiondist_gym._force import Force
from actiondist_gym._head_for import head_for
from actiondist_gym._mask_keys import KEY_IF_PRESENT, declared_mask, report_unseen_mask
from actiondist_gym._meter import Meter
from actiondist_gym._packed_spaces import check_mask_keys
from actiondist_gym._padding import Padding
from actiondist_gym._rows import OnError, Rows, compute_rows, flatten_live, flatten_observation, with_advice
from actiondist_gym._spaces import is_continuous, leaves_of, map_leaves
from actiondist_gym._spread_masks import gather, keys_of_mask
from actiondist_gym._table import ActionTable
from actiondist_gym._types import Info, Observation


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
        mask_keys: The top-level keys that hold the mask. They are several if `PackActions` has spread a nested one,
            and the functions that you pass then find it under `mask_key` as well.

    Examples:
        >>> from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
        >>> decoder = Decoder(Dict(speed=Box(0, 1), action_mask=MultiBinary(3)), Discrete(3))
        >>> obs = {"speed": [0.5], "action_mask": [1, 0, 1]}
        >>> decoder.features(obs), decoder(torch.ones(3), obs)
        (tensor([0.5000]), tensor([1., -inf, 1.]))
    """

    KEY_IF_PRESENT = KEY_IF_PRESENT
    """The default of `mask_key`, for an adapter to pass on."""

    _derived = (
        "mask_keys",
        "_features",
        "_observed_mask_space",
        "_wants_mask",
        "_has_rules",
        "_head_checks_masks",
        "_head_becomes_uniform",
        "_table",
        "_meter",
        "_padding",
    )

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        head: Head | None = None,
        transforms: Transforms = (),
        mask_key: str | None = KEY_IF_PRESENT,
        mask_fn: _rules.MaskFn | None = None,
        logits_fn: _rules.LogitsFn | None = None,
        force: Force | None = None,
        feature_keys: Sequence[Hashable] | None = None,
    ) -> None:
        super().__init__()
        transforms = as_transforms(transforms)
        if head is not None and transforms:
            raise ValueError(
                "transforms= cannot be combined with head=, which has its own transforms. Pass them to the head's "
                "constructor."
            )
        _rules.check_types(mask_fn, logits_fn, force)
        self.observation_space = observation_space
        self.action_space = action_space
        self.mask_fn = mask_fn
        self.logits_fn = logits_fn
        self.force = force
        self._has_rules = any(rule is not None for rule in (mask_fn, logits_fn, force))

        self._observed_mask_space = declared_mask(observation_space, mask_key, other_source=mask_fn is not None)
        self.mask_key = None if self._observed_mask_space is None else mask_key
        self.mask_keys = keys_of_mask(observation_space, self.mask_key)
        if mask_key is not None and mask_fn is None:
            check_mask_keys(action_space, self.mask_keys)
        self._wants_mask = mask_key is not None and self.mask_key is None

        self.feature_keys = feature_keys_of(observation_space, self.mask_keys, feature_keys)
        self._features = Features(observation_space, self.feature_keys)
        self.feature_space = self._features.space

        mask_space = self._find_mask_space(head)
        if head is None:
            self.head = head_for(action_space, mask_space=mask_space, transforms=transforms)
        else:
            self.head = fit(head, action_space, mask_space)
        on_empty = spec_of(self.head).on_empty
        self._head_checks_masks = on_empty != "unchecked"  # or else we check for it
        self._head_becomes_uniform = on_empty == "uniform"
        self._table: ActionTable | None = None
        self._padding: Padding | None = None
        self._meter = Meter(self._check_for_samples())

    def _arguments(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "head", "mask_fn", "logits_fn", "force", "feature_keys")
        arguments = {name: getattr(self, name) for name in names}
        arguments["mask_key"] = KEY_IF_PRESENT if self._wants_mask else self.mask_key
        return arguments

    def features(self, obs: Observation, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """What the network sees: a lone image as it is, or else the features one-hot where discrete, and joined."""
        return self._features(obs, dtype)

    def forward(
        self,
        params: Tensor,
        obs: Observation,
        *,
        action: Action | None = None,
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
            on_error: For a caller that cannot tell which rows count. Those whose mask is empty or faulty are then
                taken not to, and this function gets the error, which otherwise is raised.
        """
        params = as_scores(params, self.head.param_size, "The model's output")
        batch_dims = params.dim() - 1
        flat_action = None
        if self.head.follows_paths:
            flat_action = map_tensors(lambda values: values.reshape(-1, *values.shape[batch_dims:]), action)

        def logits_of(rows: Rows) -> Tensor:
            rows = _rules.edit_scores(self.logits_fn, rows)
            return self._masked_logits(rows, flat_action, greedy, may_be_padding=on_error is not None)

        rows = self._rows(params, obs, live)
        return _with_batch_of(params, compute_rows(logits_of, rows, on_error))

    def distribution(self, logits: Tensor) -> ActionDistribution:
        """The head's distribution. If it has no closed form for its entropy or KL, a sample estimates them."""
        return as_policy(self.head.distribution(logits))

    def policy(self, params: Tensor, obs: Observation) -> ActionDistribution:
        """The distribution for the network's output, for a framework that stores no logits."""
        params = as_scores(params, self.head.param_size, "The model's output")
        must_check_logits = not self._head_checks_masks and not self.head.follows_paths
        if must_check_logits or params.dim() != 2:
            return self.distribution(self(params, obs))
        with with_advice():
            rows = _rules.edit_scores(self.logits_fn, self._rows(params, obs))
            mask = _rules.apply_force(self.force, self.head, self._mask(rows.obs), rows)
            return as_policy(self.head(rows.scores, mask))

    @property
    def table(self) -> ActionTable:
        """The actions by number: its `size`, `action(index)`, `index(action)`, `policy(q, epsilon)` and `log_probs`."""
        if self._table is None:
            self._table = ActionTable(self.action_space, self.head)
        return self._table

    @property
    def padding(self) -> Padding:
        """For the rows that a framework pads with zeros: `fill_logits`, `fill_actions` and `find_live`."""
        if self._padding is None:
            self._padding = Padding(self.head)
        return self._padding

    @property
    def meter(self) -> Meter:
        """For the metrics: `add(decoder.distribution, logits)` as the policy acts, then `read().metrics()`."""
        return self._meter

    def q_values(
        self, q: Tensor, obs: Observation, *, live: Tensor | None = None, on_error: OnError | None = None
    ) -> Tensor:
        """Edits Q-values `(..., table.size)`, and makes them -inf where illegal. Rows that do not count are kept."""
        self.table.check_only_masks(self.head)
        q = as_scores(q, self.table.size, "The Q-values")
        masked_q = functools.partial(self._masked_q_values, may_be_padding=on_error is not None)
        return _with_batch_of(q, compute_rows(masked_q, self._rows(q, obs, live), on_error))

    def rehearse(self, *, q_values: bool = False) -> None:
        """Tries the user's functions on a made-up batch, so that a fault shows before the first step."""
        obs = self._with_whole_mask(_rules.example_batch(self.observation_space))
        params = zero_params(self.head, _rules.EXAMPLE_ROWS)
        scores = params
        if q_values:
            self.table.check_only_masks(self.head)
            scores = params.new_zeros(len(params), self.table.size)
        _rules.edit_scores(self.logits_fn, Rows(scores, obs))
        try:
            _rules.apply_force(self.force, self.head, self._mask(obs), Rows(params, obs))
        except (NoLegalAction, InvalidInput) as error:
            is_fault_of_made_up_mask = isinstance(error, NoLegalAction) or error.rows is not None
            if not is_fault_of_made_up_mask:
                raise

    @property
    def changes_nothing(self) -> bool:
        """Whether a network's output is known to be the final logits already."""
        return self.mask_key is None and not self._has_rules and is_bare_softmax(self.head)

    def start_near_uniform(self, network: object) -> None:
        """Shrinks a network's last layer if the head is ordinal, whose logits are a running sum of that layer's."""
        is_ordinal = any(isinstance(module, Ordinal) for module in self.head.modules())
        if not is_ordinal or self.head.follows_paths or not isinstance(network, nn.Module):
            return
        layers = [module for module in network.modules() if isinstance(module, (nn.Linear, nn.Conv2d))]
        if not layers:
            return
        weight = layers[-1].weight.data
        unit_rows = nn.functional.normalize(weight.flatten(1))
        weight.copy_(0.01 * unit_rows.view_as(weight))
        if layers[-1].bias is not None:
            layers[-1].bias.data.zero_()

    def check_stored(self, log_prob: Tensor, actions: Action, *, offline: bool = False) -> None:
        """Raises if a learner finds one of its stored actions illegal, which would make its loss infinite."""
        if not can_check(log_prob) or math.isfinite(log_prob.detach().sum()):
            return
        is_illegal = ~log_prob.isfinite()
        if not is_illegal.any():  # only the sum overflowed
            return
        row = tuple(first_true(is_illegal))
        action = map_tensors(lambda values: values[row].tolist(), actions)
        if offline:
            raise ValueError(
                f"The offline data holds the action {action} where its mask or a rule makes it illegal. Its loss "
                "would be infinite: drop such steps from the data, or correct their labels or masks."
            )
        raise ValueError(
            f"The stored action {action} is illegal under the mask that the learner computes, so its loss would be "
            "infinite. Force's when, mask_fn, and any -inf from logits_fn or a transform must depend on the "
            "observation alone: not on chance, a schedule or the network's scores. For a random or scheduled rule, "
            "use ForceActions. If the rules are deterministic, then something changed the action or the observation "
            "after it was taken."
        )

    def check_environment(self, env: object = None, info: Info | None = None) -> None:
        """Raises or warns if an environment or its info seems to have a mask that the policy would not keep to."""
        if env is not None and is_continuous(self.action_space):
            _head_checks.warn_of_rescaled_actions(env, self.mask_key, has_mask_fn=self.mask_fn is not None)
        if self._wants_mask:
            report_unseen_mask(env, info, has_other=self.mask_fn is not None)

    def _check_for_samples(self) -> Callable[[ActionDistribution, Action], None] | None:
        """What the meter checks as the policy acts. The final logits of a path can score no action but their own."""
        has_box = any(is_continuous(leaf) for leaf in leaves_of(self.action_space).values())
        if not has_box or self.head.follows_paths:
            return None
        return functools.partial(_head_checks.check_clipping, space=self.action_space)

    # One batch dimension

    def _rows(self, scores: Tensor, obs: Observation, live: Tensor | None = None) -> Rows:
        """The user's functions may read the whole observation. Without them, only its mask is needed."""
        needed: Observation = {}
        if self._has_rules:
            needed = self._with_whole_mask(flatten_observation(obs, self.observation_space, scores))
        elif self._observed_mask_space is not None and self.mask_key is not None:
            mask = gather(obs, self._observed_mask_space, self.mask_key)
            needed[self.mask_key] = flatten_observation(mask, self._observed_mask_space, scores)
        rows = Rows(scores.reshape(-1, scores.shape[-1]), needed)
        if live is None:
            return rows
        return rows.only(flatten_live(live, scores))

    def _with_whole_mask(self, obs: Observation) -> Observation:
        """The observation, with its mask under `mask_key` even if that is spread."""
        if self._observed_mask_space is None or self.mask_key is None:
            return obs
        return {**obs, self.mask_key: gather(obs, self._observed_mask_space, self.mask_key)}

    # The mask, and applying it

    def _masked_logits(
        self, rows: Rows, action: Action | None = None, greedy: bool = False, *, may_be_padding: bool
    ) -> Tensor:
        """Runs the head on the rows that count. With `may_be_padding`, a row may be padding and not be marked so."""
        if rows.none_count():  # so no observation is fit to be read
            return live_logits(self.head, rows.scores, None, rows.live, action, greedy)

        mask = self._mask(rows.obs)
        if may_be_padding and not self._head_becomes_uniform:
            _head_checks.check_not_empty(self.head, rows, mask)
        mask = _rules.apply_force(self.force, self.head, mask, rows)
        logits = live_logits(self.head, rows.scores, mask, rows.live, action, greedy)

        if may_be_padding and not self._head_checks_masks and can_check(logits):
            _head_checks.check_policy(self.distribution(logits.detach()))
        return logits

    def _masked_q_values(self, rows: Rows, may_be_padding: bool) -> Tensor:
        """An action is legal if the head gives it a chance when all scores are equal."""
        q = _rules.edit_scores(self.logits_fn, rows).scores
        equal_scores = q.new_zeros(q.shape[0], self.head.param_size)
        logits = self._masked_logits(Rows(equal_scores, rows.obs, rows.live), may_be_padding=may_be_padding)
        is_legal = self.table.log_probs(self.distribution(logits), q) > -math.inf
        if rows.live is not None:
            is_live = rows.live.unsqueeze(-1)
            q = torch.where(is_live, q, rows.scores)
            is_legal = is_legal | ~is_live
        return final_logits(q, is_legal, (self.table.size,), "raise", check=True)

    def _mask(self, obs: Observation) -> Mask:
        """The mask before any action is forced."""
        if not self._head_checks_masks and self._observed_mask_space is not None:
            map_leaves(_head_checks.check_within_space, obs[self.mask_key], self._observed_mask_space)
        return self._mask_from_sources(obs)

    def _mask_from_sources(self, obs: Observation) -> Mask:
        observed = None if self.mask_key is None else obs[self.mask_key]
        if self.mask_fn is None:
            return observed
        computed = _rules.call("mask_fn", self.mask_fn, obs)
        return _rules.intersect(observed, computed, self.action_space, self.mask_key)

    def _find_mask_space(self, head: Head | None) -> Space[Any] | None:
        """The space of one row of the masks that the head will get, or None if they have none."""
        if self.mask_fn is None:
            return self._observed_mask_space
        if getattr(head, "follows_paths", False):  # its mask may hold functions
            return None

        obs = self._with_whole_mask(_rules.example_batch(self.observation_space))
        computed = _rules.call("mask_fn", self.mask_fn, obs)
        if not isinstance(computed, LegalIndices):
            return _rules.space_of_one_row(self._mask_from_sources(obs), self.action_space)

        if self.mask_key is not None and computed.indices is obs[self.mask_key]:
            raise ValueError(f"obs[{self.mask_key!r}] is also read as flags. If it holds indices, pass mask_key=None.")
        _rules.check_has_a_list_per_row(computed)
        has_a_list_per_entity = head is not None and computed.indices.dim() > 2
        if self.mask_key is not None or has_a_list_per_entity:
            return self._observed_mask_space
        return _rules.space_of_one_row(computed, self.action_space)


def _with_batch_of(scores: Tensor, result: Tensor) -> Tensor:
    """Gives a result `(rows, width)` the batch shape that the scores had."""
    if scores.dim() == 2:
        return result
    return result.view(*scores.shape[:-1], result.shape[-1])
