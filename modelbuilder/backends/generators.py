"""NumPy's random generators, as the integer handles that a module takes.

A handle is the address of a `bitgen_t`: a state, and the functions that advance it. In a
`RandomState`, the normal deviate that it has kept for the next draw comes just after.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import BackendError

# Positions, in words, from a handle.
STATE, NEXT_UINT64, NEXT_UINT32, NEXT_DOUBLE, NEXT_RAW, _LINK, HAS_NORMAL, NORMAL = range(8)

_lent: list[Any] = []  # once for each call in progress

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def handle_of(generator: Any) -> int:
    if isinstance(generator, np.random.RandomState):
        return id(generator) + _legacy_offset()
    return int(capsule_pointer(generator.bit_generator.capsule, b"BitGenerator"))


@functools.cache
def _legacy_offset() -> int:
    """Where the `bitgen_t` is in a `RandomState`. NumPy does not say, so we look for it in one."""
    model = np.random.RandomState(0)
    model.standard_normal()
    kept = np.float64(model.get_state(legacy=False)["gauss"]).view(np.int64)
    words = (ctypes.c_int64 * (type(model).__basicsize__ // 8)).from_address(id(model))
    for start in range(len(words) - NORMAL):
        if words[start + _LINK] == id(model) + 8 * start and words[start + NORMAL] == kept:
            return 8 * start
    fix = "Pass an np.random.Generator instead."
    raise BackendError(f"cannot find the state of np.random in NumPy {np.__version__}", fix=fix)


def holding(generators: Sequence[Any], run: Callable[[list[np.int64]], Any]) -> Any:
    """Calls native code with the handles. It holds the generators' locks meanwhile, like NumPy."""
    held = []
    try:
        for lock in sorted({x._bit_generator.lock for x in generators}, key=id):
            lock.acquire()
            held.append(lock)
        return run([np.int64(handle_of(x)) for x in generators])
    finally:
        for lock in held:
            lock.release()


def lending(generators: Sequence[Any], run: Callable[[list[np.int64]], Any]) -> Any:
    """The same for code that calls the methods of `lent(handle)`, which take the locks themselves.

    In older versions of NumPy, those are not reentrant.
    """
    _lent.extend(generators)
    try:
        return run([np.int64(handle_of(x)) for x in generators])
    finally:
        for generator in generators:
            _lent.remove(generator)


def lent(handle: int) -> Any:
    return next(x for x in _lent.copy() if handle_of(x) == handle)
