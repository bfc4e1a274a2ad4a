"""Writing and compiling LLVM.

target     the processor, and the schedule
unit       the module under construction
functions  functions of that module
pointers   addresses, loads, stores and calls
scalars    each scalar op, on one lane or many
lanes      a formula, evaluated on a vector of places
constants  large constants, as hidden arguments
polls      lets long loops be stopped
halves     float16 on an x86 without F16C
stores     stores that LLVM can compile for Arm
codegen    to LLVM's IR and an object file; `literals` bridges the two LLVM versions
xla_frames what XLA hands to a native handler
"""
