"""The Gantt chart and the learning curve."""

from __future__ import annotations

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from shop import Shop, Task


def draw(shop: Shop, schedule: list[Task], path: Path, curve: dict[int, int] | None = None, rule: int = 0) -> None:
    figure = Figure(figsize=(11, 8 if curve else 2 + min(shop.machines, 100) / 4), layout="constrained")
    gantt, learning = figure.subplots(2, height_ratios=[2, 1]) if curve else (figure.subplots(), None)
    makespan = max(task.end for task in schedule)
    for task in schedule:
        colour, width = colormaps["tab20"](task.job % 20), task.end - task.start
        gantt.barh(task.machine, width, left=task.start, color=colour, edgecolor="white")
        if width > makespan / 80:
            gantt.text(task.start + width / 2, task.machine, task.job, ha="center", va="center", fontsize=8)
    used = sorted({task.machine for task in schedule})
    gantt.set_yticks(used, [machine + shop.first_machine for machine in used])
    gantt.set(title=f"Makespan {makespan}. Bars are labelled by job.", xlabel="time", ylabel="machine")
    gantt.invert_yaxis()
    if curve:
        learning.plot(list(curve), list(curve.values()), marker=".", label="greedy policy")
        learning.axhline(rule, color="grey", linestyle="--", label="most work remaining")
        learning.set(xlabel="environment steps", ylabel="makespan")
        learning.legend()
    figure.savefig(path, dpi=100)
