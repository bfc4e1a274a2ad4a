"""Functions built on the native code that NumPy and SciPy ship. Importing this fills the tables.

loops      any ufunc that has no scalar rule, through its own inner loop
sorting    `sort`, `argsort` and their kin
quantiles  `median`, `quantile` and `percentile`
sets       `unique`, `isin` and the set operations
fourier    `np.fft` and `scipy.fft`
special    what `scipy.special` has besides ufuncs
streams    random generators, and where their state lives
draws      their methods
"""

from . import draws, fourier, loops, quantiles, sets, sorting, special  # noqa: F401
