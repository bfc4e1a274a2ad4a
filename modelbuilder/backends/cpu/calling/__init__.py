"""Getting into native code from Python, XLA and C.

libraries    loads the runtime, and resolves symbols
linking      finds the native code that NumPy and SciPy ship
signals      Ctrl-C, and calls back into Python
executable   a loaded module
handover     results whose shape depends on the data
call_tables  what the launcher checks a call against
launcher     the call from Python
ffi          the call from XLA
export       an object file for C, with its `header`
"""
