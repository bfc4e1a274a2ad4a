"""What the operating system decides: whether we run at all, on what cores, and forks."""

import ctypes
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

if sys.platform in ("win32", "cygwin"):
    raise ImportError(
        "modelbuilder runs on Linux and macOS. On Windows, install it inside WSL "
        "(`wsl --install`, and then use the Linux Python there)."
    )


def available_cores() -> int:
    """The cores that this process may run on, and may keep busy."""
    if sys.platform == "darwin":
        return _performance_cores() or os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *quotas(Path("/"))])


def _performance_cores() -> int:
    """On Apple silicon, a share that lands on an efficiency core holds up all the others."""
    count = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    arguments = ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.logicalcpu", *arguments)
    return count.value


def quotas(root: Path) -> Iterator[int]:
    """The limits, in whole cores, of this process's control groups and of those above them."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container often sees its own group at the top, whatever the path says.
        for path in (inner := Path(group.lstrip("/")), *inner.parents):
            folder = root / "sys/fs/cgroup" / controllers / path
            with suppress(ValueError):  # no such group, or a quota of "max"
                quota, period = map(int, " ".join(_text(folder / name) for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def arm_extensions() -> list[str]:
    """Which dot products this Arm processor has, by LLVM's names. LLVM does not find them all."""
    if sys.platform == "darwin":
        return ["dotprod"]
    bits = {"dotprod": (16, 20), "bf16": (26, 14)}  # in AT_HWCAP and AT_HWCAP2
    read = ctypes.CDLL(None).getauxval
    return [name for name, (word, bit) in bits.items() if read(ctypes.c_ulong(word)) >> bit & 1]


class Lock:
    """A reentrant lock that is free in a forked child, where its holder no longer exists."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):  # it is free, or the forking thread has it
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _free_locks() -> None:
    for lock in _locks:
        lock.after_fork()
    if sys.version_info < (3, 12):  # where each cached property has one lock for all instances
        modules = [module for name, module in sys.modules.items() if name.startswith(__package__)]
        classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
        for member in (member for class_ in classes for member in vars(class_).values()):
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_locks)
