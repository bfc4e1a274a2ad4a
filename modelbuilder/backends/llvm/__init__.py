"""Writing and compiling LLVM.

target     the processor, and the schedule
unit       the module under construction
functions  functions of that module
pointers   addresses, loads, stores and calls
scalars    each scalar op, on one lane or many
lanes      a formula, evaluated on a vector of places
constants  large constants, as hidden arguments
codegen    to LLVM's IR and an object file; `literals` bridges the two LLVM versions
"""
