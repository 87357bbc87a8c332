"""The forward-backward algorithm on a budget's trellis, in log space."""

from __future__ import annotations

import torch
from torch import Tensor

from actiondist.distributions._sampling import gumbel
from actiondist.distributions._trellis import Trellis


class ForwardBackward:
    """The engine that always works: under every transform, on every device, and however unlikely the limit is.

    The backward recursion gives `beta[i, s]`, the log-weight of all the ways to finish from state `s` before axis `i`:

        edge[i, s, v] = scores[i, v] + beta[i + 1, s + costs[i, v]]
        beta[i, s] = logsumexp over v of edge[i, s, v]

    Time and memory are `rows * axes * states * values`.

    Attributes:
        log_partition: `beta[0, 0]`, the log-weight of all legal actions, `(rows,)`.
    """

    def __init__(self, trellis: Trellis) -> None:
        log_zero = _log_zero(trellis.scores.dtype)
        scores = trellis.scores.clamp_min(log_zero).unbind(1)
        self._costs = trellis.costs.unbind(1)
        self._states = trellis.states()
        self._edges: list[Tensor] = []  # for each axis, (rows, states, values)

        beta = torch.where(trellis.is_final(), 0.0, trellis.scores.new_full((), log_zero))
        for axis in reversed(range(len(scores))):
            next_states = self._next_states(self._costs[axis])
            next_beta = beta.gather(1, next_states.flatten(1)).view(next_states.shape)
            edges = next_beta + scores[axis].unsqueeze(1)
            self._edges.insert(0, edges)
            beta = edges.logsumexp(-1)

        self.log_partition = beta[:, 0]

    def marginals(self) -> Tensor:
        """The probability of each value of each axis, `(rows, axes, values)`, by the forward recursion."""
        rows = self.log_partition.shape[0]
        state_probs = (self._states == 0).to(self.log_partition).expand(rows, -1)
        marginals = []
        for edges, costs in zip(self._edges, self._costs, strict=True):
            edge_probs = state_probs.unsqueeze(-1) * edges.softmax(-1)
            marginals.append(edge_probs.sum(1))
            next_states = self._next_states(costs).flatten(1)
            state_probs = torch.zeros_like(state_probs).scatter_add(1, next_states, edge_probs.flatten(1))
        return torch.stack(marginals, 1)

    def sample(self, count: int) -> Tensor:
        """Draws `(count, rows, axes)`, one axis after another."""
        rows = self.log_partition.shape[0]
        state = self._costs[0].new_zeros(rows, count)
        choices = []
        for edges, costs in zip(self._edges, self._costs, strict=True):
            index = state.unsqueeze(-1).expand(-1, -1, edges.shape[-1])
            scores = edges.detach().gather(1, index)
            scores = scores - scores.amax(-1, keepdim=True)  # large scores would round the noise away
            choice = (scores + gumbel(scores.shape, scores)).argmax(-1)
            choices.append(choice)
            state = state + costs.gather(1, choice)
        return torch.stack(choices, -1).transpose(0, 1)

    def _next_states(self, costs: Tensor) -> Tensor:
        """Where each edge of one axis leads, `(rows, states, values)`, for its costs `(rows, values)`."""
        totals = self._states[:, None] + costs.unsqueeze(1)
        return totals.clamp_max(self._states.shape[0] - 1)


def _log_zero(dtype: torch.dtype) -> float:
    """A finite stand-in for -inf, which would make gradients NaN."""
    if dtype == torch.float64:
        return -1e200
    return -1e30
