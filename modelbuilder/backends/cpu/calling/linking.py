"""Finds the native code that NumPy and SciPy ship.

Generated code holds only names, so it can be cached. LAPACK's are its ordinary symbols, such as
`dpotrf_`, which a C program can link to another LAPACK. The rest are made by `symbol`, and exist
only in a Python process.
"""

import ctypes
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ....errors import BackendError
from ... import generators

# OpenBLAS's thread count. Other libraries lack these.
THREADS = GET_THREADS, SET_THREADS = "openblas_get_num_threads", "openblas_set_num_threads"
PYTHON_ONLY = "shipped:"

# Positions, in words, in structures of NumPy's C API.
_NUMPY_API = {"PyArray_Scalar": 60, "PyArray_Empty": 184, "PyDataType_GetArrFuncs": 365}
_SORTS, _KINDS = {"sort": 33, "argsort": 36}, {"quick": 0, "stable": 2}  # in PyArray_ArrFuncs
_LOOPS = object.__basicsize__ // 8 + 2  # in PyUFuncObject; their data follow

_Words = ctypes.POINTER(ctypes.c_void_p)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


def symbol(kind: str, *parts: str) -> str:
    """The name for what the finder of this `kind` gives for `parts`."""
    return PYTHON_ONLY + ":".join([kind, *parts])


def parts_of(name: str) -> list[str]:
    """The kind and the parts that `symbol` was given."""
    return name.removeprefix(PYTHON_ONLY).split(":")


def address_of(name: str) -> int | None:
    """Where a C symbol is that the process does not export, if it is one of these."""
    if name in _NUMPY_API:
        return _numpy_function(name)
    if name.startswith(PYTHON_ONLY):
        return ctypes.cast(_found(name), ctypes.c_void_p).value
    return _lapack(name) if name in THREADS or re.fullmatch(r"[sdcz][a-z]{4,5}_", name) else None


@functools.cache  # which also keeps alive the tables that are made here
def _found(name: str) -> Any:
    kind, *parts = parts_of(name)
    try:
        if found := _FINDERS[kind](*parts):
            return found
    except (AttributeError, ImportError, ValueError):
        pass
    raise BackendError(
        f"the installed NumPy or SciPy has no native {kind} routine for {' '.join(parts)}",
        fix='Install the latest of both, or use backend="interpreter".',
    )


def _numpy_function(name: str) -> int:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return int(ctypes.cast(generators.capsule_pointer(capsule, None), _Words)[_NUMPY_API[name]])


def _sort(name: str, kind: str, dtype: str) -> Any:
    address = _numpy_function("PyDataType_GetArrFuncs")
    functions_of = ctypes.PYFUNCTYPE(_Words, ctypes.py_object)(address)
    return functions_of(np.dtype(dtype))[_SORTS[name] + _KINDS[kind]]


def _ufunc(function: str, *dtypes: str) -> Any:
    """A table of two words: an inner loop, and the data that it is to be given."""
    ufunc = pkgutil.resolve_name(function)
    listed = [[np.dtype(code).name for code in x.replace("->", "")] for x in ufunc.types]
    number = listed.index(list(dtypes))
    loops, data = (ctypes.cast(id(ufunc), ctypes.POINTER(_Words))[_LOOPS + i] for i in (0, 1))
    if not (loops and loops[number]):
        return None
    return (ctypes.c_void_p * 2)(loops[number], data[number] if data else None)


def _random(function: str) -> Any:
    return getattr(ctypes.CDLL(pkgutil.resolve_name("numpy.random._generator").__file__), function)


def _generator(class_: str) -> Any:
    """A copy of the `bitgen_t` of such a generator, for the sake of its functions."""
    model = np.random.Generator(getattr(np.random, class_)(0))
    table = ctypes.c_void_p * (generators.NEXT_RAW + 1)
    return table(*table.from_address(generators.handle_of(model)))


_FINDERS: dict[str, Callable[..., Any]] = {
    "sort": _sort,
    "ufunc": _ufunc,
    "random": _random,
    "generator": _generator,
}


def _lapack(name: str) -> int | None:
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    if name in THREADS:
        library = ctypes.CDLL(cython_lapack.__file__)  # in SciPy's wheels, names have a prefix
        function = getattr(library, f"scipy_{name}", None) or getattr(library, name, None)
        return None if function is None else ctypes.cast(function, ctypes.c_void_p).value
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__).get(name[:-1])
    if capsule is None:
        return None
    signature = _capsule_name(capsule)
    if not re.search(rb"[( ]int \*", signature):
        fix = "Install a build of SciPy with 32-bit LAPACK integers, as on PyPI."
        raise BackendError(f"SciPy's {name[:-1]} is {signature.decode()}", fix=fix)
    return int(generators.capsule_pointer(capsule, signature))
