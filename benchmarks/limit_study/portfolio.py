"""A portfolio of capped assets. Its reward is quadratic, so a projection gives the optimum."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions import Dirichlet

from actiondist import GaussianHead, Head, SimplexHead
from actiondist.authoring import Mask

ASSETS = 8


def project(points: Tensor, caps: Tensor) -> Tensor:
    """The nearest shares that add up to 1 and keep to their caps: `clamp(points + c, 0, caps)`, by bisection on `c`."""
    c = torch.zeros_like(points[:, :1])
    for halvings in range(25):
        shares = torch.minimum((points + c).clamp_min(0), caps)
        c = c + (1 - shares.sum(-1, keepdim=True)).sign() / 2**halvings
    return shares


class MeanDirichlet(Dirichlet):
    @property
    def mode(self) -> Tensor:
        """The mean, as RLlib takes it. The true mode is a corner while the concentrations are below 1."""
        return self.mean


class DirichletHead(Head):
    param_size = ASSETS

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        return params

    def distribution(self, logits: Tensor) -> Dirichlet:
        return MeanDirichlet(logits.exp())


class Portfolio:
    """Each asset has a return and a cap from 0.15 to 0.4. A share `x` earns `return * x - x**2`.

    The two usual ways draw shares without the caps, and then project them: the softmax of a Gaussian, and a Dirichlet.
    """

    methods = ("exact", "softmax", "dirichlet")
    entities = ASSETS
    features = 2

    def deal(self, rows: int) -> Tensor:
        return torch.stack([torch.rand(rows, ASSETS), 0.15 + 0.25 * torch.rand(rows, ASSETS)], -1)

    def head(self, method: str) -> Head:
        return {"exact": SimplexHead(ASSETS), "softmax": GaussianHead(ASSETS), "dirichlet": DirichletHead()}[method]

    def mask(self, state: Tensor) -> Mask:
        return {"high": state[..., 1]}

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        return project(action, state[..., 1])

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        return (state[..., 0] * action - action.square()).sum(-1)

    def optimum(self, state: Tensor) -> Tensor:
        return self.reward(state, project(state[..., 0] / 2, state[..., 1]))
