"""Kernels for array ops on large arrays: each step of a grid computes one block.

softmax   finds the sums that a running maximum can serve
blocking  chooses the blocks and windows
grouping  chooses the nests that share a kernel
gridded   emits that kernel
lookup    emits one for rows or elements of a large table
"""
