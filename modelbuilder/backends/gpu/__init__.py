"""Generated GPU kernels, for Vulkan, AMD and NVIDIA alike.

A function becomes a program: a host function that allocates and launches, and its kernels. Those
are flat: scalar arithmetic on real numbers, loops, and memrefs with one axis.

program    lowers a function or a user's kernel, and says how to call the result
rules      the ops that a GPU lowers in its own way; `ordered` has scans and scatters
target     the GPU as a target of fusion
groups     pointwise stages, reductions and rows; `tiles` has products
launches   outlines a kernel, and shares work among its threads
memory     flat memory, and formulas evaluated on it
numbers    scalar ops; `complexes` and `functions` write some of them in simpler ones
simulator  runs a program in the interpreter
native/    machine code for AMD and NVIDIA, and launching it on XLA's stream
"""
