"""What serving a checkpoint needs on both API stacks: RLlib's running filter in torch, and the refusals."""

from __future__ import annotations

import torch
from ray.rllib.utils.filter import MeanStdFilter
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor


class NotReproducible(ValueError):
    """In training, the policy had an input that `act(obs)` does not get."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"With {cause} the policy needs more than act(obs) gets. Put that in the observation with an environment "
            "wrapper, or else let RLlib run the episodes: Algorithm.from_checkpoint(path).env_runner_group."
        )


def normalized(values: Tensor, running: MeanStdFilter) -> Tensor:
    """What one of RLlib's running filters gives, without updating it: `clip((values - mean) / std)`."""
    stats = running.running_stats
    result = values.double()
    if running.demean:
        result = result - torch.tensor(stats.mean)
    if running.destd:
        result = result / torch.tensor(stats.std + SMALL_NUMBER)
    if running.clip:
        result = result.clamp(-running.clip, running.clip)
    return result.to(values.dtype)


def empty_filter() -> ValueError:
    return ValueError(
        "The checkpoint's MeanStdFilter has counted no observation, so the policy would not get the input that it was "
        "trained on. Open it with Algorithm.from_checkpoint, call train() so that the filter counts, and save again."
    )


def not_configured(name: str) -> ValueError:
    return ValueError(
        f"The policy {name!r} was not trained through configure(), or is scripted, so it has no head. Open it with "
        "RLlib's own from_checkpoint."
    )
