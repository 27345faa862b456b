"""Timing of work on the device."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def open_device(kind: str) -> torch.device:
    """Returns the device with its context created. It has an index, which some loaders need."""
    return torch.zeros(1, device=kind).device


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """Returns unused GPU memory to the driver, so that every load pays for its own allocations."""
    gc.collect()
    torch.cuda.empty_cache()


def timed(device: torch.device, call: Callable[[], T]) -> tuple[float, T]:
    """Returns the seconds that the call and its work on the device took, and its result."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return time.perf_counter() - start, result
