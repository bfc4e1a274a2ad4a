"""Targets. Each takes a module, and nothing else.

protocol      what a back end provides, and how it is found
shortcut      what it needs to take calls from Python natively
symbols       C functions that a module declares
generators    random generators, as the handles that a module takes
cache         compiled code on disk
progress      what a slow compilation says
interpreter/  NumPy, walking the module: its meaning
llvm/         writing and compiling LLVM
cpu/          fused, vectorised, threaded native code
gpu/          generated GPU kernels, and machine code for AMD and NVIDIA
xla/          JAX's primitives; `rocm` and `cuda` add the vendors' sparse libraries
tpu/          Mosaic kernels
vulkan/       SPIR-V
"""
