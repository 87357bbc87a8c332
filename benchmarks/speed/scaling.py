"""Time and peak memory of a learning step as sizes grow tenfold: python -m benchmarks.speed.scaling"""

from __future__ import annotations

import torch

from benchmarks.speed.contenders import ours
from benchmarks.speed.results import Table
from benchmarks.speed.timing import inputs, learn, peak_bytes, race

SIZES = {
    "`[30] * 20`, batch 256": ([30] * 20, 256),
    "10 times the batch": ([30] * 20, 2560),
    "10 times the axes": ([30] * 200, 256),
    "10 times the axis size": ([300] * 20, 256),
    "`[100000] + [2] * 1000`, batch 16": ([100_000] + [2] * 1000, 16),
}


def main() -> None:
    torch.set_num_threads(1)
    steps = {name: learn(ours(nvec), *inputs(nvec, batch)) for name, (nvec, batch) in SIZES.items()}
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    table = Table("scaling", "input", "logits", "ns per logit", "peak bytes per logit")
    for name, time in race(steps).items():
        logits = sum(SIZES[name][0]) * SIZES[name][1]
        table.add(name, float(logits), f"{1000 * time / logits:.1f}", f"{peaks[name] / logits:.1f}")


if __name__ == "__main__":
    main()
