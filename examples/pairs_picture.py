"""Draws the README's picture: what a mask per axis allows, beside one head: python pairs_picture.py FILE"""

from __future__ import annotations

import sys

import torch
from matplotlib.figure import Figure

from actiondist import JointHead, MultiCategoricalHead

legal = torch.tensor([[1, 0, 0, 1, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 1, 0, 1]]).bool()
pairs = torch.cartesian_prod(*map(torch.arange, legal.shape))
policies = {
    "A mask per axis": MultiCategoricalHead(legal.shape)(torch.zeros(9), (legal.any(1), legal.any(0))),
    "JointHead": JointHead(legal.shape)(torch.zeros(20), legal),
}

figure = Figure(figsize=(8, 3.1), layout="constrained")
for axes, (name, policy) in zip(figure.subplots(1, 2), policies.items(), strict=True):
    probs = policy.log_prob(pairs).exp().view(legal.shape)
    axes.imshow(probs.where(legal, -probs), cmap="RdBu", vmin=-0.3, vmax=0.3)
    for (row, column), chance in zip(pairs.tolist(), probs.flatten().tolist(), strict=True):
        label = f"{chance:.0%}" + ("" if legal[row, column] else "\nillegal")
        axes.text(column, row, label if chance else "", ha="center", va="center", fontsize=9)
    title = f"{name}: {probs[~legal].sum():.0%} of actions are illegal"
    axes.set(title=title, xlabel="job", ylabel="workstation", xticks=range(5), yticks=range(4))
    print(title)
figure.savefig(sys.argv[1], dpi=100)
