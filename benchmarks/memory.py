"""Resident memory around kernel calls, as Linux reports it. Run these in a new process."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

import modelbuilder as mb

from .harness import random


def resident(field: str = "VmRSS") -> int:
    """The bytes that are resident now, or with "VmHWM" the most there have been."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch_peak() -> Callable[[], int]:
    """A function that gives the most bytes that have been added since now."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before = resident()
    return lambda: resident("VmHWM") - before


def chain_over_result() -> float:
    """How far a chain of pointwise ops and row reductions raises the peak, in results."""

    def chain(x, bias):
        weights = np.exp(np.tanh(x * 2 + bias) - x * x)
        return weights / weights.sum(axis=1, keepdims=True) + 1

    x, bias = np.ones((16384, 1024), np.float32), random(1024)
    run = mb.kernel(chain).compile(x, bias)
    peak = watch_peak()
    result = run(x, bias)
    return peak() / result.nbytes


def sum_over_result(terms: int) -> float:
    """How far a sum of products raises the peak, in results. NumPy takes two."""

    def total(x, w):
        t = np.zeros((len(x), w.shape[2]), x.dtype)
        for matrix in list(w):
            t += x @ matrix
        return t

    x, w = random(8704, 8), random(terms, 8, 1024)
    run = mb.kernel(total).compile(x, w)
    peak = watch_peak()
    result = run(x, w)
    return peak() / result.nbytes


def growth(calls: int) -> int:
    """The bytes added by many calls of a kernel that has a temporary and a result."""
    run, args = mb.kernel(lambda x, w: np.tanh(x @ w) @ w), (random(8, 32), random(32, 32))
    for _ in range(1000):
        run(*args)
    before = resident()
    for _ in range(calls):
        run(*args)
    return resident() - before
