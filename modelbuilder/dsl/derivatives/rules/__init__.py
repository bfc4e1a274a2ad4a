"""The derivatives. Importing this package fills the tables of `sweep` and of `marks`.

pointwise  scalar ops, and the ufuncs that are made of several
nests      linalg ops: broadcasts, reductions, products and gathers
arrays     slices, reshapes, buffers, scatters and running totals
vectors    the ops of `mb.vector`
control    loops and branches
algebra    LAPACK's routines, and the sparse ones
native     sorting, Fourier transforms and special functions
functions  NumPy's functions whose expansions have the wrong derivative somewhere
"""

from . import algebra, arrays, control, functions, native, nests, pointwise, vectors  # noqa: F401
