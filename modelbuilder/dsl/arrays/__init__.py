"""NumPy's functions. Importing this package fills the dispatch table.

python_numbers  operators between Python's own numbers
elementwise     operators: promotion, broadcasting, and the loop over the elements
ufuncs          their options and methods, and the other pointwise functions
creation        new arrays
shapes          reshapes, transposes and other views
indexing        reading with an index; `assignment` writes with one
attributes      `.real`, `.imag`, `.flat` and `.shape`, which can be written
bits            views as another dtype, and packed bits
joining         concatenating, splitting, padding and repeating; `diagonals` too
assembly        `block`, `insert`, `mgrid` and other arrays made of parts
masks           `nonzero`, `compress` and the like, whose sizes depend on the data
reductions      sums, extremes and running totals; `statistics` builds on them
searching       `searchsorted`, `histogram` and their kin
contractions    products
numerics        differences, convolutions and polynomials
derived         functions that are a line or two of others
fallback        lets NumPy run any other function, if its arguments are known
"""

from . import (  # noqa: F401
    assembly,
    assignment,
    attributes,
    bits,
    contractions,
    creation,
    derived,
    diagonals,
    elementwise,
    fallback,
    indexing,
    joining,
    masks,
    numerics,
    reductions,
    searching,
    shapes,
    statistics,
    ufuncs,
)
