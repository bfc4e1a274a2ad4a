"""What NumPy has no word for.

vector       values for registers
generic      `linalg.generic`, with a letter for each axis
gpu, tpu     each device's own ops
printing     `mb.print`
allocation   a builder's memrefs
calls        calls between a builder's functions
value_range  lists of bounds and offsets
"""
