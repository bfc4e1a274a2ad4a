"""Flat kernels as machine code for AMD and NVIDIA, launched on XLA's stream.

chips    the GPUs that code is generated for, and what differs between their makers
layout   what a kernel needs of a launch: its arguments, its scratch memory and its checks
codegen  a kernel in LLVM, and from there a code object or PTX
drivers  loads that code with HIP or CUDA
handler  the XLA FFI handler that launches it
"""
