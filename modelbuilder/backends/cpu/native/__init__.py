"""Calls into the native code that NumPy and SciPy ship. Importing this package adds the rules.

Generated code holds only the routines' names. `calling/linking.py` finds their addresses.

ufuncs   the inner loops of ufuncs, and so of Fourier transforms
sorting  NumPy's sorts; `networks` sorts short rows in registers instead
portable sorts for exported code
draws    random numbers, from generators that are passed in or that `seeding` makes
"""

from . import draws, seeding, sorting, ufuncs  # noqa: F401
