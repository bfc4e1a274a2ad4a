"""Running the user's Python.

Rewriting a function
    source           finds its syntax tree
    scopes           which names are live where; `sites` sums that up for each statement
    expressions      sends calls, subscripts and choices through hooks
    statements       makes each block a function
    rewriting        compiles the result

Running it
    runtime          the hooks for expressions; `blocks` has those for statements
    calls            the hook for calls, which asks `purity` what a region may call
    captures         arrays from outside
    control          `mb.range` and its kin; `variables` has `mb.var`

stand_ins/   what is called in place of Python's and NumPy's functions
sourceless/  functions that cannot be rewritten
"""
