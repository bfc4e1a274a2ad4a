"""Running the user's Python.

rewriter/    turns a function's statements and expressions into calls of hooks
runtime      runs the result, and lists the hooks
names        the hooks for names; `captures` has the arrays from outside
operators    for operators, and `places` for attributes and subscripts
unpacking    for an assignment to several targets
containers   for what changes a list, a dict or a set
blocks       for statements, which it hands to `flow`
calls        for calls; it asks `purity` what a region may call
unhooked     watches the methods that Python calls by itself
stand_ins/   what is called in place of Python's and NumPy's functions
control      `mb.range` and its kin; `variables` has `mb.var`
sourceless/  functions that cannot be rewritten
"""
