"""The two doors: the `@mb.kernel` decorator, and the builder with its runner.

kernel       finds or makes the variant that serves a call
trees        flattens arguments and results
program      traces a function into a module
variant      a program with its back end: what runs a call
compiled     one variant, as `kernel.compile` hands it to users
boundary     checks what users pass, and hands on only clean arrays
gradients    `mb.grad`, which is a kernel too
autotune     searches for the CPU's best schedule
interop/     JAX's and PyTorch's arrays
builder      `ModelBuilder`, with the arithmetic of its layer in `layers`
runner       `ModelRunner` and `interpret`
eager        lets the language's functions run outside a kernel
numpy_names  `mb.zeros`, `mb.tanh` and the rest
"""
