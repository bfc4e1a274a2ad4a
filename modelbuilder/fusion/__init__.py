"""From a module to groups of stages, for the CPU and for GPUs.

liveness    which ops matter, and when their arrays die
variables   which scalar variables only count, or only accumulate
repeats     like layers that tracing has unrolled
lowering    walks a function, with the rule for each op in `rules/`
operations  the scalar ops
formulas    an array as a formula for one element
hoarding    which formulas keep too much memory alive
overlap     whether a store can change what its formula reads
stages      a store or a reduction that is still to be emitted
inlining    a waiting copy, as a formula again
products    recognises a stage as a matrix product
grouping    which stages share a loop
bands       which groups share a loop over bands of rows
masks       what a causal mask lets them skip
queue       holds the groups until something needs their results
listing     the groups as text
target      what emits them; `indices` has code that all targets need
"""
