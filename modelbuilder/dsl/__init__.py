"""The language: traced values, and the ops that they emit. It knows nothing of back ends."""

# Importing these fills the dispatch table.
from . import (  # noqa: F401
    assignment,
    contractions,
    creation,
    diagonals,
    elementwise,
    folding,
    indexing,
    joining,
    numerics,
    reductions,
    searching,
    shapes,
    statistics,
    ufuncs,
    vector,
)
