"""From stages to threaded vector loops.

entry      a function's C entry point, and its ABI
lowering   the CPU as a target of fusion
layers     one loop for like layers
groups     the loops that stages share
sharing    one function for like groups
pointwise  stages that store
reduction  stages that reduce
searches   those that can end early
factors    a product's factors and epilogue, a block at a time
thin       products of a few rows
tiling     other products; `blocks` cuts them up, and `packing` lays out their factors
ordered    scatters and scans
partials   sums and extremes that threads gather in parts
selections `x[mask]`, and memory that grows
swapping   arrays that a loop replaces at each step
tasks      outlines parallel work; allocation and failed checks
calls      calls to other functions, to C and to print
recursion  functions that call themselves
"""
