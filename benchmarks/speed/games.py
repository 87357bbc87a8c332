"""Masks from real games, played at random in PettingZoo."""

from __future__ import annotations

import numpy as np
import torch
from pettingzoo.classic import chess_v6, go_v6
from torch import Tensor

GAMES = {"chess": chess_v6.env, "go": go_v6.env}


def recorded_masks(game: str, count: int) -> Tensor:
    """From all stages of the games, shuffled."""
    env, random, masks = GAMES[game](), np.random.default_rng(0), []
    while len(masks) < 4 * count:
        env.reset()
        for _ in env.agent_iter():
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                break
            masks.append(obs["action_mask"].astype(bool))
            env.step(random.choice(np.flatnonzero(masks[-1])))
    return torch.from_numpy(random.permutation(np.stack(masks))[:count])
