"""Native code that kernels call, generated once for each machine.

pool          threads
heap          temporaries
microkernels  packing, and a product's register tile
"""
