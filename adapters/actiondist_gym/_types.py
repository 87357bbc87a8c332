"""Names for Gymnasium's types. What an environment observes and takes is known only from its spaces, at run time."""

from __future__ import annotations

from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym

Env: TypeAlias = gym.Env[Any, Any]
Info: TypeAlias = dict[str, Any]
# Each of these is an array or a number, or a dict or tuple of them, as its space says.
Observation: TypeAlias = Any
EnvAction: TypeAlias = Any
EnvMask: TypeAlias = Any
# The observation, the reward, whether the episode terminated, whether it was truncated, and the info.
StepResult: TypeAlias = tuple[Observation, SupportsFloat, bool, bool, Info]
