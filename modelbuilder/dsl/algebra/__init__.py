"""Dense and sparse linear algebra.

lapack           the routines, as LAPACK defines them
linalg           factorizations and solvers, as NumPy and SciPy define them
linalg_derived   what is computed from those: norms, least squares, pseudo-inverses
scipy_linalg     the names in `scipy.linalg`
sparse_routines  the sparse routines, and the checks that make them safe
sparse_entries   arithmetic that has to find the entries at each place
sparse           CSR and COO matrices, with SciPy's operators
"""
