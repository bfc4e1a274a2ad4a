"""What every Mosaic kernel is made of.

host     the values that the host computes
terms    an array op, as terms over its loops
nesting  reads ops in that form
kernel   one launch, which the `builder` makes
"""
