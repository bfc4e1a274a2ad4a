"""The language: traced values, and the ops that they emit. It knows nothing of back ends."""

# Importing these fills the dispatch table.
from . import (  # noqa: F401
    contractions,
    creation,
    elementwise,
    folding,
    indexing,
    joining,
    reductions,
    shapes,
    vector,
)
