"""Native code that kernels call, generated once for each machine.

pool          threads
heap          temporaries
instructions  the processors' own dot products
microkernels  packing, and a product's register tile
"""
