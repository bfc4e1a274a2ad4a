"""Linear algebra on batches of matrices, as in `numpy.linalg` and `scipy.linalg`."""

from .api.eager import anywhere
from .dsl.algebra import linalg, linalg_derived, scipy_linalg  # noqa: F401  (it fills a table)

__all__ = [
    "cholesky", "det", "eig", "eigh", "hessenberg", "inv", "lstsq", "lu", "norm", "qr", "schur",
    "slogdet", "solve", "solve_triangular", "svd",
]  # fmt: skip

cholesky = anywhere(linalg.cholesky)
det = anywhere(linalg.det)
eig = anywhere(linalg.eig)
eigh = anywhere(linalg.eigh)
hessenberg = anywhere(linalg.hessenberg)
inv = anywhere(linalg.inv)
lstsq = anywhere(linalg_derived.lstsq)
lu = anywhere(linalg.lu)
norm = anywhere(linalg_derived.norm)
qr = anywhere(linalg.qr)
schur = anywhere(linalg.schur)
slogdet = anywhere(linalg.slogdet)
solve = anywhere(linalg.solve)
solve_triangular = anywhere(linalg.solve_triangular)
svd = anywhere(linalg.svd)
