"""Other libraries' arrays.

frameworks     recognises them, without importing their library
torch_arrays   PyTorch's tensors
jax_arrays     JAX's arrays and tracers
jax_primitive  a kernel as a primitive that JAX can transform
"""
