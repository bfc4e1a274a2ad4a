"""Turns a function's generators   adds a form that calls the loop over it
statements and expressions into calls of hooks.

source       finds its syntax tree
scopes       which names are live where; `sites` sums that up for each statement
expressions  sends calls, subscripts and choices through hooks
statements   makes each block a function
rewriting    compiles the result
"""
