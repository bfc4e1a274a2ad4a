"""Turns a function's statements and expressions into calls of hooks.

source       finds its syntax tree
generators   adds a form that calls the loop over it
patterns     spells a `match` with `if`
scopes       which names are live where; `sites` sums that up for each statement
expressions  sends calls, subscripts and choices through hooks
statements   makes each block a function
rewriting    compiles the result
"""
