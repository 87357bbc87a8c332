"""The table of heads that the laws are tested on. A new head joins all the laws with one entry in `KINDS`.

Each `scores` function is the manual's formula for one row, and uses nothing of the library.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from actiondist import (
    BoundedHead,
    BudgetHead,
    CategoricalHead,
    ConstrainedHead,
    GaussianHead,
    JointHead,
    LinearCategoricalHead,
    MatchingHead,
    MultiCategoricalHead,
    RankingHead,
    SimplexHead,
    SubsetHead,
    UnimodalHead,
)
from actiondist.constraints import AllDifferent, Sum
from tests.laws.oracle import Normal, Shares, log_sum_exp
from tests.laws.user_heads import OnTorch, Sharpened


@dataclasses.dataclass(frozen=True)
class Kind:
    """One small head, and what it means.

    Attributes:
        make: Builds the head.
        make_large: Builds one whose own work outweighs a container's, for the law of cost.
        sizes: The number of values of a single choice, or a tuple with that of each axis: None for a continuous one.
        scores: `scores(params, mask)` maps each legal action, as a tuple, to its unnormalised log-probability.
            A continuous axis holds a `Normal`.
        draw_mask: `draw_mask(rng, draw_flags)` gives one row's mask, which may leave nothing legal. Each array in it
            has one dimension.
        checks_flags: Whether its mask has flags, and it refuses a value other than 0 or 1 in them.
        is_uniform: Whether it has `on_empty="uniform"`.
        is_estimated: Whether its entropy and KL are estimated along a path.
        is_random: Whether its entropy is estimated from a fresh sample.
        estimates_count: Whether it counts its actions along a path.
        greedy: If its mode need not be the most probable action, `greedy(scores)` gives that mode.
        is_plain_torch: Whether its distribution is torch's own, which checks nothing.
        invalid_limits: Entries that make a mask faulty, and not just infeasible.
    """

    name: str
    make: Callable
    make_large: Callable
    sizes: int | tuple
    scores: Callable
    draw_mask: Callable
    can_force: bool = True
    checks_flags: bool = True
    is_uniform: bool = False
    is_estimated: bool = False
    is_random: bool = False
    estimates_count: bool = False
    greedy: Callable | None = None
    is_plain_torch: bool = False
    invalid_limits: tuple = ()

    @cached_property
    def param_size(self):
        return self.make().param_size

    @property
    def shape(self):
        return np.shape(self.sizes)

    @property
    def is_continuous(self):
        return np.ravel(self.sizes)[0] is None


def flags(width):
    return lambda rng, draw_flags: draw_flags(width)


def subset_limits(rng, draw_flags):
    return {"legal": draw_flags(3), "costs": rng.integers(1, 4, 3), "high": rng.integers(1, 5, 1)}


def budget_limits(rng, draw_flags):
    return {"legal": draw_flags(5) | draw_flags(5), "low": rng.integers(1, 3, 1), "high": rng.integers(1, 4, 1)}


def resource_limits(rng, draw_flags):
    weight = {"costs": rng.integers(1, 4, 3), "high": rng.integers(1, 5, 1)}
    return {"legal": draw_flags(3), "weight": weight, "count": {"low": rng.integers(0, 3, 1)}}


def flags_and_start(rng, draw_flags):
    return {"legal": draw_flags(5) | draw_flags(5), "start": {"total": rng.integers(0, 3, 1)}}


def box_limits(rng, draw_flags):
    """Sixteenths, which float32 holds exactly. They are never equal, and sometimes out of order."""
    return {"low": rng.integers(-8, 5, 2) / 8, "high": rng.integers(0, 16, 2) / 8 + 1 / 16}


def share_limits(rng, draw_flags):
    """They leave room for two or three shares, or nothing: never just one point."""
    high = rng.choice([7, 11], 3) / 16
    total = rng.choice([13, 16], 1) / 16
    return {"legal": draw_flags(3), "low": rng.integers(-1, 3, 3) / 16, "high": high, "total": total}


def axis_limits(rng, draw_flags):
    """They may lie beyond an axis's values, and are sometimes out of order."""
    return {"legal": draw_flags(5) | draw_flags(5), "low": rng.integers(-1, 2, 2), "high": rng.integers(0, 4, 2)}


def choice_scores(params, mask):
    return {(value,): score for value, score in enumerate(params) if mask is None or mask[value]}


WEIGHT = np.array([[1.0, -0.5], [0.25, 0.75], [-1.0, 0.5]])
BIAS = np.array([0.5, 0.0, -0.25])


def linear_head(**options):
    layer = torch.nn.Linear(2, 3)
    layer.load_state_dict({"weight": torch.tensor(WEIGHT), "bias": torch.tensor(BIAS)})
    return LinearCategoricalHead(layer, **options)


def linear_scores(params, mask):
    return choice_scores(WEIGHT @ params + BIAS, mask)


def axes_scores(nvec, params, mask, *, fills_empty_axes=False):
    axes = []
    for end, size in zip(itertools.accumulate(nvec), nvec, strict=True):
        own = slice(end - size, end)
        axes.append(choice_scores(params[own], None if mask is None else mask[own]))
    if fills_empty_axes and any(axes):
        axes = [axis or choice_scores([0.0] * size, None) for axis, size in zip(axes, nvec, strict=True)]
    scores = {}
    for picks in itertools.product(*[axis.items() for axis in axes]):
        scores[tuple(value for (value,), _ in picks)] = sum(score for _, score in picks)
    return scores


def limited_axes_scores(params, mask):
    limits = mask or {"legal": None, "low": 0, "high": 2}
    scores = axes_scores((2, 3), params, limits["legal"])
    return {
        action: score
        for action, score in scores.items()
        if np.all((limits["low"] <= np.array(action)) & (np.array(action) <= limits["high"]))
    }


def table_scores(params, mask):
    return {divmod(index, 3): score for (index,), score in choice_scores(params, mask).items()}


def sequential_scores(params, mask):
    legal = table_scores([0.0] * 6, mask)
    scores = {}
    for first, second in legal:
        log_total = log_sum_exp([params[2 + other] for start, other in legal if start == first])
        scores[first, second] = params[first] + params[2 + second] - log_total
    return scores


def poisson_scores(params, mask):
    rate = 3 / 2 * math.log2(1 + math.exp(params[0]))
    temperature = 3 / 2 * math.exp(params[1])
    return choice_scores([math.log(rate**k / math.factorial(k)) / temperature for k in range(3)], mask)


def subset_scores(low, high, params, mask):
    limits = {"legal": [True] * 3, "costs": [1] * 3, "high": [high]}
    if isinstance(mask, dict):
        limits.update(mask)
    elif mask is not None:
        limits["legal"] = mask
    scores = {}
    for bits in itertools.product((0, 1), repeat=3):
        items = [i for i in range(3) if bits[i]]
        fits = low <= sum(limits["costs"][i] for i in items) <= limits["high"][0]
        if fits and all(limits["legal"][i] for i in items):
            scores[bits] = sum(params[i] for i in items)
    return scores


def budget_scores(params, mask):
    limits = mask or {"legal": None, "low": [1], "high": [3]}
    scores = axes_scores((2, 3), params, limits["legal"])
    return {action: score for action, score in scores.items() if limits["low"][0] <= sum(action) <= limits["high"][0]}


def resource_scores(params, mask):
    limits = mask or {"legal": [True] * 3, "weight": {}, "count": {"low": [0]}}
    scores = subset_scores(0, 4, params, {"legal": limits["legal"], **limits["weight"]})
    return {bits: score for bits, score in scores.items() if limits["count"]["low"][0] <= sum(bits) <= 2}


def constrained_head(nvec, **options):
    """The first two axes differ, and their values add up to at most 2, on top of a start of 0, 1 or 2."""
    costs = [value * (axis < 2) for axis, size in enumerate(nvec) for value in range(size)]
    constraints = {"distinct": AllDifferent([0, 1]), "total": Sum(costs, high=2, starts=range(3))}
    return ConstrainedHead(nvec, constraints, **options)


def constrained_scores(params, mask):
    if not isinstance(mask, dict):
        mask = {"legal": mask, "start": {"total": [0]}}
    scores = axes_scores((2, 3), params, mask["legal"])
    room = 2 - mask["start"]["total"][0]
    return {action: score for action, score in scores.items() if action[0] != action[1] and sum(action) <= room}


def ranking_scores(params, mask):
    items = [item for (item,) in choice_scores(params, mask)]
    scores = {}
    for first, second in itertools.permutations(items, 2):
        log_rest = log_sum_exp([params[item] for item in items if item != first])
        scores[first, second] = params[first] + params[second] - log_rest
    return scores


def matching_scores(agents, tasks, params, mask, *, idle=True, rounds=10):
    if mask is None:
        mask = np.ones(tasks, bool)
    is_legal = np.broadcast_to(np.reshape(mask, (-1, tasks)), (agents, tasks))
    if not idle and is_legal[0].sum() < agents:
        return {}
    weights = np.exp(np.reshape(params, (agents, tasks))) * is_legal
    idle_weight = 1.0 if idle else 1e-150
    want = np.zeros_like(weights)
    free = np.ones_like(weights)
    for _ in range(rounds):
        want = weights / (idle_weight + (weights * free) @ (1 - np.eye(tasks)))
        free = 1 / (1 + (1 - np.eye(agents)) @ want)
    lowered = weights / (1 + np.triu(np.ones((agents, agents)), 1) @ want)

    scores = {(): 0.0}
    for agent in range(agents):
        longer = {}
        for earlier, score in scores.items():
            options = {task: lowered[agent, task] for task in range(tasks) if is_legal[agent, task]}
            options = {task: weight for task, weight in options.items() if task not in earlier}
            if idle:
                options[tasks] = 1.0
            for task, weight in options.items():
                longer[(*earlier, task)] = score + math.log(weight / sum(options.values()))
        scores = longer
    return scores


def greedy_matching_of_two(scores):
    """For two agents and two tasks. An agent works if the free tasks that anyone prefers to idling outweigh idling."""
    idle = 2
    first = collections.Counter()
    for action, score in scores.items():
        first[action[0]] += math.exp(score)

    def second(earlier):
        return collections.Counter({last: math.exp(score) for (one, last), score in scores.items() if one == earlier})

    wanted = [task for task in range(idle) if any(mass[task] > mass[idle] for mass in (first, second(idle)))]

    def choose(mass):
        if sum(mass[task] for task in wanted) > mass[idle]:
            return max(range(idle), key=mass.__getitem__)
        return idle

    return choose(first), choose(second(choose(first)))


def greedy_action(scores):
    """Each axis in turn takes its most probable value."""
    chosen = ()
    while chosen not in scores:
        mass = collections.Counter()
        for action, score in scores.items():
            if action[: len(chosen)] == chosen:
                mass[action[: len(chosen) + 1]] += math.exp(score)
        chosen = max(mass, key=mass.get)
    return chosen


def simplex_scores(params, mask):
    """The parameters stay where only a log standard deviation above 0.5 saturates."""
    limits = mask or {"legal": np.ones(3, bool), "low": np.zeros(3), "high": np.ones(3), "total": [1.0]}
    free = np.flatnonzero(limits["legal"])
    if limits["high"][free].sum() < limits["total"][0]:
        return {}
    log_std = params[3:][free]
    log_std = np.where(log_std > 0.5, 0.5 + np.tanh(4 * (log_std - 0.5)) / 4, log_std)
    per_share = [free, params[free], np.exp(log_std), limits["low"][free], limits["high"][free]]
    return {(Shares(3, *map(tuple, per_share), limits["total"][0]),): 0.0}


def bounded_scores(params, mask):
    """For the box from -1 to 2, whose centre is 0.5 and whose half width is 1.5."""
    limits = mask or {"low": [-1.0] * 2, "high": [2.0] * 2}
    axes = [
        Normal(0.5 + 1.5 * params[i], 1.5 * math.exp(params[2 + i]), limits["low"][i], limits["high"][i])
        for i in range(2)
    ]
    if any(axis.low > axis.high for axis in axes):
        return {}
    return {tuple(axes): 0.0}


def gaussian_scores(params, mask):
    if mask is not None and not mask[0]:
        return {}
    return {(Normal(params[0], math.exp(params[1])),): 0.0}


KINDS = [
    Kind(
        "categorical",
        make=partial(CategoricalHead, 3),
        make_large=partial(CategoricalHead, 2000),
        sizes=3,
        scores=choice_scores,
        draw_mask=flags(3),
    ),
    Kind(
        "uniform_categorical",
        make=partial(CategoricalHead, 2, on_empty="uniform"),
        make_large=partial(CategoricalHead, 2000, on_empty="uniform"),
        sizes=2,
        scores=choice_scores,
        draw_mask=flags(2),
        is_uniform=True,
    ),
    Kind(
        "multi",
        make=partial(MultiCategoricalHead, (2, 3)),
        make_large=partial(MultiCategoricalHead, (20, 30) * 40),
        sizes=(2, 3),
        scores=partial(axes_scores, (2, 3)),
        draw_mask=flags(5),
    ),
    Kind(
        "uniform_multi",
        make=partial(MultiCategoricalHead, (2, 2), on_empty="uniform"),
        make_large=partial(MultiCategoricalHead, (20,) * 100, on_empty="uniform"),
        sizes=(2, 2),
        scores=partial(axes_scores, (2, 2), fills_empty_axes=True),
        draw_mask=lambda rng, draw_flags: draw_flags(4) & draw_flags(4),
        is_uniform=True,
    ),
    Kind(
        "limited_axes",
        make=partial(MultiCategoricalHead, (2, 3)),
        make_large=partial(MultiCategoricalHead, (20, 30) * 40),
        sizes=(2, 3),
        scores=limited_axes_scores,
        draw_mask=axis_limits,
        invalid_limits=({"high": [1.0, 0.5]}, {"low": [math.nan, 0.0]}),
    ),
    Kind(
        "joint",
        make=partial(JointHead, (2, 3)),
        make_large=partial(JointHead, (40, 50)),
        sizes=(2, 3),
        scores=table_scores,
        draw_mask=flags(6),
    ),
    Kind(
        "sequential",
        make=partial(JointHead, (2, 3), factorization="sequential"),
        make_large=partial(JointHead, (40, 50), factorization="sequential"),
        sizes=(2, 3),
        scores=sequential_scores,
        draw_mask=flags(6),
    ),
    Kind(
        "unimodal",
        make=partial(UnimodalHead, 3),
        make_large=partial(UnimodalHead, 2000),
        sizes=3,
        scores=poisson_scores,
        draw_mask=flags(3),
    ),
    Kind(
        "subset",
        make=partial(SubsetHead, 3, 2),
        make_large=partial(SubsetHead, 30, 15),
        sizes=(2, 2, 2),
        scores=partial(subset_scores, 2, 2),
        draw_mask=flags(3),
    ),
    Kind(
        "knapsack",
        make=partial(SubsetHead, 3, (0, 4)),
        make_large=partial(SubsetHead, 30, (0, 15)),
        sizes=(2, 2, 2),
        scores=partial(subset_scores, 0, 4),
        draw_mask=subset_limits,
        invalid_limits=({"high": [5]},),
    ),
    Kind(
        "uniform_knapsack",
        make=partial(SubsetHead, 3, (2, 4), on_empty="uniform"),
        make_large=partial(SubsetHead, 30, (2, 15), on_empty="uniform"),
        sizes=(2, 2, 2),
        scores=partial(subset_scores, 2, 4),
        draw_mask=lambda rng, draw_flags: subset_limits(rng, draw_flags) | {"high": rng.integers(2, 5, 1)},
        is_uniform=True,
        invalid_limits=({"high": [5]},),
    ),
    Kind(
        "budget",
        make=partial(BudgetHead, (2, 3), (1, 3)),
        make_large=partial(BudgetHead, (51,) * 5, 50),
        sizes=(2, 3),
        scores=budget_scores,
        draw_mask=budget_limits,
        invalid_limits=({"high": [4]}, {"low": [0]}, {"high": [math.nan]}),
    ),
    Kind(
        "resources",
        make=partial(SubsetHead, 3, {"weight": (0, 4), "count": (0, 2)}),
        make_large=partial(SubsetHead, 20, {"weight": (0, 8), "count": (0, 4)}),
        sizes=(2, 2, 2),
        scores=resource_scores,
        draw_mask=resource_limits,
        invalid_limits=({"weight": {"high": [5]}}, {"count": {"low": [0.5]}}),
    ),
    Kind(
        "constrained",
        make=partial(constrained_head, (2, 3)),
        make_large=partial(constrained_head, (20,) * 20),
        sizes=(2, 3),
        scores=constrained_scores,
        draw_mask=flags_and_start,
        invalid_limits=({"start": {"total": [3]}}, {"start": {"total": [math.nan]}}),
    ),
    Kind(
        "uniform_constrained",
        make=partial(constrained_head, (2, 3), on_empty="uniform"),
        make_large=partial(constrained_head, (20,) * 20, on_empty="uniform"),
        sizes=(2, 3),
        scores=constrained_scores,
        draw_mask=flags(5),
        is_uniform=True,
    ),
    Kind(
        "ranking",
        make=partial(RankingHead, 3, 2),
        make_large=partial(RankingHead, 500, 20),
        sizes=(3, 3),
        scores=ranking_scores,
        draw_mask=flags(3),
        can_force=False,
        is_estimated=True,
    ),
    Kind(
        "matching",
        make=partial(MatchingHead, 2, 2),
        make_large=partial(MatchingHead, 10, 50),
        sizes=(3, 3),
        scores=partial(matching_scores, 2, 2),
        draw_mask=flags(4),
        is_estimated=True,
        estimates_count=True,
        greedy=greedy_matching_of_two,
    ),
    Kind(
        "full_matching",
        make=partial(MatchingHead, 2, 3, idle=False, rounds=2),
        make_large=partial(MatchingHead, 10, 50, idle=False),
        sizes=(3, 3),
        scores=partial(matching_scores, 2, 3, idle=False, rounds=2),
        draw_mask=flags(3),
        is_estimated=True,
        greedy=greedy_action,
    ),
    Kind(
        "simplex",
        make=partial(SimplexHead, 3),
        make_large=partial(SimplexHead, 100),
        sizes=(None, None, None),
        scores=simplex_scores,
        draw_mask=share_limits,
        is_random=True,
        invalid_limits=({"total": [math.nan]}, {"low": [-math.inf] * 3}),
    ),
    Kind(
        "bounded",
        make=partial(BoundedHead, [-1.0, -1.0], [2.0, 2.0]),
        make_large=partial(BoundedHead, [-1.0] * 10, [2.0] * 10),
        sizes=(None, None),
        scores=bounded_scores,
        draw_mask=box_limits,
        checks_flags=False,
        invalid_limits=({"high": [1.0, 2.001]}, {"low": [math.nan, 0.0]}, {"high": [math.inf, 1.0]}),
    ),
    Kind(
        "gaussian",
        make=partial(GaussianHead, 1),
        make_large=partial(GaussianHead, 1000),
        sizes=(None,),
        scores=gaussian_scores,
        draw_mask=flags(1),
        can_force=False,
    ),
    Kind(
        "linear",
        make=linear_head,
        make_large=lambda: LinearCategoricalHead(torch.nn.Linear(8, 2000)),
        sizes=3,
        scores=linear_scores,
        draw_mask=flags(3),
    ),
    Kind(
        "uniform_linear",
        make=partial(linear_head, on_empty="uniform"),
        make_large=lambda: LinearCategoricalHead(torch.nn.Linear(8, 2000), on_empty="uniform"),
        sizes=3,
        scores=linear_scores,
        draw_mask=flags(3),
        is_uniform=True,
    ),
    Kind(
        "own",
        make=partial(Sharpened, 3),
        make_large=partial(Sharpened, 2000),
        sizes=3,
        scores=lambda params, mask: choice_scores(2 * params, mask),
        draw_mask=flags(3),
        checks_flags=False,
    ),
    Kind(
        "own_on_torch",
        make=partial(OnTorch, 2),
        make_large=partial(OnTorch, 2000),
        sizes=2,
        scores=choice_scores,
        draw_mask=flags(2),
        can_force=False,
        checks_flags=False,
        is_plain_torch=True,
    ),
]
