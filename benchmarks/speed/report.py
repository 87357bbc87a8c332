"""Writes the saved results into the manual: python -m benchmarks.speed.report"""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.speed.results import load

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("performance.md", "recipes/matching.md")  # which have tables
LIBRARIES = ("RLlib", "sb3-contrib", "TorchRL")
Row = dict[str, Any]


def ratio(row: Row, peers: tuple[str, ...] = (*LIBRARIES, "padded")) -> float:
    return float(min(row[peer] for peer in peers) / row["actiondist"])


def spread(ratios: list[float]) -> Row:
    middle = {"median ratio": statistics.median(ratios), "geometric mean ratio": statistics.geometric_mean(ratios)}
    return {"cells": len(ratios), "worst ratio": min(ratios), **middle}


def summary() -> list[Row]:
    cells = load("peers")
    groups = {share: [row for row in cells if row["legal"] == share] for share in {row["legal"]: 0 for row in cells}}
    indices = [row["ratio"] for row in load("sparse")]
    rows = [("all", "all", [*map(ratio, cells), *indices])]
    for share, group in groups.items():
        rows += [(share, "the three libraries", [ratio(row, LIBRARIES) for row in group])]
        rows += [(share, "the padded method", [ratio(row, ("padded",)) for row in group])]
    rows += [("as indices", "TorchRL's `indices=`", indices)]
    return [{"legal": legal, "against the fastest of": peers, **spread(ratios)} for legal, peers, ratios in rows]


def limits() -> list[Row]:
    cells = load("limits")
    steps = {row["step"]: [each["ratio"] for each in cells if each["step"] == row["step"]] for row in cells}
    return [{"step": step, **spread(ratios)} for step, ratios in steps.items()]


def half_legal() -> list[Row]:
    cells = [row for row in load("peers") if row["legal"] in ("50%", "real games")]
    return [{key: value for key, value in row.items() if key != "legal"} | {"ratio": ratio(row)} for row in cells]


def markdown(rows: list[Row]) -> str:
    def cell(column: str, value: Any) -> str:
        return format(value, ".2f" if "ratio" in column else ",.0f") if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *[[cell(*item) for item in row.items()] for row in rows]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page(name: str) -> str:
    """The page with each table between its two marks made afresh."""
    derived = {"summary": summary, "half-legal": half_legal, "limits-summary": limits}
    return re.sub(
        r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
        lambda match: (
            f"{match[1]}\n{markdown(derived[match[2]]() if match[2] in derived else load(match[2]))}\n{match[3]}"
        ),
        (DOCS / name).read_text("utf-8"),
        flags=re.DOTALL,
    )


def draw(path: Path) -> None:
    axes = (figure := Figure(figsize=(8, 3), layout="constrained")).subplots()
    cells = [(row["legal"], row["step"], ratio(row)) for row in load("peers")]
    cells += [("as indices", row["step"], row["ratio"]) for row in load("sparse")]
    for step, marker in (("act", "o"), ("learn", "x")):
        legal, _, ratios = zip(*[cell for cell in cells if step in cell[1]], strict=True)
        axes.scatter(ratios, legal, marker=marker, alpha=0.6, label=step)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylabel="legal actions")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(page(name), "utf-8")
    draw(DOCS / "images/speed.png")
