"""Running the user's Python.

standin          the function's copy, whose globals hold stand-ins
python_builtins  stand-ins for `len`, `min` and the like
control          loops and conditions of the compiled program
variables        `mb.var`
frames           finds jumps and rebinding in a region
snapshots        finds changes to Python's objects in a region
"""
