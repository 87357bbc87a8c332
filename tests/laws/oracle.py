"""What the manual says that a nesting of heads means, by enumeration in float64. It imports nothing of the library.

A model is a tree of `Leaf`, `Parts`, `Entities` and `Sequence`. Its `outcomes(params, mask)` lists every legal action
of one row. A row's mask is nested dicts and tuples of NumPy arrays, in which the bool arrays are the flags.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
from scipy import special, stats

NODES, WEIGHTS = special.roots_legendre(96)
NORMAL_NODES, NORMAL_WEIGHTS = special.roots_hermitenorm(24)
IDLE_CHANCE = 0.35


class Infeasible(Exception):
    """The row has no legal action."""


class Unspecified(Exception):
    """The manual does not say what the row's policy is, so no test uses the row."""


def map_arrays(function, first, *others):
    """Applies `function` to the arrays at each place of values that nest alike."""
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: map_arrays(function, first[key], *[other[key] for other in others]) for key in first}
    if isinstance(first, tuple):
        return tuple([map_arrays(function, *place) for place in zip(first, *others, strict=True)])
    return function(first, *others)


def arrays_in(nested):
    arrays = []
    map_arrays(arrays.append, nested)
    return arrays


def stack(masks):
    return map_arrays(lambda *arrays: np.stack(arrays), *masks)


def pick(nested, index):
    return map_arrays(lambda array: array[index], nested)


def is_idle(mask):
    """Whether the mask has flags, and none is set."""
    flags = [array for array in arrays_in(mask) if array.dtype == bool]
    return bool(flags) and not any(array.any() for array in flags)


def log_sum_exp(values):
    highest = max(values)
    return highest + math.log(sum(math.exp(value - highest) for value in values))


@dataclasses.dataclass(frozen=True)
class Normal:
    """One continuous axis: a Gaussian, truncated if it has limits. Integrals are by Gauss-Legendre quadrature."""

    mean: float
    std: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def point(self):
        """The value that stands for this axis in a list of actions. It does not depend on the parameters."""
        if self.low == -math.inf:
            return 0.25
        return 0.75 * self.low + 0.25 * self.high

    @property
    def mode(self):
        return min(max(self.mean, self.low), self.high)

    def log_density(self, x):
        if self.low == -math.inf:
            return stats.norm.logpdf(x, self.mean, self.std)
        low = (self.low - self.mean) / self.std
        high = (self.high - self.mean) / self.std
        return stats.truncnorm.logpdf(x, low, high, self.mean, self.std)


@dataclasses.dataclass(frozen=True)
class Shares:
    """All axes of a simplex at once. Its density is by the change of variables from the differences `z[i] - z[last]`.

    Attributes:
        free: The positions of the shares that are legal, to which the next four refer. The others are 0.
    """

    size: int
    free: tuple
    mean: tuple
    std: tuple
    low: tuple
    high: tuple
    total: float

    @property
    def point(self):
        return self._whole(self.image(np.linspace(0, 1, len(self.free))))

    @property
    def mode(self):
        return self._whole(self.image(np.array(self.mean)))

    def _whole(self, free_shares):
        shares = np.zeros(self.size)
        shares[list(self.free)] = free_shares
        return shares

    def image(self, z):
        def shares(c):
            return self.low + np.subtract(self.high, self.low) * special.expit(z + c)

        c = np.zeros_like(z[..., :1])
        for step in 64 / 2.0 ** np.arange(60):
            c = c + step * np.sign(self.total - shares(c).sum(-1, keepdims=True))
        return shares(c)

    def log_density(self, whole):
        x = np.array(whole)[list(self.free)]
        is_inside = np.all(self.low < x) and np.all(x < self.high)
        if not is_inside or abs(x.sum() - self.total) > 1e-6 or np.count_nonzero(whole) > np.count_nonzero(x):
            return -math.inf
        return self.log_density_inside(x)

    def log_density_inside(self, x):
        y = np.log((x - self.low) / (self.high - x))
        dy_dx = 1 / (x - self.low) + 1 / (self.high - x)
        jacobian = np.eye(len(self.free) - 1) * dy_dx[..., :-1, None] + dy_dx[..., -1:, None]
        gaussian = stats.multivariate_normal(*self._differences())
        return gaussian.logpdf(y[..., :-1] - y[..., -1:]) + np.log(np.linalg.det(jacobian))

    def cross_entropy(self, other):
        """By Gauss-Hermite quadrature over the differences."""
        mean, covariance = self._differences()
        grid = np.array(list(itertools.product(range(len(NORMAL_NODES)), repeat=len(mean))))
        weights = np.prod(NORMAL_WEIGHTS[grid] / NORMAL_WEIGHTS.sum(), -1)
        counts = weights > 1e-14  # further out, a share rounds onto its limit
        differences = mean + NORMAL_NODES[grid[counts]] @ np.linalg.cholesky(covariance).T
        x = self.image(np.pad(differences, [(0, 0), (0, 1)]))
        return -float(weights[counts] @ other.log_density_inside(x))

    def _differences(self):
        variance = np.square(self.std)
        return np.subtract(self.mean[:-1], self.mean[-1]), np.diag(variance[:-1]) + variance[-1]


def elements(value, name):
    """A leaf's value as a flat list of numbers, with each continuous axis at its `point` or its `mode`."""
    return np.hstack([getattr(axis, name, axis) for axis in value]).tolist()


@functools.lru_cache(4096)
def log_density(normal, x):
    return float(normal.log_density(x))


@functools.lru_cache(4096)
def log_density_at_point(normal):
    return float(normal.log_density(normal.point))


@functools.lru_cache(4096)
def cross_entropy(p, q):
    """The mean of -log q(x) under p."""
    if isinstance(p, Shares):
        return p.cross_entropy(q)
    low = p.low
    high = p.high
    if low == -math.inf:
        low = p.mean - 10 * p.std
        high = p.mean + 10 * p.std
    radius = (high - low) / 2
    x = low + radius * (NODES + 1)
    return float(-radius * np.sum(WEIGHTS * np.exp(p.log_density(x)) * q.log_density(x)))


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One legal way to make all the discrete choices.

    Attributes:
        values: From the place of each leaf that applies, a tuple of positions, to its integers, its `Normal`s or
            its `Shares`.
        log_mass: The log-probability of the discrete choices.
        is_mode: Whether `mode` may make these choices. Ties leave it more than one outcome.
        log_count: What `along(action).log_count()` gives.
        fallbacks: The places of the leaves that had nothing legal, and are uniform on request.
        is_greedy: Whether each leaf with a greedy mode makes its greedy choice.
    """

    values: dict = dataclasses.field(default_factory=dict)
    log_mass: float = 0.0
    is_mode: bool = True
    log_count: float = 0.0
    fallbacks: frozenset = frozenset()
    is_greedy: bool = True

    def joined(self, position, part):
        """This outcome, and then that of the part at `position`."""
        return Outcome(
            self.values | {(position, *place): value for place, value in part.values.items()},
            self.log_mass + part.log_mass,
            self.is_mode and part.is_mode,
            self.log_count + part.log_count,
            self.fallbacks | {(position, *place) for place in part.fallbacks},
            self.is_greedy and part.is_greedy,
        )

    def choice(self, position):
        """The value of the single discrete choice at `position`, or None if it does not apply."""
        return self.values.get((position,), [None])[0]

    @functools.cached_property
    def normals(self):
        return [axis for value in self.values.values() for axis in value if isinstance(axis, (Normal, Shares))]

    @property
    def log_prob(self):
        """With each continuous axis at its `point`."""
        return self.log_mass + sum(map(log_density_at_point, self.normals))

    def log_prob_of(self, action):
        """That of an action, given by place. It is -inf if the action makes other discrete choices."""
        total = self.log_mass
        for place, value in self.values.items():
            if isinstance(value[0], Normal):
                total += sum(map(log_density, value, action[place]))
            elif isinstance(value[0], Shares):
                total += log_density(value[0], action[place])
            elif value != action[place]:
                return -math.inf
        return total


def mean_surprise(ours, theirs):
    """The mean of -log q(action) under p, given the outcomes of p and of q under the same mask."""
    total = 0.0
    for p, q in zip(ours, theirs, strict=True):
        continuous = sum(map(cross_entropy, p.normals, q.normals))
        total += math.exp(p.log_mass) * (continuous - q.log_mass)
    return total


def entropy(outcomes):
    return mean_surprise(outcomes, outcomes)


def kl(ours, theirs):
    return mean_surprise(ours, theirs) - entropy(ours)


def normalised(outcomes):
    """The outcomes as a distribution with closed forms, whose mode and count are those of whole actions."""
    log_total = log_sum_exp([outcome.log_mass for outcome in outcomes])
    highest = max(outcome.log_mass for outcome in outcomes if outcome.is_greedy)
    log_count = math.log(len(outcomes))
    if any(outcome.normals for outcome in outcomes):
        log_count = math.inf
    return [
        dataclasses.replace(
            each,
            log_mass=each.log_mass - log_total,
            is_mode=each.is_greedy and each.log_mass > highest - 1e-9,
            log_count=log_count,
        )
        for each in outcomes
    ]


@dataclasses.dataclass
class Leaf:
    """A head from the table in `leaves.py`, with or without a mask."""

    kind: object
    is_masked: bool = True

    def __repr__(self):
        return self.kind.name + "*" * self.is_masked

    @property
    def param_size(self):
        return self.kind.param_size

    def leaves(self):
        return {(): self.kind}

    def draw_mask(self, rng, idle=False):
        if not self.is_masked:
            return None

        def draw_flags(width):
            is_blank = idle or rng.random() < 0.1
            return (rng.random(width) < 0.7) & (not is_blank)

        return self.kind.draw_mask(rng, draw_flags)

    def outcomes(self, params, mask):
        scores = self.kind.scores(params, mask)
        fallbacks = frozenset()
        if not scores and not self.kind.is_uniform:
            raise Infeasible
        if not scores:
            scores = dict.fromkeys(self.kind.scores(params, None), 0.0)
            fallbacks = frozenset([()])
        greedy = scores
        if self.kind.greedy:
            greedy = [self.kind.greedy(scores)]
        return normalised(
            [
                Outcome({(): value}, score, fallbacks=fallbacks, is_greedy=value in greedy)
                for value, score in scores.items()
            ]
        )


@dataclasses.dataclass
class Entities:
    """`PerEntityHead`."""

    part: object
    n: int

    @property
    def param_size(self):
        return self.n * self.part.param_size

    def leaves(self):
        return {(i, *place): kind for i in range(self.n) for place, kind in self.part.leaves().items()}

    def draw_mask(self, rng, idle=False):
        return stack([self.part.draw_mask(rng, idle or rng.random() < IDLE_CHANCE) for _ in range(self.n)])

    def outcomes(self, params, mask):
        outcomes = [Outcome()]
        for i, own_params in enumerate(np.split(params, self.n)):
            own_mask = pick(mask, i)
            if is_idle(own_mask):
                continue
            choices = self.part.outcomes(own_params, own_mask)
            outcomes = [outcome.joined(i, choice) for outcome in outcomes for choice in choices]
        return normalised(outcomes)


@dataclasses.dataclass
class Container:
    """Parts by position. They nest as a dict if they have `names`, and else as a tuple."""

    parts: list
    names: tuple | None = None
    only_if: dict = dataclasses.field(default_factory=dict)

    @property
    def keys(self):
        return list(self.names or range(len(self.parts)))

    @property
    def param_size(self):
        return sum(part.param_size for part in self.parts)

    def leaves(self):
        return {(i, *place): kind for i, part in enumerate(self.parts) for place, kind in part.leaves().items()}

    def nest(self, values):
        if all(value is None for value in values):
            return None
        if self.names is None:
            return tuple(values)
        return {name: value for name, value in zip(self.names, values, strict=True) if value is not None}

    def unnest(self, nested):
        if isinstance(nested, tuple):
            return list(nested)
        return [(nested or {}).get(key) for key in self.keys]

    def span(self, position):
        """The part's share of the parameters."""
        start = sum(part.param_size for part in self.parts[:position])
        return slice(start, start + self.parts[position].param_size)

    def applies(self, position, earlier):
        if position not in self.only_if:
            return True
        parent, values = self.only_if[position]
        return earlier.choice(parent) in values


@dataclasses.dataclass
class Parts(Container):
    """`CompositeHead`."""

    optional: tuple = ()

    def draw_mask(self, rng, idle=False):
        masks = []
        for i, part in enumerate(self.parts):
            is_off = i in self.optional and rng.random() < IDLE_CHANCE
            masks.append(part.draw_mask(rng, idle or is_off))
        return self.nest(masks)

    def outcomes(self, params, mask):
        outcomes = [Outcome()]
        for i, own_mask in enumerate(self.unnest(mask)):
            is_off = i in self.optional and is_idle(own_mask)
            reaching = [outcome for outcome in outcomes if self.applies(i, outcome)]
            if is_off or not reaching:
                continue
            choices = self.parts[i].outcomes(params[self.span(i)], own_mask)
            outcomes = [outcome for outcome in outcomes if not self.applies(i, outcome)]
            outcomes += [outcome.joined(i, choice) for outcome in reaching for choice in choices]
        return normalised(outcomes)


@dataclasses.dataclass
class Sequence(Container):
    """`AutoregressiveHead`. A part's parameters are its share of the context, times 1 + (its `drivers`' sum) / 4."""

    given: dict = dataclasses.field(default_factory=dict)

    def drivers(self, position):
        """The earlier single choices that always apply. A placeholder's value is unspecified, so none is read."""
        return [i for i in range(position) if is_choice(self.parts[i]) and i not in self.only_if]

    def draw_mask(self, rng, idle=False):
        def draw_table(part, parents):
            if not parents:
                return part.draw_mask(rng, idle)
            size = self.parts[parents[0]].kind.sizes
            return stack([draw_table(part, parents[1:]) for _ in range(size)])

        return self.nest([draw_table(part, self.given.get(i, ())) for i, part in enumerate(self.parts)])

    def outcomes(self, params, mask):
        masks = self.unnest(mask)
        paths = self._completions(0, Outcome(), params, masks, allows_fallback=False)
        if paths:
            return paths
        paths = self._completions(0, Outcome(), params, masks, allows_fallback=True)
        if not paths:
            raise Infeasible
        if len({path.fallbacks for path in paths}) > 1:
            raise Unspecified("Which of two paths that both fall back is pruned?")
        return paths

    def _completions(self, position, earlier, params, masks, allows_fallback):
        """The ways to choose the parts from `position` on. A value that has no completion is pruned."""
        if position == len(self.parts):
            return [Outcome()]
        if not self.applies(position, earlier):
            return self._completions(position + 1, earlier, params, masks, allows_fallback)
        choices = self._choices(position, earlier, params, masks[position])
        falls_back = any(choice.fallbacks for choice in choices)
        if falls_back and not isinstance(self.parts[position], Leaf):
            raise Unspecified("Is a container pruned if a leaf in it falls back?")
        if falls_back and not allows_fallback:
            return []

        rests = [
            self._completions(position + 1, earlier.joined(position, choice), params, masks, allows_fallback)
            for choice in choices
        ]
        kept = [choice for choice, rest in zip(choices, rests, strict=True) if rest]
        if kept and len(kept) < len(choices):
            if falls_back:
                raise Unspecified("Is a part that falls back pruned too?")
            kept = normalised(kept)
        paths = []
        for choice, rest in zip(kept, filter(None, rests), strict=True):
            paths += [later.joined(position, choice) for later in rest]
        return paths

    def _choices(self, position, earlier, params, table):
        gain = 1 + sum(earlier.choice(i) for i in self.drivers(position)) / 4
        mask = pick(table, tuple(earlier.choice(i) for i in self.given.get(position, ())))
        try:
            return self.parts[position].outcomes(gain * params[self.span(position)], mask)
        except Infeasible:
            return []


def is_choice(model):
    """Whether it is a single discrete choice, which later parts may depend on."""
    return isinstance(model, Leaf) and isinstance(model.kind.sizes, int)
