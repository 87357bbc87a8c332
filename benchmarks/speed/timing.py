"""The steps that are timed, their inputs, and the clock."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]


def inputs(nvec: list[int], batch: int, legal: float = 0.5) -> tuple[Tensor, Tensor]:
    """Logits, and a mask with this share of the actions legal, and at least one on every axis."""
    draws = [torch.rand(batch, n) for n in nvec]
    mask = torch.cat([(draw < legal) | (draw == draw.amin(-1, keepdim=True)) for draw in draws], -1)
    return torch.randn(mask.shape), mask


def act(build: Callable[..., Any], logits: Tensor, mask: Tensor | None) -> Step:
    def step() -> Tensor:
        policy = build(logits, mask)
        return policy.log_prob(policy.sample())

    return step


def learn(build: Callable[..., Any], logits: Tensor, mask: Tensor | None) -> Step:
    action, logits = build(logits, mask).sample(), logits.clone().requires_grad_()

    def step() -> None:
        logits.grad = None
        policy = build(logits, mask)
        (policy.log_prob(action) + policy.entropy()).sum().backward()

    return step


def without(module: ModuleType, name: str, step: Step) -> Step:
    """The step with a fast path switched off. `module.name` is the function that chooses that path."""
    choose = getattr(module, name)

    def slower_step() -> Any:
        setattr(module, name, lambda *args: False)  # mock.patch would take longer than some paths save
        try:
            return step()
        finally:
            setattr(module, name, choose)

    return slower_step


def race(steps: dict[str, Step], rounds: int = 6, most: int = 48) -> dict[str, float]:
    """Microseconds per call: the lower quartile of each contender's laps, since a shared machine only ever slows one.

    Contenders take turns. Rounds are added until odd and even ones agree within 3%, or there are `most` of them.
    """

    def clock(step: Step, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    first = {name: min(clock(step, 1) for _ in range(3)) for name, step in steps.items()}
    calls = {name: max(1, int(0.01 / seconds)) for name, seconds in first.items()}
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for done in range(1, most + 1):
        for name, step in steps.items():
            if first[name] < 0.1:  # untimed, as it may have to give back the memory of the contender before
                step()
            laps[name].append(1e6 * clock(step, calls[name]))
        if done >= rounds and all(
            abs(_quartile(each[::2]) / _quartile(each[1::2]) - 1) < 0.03 for each in laps.values()
        ):
            break
    return {name: _quartile(each) for name, each in laps.items()}


def _quartile(laps: list[float]) -> float:
    return sorted(laps)[len(laps) // 4]


def peak_bytes(step: Step) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))
