"""Changes to a function that give it better kernels.

casts        moves conversions past reshapes
transposing  turns the operands whose tiles lie the wrong way
opening      takes apart the loops and branches whose arrays need grids
"""
