"""The two doors: the `@mb.kernel` decorator, and the builder with its runner.

kernel       finds or makes the variant that serves a call
structures/  takes its arguments apart, and puts its results together
program      traces a function into a module
unrolling    traces it again if the back end cannot take its loops
patterns     describes a program's calls for native code
variant      a program with its back end: what runs a call
compiled     one variant, as `kernel.compile` hands it to users
boundary     checks what users pass, and hands on only clean arrays
strides      lets the CPU use strided arrays where they lie
gradients    `mb.grad`, which is a kernel too
autotune     searches for the CPU's best schedule
interop/     JAX's and PyTorch's arrays
builder      `ModelBuilder`, with the arithmetic of its layer in `layers`
runner       `ModelRunner` and `interpret`
eager        lets the language's functions run outside a kernel
numpy_names  `mb.zeros`, `mb.tanh` and the rest
"""
