"""The forward-backward algorithm on a layered graph (Rabiner 1989), with probabilities or with their logarithms.

A path's weight is the product of the weights of its edges. For an edge `e` from state `s` to `t` with weight `w`:

    beta[s]  = sum over the edges that leave s of w * beta[t]     the weight of all ways to finish from s
    alpha[t] = sum over the edges that enter t of alpha[s] * w    that of all ways to reach t, over Z
    p(e)     = alpha[s] * w * beta[t]                             where Z = beta[start]

For a large graph only `beta` is kept: a number for each state and none for an edge, unless autograd is recording.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from actiondist.distributions._sampling import gumbel
from actiondist.distributions.graphs._graph import Edges, Graph, Total
from actiondist.distributions.graphs._viterbi import follow_best

# If a legal action is at least this likely, what underflowed cannot matter, and no second derivative overflows.
MIN_PROBABILITY = math.exp(-300.0)


class WeightedEdges(NamedTuple):
    """A block of edges, and what the backward recursion gives for each of them: `w` and `beta[t]`."""

    edges: Edges
    weights: Tensor
    beta: Tensor


class ForwardBackward(abc.ABC):
    """What follows from the backward recursion, which a subclass runs when it is built.

    Attributes:
        log_partition: `log Z`, the log-weight of all legal actions, `(rows,)`.
    """

    log_partition: Tensor

    def __init__(self, scores: Tensor, graph: Graph, keep_edges: bool = False) -> None:
        self._scores = scores
        self._graph = graph
        self._axes = range(scores.shape[1])
        self._keep_edges = keep_edges
        self._kept_flows: list[list[tuple[WeightedEdges, Tensor]]] | None = None

    def marginals(self) -> Tensor:
        """The probability of each value of each axis, `(rows, axes, values)`. It is the gradient of `log Z`."""
        marginals = []
        for layer in self._flows():
            blocks = [block.edges.sum_by_value(flow * block.beta) for block, flow in layer]
            marginals.append(self._one_axis(blocks))
        return torch.stack(marginals, 1)

    def covariance_with(self, terms: Tensor) -> Tensor:
        """The covariance of "axis `i` has the value `v`" with `sum over j of terms[j, a[j]]`, for each `i` and `v`.

        That is the derivative of the marginals in the direction `terms`, and as their Jacobian is symmetric, it is
        their backward pass too. So this is `marginals` differentiated line by line, where `d_x` is the derivative of
        `x` and `d_w = w * term` (the expectation semiring of Li and Eisner 2009).

        Args:
            terms: Finite numbers, `(rows, axes, values)`. The result has the same shape.
        """
        terms_by_axis = terms.unbind(1)
        d_betas = self._beta_derivatives(terms_by_axis)
        alpha = self._first_alpha()
        mean = (alpha * d_betas[0]).sum(1, keepdim=True)
        d_alpha = -mean * alpha  # since alpha starts as 1 / Z

        covariances = []
        for axis, layer in enumerate(self._flows()):
            next_d_alpha = Total()
            blocks = []
            for (edges, weights, beta), flow in layer:
                # flow = alpha[s] * w, so d_flow = d_alpha[s] * w + flow * term
                edge_terms = edges.at_value(terms_by_axis[axis])
                d_flow = torch.addcmul(edges.at_source(d_alpha) * weights, flow, edge_terms)
                next_d_alpha.add(edges.sum_by_target(d_flow))
                # p = flow * beta[t], so d_p = d_flow * beta[t] + flow * d_beta[t]
                d_probs = torch.addcmul(d_flow * beta, flow, edges.at_target(d_betas[axis + 1]))
                blocks.append(edges.sum_by_value(d_probs))
            covariances.append(self._one_axis(blocks))
            d_alpha = next_d_alpha.value
        return torch.stack(covariances, 1)

    def sample(self, count: int) -> Tensor:
        """Draws `(count, rows, axes)`, one axis after another, by the Gumbel-max trick."""
        rows, axes, values = self._scores.shape
        noise = gumbel((axes, rows, count, values), self._scores)
        return follow_best(self._scores.detach(), self._graph, self._log_beta, noise).transpose(0, 1)

    def _flows(self) -> Iterable[Iterable[tuple[WeightedEdges, Tensor]]]:
        """For each axis, its blocks and their `alpha[s] * w`. Use up each axis before you ask for the next."""
        if not self._keep_edges:
            return self._forward_recursion()
        if self._kept_flows is None:
            self._kept_flows = [list(layer) for layer in self._forward_recursion()]
        return self._kept_flows

    def _forward_recursion(self) -> Iterator[Iterator[tuple[WeightedEdges, Tensor]]]:
        alpha = self._first_alpha()
        for axis in self._axes:
            next_alpha = Total()
            yield self._forward_step(axis, alpha, next_alpha)
            alpha = next_alpha.value

    def _forward_step(self, axis: int, alpha: Tensor, next_alpha: Total) -> Iterator[tuple[WeightedEdges, Tensor]]:
        for block in self._blocks(axis):
            flow = block.edges.at_source(alpha) * block.weights
            next_alpha.add(block.edges.sum_by_target(flow))
            yield block, flow

    def _beta_derivatives(self, terms_by_axis: Sequence[Tensor]) -> list[Tensor]:
        """For each layer, `d_beta[s] = sum over the edges that leave s of w * (d_beta[t] + term * beta[t])`."""
        d_betas = [torch.zeros_like(self._graph.is_final(), dtype=self._scores.dtype)]
        for axis in reversed(self._axes):
            d_beta = Total()
            for edges, weights, beta in self._blocks(axis):
                ahead = torch.addcmul(edges.at_target(d_betas[-1]), edges.at_value(terms_by_axis[axis]), beta)
                d_beta.add(edges.sum_by_source(weights * ahead))
            d_betas.append(d_beta.value)
        return d_betas[::-1]

    def _is_start(self) -> Tensor:
        """1 at each row's start and 0 elsewhere, `(rows, states)`."""
        states = torch.arange(self._graph.num_states(0), device=self._scores.device)
        return (states == self._graph.start().unsqueeze(1)).to(self._scores.dtype)

    def _one_axis(self, blocks: list[Tensor]) -> Tensor:
        """Joins the sums by value of an axis's blocks, and pads them to the size of the largest axis."""
        joined = blocks[0]
        if len(blocks) > 1:
            joined = torch.cat(blocks, 1)
        missing = self._scores.shape[-1] - joined.shape[-1]
        if missing == 0:
            return joined
        return pad(joined, (0, missing))

    # What a subclass gives

    @abc.abstractmethod
    def _blocks(self, axis: int) -> Iterable[WeightedEdges]:
        """The edges of an axis, one block at a time."""

    @abc.abstractmethod
    def _first_alpha(self) -> Tensor:
        """`alpha` in the first layer, `(rows, states)`."""

    @abc.abstractmethod
    def _log_beta(self, layer: int, states: Tensor) -> Tensor:
        """The log-weight of all ways to finish from `states`, `(rows, n)`, up to a constant for each row."""


class Products(ForwardBackward):
    """The fast form, with no `exp` in its loops. It is for eager float64, and gives no gradient by autograd.

    The weights are the softmax of each axis. So `beta[s]` is the probability that independent axes finish legally from
    `s`, which cannot overflow, and whatever underflows is negligible unless `Z` is tiny too.

    Args:
        scores: With a highest score of 0 on each axis.
        graph: The graph.
        keep_edges: Whether to keep three numbers for each edge, so that later passes need not find them again.

    Attributes:
        is_accurate: False if `Z` is too small in some row, or is 0 or NaN. Then use `LogSpace`.
    """

    def __init__(self, scores: Tensor, graph: Graph, keep_edges: bool = False) -> None:
        super().__init__(scores, graph, keep_edges)
        weights = scores.exp()
        totals = weights.sum(-1, keepdim=True)  # torch's own softmax is slow over a few values
        self._probs = (weights / totals).unbind(1)

        self._betas = {len(self._axes): graph.is_final().to(scores.dtype)}
        self._kept_blocks: dict[int, list[WeightedEdges]] = {}
        for axis in reversed(self._axes):
            if keep_edges:
                self._kept_blocks[axis] = list(self._blocks(axis))
            self._betas[axis] = backward_step(self._blocks(axis))

        self._partition = self._betas[0].gather(1, graph.start().unsqueeze(1))
        self.is_accurate = bool((self._partition > MIN_PROBABILITY).all())
        self.log_partition = totals.log().sum((1, 2)) + self._partition.squeeze(1).log()

    def _blocks(self, axis: int) -> Iterable[WeightedEdges]:
        if axis in self._kept_blocks:
            return self._kept_blocks[axis]
        return weigh(self._graph.edges(axis), self._probs[axis], self._betas[axis + 1])

    def _first_alpha(self) -> Tensor:
        return self._is_start() / self._partition

    def _log_beta(self, layer: int, states: Tensor) -> Tensor:
        return self._betas[layer].gather(1, states).log()


class LogSpace(ForwardBackward):
    """The form that always works: under every transform, on every device, and however unlikely a legal action is.

    The backward recursion is in log space. Each edge then gets the weight `w * beta[t] / beta[s]`, the probability of
    taking it from its source. Under those weights `beta` is 1, and the rest is a Markov chain that cannot underflow.
    """

    def __init__(self, scores: Tensor, graph: Graph) -> None:
        super().__init__(scores, graph)
        self._log_zero = log_zero(scores.dtype)
        self._finite_scores = scores.clamp_min(self._log_zero).unbind(1)

        log_betas = [torch.where(graph.is_final(), 0.0, scores.new_full((), self._log_zero))]
        for axis in reversed(self._axes):
            log_beta = Total(_log_add_exp)
            for edges in graph.dense_edges(axis):
                ahead = edges.at_value(self._finite_scores[axis]) + edges.at_target(log_betas[-1])
                log_beta.add(ahead.logsumexp(1))
            log_betas.append(log_beta.value)
        self._log_betas = log_betas[::-1]
        self.log_partition = self._log_betas[0].gather(1, graph.start().unsqueeze(1)).squeeze(1)

    def _blocks(self, axis: int) -> Iterator[WeightedEdges]:
        # Rounding leaves the weights from a state off by the scores' size times epsilon. An expected score would
        # multiply that by their size again, so they are made to add up to 1.
        blocks = self._graph.dense_edges(axis)
        total = Total()
        for edges in blocks:
            weights = self._rounded_weights(axis, edges)
            total.add(edges.sum_by_source(weights))
        divisor = torch.where(total.value > 0, total.value, 1.0)

        for edges in blocks:
            if len(blocks) > 1:  # only the last block's are still at hand
                weights = self._rounded_weights(axis, edges)
            yield WeightedEdges(edges, weights / edges.at_source(divisor), beta=self._scores.new_ones(()))

    def _rounded_weights(self, axis: int, edges: Edges) -> Tensor:
        ahead = edges.at_value(self._finite_scores[axis]) + edges.at_target(self._log_betas[axis + 1])
        # The floor gives the edges of a dead end a weight of 0, in place of 0 / 0.
        log_beta = self._log_betas[axis].clamp_min(self._log_zero / 2)
        return (ahead - edges.at_source(log_beta)).exp()

    def _first_alpha(self) -> Tensor:
        return self._is_start()

    def _log_beta(self, layer: int, states: Tensor) -> Tensor:
        return self._log_betas[layer].detach().gather(1, states)


def weigh(blocks: Sequence[Edges], weights: Tensor, next_beta: Tensor) -> Iterator[WeightedEdges]:
    """Puts an axis's weights `(rows, values)` and the next layer's `beta` on its edges."""
    for edges in blocks:
        yield WeightedEdges(edges, edges.at_value(weights), edges.at_target(next_beta))


def backward_step(blocks: Iterable[WeightedEdges]) -> Tensor:
    """`beta` of the layer that these edges leave."""
    beta = Total()
    for block in blocks:
        beta.add(block.edges.sum_by_source(block.weights * block.beta))
    return beta.value


def log_zero(dtype: torch.dtype) -> float:
    """A finite stand-in for -inf, which would make gradients NaN."""
    if dtype == torch.float64:
        return -1e200
    return -1e30


def _log_add_exp(first: Tensor, second: Tensor) -> Tensor:
    """Unlike that of `torch.logaddexp`, its second derivative is finite however far apart the two are."""
    return torch.stack([first, second]).logsumexp(0)
