"""Few legal actions of many, as indices and as flags: python -m benchmarks.speed.sparse"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchrl import modules as rl

from actiondist import LegalIndices, MaskedCategorical, _tuning
from benchmarks.speed.contenders import assert_agreement
from benchmarks.speed.games import recorded_masks
from benchmarks.speed.results import Table
from benchmarks.speed.timing import act, learn, race, without


def at_random(legal: int, n: int) -> Tensor:
    return torch.zeros(256, n, dtype=torch.bool).scatter(-1, torch.rand(256, n).topk(legal).indices, True)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    columns = ["`LegalIndices`", "TorchRL's `indices=`", "ratio", "flags", "flags, densely", "flags' ratio"]
    table = Table("sparse", "legal", "step", *columns)
    masks = {"32 of 4,672": at_random(32, 4672), "20 of 32,000": at_random(20, 32_000)}
    for label, every in (masks | {"chess": recorded_masks("chess", 256)}).items():
        for kind, rows in ((act, 1), (act, 64), (learn, 256)):
            mask, logits = every[:rows], torch.randn(rows, every.shape[-1])
            is_legal, slots = mask.float().topk(int(mask.sum(-1).max()))
            indices, padding = slots.where(is_legal > 0, -1), None if is_legal.all() else -1

            def theirs(logits: Tensor, indices: Tensor, padding: int | None = padding) -> Any:
                return rl.MaskedCategorical(logits=logits, indices=indices, padding_value=padding)

            def ours(logits: Tensor, indices: Tensor) -> MaskedCategorical:
                return MaskedCategorical(logits, LegalIndices(indices))

            if padding is None:  # with padding, TorchRL's entropy is NaN
                assert_agreement({"actiondist": ours, "TorchRL": theirs}, logits, indices)
            flags = kind(MaskedCategorical, logits, mask)
            with torch.set_grad_enabled(kind is learn):
                listed = race({"ours": kind(ours, logits, indices), "theirs": kind(theirs, logits, indices)}, rounds=24)
                found = race({"sparse": flags, "dense": without(_tuning, "sparse_flags", flags)})
            cells = [
                *listed.values(),
                listed["theirs"] / listed["ours"],
                *found.values(),
                found["dense"] / found["sparse"],
            ]
            table.add(label, f"{kind.__name__} {rows}", *cells)


if __name__ == "__main__":
    main()
