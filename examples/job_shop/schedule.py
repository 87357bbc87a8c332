"""Schedules flexible job shops of any size with a network that train.py trained. It needs no Ray."""

from __future__ import annotations

import argparse
import csv
import sys
from pathlib import Path

import torch

from scorer import WEIGHTS, Scorer, best_schedule
from shop import Shop, Task, verified_makespan
from shop_chart import draw
from shop_env import by_rule
from shop_file import ShopFileError, read_shop


def write_csv(shop: Shop, schedule: list[Task], path: Path) -> None:
    """Machines are numbered as in the shop's file, and jobs and operations from 0."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(Task._fields)
        for task in sorted(schedule):
            writer.writerow(task._replace(machine=task.machine + shop.first_machine))


def schedule_file(scorer: Scorer, path: Path, args: argparse.Namespace) -> None:
    shop = read_shop(path)
    torch.manual_seed(args.seed)  # so that a file's schedule does not depend on the files before it
    schedule = best_schedule(scorer, shop, args.samples)
    makespan = verified_makespan(shop, schedule)
    rule_makespan = verified_makespan(shop, by_rule(shop))
    print(f"{path}  most work remaining: {rule_makespan}  makespan: {makespan}", flush=True)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
        write_csv(shop, schedule, args.output / f"{path.name}.csv")
        draw(shop, schedule, args.output / f"{path.name}.png")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_folder", type=Path, help="the output folder of train.py")
    parser.add_argument("files", nargs="+", type=Path, metavar="file", help="an instance file")
    parser.add_argument("--samples", type=int, default=1, help="keep the best of this many; the first is greedy")
    parser.add_argument("--seed", type=int, default=0, help="seeds the samples")
    parser.add_argument("--output", type=Path, help="a folder for each file's Gantt chart and CSV")
    args = parser.parse_intermixed_args()

    if args.samples < 1:
        parser.error("--samples must be positive")
    names = {path.name for path in args.files}
    if args.output and len(names) < len(set(args.files)):
        parser.error("two files have the same name, so their outputs would clash: schedule them apart")
    if args.output and args.output.is_file():
        parser.error(f"--output must be a folder, and {args.output} is a file")
    if not (args.run_folder / WEIGHTS).is_file():
        parser.exit(1, f"{args.run_folder} has no {WEIGHTS}. Pass the folder that `make demo` or train.py wrote.\n")
    return args


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)  # the network is too small to gain from more
    scorer = Scorer()
    scorer.load_state_dict(torch.load(args.run_folder / WEIGHTS))

    exit_status = 0
    for path in args.files:
        try:
            schedule_file(scorer, path, args)
        except (ShopFileError, OSError) as error:
            exit_status = 1
            print(f"{path}, {error}", file=sys.stderr)
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
