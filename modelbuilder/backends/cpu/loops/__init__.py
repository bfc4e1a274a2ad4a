"""From stages to threaded vector loops.

entry      a function's C entry point, and its ABI
pointwise  stages that store
reduction  stages that reduce
tiling     matrix products
tasks      outlines parallel work; allocation and failed checks
calls      calls to other functions, to C and to print
"""
