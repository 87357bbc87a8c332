"""Draws what the usual policy gets wrong for constraints, matchings and shares: python recipe_pictures.py FOLDER"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from actiondist import ConstrainedHead, MaskedCategorical, MatchingHead, SimplexHead
from actiondist.constraints import Automaton, Sum

SAMPLES = 100_000
BLUE = "#3b7dbd"
RED = "#d1493f"

DAYS = 14
SHIFTS = 8
MAX_RUN = 3

VEHICLES = 10
JOBS = 3

CAP = 0.5
CORNERS = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.5, 3**0.5 / 2]])  # of the triangle of all three shares


def new_figure(title: str) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    figure.suptitle(title)
    return figure


def rosters_day_by_day() -> Tensor:
    """Rosters `(SAMPLES, DAYS)` under masks that forbid only what would break a rule on that very day."""
    rosters = torch.zeros(SAMPLES, DAYS, dtype=torch.long)
    run = torch.zeros(SAMPLES, dtype=torch.long)
    for day in range(DAYS):
        may_work = (run < MAX_RUN) & (rosters.sum(-1) < SHIFTS)
        mask = torch.stack([torch.ones_like(may_work), may_work], -1)
        rosters[:, day] = MaskedCategorical(torch.zeros(SAMPLES, 2), mask).sample()
        run = (run + 1) * rosters[:, day]
    return rosters


def count_run(run: int, day: int, works: int) -> int | None:
    if not works:
        return 0
    if run == MAX_RUN:
        return None
    return run + 1


def draw_constraints() -> Figure:
    head = ConstrainedHead([2] * DAYS, [Automaton(count_run), Sum([0, 1] * DAYS, SHIFTS, SHIFTS)])
    samples = {
        "Day-by-day masks": rosters_day_by_day(),
        "ConstrainedHead": head(torch.zeros(head.param_size)).sample((SAMPLES,)),
    }

    figure = new_figure(
        f"Work exactly {SHIFTS} of {DAYS} days, and at most {MAX_RUN} in a row. Illegal rosters are red."
    )
    colours = ListedColormap(["white", BLUE, RED])
    for axes, (name, rosters) in zip(figure.subplots(1, 2), samples.items(), strict=True):
        has_long_run = rosters.unfold(1, MAX_RUN + 1, 1).all(-1).any(-1)
        is_illegal = has_long_run | (rosters.sum(-1) != SHIFTS)
        cells = rosters * (1 + is_illegal[:, None])
        axes.pcolormesh(cells[:16], cmap=colours, vmin=0, vmax=2, edgecolors="#eeeeee")
        axes.set_title(f"{name}: {is_illegal.float().mean():.0%} are illegal")
        axes.set(xlabel="day", ylabel="16 sampled rosters", xticks=[], yticks=[])
    return figure


def draw_matching() -> Figure:
    heads = {
        "Vehicles choose in turn": MatchingHead(VEHICLES, JOBS, rounds=0),
        "MatchingHead": MatchingHead(VEHICLES, JOBS),
    }

    figure = new_figure(f"{VEHICLES} vehicles and {JOBS} jobs, with equal scores for all pairs")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, head), colour in zip(panels, heads.items(), (RED, BLUE), strict=True):
        actions = head(torch.zeros(head.param_size)).sample((SAMPLES,))
        chances = (actions < JOBS).float().mean(0)
        bars = axes.bar(range(VEHICLES), chances, color=colour)
        axes.bar_label(bars, fmt="{:.0%}", fontsize=9)
        axes.set(title=name, xlabel="vehicle", xticks=range(VEHICLES), ylim=(0, 0.85))
    panels[0].set_ylabel("chance of getting a job")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def draw_shares() -> Figure:
    head = SimplexHead(3)
    samples = {
        "Softmax of a Gaussian": torch.randn(SAMPLES, 3).softmax(-1),
        "SimplexHead": head(torch.zeros(head.param_size), {"high": CAP}).sample((SAMPLES,)),
    }
    legal_corners = CAP * (1 - torch.eye(3)) @ CORNERS

    figure = new_figure(f"Three assets, each capped at {CAP:.0%}. Only the inner triangle is legal.")
    for axes, (name, shares) in zip(figure.subplots(1, 2), samples.items(), strict=True):
        is_illegal = (shares > CAP).any(-1)
        points = shares[:1000] @ CORNERS
        is_red = is_illegal[:1000]
        axes.scatter(*points[is_red].T, s=4, color=RED)
        axes.scatter(*points[~is_red].T, s=4, color=BLUE)
        axes.fill(*CORNERS.T, fill=False, edgecolor="grey")
        axes.fill(*legal_corners.T, fill=False, edgecolor="black")
        for (x, y), asset, offset in zip(CORNERS.tolist(), "ABC", (-0.05, -0.05, 0.04), strict=True):
            axes.text(x, y + offset, f"all in {asset}", ha="center", va="center", fontsize=9)
        axes.set(title=f"{name}: {is_illegal.float().mean():.0%} break a cap", aspect="equal", ylim=(-0.1, 0.96))
        axes.set_axis_off()
    return figure


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    for name, draw in (("constraints", draw_constraints), ("matching", draw_matching), ("shares", draw_shares)):
        figure = draw()
        figure.savefig(folder / f"{name}.png", dpi=100)
        for axes in figure.axes:
            print(axes.get_title())
