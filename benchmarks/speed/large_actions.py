"""The heads for large actions, against what people write by hand: python -m benchmarks.speed.large_actions"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import pad

from actiondist import AutoregressiveHead, BudgetHead, MultiCategoricalHead, PerEntityHead, RankingHead, SubsetHead
from benchmarks.speed.results import Table
from benchmarks.speed.timing import Step, inputs, peak_bytes, race

BATCH, UNIT = 256, [6, 4, 4, 4, 4, 7, 49]
Scores = Callable[[Tensor], tuple[Tensor, Tensor]]  # the network's output -> a log-probability and an entropy


def learning(params: Tensor, scores: Scores) -> Step:
    leaf = params.clone().requires_grad_()

    def step() -> None:
        leaf.grad = None
        logp, entropy = scores(leaf)
        (logp + entropy).sum().backward()

    return step


def through(head: Any, mask: Any, action: Tensor) -> Scores:
    def scores(params: Tensor) -> tuple[Tensor, Tensor]:
        path = head(params, mask).along(action)
        return path.log_prob(action), path.entropy()

    return scores


def masked(scores: Tensor, legal: Tensor) -> Categorical:
    return Categorical(logits=torch.where(legal, scores, -1e8), validate_args=False)


def totals(policies: list[Categorical], action: Tensor) -> tuple[Tensor, Tensor]:
    logp = [policy.log_prob(choice) for policy, choice in zip(policies, action.unbind(-1), strict=True)]
    return torch.stack(logp).sum(0), torch.stack([policy.entropy() for policy in policies]).sum(0)


def chain(nvec: list[int]) -> tuple[Tensor, Scores, Scores]:
    head, context = AutoregressiveHead(nvec), torch.randn(BATCH, 64)
    masks = inputs(nvec, BATCH)[1].split(nvec, -1)
    action = head(context, masks).sample()
    tables = [module for module in head.modules() if isinstance(module, nn.Embedding)]

    def by_hand(state: Tensor) -> tuple[Tensor, Tensor]:
        policies = []
        for i, layer in enumerate(head.scorers.values()):
            policies.append(masked(layer(state.tanh()), masks[i]))
            state = state + tables[i](action[:, i]) if i < len(tables) else state
        return totals(policies, action)

    return context, through(head, masks, action), by_hand


def ranking(n: int = 1000, k: int = 10) -> tuple[Tensor, Scores, Scores]:
    head, (params, mask) = RankingHead(n, k), inputs([n], BATCH)
    action = head(params, mask).sample()

    def loop(params: Tensor) -> tuple[Tensor, Tensor]:
        policies, legal = [], mask
        for choice in action.split(1, -1):
            policies.append(masked(params, legal))
            legal = legal.scatter(-1, choice, False)
        return totals(policies, action)

    return params, through(head, mask, action), loop


def cells(n: int = 256, rows: int = 64) -> tuple[Tensor, Scores, Scores]:
    head, (params, mask) = PerEntityHead(MultiCategoricalHead(UNIT), n), inputs(UNIT, rows * n)
    active = torch.rand(rows * n, 1) < 0.05
    params, mask = params.view(rows, -1), mask & active
    action = head(params, mask.view(rows, n, -1)).sample()

    def every_cell(params: Tensor) -> tuple[Tensor, Tensor]:
        policies = list(map(masked, params.view(rows * n, -1).split(UNIT, -1), mask.split(UNIT, -1)))
        logp, entropy = ((each * active[:, 0]).view(rows, n).sum(-1) for each in totals(policies, action.flatten(0, 1)))
        return logp, entropy

    return params, through(head, mask.view(rows, n, -1), action), every_cell


class PlainLoop:
    """A budget axis by axis in log space, with the entropy riding along. A value costs itself."""

    def __init__(self, scores: Tensor, total: int, with_entropy: bool) -> None:
        self.scores, self.total, self.terms, values = scores, total, list[Tensor](), scores.shape[-1]
        weight = pad(scores.new_zeros(len(scores), 1), (0, total), value=-1e9)
        mean = torch.zeros_like(weight)
        for own in scores.flip(-1).unbind(1):
            self.terms.append(terms := pad(weight, (values - 1, 0), value=-1e9).unfold(1, values, 1) + own[:, None])
            weight = terms.logsumexp(-1)
            if with_entropy:
                mean = (terms.softmax(-1) * (pad(mean, (values - 1, 0)).unfold(1, values, 1) + own[:, None])).sum(-1)
        self.log_total, self.entropy = weight[:, total], weight[:, total] - mean[:, total]

    def sample(self) -> Tensor:
        rows = torch.arange(len(self.scores))
        left, choices = torch.full_like(rows, self.total), []
        for terms in reversed(self.terms):
            choices.append(terms.shape[-1] - 1 - terms[rows, left].softmax(-1).multinomial(1)[:, 0])
            left = left - choices[-1]
        return torch.stack(choices[::-1], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.scores.gather(-1, action[..., None]).sum((1, 2)) - self.log_total


def budget(axes: int, values: int, total: int, rows: int, learns: bool) -> dict[str, Step]:
    head = SubsetHead(axes, total) if values == 2 else BudgetHead([values] * axes, total)
    params = torch.randn(rows, head.param_size)
    action = head(params).sample()

    def loop(params: Tensor) -> PlainLoop:
        return PlainLoop(pad(params[..., None], (1, 0)) if values == 2 else params.view(rows, axes, -1), total, learns)

    def acting(build: Callable[[Tensor], Any]) -> Step:
        return lambda: (policy := build(params)).log_prob(policy.sample())

    def by_loop(params: Tensor) -> tuple[Tensor, Tensor]:
        policy = loop(params)
        return policy.log_prob(action), policy.entropy

    if not learns:
        return {"ours": acting(head), "theirs": acting(loop)}
    return both(params, through(head, None, action), by_loop)


def both(params: Tensor, ours: Scores, theirs: Scores) -> dict[str, Step]:
    torch.testing.assert_close(ours(params), theirs(params), rtol=1e-3, atol=1e-2)
    return {"ours": learning(params, ours), "theirs": learning(params, theirs)}


def compare(table: Table, labels: list[str], steps: dict[str, Step]) -> None:
    table.compare(*labels, **race(steps, rounds=4, most=12))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    if (device := parser.parse_args().device) != "cpu":  # a default device slows every call
        torch.set_default_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    table = Table("large", "learning", "against", "actiondist", "theirs", "ratio")
    compare(table, ["10 × 500 × 500 × 64, batch 256", "a chain with the same layers"], both(*chain([10, 500, 500, 64])))
    compare(table, ["10 of 1,000 ranked, batch 256", "a loop of masked categoricals"], both(*ranking()))
    compare(table, ["256 cells, 5% active, batch 64", "masking every cell"], both(*cells()))

    shapes = {
        "5 of 100": (100, 2, 5),
        "20 of 1,000": (1000, 2, 20),
        "20 over 8": (8, 21, 20),
        "100 over 50": (50, 101, 100),
    }
    table = Table("limits", "limit", "step", "actiondist", "plain loop", "ratio")
    for step, rows in (("act 1", 1), ("act 64", 64), ("learn 256", BATCH)):
        for name, shape in shapes.items():
            compare(table, [name, step], budget(*shape, rows, "learn" in step))

    if device != "cpu":
        return
    sizes = {
        "parts [10, 50, 50, 64]": learning(*chain([10, 50, 50, 64])[:2]),
        "10 times each part": learning(*chain([100, 500, 500, 640])[:2]),
        "10 times the parts": learning(*chain([10, 50, 50, 64] * 10)[:2]),
        "budget of 20, 40 axes of 5, batch 64": budget(40, 5, 20, 64, True)["ours"],
        "10 times the axes": budget(400, 5, 20, 64, True)["ours"],
        "10 times the values": budget(40, 50, 20, 64, True)["ours"],
        "10 times the values and the total": budget(40, 50, 200, 64, True)["ours"],
        "10 times the axes and the total": budget(400, 5, 200, 64, True)["ours"],
    }
    table = Table("large-scaling", "learning", "µs", "peak kB")
    for name, time in race(sizes, rounds=4, most=6).items():
        table.add(name, time, peak_bytes(sizes[name]) / 1000)


if __name__ == "__main__":
    main()
