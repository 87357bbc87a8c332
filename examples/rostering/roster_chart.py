"""Draws a roster, with a row for each nurse and a column for each day."""

from __future__ import annotations

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from roster_file import Instance, Roster


def draw(instance: Instance, roster: Roster, penalty: int, path: Path) -> None:
    figure = Figure(figsize=(3 + 0.3 * instance.days, 1.2 + 0.25 * len(roster)), layout="constrained")
    axes = figure.subplots()
    colours = {shift: colormaps["Set3"](index % 12) for index, shift in enumerate(instance.shifts)}
    for saturday in range(5, instance.days, 7):
        axes.axvspan(saturday - 0.5, saturday + 1.5, color="0.93", zorder=0)
    for row, shifts in enumerate(roster.values()):
        for day, shift in enumerate(shifts):
            if shift is not None:
                axes.add_patch(Rectangle((day - 0.45, row - 0.4), 0.9, 0.8, color=colours[shift]))
                axes.text(day, row, shift, ha="center", va="center", fontsize=8, parse_math=False)
    axes.set_xticks(range(0, instance.days, 7))
    axes.set_yticks(range(len(roster)), list(roster), parse_math=False)
    axes.set(xlim=(-0.5, instance.days - 0.5), ylim=(len(roster) - 0.5, -0.5), xlabel="day", ylabel="nurse")
    axes.set_title(f"Penalty {penalty}. Weekends are grey.")
    figure.savefig(path, dpi=100)
