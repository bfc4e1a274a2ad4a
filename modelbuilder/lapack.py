"""LAPACK routines, callable from kernels."""
