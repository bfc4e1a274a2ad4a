"""What traced values can do that is no NumPy function, and is defined in the layers above them."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Hook:
    """A function that is declared here, and defined once with `@hook.define`."""

    definition: Callable[..., Any]

    def define(self, definition: Function) -> Function:
        self.definition = definition
        return definition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.definition(*args, **kwargs)


operator = Hook()  # (ufunc, *operands): as Python's operator for that ufunc
in_place = Hook()  # (ufunc, array, other): as the operator's augmented assignment
store = Hook()  # (out, result): as a function's `out=`
ufunc = Hook()  # (ufunc, method, args, kwargs): as `__array_ufunc__`
ufunc_at = Hook()  # (ufunc, array, index, *values)
ufunc_reduce = Hook()  # (ufunc, array, **options)
ufunc_accumulate = Hook()  # (ufunc, array, **options)
ufunc_loop = Hook()  # (ufunc, inputs, options): calls one that has no scalar rule
fold = Hook()  # (function, name, args, kwargs): lets NumPy run it, if the arguments are known
view = Hook()  # (value, dtype)
flat = Hook()  # (value)
set_shape = Hook()  # (value, shape)
require_constant = Hook()  # (array): raises if another library is following what becomes of it
item = Hook()  # (value)
vector_index = Hook()  # (vector, key)
vector_matmul = Hook()  # (a, b)
vector_transpose = Hook()  # (vector, order)
vector_reshape = Hook()  # (vector, sizes)
large_integer = Hook()  # (): a Python int may be about to pass 64 bits
protocol = Hook()  # (value, name): the special method as a kernel calls it, if the user wrote it
key_left = Hook()  # (): a container has moved into the program's memory
