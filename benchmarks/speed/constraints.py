"""`ConstrainedHead` on nurses' contracts, and large budgets' memory: python -m benchmarks.speed.constraints FOLDER

FOLDER holds `Instance2.txt`, `Instance4.txt`, `Instance8.txt` and `Instance10.txt` of schedulingbenchmarks.org/nrp.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from actiondist import BudgetHead, ConstrainedHead, SubsetHead
from benchmarks.speed.results import Table
from benchmarks.speed.timing import Step, learn, peak_bytes, race

sys.path.append(str(Path(__file__).parents[2] / "examples" / "rostering"))
from roster_file import read_instance
from roster_rules import head_for_contract

BATCH = 256


class PlainLoop:
    """The backward recursion on the head's own graph in log space, with the entropy riding along."""

    def __init__(self, head: ConstrainedHead, params: Tensor) -> None:
        self.scores = params.view(len(params), len(head.nvec), -1)
        log_weight = params.new_tensor([-1e9, 0.0]).expand(len(params), -1)
        mean_score = torch.zeros_like(log_weight)
        for table, scores in reversed(list(zip(head._tables.successors, self.scores.unbind(1), strict=True))):
            successors = torch.from_numpy(table).long()
            terms = log_weight[:, successors] + scores[:, None]
            log_weight = terms.logsumexp(-1)
            mean_score = (terms.softmax(-1) * (mean_score[:, successors] + scores[:, None])).sum(-1)
        (start,) = head._tables.starts
        self.log_partition = log_weight[:, start]
        self.mean_score = mean_score[:, start]

    def log_prob(self, action: Tensor) -> Tensor:
        return self.scores.gather(-1, action.unsqueeze(-1)).sum((1, 2)) - self.log_partition

    def entropy(self) -> Tensor:
        return self.log_partition - self.mean_score


def compile_contracts(path: Path) -> list[tuple[ConstrainedHead, float]]:
    """A head for each distinct contract and the seconds that it took, from the fewest edges to the most."""
    instance = read_instance(path)
    compiled = []
    for contract in dict.fromkeys(instance.contracts.values()):
        start = time.perf_counter()
        head = head_for_contract(contract, instance)
        compiled.append((head, time.perf_counter() - start))
    return sorted(compiled, key=lambda pair: pair[0]._tables.num_edges)


def against_the_plain_loop(head: ConstrainedHead) -> dict[str, Step]:
    params = torch.randn(BATCH, head.param_size, requires_grad=True)
    action = head(params).sample()

    def gradient(policy: torch.distributions.Distribution | PlainLoop) -> Tensor:
        return torch.autograd.grad((policy.log_prob(action) + policy.entropy()).sum(), params)[0]

    steps = {
        "ours": lambda: gradient(head(params)),
        "float64": lambda: gradient(PlainLoop(head, params.double())),
        "float32": lambda: gradient(PlainLoop(head, params)),
    }
    for name in ("float64", "float32"):
        torch.testing.assert_close(steps["ours"](), steps[name](), rtol=1e-3, atol=1e-3)
    return steps


def large_budgets() -> dict[str, Step]:
    knapsack = SubsetHead(200, (0, 5000))
    weights = {"costs": torch.randint(1, 101, (BATCH, 200))}
    subset = SubsetHead(5000, 100)
    budget = BudgetHead([10001] * 4, 10000)
    return {
        "learning on a knapsack of 200 items and capacity 5,000, batch 256": learn(
            lambda params, _: knapsack(params, weights), torch.randn(BATCH, 200), None
        ),
        "`mode` of 100 of 5,000, batch 256": lambda: subset(torch.randn(BATCH, 5000)).mode,
        "`mode` of 10,000 over `[10001] * 4`, one row": lambda: budget(torch.randn(budget.param_size)).mode,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    torch.manual_seed(0)
    contracts = {number: compile_contracts(folder / f"Instance{number}.txt") for number in (2, 4, 8, 10)}

    table = Table("constraints-compile", "instance", "contracts", "most edges", "slowest, ms")
    for number, compiled in contracts.items():
        slowest = max(seconds for _, seconds in compiled)
        table.add(number, len(compiled), float(compiled[-1][0]._tables.num_edges), 1000 * slowest)

    table = Table("constraints", "instance", "edges", "actiondist", "ratio to float64", "ratio to float32")
    for number in (2, 4, 8):
        for head, _ in (contracts[number][0], contracts[number][-1]):
            times = race(against_the_plain_loop(head), rounds=4, most=12)
            ratios = [times[name] / times["ours"] for name in ("float64", "float32")]
            table.add(number, float(head._tables.num_edges), times["ours"], *ratios)

    table = Table("constraints-scaling", "edges", "rows", "ns per edge and row", "peak bytes per edge and row")
    for number, rows in ((4, BATCH), (4, 10 * BATCH), (8, BATCH), (8, 4 * BATCH), (10, BATCH)):
        head, _ = contracts[number][-1]
        step = learn(head, torch.randn(rows, head.param_size), None)
        work = head._tables.num_edges * rows
        nanoseconds = 1000 * race({"ours": step}, rounds=2, most=2)["ours"]
        table.add(float(head._tables.num_edges), rows, f"{nanoseconds / work:.1f}", f"{peak_bytes(step) / work:.1f}")

    table = Table("budget-memory", "input", "seconds", "peak MB")
    for name, step in large_budgets().items():
        start = time.perf_counter()
        step()
        table.add(name, time.perf_counter() - start, peak_bytes(step) / 1e6)


if __name__ == "__main__":
    main()
