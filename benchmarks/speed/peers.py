"""Races actiondist against its peers: python -m benchmarks.speed.peers"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.contenders import CONTENDERS, assert_agreement
from benchmarks.speed.games import GAMES, recorded_masks
from benchmarks.speed.results import Table
from benchmarks.speed.timing import act, inputs, learn, race

UNIT = [6, 4, 4, 4, 4, 7, 49]
SPACES = {
    "[144]": [144],
    "[179]": [179],
    "[4672]": [4672],
    "[12, 12]": [12, 12],
    "[10, 14]": [10, 14],
    "[5, 3, 3, 4, 8, 36]": [5, 3, 3, 4, 8, 36],
    "[11] * 17": [11] * 17,
    str(UNIT): UNIT,
    f"{UNIT} * 64": UNIT * 64,
    "[1000, 2, 3, 5]": [1000, 2, 3, 5],
}
STEPS = [(act, 1), (act, 64), (learn, 256), (learn, 4096)]
MAX_LOGITS = 4_000_000


def add_cell(table: Table, label: str, share: str, nvec: list[int], kind: Any, logits: Tensor, mask: Tensor) -> None:
    builds = {name: contender(nvec) for name, contender in CONTENDERS.items()}
    assert_agreement(builds, logits[:64], mask[:64])
    # RLlib's idiom takes the logarithm of a float mask.
    steps = {name: kind(build, logits, mask.float() if name == "RLlib" else mask) for name, build in builds.items()}
    with torch.set_grad_enabled(kind is learn):
        times = race(steps, rounds=4, most=4 if len(nvec) > 100 else 8 if logits.numel() > 200_000 else 32)
    table.add(label, share, f"{kind.__name__} {len(logits)}", *times.values())


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    table = Table("peers", "space", "legal", "step", *CONTENDERS)
    for share in (0.01, 0.5, 1.0):
        for label, nvec in SPACES.items():
            for kind, batch in STEPS:
                if batch * sum(nvec) <= MAX_LOGITS:
                    add_cell(table, f"`{label}`", f"{share:.0%}", nvec, kind, *inputs(nvec, batch, share))
    for game in GAMES:
        masks = recorded_masks(game, 256)
        for kind, batch in STEPS[:3]:
            mask, n = masks[:batch], masks.shape[-1]
            add_cell(table, f"{game}, `[{n}]`", "real games", [n], kind, torch.randn(mask.shape), mask)


if __name__ == "__main__":
    main()
