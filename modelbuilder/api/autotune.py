"""Finds the fastest schedule for one call of a kernel, and remembers it."""

import dataclasses
import functools
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends import cache, protocol
from ..backends.cpu.calling import libraries
from ..backends.llvm.target import Schedule, host
from ..errors import DomainError
from ..ir import dtypes, mlir
from ..ir.signature import Signature
from . import boundary

_TILES = {
    "tile_k": (64, 128, 256, 512, 1024),
    "tile_n": (64, 128, 256, 512, 1024),
    "tile_m": (24, 48, 96, 192, 384, 1536),
}
_MARGIN = 0.97  # a challenger must win by more than the noise
_ROUNDS, _ROUND_SECONDS = 3, 0.01
_BAR_WIDTH = 24

_winners: dict[str, Schedule] = {}  # for when the disk cache cannot be written


def _key(module: mlir.Module, options: dict[str, Any]) -> str:
    """Names a program, but not its source lines or its weights, which a schedule does not mind."""
    limits = {"large_elements_limit": 16, "large_resource_limit": 0}
    text = module.operation.get_asm(**limits, assume_verified=True)
    text = re.sub(r"dense_resource<\w+>", "", text)
    return cache.key_of("winner", text, host(), options.get("schedule"), options.get("options"))


def tuned(module: mlir.Module, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the schedule that won a search which began from them, if there was one."""
    key = _key(module, options)
    if key not in _winners and (entry := cache.read(key)):
        _winners[key] = Schedule(**entry[0])
    return options | {"schedule": _winners[key]} if key in _winners else options


class _Trial:
    """A module, compiled with one schedule. Each run gets copies of the arguments it writes."""

    def __init__(
        self, module: mlir.Module, signature: Signature, options: dict[str, Any], args: list[Any]
    ) -> None:
        self.schedule: Schedule = options.get("schedule") or Schedule()
        self.executable: Any = protocol.compile("cpu", module, options)
        self._signature, self._args = signature, args
        self._run = functools.partial(self.executable.run, signature.name)
        self.results = self.run()[0]

    def run(self) -> tuple[Sequence[Any], float]:
        pairs = zip(self._args, self._signature.parameters, strict=True)
        args = [x.copy() if parameter.written else x for x, parameter in pairs]
        start = time.perf_counter()
        results = self._run(args)
        return results, time.perf_counter() - start

    def seconds(self) -> float:
        times, end = [self.run()[1]], time.perf_counter() + _ROUND_SECONDS
        while time.perf_counter() < end:
            times.append(self.run()[1])
        return float(np.median(times))

    def time_over(self, rival: "_Trial") -> float:
        """The worst of a few ratios. Taking turns exposes both to the same disturbances."""
        worst = 0.0
        for _ in range(_ROUNDS):
            if (worst := max(worst, self.seconds() / rival.seconds())) >= _MARGIN:
                break
        return worst


def _agrees(found: np.ndarray[Any, Any], wanted: np.ndarray[Any, Any]) -> bool:
    """Whether two results are equal, but for the rounding of sums taken in another order."""
    if dtypes.kind(wanted.dtype) not in "fc":
        return bool(np.array_equal(found, wanted))
    tolerance = float(dtypes.float_limits(wanted.dtype).eps) ** 0.5
    found, wanted = (x.astype(dtypes.widened(x.dtype), copy=False) for x in (found, wanted))
    largest = abs(wanted).max(where=np.isfinite(wanted), initial=0)
    return bool(np.allclose(found, wanted, 0, tolerance * largest, equal_nan=True))


def _changes(default: _Trial) -> list[dict[str, int]]:
    """The values to try, for one field at a time."""
    has_products = any("matmul" in name for name in default.executable.code.facts["libraries"])
    most = libraries.get_num_threads()
    choices = (_TILES if has_products else {}) | {
        "unroll": (1, 2, 4, 8),
        "threads": sorted({1, most // 4, most // 2} - {0, most}),
        "vector_width": [bits for bits in (256, 128) if bits < 8 * host().vector_bytes],
    }
    return [{field: value} for field, values in choices.items() for value in values]


def _within(budget: float, items: Sequence[Any], show: Callable[[float], None]) -> Iterator[Any]:
    """Yields items for as long as the next one can be expected to fit in `budget` seconds."""
    start = time.perf_counter()
    for done, item in enumerate(items):
        spent = time.perf_counter() - start
        if spent + spent / max(done, 1) >= budget:
            break
        show(max(done / len(items), spent / budget))
        yield item
    show(1)


def search(
    module: mlir.Module,
    signature: Signature,
    options: dict[str, Any],
    args: Sequence[Any],
    budget: float,
    progress: bool,
) -> Schedule:
    """Changes one field of the schedule at a time, and keeps each change that makes it faster."""
    if not isinstance(budget, int | float) or not 0 <= budget <= math.inf:
        raise DomainError(f"the budget must be a number of seconds, not {budget!r}")
    deadline = time.perf_counter() + budget
    arrays = boundary.cleaned(signature, boundary.check(signature, args)[0])
    best = default = _Trial(module, signature, options, arrays)
    speedup = 1.0

    def show(fraction: float) -> None:
        if progress:
            bar = ("#" * int(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            text = f"\rtuning {signature.name} [{bar}] {fraction:4.0%}  {speedup:.2f}x"
            print(text, end="\n" if fraction == 1 else "", file=sys.stderr, flush=True)

    for change in _within(deadline - time.perf_counter(), _changes(default), show):
        schedule = dataclasses.replace(best.schedule, **change)
        trial = _Trial(module, signature, options | {"schedule": schedule}, arrays)
        if not all(map(_agrees, trial.results, default.results)):
            warnings.warn(f"{schedule} changes the result, so it was passed over", stacklevel=3)
            continue
        if (ratio := trial.time_over(best)) < _MARGIN:
            best, speedup = trial, speedup / ratio
    key = _key(module, options)
    _winners[key] = best.schedule
    cache.write(key, (dataclasses.asdict(best.schedule), b""))
    return best.schedule
