"""Binds LAPACK's ordinary symbols, such as `dpotrf_`, to the library inside SciPy.

Generated code holds only the names, so it can be cached, or linked to another LAPACK.
"""

import ctypes
import re

from ....errors import BackendError

# Sets OpenBLAS's thread count, and returns the old one. Other libraries lack it.
SET_THREADS = "openblas_set_num_threads_local"

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(symbol: str) -> int | None:
    if symbol != SET_THREADS and not re.fullmatch(r"[sdcz][a-z]{4,5}_", symbol):
        return None
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    if symbol == SET_THREADS:
        function = getattr(ctypes.CDLL(cython_lapack.__file__), symbol, None)
        return None if function is None else ctypes.cast(function, ctypes.c_void_p).value
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__).get(symbol[:-1])
    if capsule is None:
        return None
    signature = _capsule_name(capsule)
    if not re.search(rb"[( ]int \*", signature):
        fix = "Install a build of SciPy with 32-bit LAPACK integers, as on PyPI."
        raise BackendError(f"SciPy's {symbol[:-1]} is {signature.decode()}", fix=fix)
    return int(_capsule_pointer(capsule, signature))
