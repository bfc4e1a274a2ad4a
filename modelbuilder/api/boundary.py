"""The call boundary: checks what users pass, and hands back ends only clean arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dsl.core import operands
from ..dsl.core.values import Value, describe
from ..errors import ShapeError, TraceError
from ..ir import dtypes
from ..ir.dtypes import NDArray
from ..ir.signature import Parameter, Signature

_OVERLAP_EFFORT: Any = 100_000  # past this, arrays are taken to overlap


def view_of(value: Any) -> NDArray | None:
    """`value` as a NumPy array that shares its memory, or None if it is not an array."""
    if isinstance(value, np.ndarray):
        operands.refuse_exotic(value)
        return np.asarray(value)
    if isinstance(value, type | str | Value | np.generic):
        return None
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None


def check(signature: Signature, args: Sequence[Any]) -> tuple[list[NDArray], list[int]]:
    """`args` as arrays, if they fit the signature, and the values of its `size_names`."""
    parameters = signature.parameters
    if len(args) != len(parameters):
        listed = ", ".join(map(str, parameters))
        raise TraceError(
            f"'{signature.name}' takes {len(parameters)} arguments ({listed}), but got {len(args)}"
        )
    sizes: dict[str, tuple[int, Parameter]] = {}
    given = [
        _checked(parameter, arg, sizes) for parameter, arg in zip(parameters, args, strict=True)
    ]
    return given, [size for size, _ in sizes.values()]


def cleaned(signature: Signature, arrays: Sequence[NDArray]) -> list[NDArray]:
    """Checked arrays, or copies of those that a back end could not take as they are."""
    for number in signature.row_major:
        if not arrays[number].flags.c_contiguous:
            raise ShapeError(
                f"{signature.parameters[number].name} must be in C order, since that decides "
                "whether a reshape that the kernel writes is a view or a copy",
                fix="Pass np.ascontiguousarray of it, or call .copy() before reshaping.",
            )
    for array, parameter in zip(arrays, signature.parameters, strict=True):
        if not array.dtype.isnative and array.dtype.name in signature.native:
            raise ShapeError(
                f"{parameter.name} must be in native byte order, since the kernel calls .view",
                fix=f"Convert it with .astype('{array.dtype.name}').",
            )
    separate = to_separate(signature, arrays)
    return [
        _clean(array, parameter, copy=number in separate)
        for number, (array, parameter) in enumerate(zip(arrays, signature.parameters, strict=True))
    ]


def call(
    signature: Signature, run: Callable[[list[NDArray]], Sequence[Any]], args: Sequence[Any]
) -> list[Any]:
    """Checks `args`, runs the function, and returns its results. A tied one is its argument."""
    return call_checked(signature, run, args, check(signature, args)[0])


def call_checked(
    signature: Signature,
    run: Callable[[list[NDArray]], Sequence[Any]],
    args: Sequence[Any],
    given: Sequence[NDArray],
) -> list[Any]:
    """`call`, for arguments that `check` has made into the `given` arrays."""
    parameters, clean = signature.parameters, cleaned(signature, given)
    results = list(run(clean))
    for number, result in enumerate(signature.results):
        if result.tied is not None:
            clean[result.tied], results[number] = results[number], args[result.tied]
        else:
            results[number] = as_result(results[number], result)
    for parameter, original, final in zip(parameters, given, clean, strict=True):
        if parameter.written and final is not original:
            original[...] = np.asarray(final).view(original.dtype.newbyteorder("="))
    return results


def as_result(value: Any, result: Parameter) -> Any:
    if result.kind != "scalar":
        return value
    return value.item() if result.weak else value[()]


def _checked(parameter: Parameter, arg: Any, sizes: dict[str, tuple[int, Parameter]]) -> NDArray:
    array = view_of(arg)
    if array is None and parameter.kind == "scalar" and operands.is_python_number(arg):
        if np.result_type(parameter.dtype, arg) == parameter.dtype:
            array = np.asarray(operands.to_number(arg, parameter.dtype))
    elif array is None and isinstance(arg, np.generic) and not parameter.written:
        array = np.asarray(arg)

    def problem() -> str:  # not built beforehand, since that takes longer than all the checks
        found = describe(arg if array is None else array)
        return f"{parameter.name} must be {parameter}, but is {found}"

    if array is None:
        raise TraceError(problem())
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if (dtypes.signless(dtype) if parameter.signless else dtype) != parameter.dtype:
        raise TraceError(problem(), fix=f"Convert it with .astype('{parameter.dtype}').")
    if array.ndim != len(parameter.shape):
        raise ShapeError(problem())
    for size, wanted in zip(array.shape, parameter.shape, strict=True):
        first, owner = (
            sizes.setdefault(wanted, (size, parameter))
            if isinstance(wanted, str)
            else (wanted, None)
        )
        if size != first:
            raise ShapeError(
                problem() + (f": {owner.name} has made {wanted} {first}" if owner else "")
            )
    if parameter.written:
        if not array.flags.writeable:
            fix = "Pass a writeable NumPy array, or fill an mb.empty in the kernel and return that."
            raise ShapeError(f"{parameter.name} is written, but it is read-only", fix=fix)
        if array.size and _overlaps_itself(array):
            raise ShapeError(f"{parameter.name} is written, but its elements overlap each other")
    return array


def _overlaps_itself(array: NDArray) -> bool:
    """Whether the strides fail to nest, as no slice or transpose of a real array's do."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def overlap(a: NDArray, b: NDArray) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_OVERLAP_EFFORT))


def to_separate(signature: Signature, arrays: Sequence[NDArray]) -> set[int]:
    """The inputs to copy because a written argument overlaps them."""
    copies, parameters = set(), signature.parameters
    for i, written in enumerate(parameters):
        for j, other in enumerate(parameters if written.written else ()):
            if i != j and other.is_used and overlap(arrays[i], arrays[j]):
                if other.kind != "scalar" and (other.written or not signature.reads_first):
                    message = f"{written.name} is written, and it overlaps {other.name}"
                    raise ShapeError(message, fix="Pass a copy of one of them.")
                copies.add(j)
    return copies


def _clean(array: NDArray, parameter: Parameter, copy: bool) -> NDArray:
    flags = array.flags
    is_laid_out = flags.c_contiguous or parameter.strides
    if copy or not (is_laid_out and flags.aligned and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return array if array.dtype is parameter.dtype else array.view(parameter.dtype)
