"""Mosaic kernels, with a grid and with none.

terms     a fused loop nest, as terms over its loops
blocking  chooses its blocks and windows
host      the program between kernels
kernel    a Mosaic function, with its `buffers`
gridded   a nest, one block for each step of the grid
resident  loops over arrays that stay in VMEM, with the rules in `array_rules`,
          `control_rules` and `vector_rules`
"""
