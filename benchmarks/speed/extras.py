"""KL, ordinal, joint heads, the cost of a head, and torch.compile: python -m benchmarks.speed.extras"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.distributions import Categorical, kl_divergence
from torchrl.modules import Ordinal as TorchRLOrdinal

from actiondist import JointHead, MultiCategoricalHead, Ordinal
from benchmarks.speed.contenders import ours, rllib
from benchmarks.speed.results import Table
from benchmarks.speed.timing import Step, act, inputs, learn, race

NVEC, BATCH = [11] * 17, 256


def main() -> None:
    torch.set_num_threads(1)
    table = Table("extras", "step", "against", "actiondist", "theirs", "ratio")

    def compare(what: str, step: Step, against: str, baseline: Step) -> None:
        table.compare(what, against, **race({"ours": step, "theirs": baseline}, rounds=24))

    (logits, mask), (other, _) = inputs(NVEC, BATCH), inputs(NVEC, BATCH)
    mine, theirs, leaf, flags = ours(NVEC), rllib(NVEC), other.clone().requires_grad_(), mask.float()
    torch.testing.assert_close(
        kl_divergence(mine(logits, mask), mine(other, mask)), theirs(logits, flags).kl(theirs(other, flags))
    )
    compare(
        "KL and its gradient",
        lambda: kl_divergence(mine(logits, mask), mine(leaf, mask)).sum().backward(),
        "RLlib",
        lambda: theirs(logits, flags).kl(theirs(leaf, flags)).sum().backward(),
    )

    def torchrl_ordinal(scores: torch.Tensor, mask: None) -> torch.distributions.Distribution:
        return torch.distributions.Independent(TorchRLOrdinal(scores.view(-1, len(NVEC), NVEC[0])), 1)

    ordinal, head = MultiCategoricalHead(NVEC, transforms=[Ordinal()]), MultiCategoricalHead(NVEC)
    torch.testing.assert_close(ordinal(logits).entropy(), torchrl_ordinal(logits, None).entropy())
    for kind, rows in ((act, 1), (learn, BATCH)):
        name, scores, legal = f"{kind.__name__} {rows}", logits[:rows], mask[:rows]
        compare(
            f"ordinal, {name}", kind(ordinal, scores, None), "TorchRL's `Ordinal`", kind(torchrl_ordinal, scores, None)
        )
        compare(f"through a head, {name}", kind(head, scores, legal), "no head", kind(mine, scores, legal))

    scores, pairs = inputs([144], BATCH)
    for factorization in ("table", "additive", "sequential"):
        joint = JointHead([12, 12], factorization=factorization)
        step, name = learn(joint, torch.randn(BATCH, joint.param_size), pairs), f"`[12, 12]` {factorization}, learn 256"
        compare(name, step, "`[144]`", learn(ours([144]), scores, pairs))

    action = mine(logits, mask).sample()

    def loss(logits: torch.Tensor) -> torch.Tensor:
        policy = head(logits, mask)
        return (policy.log_prob(action) + policy.entropy()).sum()

    def idiom(logits: torch.Tensor) -> torch.Tensor:
        policy = Categorical(logits=torch.where(mask, logits, -1e8).view(BATCH, len(NVEC), -1), validate_args=False)
        return (policy.log_prob(action) + policy.entropy()).sum()

    def learning(function: Callable[[torch.Tensor], torch.Tensor]) -> Step:
        return lambda: torch.autograd.grad(function(leaf), leaf)

    torch.testing.assert_close(learning(loss)(), learning(idiom)())
    compiled, name = learning(torch.compile(loss, fullgraph=True)), "`torch.compile`, learn 256"
    compare(name, compiled, "`where(mask, x, -1e8)`, compiled", learning(torch.compile(idiom, fullgraph=True)))
    compare(name, compiled, "ours, eager", learning(loss))


if __name__ == "__main__":
    main()
