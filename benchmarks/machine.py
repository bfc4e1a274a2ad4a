"""The machine's limits, measured on all cores: multiply-adds and copies for each second."""

import functools
import os
import platform
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

import modelbuilder as mb

from .harness import Effort, times

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_STEPS = 500_000
_SETS = {
    "avx2": "AVX2", "avx512f": "AVX-512", "avx512vnni": "VNNI", "avx512bf16": "BF16",
    "neon": "NEON",
}  # fmt: skip


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    features = llvm.get_host_cpu_features()
    sets = ", ".join(label for name, label in _SETS.items() if features.get(name))
    return f"{models[0] if models else platform.machine()} with {sets or 'no AVX2'}; {CORES} cores"


@mb.kernel
def _multiply_adds(state):
    """Independent chains of multiply-adds that stay in registers."""
    tasks, chains, lanes = state.shape
    for task in mb.prange(tasks):
        totals = [mb.var(mb.vector.load(state, (task, i, 0), (lanes,))) for i in range(chains)]
        half = mb.vector.broadcast(np.float32(0.5), (lanes,))
        for _ in mb.range(_STEPS):
            for total in totals:
                total.value = mb.vector.fma(total.value, half, half)
        for i, total in enumerate(totals):
            mb.vector.store(total.value, state, (task, i, 0))


@functools.cache
def fma_peak(effort: Effort) -> float:
    """float32 operations each second. The two shapes fill 16 registers of AVX2, or 32 of others."""

    def rate(chains: int, lanes: int) -> float:
        state = np.zeros((4 * CORES, chains, lanes), np.float32)
        seconds = times({"fma": lambda: _multiply_adds(state)}, effort)["fma"]
        np.testing.assert_array_equal(state, 1)
        return 2 * state.size * _STEPS / seconds

    return max(rate(12, 8), rate(12, 16))


@mb.kernel
def _copy(source, target):
    target[:] = source


@functools.cache
def copy_bandwidth(size: int, effort: Effort) -> float:
    """Bytes read and written each second by the faster of two copies that touch `size` bytes."""
    source, target = np.ones((2, size // 8), np.float32)
    copies = {"threaded": lambda: _copy(source, target), "libc": lambda: np.copyto(target, source)}
    return size / min(times(copies, effort).values())
