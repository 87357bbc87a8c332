"""Makes a nurse roster by simulated annealing: python examples/rostering/roster.py Instance1.txt

This is sampling and not learning: there is no network. Each step redraws one nurse's whole roster from a
`ConstrainedHead`, so every roster on the way keeps to all hard rules. An integer solver does better on small instances.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from tqdm import tqdm

from actiondist import ConstrainedHead
from roster_chart import draw
from roster_check import verified_penalty
from roster_file import Contract, Instance, Roster, read_instance
from roster_rules import OFF, head_for_contract

# For the published instances, in which a missing nurse costs 100 and a request 1 to 3.
FIRST_TEMPERATURE = 30.0
LAST_TEMPERATURE = 0.3


class Nurse(NamedTuple):
    """A nurse's head, its mask `(days * values,)`, and what the requests make each value cost, `(days, values)`."""

    head: ConstrainedHead
    flags: Tensor
    costs: Tensor


def prepare_nurses(instance: Instance) -> list[Nurse]:
    """Builds a head for each contract. It raises `ValueError` if a nurse has no legal roster."""
    values = [None, *instance.shifts]
    heads: dict[Contract, ConstrainedHead] = {}
    nurses = {}
    for name, contract in instance.contracts.items():
        if contract not in heads:
            try:
                heads[contract] = head_for_contract(contract, instance)
            except ValueError as error:
                raise ValueError(f"in the contract of nurse {name}: {error}") from None
        head = heads[contract]
        flags = torch.ones(instance.days, len(values), dtype=torch.bool)
        flags[list(instance.days_off[name]), OFF + 1 :] = False
        if head.is_empty(torch.zeros(head.param_size), flags.flatten()):
            raise ValueError(f"the days off of nurse {name} leave no roster that keeps to the contract.")
        nurses[name] = Nurse(head, flags.flatten(), torch.zeros(flags.shape, dtype=torch.float64))

    for request in instance.requests:
        is_requested = torch.tensor([value == request.shift for value in values])
        nurses[request.nurse].costs[request.day] += request.weight * (is_requested != request.is_wanted)
    return list(nurses.values())


def cover_table(instance: Instance) -> Tensor:
    """The number wanted, the weight for under and that for over, `(3, days, values)`. A day off has zeros."""
    values = [None, *instance.shifts]
    table = torch.zeros(3, instance.days, len(values), dtype=torch.float64)
    for (day, shift), cover in instance.cover.items():
        table[:, day, values.index(shift)] = torch.tensor([cover.wanted, cover.weight_under, cover.weight_over])
    return table


def anneal(instance: Instance, nurses: list[Nurse], chains: int, sweeps: int) -> Roster:
    """The best roster that any chain has at the end of a sweep. A sweep redraws each nurse once."""
    values = [None, *instance.shifts]
    wanted, weight_under, weight_over = cover_table(instance)
    request_costs = torch.stack([nurse.costs for nurse in nurses]).unsqueeze(1)
    chosen = torch.zeros(len(nurses), chains, instance.days, len(values), dtype=torch.float64)  # one-hot
    on_duty = chosen.sum(0)
    best_penalty = torch.inf
    best = chosen[:, 0]

    for temperature in tqdm(np.geomspace(FIRST_TEMPERATURE, LAST_TEMPERATURE, sweeps), unit="sweep", disable=None):
        for index in torch.randperm(len(nurses)).tolist():
            nurse = nurses[index]
            on_duty -= chosen[index]
            marginal_costs = nurse.costs + torch.where(on_duty < wanted, -weight_under, weight_over)
            policy = nurse.head(-marginal_costs.flatten(1) / temperature, nurse.flags)
            chosen[index] = one_hot(policy.sample(), len(values))
            on_duty += chosen[index]

        cover_costs = weight_under * (wanted - on_duty).relu() + weight_over * (on_duty - wanted).relu()
        penalty, chain = (cover_costs + (request_costs * chosen).sum(0)).sum((1, 2)).min(0)
        if penalty < best_penalty:
            best_penalty = penalty
            best = chosen[:, chain].clone()

    shifts = [[values[value] for value in days] for days in best.argmax(-1).tolist()]
    return dict(zip(instance.contracts, shifts, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an instance in the format of schedulingbenchmarks.org/nrp")
    parser.add_argument("--chains", type=int, default=16, help="rosters that are annealed side by side")
    parser.add_argument("--sweeps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, default=Path("roster.png"))
    args = parser.parse_args()
    if args.chains < 1 or args.sweeps < 1:
        parser.error("--chains and --sweeps must be at least 1")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    start = time.perf_counter()
    try:
        instance = read_instance(args.file)
        nurses = prepare_nurses(instance)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.file}: {error}")
    roster = anneal(instance, nurses, args.chains, args.sweeps)
    penalty = verified_penalty(instance, roster)

    width = max(map(len, [*roster, *instance.shifts]))
    for nurse, shifts in roster.items():
        print(f"{nurse:{width}}:", *(f"{shift or '.':{width}}" for shift in shifts))
    print(f"Penalty {penalty}, and no hard rule is broken. That took {time.perf_counter() - start:.0f} s.")
    try:
        draw(instance, roster, penalty, args.chart)
    except (OSError, ValueError) as error:
        sys.exit(f"The chart was not saved: {error}")
    print(f"The chart is {args.chart}.")


if __name__ == "__main__":
    main()
