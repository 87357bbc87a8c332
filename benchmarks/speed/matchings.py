"""`MatchingHead`: its speed, its scaling, and how much the order of the agents still matters."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from actiondist import AutoregressiveHead, Head, MatchingHead
from actiondist.authoring import Mask
from benchmarks.speed.results import Table
from benchmarks.speed.timing import Step, peak_bytes, race

BATCH = 256
AGENTS = 50
TASKS = 100


class OwnScores(nn.Module):
    """An agent's slice of the network's output, and 0 for idling."""

    def __init__(self, agent: int) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, context: Tensor, chosen: dict[Hashable, Tensor]) -> Tensor:
        return pad(context[..., self.agent * TASKS : (self.agent + 1) * TASKS], (0, 1))


def tasks_left(chosen: dict[Hashable, Tensor]) -> Tensor:
    is_left = torch.ones(BATCH, TASKS + 1, dtype=torch.bool)
    if chosen:
        is_left = is_left.scatter(-1, torch.stack(list(chosen.values()), -1), False)
    is_left[:, TASKS] = True
    return is_left


def learn_along(head: Head, params: Tensor, mask: Mask = None) -> Step:
    action = head(params, mask).sample()
    params = params.clone().requires_grad_()

    def step() -> None:
        params.grad = None
        head.zero_grad()
        path = head(params, mask).along(action)
        (path.log_prob(action) + path.entropy()).sum().backward()

    return step


def against_autoregressive_heads() -> None:
    nvec = [TASKS + 1] * AGENTS
    masks = (tasks_left,) * AGENTS
    with_layers = AutoregressiveHead(nvec, AGENTS * TASKS)
    with_slices = AutoregressiveHead(nvec, AGENTS * TASKS, scorers={agent: OwnScores(agent) for agent in range(AGENTS)})
    table = Table("matching", "`MatchingHead`", "ms", "ratio to default scorers", "ratio to slices")
    for rounds, spread in ((10, 1), (10, 5), (3, 1), (0, 1)):
        params = spread * torch.randn(BATCH, AGENTS * TASKS)
        steps = {
            "ours": learn_along(MatchingHead(AGENTS, TASKS, rounds=rounds), params),
            "layers": learn_along(with_layers, params, masks),
            "slices": learn_along(with_slices, params, masks),
        }
        times = race(steps, rounds=4, most=6)
        ratios = [times[name] / times["ours"] for name in ("layers", "slices")]
        table.add(f"{rounds} rounds, scores with a standard deviation of {spread}", times["ours"] / 1000, *ratios)


def scaling() -> None:
    rows = 16
    sizes = [(AGENTS, TASKS), (10 * AGENTS, TASKS), (AGENTS, 10 * TASKS), (10 * AGENTS, 10 * TASKS)]
    steps = {str(size): learn_along(MatchingHead(*size), torch.randn(rows, size[0] * size[1])) for size in sizes}
    times = race(steps, rounds=4, most=6)
    table = Table("matching-scaling", "agents", "tasks", "ns per pair and row", "peak bytes per pair and row")
    for agents, tasks in sizes:
        name = str((agents, tasks))
        pairs = rows * agents * tasks
        table.add(agents, tasks, 1000 * times[name] / pairs, peak_bytes(steps[name]) / pairs)


def distance_from_the_exact_law(agents: int, tasks: int, spread: float, rounds: int) -> Tensor:
    """Total variation from probabilities in proportion to `exp` of a matching's scores, for each of 200 draws."""
    scores = spread * torch.randn(200, agents, tasks, generator=torch.Generator().manual_seed(0)).double()
    actions = torch.tensor(list(itertools.product(range(tasks + 1), repeat=agents)))
    log_probs = MatchingHead(agents, tasks, rounds=rounds)(scores.flatten(1)).log_prob(actions.unsqueeze(1)).T
    sums = pad(scores, (0, 1))[:, torch.arange(agents), actions].sum(-1)
    exact = sums.masked_fill(log_probs.isneginf(), -torch.inf).softmax(-1)
    distances: Tensor = (log_probs.exp() - exact).abs().sum(-1) / 2
    return distances


def chances_of_a_task(agents: int, tasks: int, score: float, rounds: int) -> str:
    """The lowest and the highest among equal agents, from 100,000 samples."""
    policy = MatchingHead(agents, tasks, rounds=rounds)(torch.full((agents * tasks,), score))
    chances = torch.cat([policy.sample((10_000,)) < tasks for _ in range(10)]).float().mean(0)
    return f"{chances.min():.2f} to {chances.max():.2f}"


def order() -> None:
    table = Table("matching-distance", "agents × tasks", "spread of the scores", "10 rounds", "0 rounds")
    for (agents, tasks), spread in itertools.product([(3, 3), (5, 2), (4, 4)], [0, 1, 3]):
        distances = [distance_from_the_exact_law(agents, tasks, spread, rounds) for rounds in (10, 0)]
        table.add(f"{agents} × {tasks}", spread, *[f"{each.mean():.3f} ({each.max():.3f})" for each in distances])

    table = Table("matching-chances", "agents × tasks", "every score", "0 rounds", "10 rounds", "30 rounds")
    for agents, tasks, score in [(3, 1, 0), (10, 3, 0), (50, 20, 0), (50, 20, 3), (50, 20, 10)]:
        chances = [chances_of_a_task(agents, tasks, float(score), rounds) for rounds in (0, 10, 30)]
        table.add(f"{agents} × {tasks}", score, *chances)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    against_autoregressive_heads()
    scaling()
    order()


if __name__ == "__main__":
    main()
