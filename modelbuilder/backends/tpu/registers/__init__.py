"""Arithmetic on blocks.

blocks      a value in vector registers, and its shape
arithmetic  scalar ops, with `int64` as two words, and the `elementary` functions
gathers     reading at computed places
reductions  folding an axis
"""
