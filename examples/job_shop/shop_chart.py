"""The Gantt chart and the learning curve."""

from __future__ import annotations

from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shop import Shop, Task, makespan_of


def draw(shop: Shop, schedule: list[Task], path: Path, curve: dict[int, int] | None = None, rule: int = 0) -> None:
    """Saves the schedule's Gantt chart.

    With `curve`, the greedy makespan by training step, it draws that underneath, against the makespan `rule`.
    """
    if curve:
        figure = Figure(figsize=(11, 8), layout="constrained")
        gantt_axes, curve_axes = figure.subplots(2, height_ratios=[2, 1])
        _draw_curve(curve_axes, curve, rule)
    else:
        height = 2 + min(shop.machines, 100) / 4
        figure = Figure(figsize=(11, height), layout="constrained")
        gantt_axes = figure.subplots()
    _draw_gantt_chart(gantt_axes, shop, schedule)
    figure.savefig(path, dpi=100)


def _draw_gantt_chart(axes: Axes, shop: Shop, schedule: list[Task]) -> None:
    makespan = makespan_of(schedule)
    for task in schedule:
        colour = colormaps["tab20"](task.job % 20)
        width = task.end - task.start
        axes.barh(task.machine, width, left=task.start, color=colour, edgecolor="white")
        has_room_for_label = width > makespan / 80
        if has_room_for_label:
            axes.text(task.start + width / 2, task.machine, task.job, ha="center", va="center", fontsize=8)

    used_machines = sorted({task.machine for task in schedule})
    axes.set_yticks(used_machines, [machine + shop.first_machine for machine in used_machines])
    axes.set(title=f"Makespan {makespan}. Bars are labelled by job.", xlabel="time", ylabel="machine")
    axes.invert_yaxis()


def _draw_curve(axes: Axes, curve: dict[int, int], rule: int) -> None:
    axes.plot(list(curve), list(curve.values()), marker=".", label="greedy policy")
    axes.axhline(rule, color="grey", linestyle="--", label="most work remaining")
    axes.set(xlabel="environment steps", ylabel="makespan")
    axes.legend()
