"""Mosaic kernels, with a grid and with none.

terms     a fused loop nest, as terms over its loops
softmax   finds the sums that a running maximum can serve
blocking  chooses a nest's blocks and windows
grouping  chooses the nests that share a kernel
placing   chooses a loop's grid and windows
host      the values that the host computes
kernel    one launch, which the `builder` makes
buffers   views of VMEM, and with `remote` of main memory
gridded   a nest, one block for each step of the grid
lookup    rows or elements of a large table
resident  ops on arrays that stay in VMEM, with the rules in `array_rules`,
          `control_rules` and `vector_rules`
streamed  the same, for one op on arrays that do not fit there
"""
