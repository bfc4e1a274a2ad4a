"""Reverse-mode differentiation: from ops that have been traced to the ops of their gradient.

activity   which values carry a gradient
sizes      the shapes of a function's arrays, as polynomials again
trials     the sizes that only a run of a loop can tell
forward    its values as the backward pass reaches them: kept, computed again, or from a tape
sweep      walks the ops backwards, and adds up the gradients
rules/     the derivative of each op, and of each function that dsl/core/marks.py marks
pruning    erases the ops that nothing needs

A backward pass is made of the same ops as any other code, so it fuses with what surrounds it, runs
on every back end, and can be differentiated in its turn.
"""

from . import rules  # noqa: F401  (fills the tables)
