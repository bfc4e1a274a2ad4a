"""The module: writing it, and reading it. The language and the back ends share only this.

Writing
    mlir          the only importer of MLIR
    dtypes        NumPy's dtypes as MLIR's types
    trace         the function being built, and `create`, which appends an op to it
    interrupts    makes Ctrl-C wait until then
    registers     machine arithmetic on a scalar or a vector
    scalar_ops    each ufunc, on one element
    symbolic      sizes and indices as polynomials with bounds
    scf           loops and conditions
    lifting       makes functions of the module out of nested ones
    blobs         large constants, which modules share
    structured    linalg ops, slices and reshapes
    routines      calls that back ends implement; `lapack_table` and `sparse_routines` list most
    gpu           `gpu.func`, and what its threads know

Reading
    signature     a function's arguments and results
    walking       rule tables
    nests         a linalg op as loops around a body
    combiners     the ops that reductions combine with, and their identities
    effects       which ops are pure or views, and what the others may write
    redundancy    values that are computed twice, or never used
"""
