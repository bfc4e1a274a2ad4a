"""Results whose shape depends on the data. The kernel allocates them, and NumPy takes them over."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....ir.dtypes import I64, DType, NDArray
from ....ir.signature import Signature
from ...shortcut import Recipe, Ref, Shortcut
from . import libraries


@functools.cache
def _free() -> Callable[[int], None]:
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(libraries.load("core")["mb_free"])


class _Block:
    """Memory from the runtime's heap, which goes back when the last array over it has gone."""

    def __init__(self, address: int, shape: list[int], dtype: DType) -> None:
        self._address, self._free = address, _free()
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": dtype.str,
        }

    def __del__(self) -> None:
        self._free(self._address)


def _array(record: NDArray, dtype: DType) -> NDArray:
    address, *shape = record.tolist()
    array = np.asarray(_Block(address, shape, dtype))
    return array if array.dtype == dtype else array.view(dtype)  # bfloat16 has no typestr


def through_records(signature: Signature, request: Shortcut) -> tuple[Signature, Shortcut]:
    """The call as the launcher is to make it, with a record in place of each such result."""
    dtypes = {i: x.dtype for i, x in enumerate(signature.results) if x.is_data_sized}
    if not dtypes:
        return signature, request
    results = tuple(
        replace(x, shape=(1 + len(x.shape),), dtype=I64) if x.is_data_sized else x
        for x in signature.results
    )
    recipe = Recipe()
    given = [Ref("result", number) for number in range(len(results))]
    for number, dtype in dtypes.items():
        given[number] = recipe.step(_array, given[number], recipe.constant(dtype))
    recipe.answer = recipe.include(request.recipe, given)
    return replace(signature, results=results), replace(request, recipe=recipe)
