"""Arguments that are not in C order. The CPU compiles a traced function again for their strides."""

from collections.abc import Sequence
from itertools import zip_longest

from ..ir import mlir, trace
from ..ir.dtypes import NDArray
from ..ir.mlir import ir
from ..ir.signature import Parameter, Signature, attributes_of, defined_functions
from . import boundary

# For each parameter, its strides in elements or their names; none if it is, or is made, row-major.
Layout = tuple[tuple[int | str, ...], ...]

_SHORT = 4  # strides up to this are always compiled in, since vectors depend on them


def layout_of(signature: Signature, arrays: Sequence[NDArray], is_exact: bool) -> Layout:
    """How checked arrays can be used where they lie. Unless `is_exact`, long strides are names."""
    if all(array.flags.c_contiguous for array in arrays):
        return ((),) * len(arrays)
    copied = {*signature.row_major, *boundary.to_separate(signature, arrays)}
    return tuple(
        () if number in copied else _strides(array, parameter, number, is_exact)
        for number, (array, parameter) in enumerate(zip(arrays, signature.parameters, strict=True))
    )


def _strides(
    array: NDArray, parameter: Parameter, number: int, is_exact: bool
) -> tuple[int | str, ...]:
    is_usable = array.flags.aligned and array.dtype.isnative and parameter.kind == "tensor"
    if array.flags.c_contiguous or not is_usable or any(x % array.itemsize for x in array.strides):
        return ()
    is_exact &= parameter.shape == array.shape
    pairs = zip(array.strides, parameter.shape, strict=True)
    steps = (0 if size == 1 else stride // array.itemsize for stride, size in pairs)
    return tuple(
        step if is_exact or abs(step) <= _SHORT else f"?stride {number}.{axis}"
        for axis, step in enumerate(steps)
    )


def with_layout(module: mlir.Module, name: str, layout: Layout) -> mlir.Module:
    """A copy of `module` in which the function `name` takes arguments with these strides."""
    with module.context, ir.Location.unknown():
        module = mlir.clone(module)
        function = defined_functions(module)[name]
        pairs = zip_longest(attributes_of(function, "arg"), layout)  # generators have no strides
        facts = [known | {"mb.strides": strides or ()} for known, strides in pairs]
        function.attributes["arg_attrs"] = trace.to_attribute(facts)
    return module
