"""Functions that have no source, and so are traced without rewriting.

copies     the function's copy, whose globals hold stand-ins
frames     finds jumps and rebinding in a region, from the bytecode
snapshots  finds changes to Python's objects in a region
"""
