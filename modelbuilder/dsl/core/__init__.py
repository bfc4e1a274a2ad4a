"""Traced values, and mutation.

functions  opens a function, wraps its arguments, and returns its results
values     the scalars, vectors and arrays that users handle
dispatch   leads from NumPy's functions to an implementation, and `hooks` from operators
operands   constants and promotion; `broadcasting` lines them up
marks      calls that have a derivative of their own
views      every chain of slices, transposes and reshapes, in one normal form
cells      the storage behind an array and its views
growable   storage whose shape changes while the program runs
stretches  rows and queues inside one of those
selections which arrays a mask selected, and from what
layouts    whether NumPy would have made a view or a copy
text       strings that are made from traced values
identities `is` between arguments
ownership  which Python objects a region may change
refusals   makes ours of the errors that Python raises about traced values
races      writes that the threads of `mb.prange` are certain to share
"""
