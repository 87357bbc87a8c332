"""Each benchmark saves its rows here, and the manual's tables are made from them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"


class Table:
    """Saves and prints each row as it comes. A float is a time or a size, unless its column is named for a ratio."""

    def __init__(self, name: str, *columns: str) -> None:
        self.path, self.columns, self.rows = FOLDER / f"{name}.jsonl", columns, list[dict[str, Any]]()
        print(f"\n{name}: {' | '.join(columns)}")

    def add(self, *cells: Any) -> None:
        values = [round(cell, 3) if isinstance(cell, float) else cell for cell in cells]
        self.rows.append(dict(zip(self.columns, values, strict=True)))
        self.path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in self.rows), "utf-8")
        print(*values, sep=" | ", flush=True)

    def compare(self, *labels: Any, ours: float, theirs: float) -> None:
        self.add(*labels, ours, theirs, theirs / ours)


def load(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text("utf-8").splitlines()))
