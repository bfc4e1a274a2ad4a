"""Other libraries' arrays.

array_likes    those of pandas and the like, whose operations may not be NumPy's
trials         tell whether one of those operations is
frameworks     recognises JAX's and PyTorch's, without importing their library
splitting      a traced function as a forward and a backward one
torch_arrays   PyTorch's tensors, which `torch_tensors` converts
torch_operator a kernel as an operator that PyTorch can differentiate and record
jax_arrays     JAX's arrays and tracers
jax_primitive  a kernel as a primitive that JAX can compile and map
jax_gradients  its derivatives
jax_shared     the gradient of an argument that `jax.vmap` shares
"""
