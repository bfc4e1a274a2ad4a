"""LAPACK's routines, on batches of matrices in any of its four precisions.

They raise nothing for a singular or unconverged matrix: look at `info`, or use `mb.linalg`.
"""

from .api.eager import anywhere
from .dsl.algebra import lapack

__all__ = [
    "gees", "geev", "gehrd", "geqrf", "gesdd", "getrf", "heevd", "hetrd", "orgqr", "potrf", "syevd",
    "sytrd", "trsm", "ungqr",
]  # fmt: skip

gees = anywhere(lapack.gees)
geev = anywhere(lapack.geev)
gehrd = anywhere(lapack.gehrd)
geqrf = anywhere(lapack.geqrf)
gesdd = anywhere(lapack.gesdd)
getrf = anywhere(lapack.getrf)
orgqr = ungqr = anywhere(lapack.orgqr)
potrf = anywhere(lapack.potrf)
syevd = heevd = anywhere(lapack.syevd)
sytrd = hetrd = anywhere(lapack.sytrd)
trsm = anywhere(lapack.trsm)
