"""The steps that are timed, their inputs, and the clock."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]


def inputs(nvec: list[int], batch: int) -> tuple[Tensor, Tensor]:
    """Logits, and a mask with half the actions illegal but something legal on every axis."""
    draws = [torch.rand(batch, n) for n in nvec]
    mask = torch.cat([(draw < 0.5) | (draw == draw.amin(-1, keepdim=True)) for draw in draws], -1)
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


def race(steps: dict[str, Step], rounds: int = 15) -> dict[str, float]:
    """Median microseconds per call. Contenders take turns, so that a noisy machine slows all alike."""

    def clock(step: Step, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = {name: max(1, int(0.01 / min(clock(step, 1) for _ in range(3)))) for name, step in steps.items()}
    laps = [{name: clock(step, calls[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(lap[name] for lap in laps) for name in steps}


def peak_bytes(step: Step) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


def print_row(cells: Iterable[Any]) -> None:
    print("|", " | ".join(f"{c:,.0f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print_row(["---"] * len(names))
