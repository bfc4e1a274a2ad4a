"""Rules that call the inner loop of a ufunc. NumPy's Fourier transforms are such loops too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy
from ....ir import dtypes, mlir, symbolic
from ....ir.dtypes import DType
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm.pointers import Pointer, call, variable, words
from ...llvm.unit import to_i64
from ..calling import linking
from ..loops import tasks
from ..loops.lowering import Lowering, rule

_ELEMENT_CYCLES, _POINT_CYCLES = 40, 20  # rough costs, which decide whether threads are used
_TRANSFORMS = "numpy.fft._pocketfft_umath"


def _loop(function: str, types: Sequence[DType]) -> Pointer:
    """The loop's address, followed by that of its own data."""
    return Pointer.imported(linking.symbol("ufunc", function, *(dtype.name for dtype in types)))


def _run(
    loop: Pointer, places: Sequence[Pointer], sizes: Sequence[Index], steps: Sequence[Index]
) -> None:
    call(loop.follow(0), [words(places), words(sizes), words(steps), loop.follow(1)])


@rule("mb.native.ufunc")
def _ufunc(lowering: Lowering, op: mlir.Operation, *inputs: Lazy) -> list[Any]:
    """Each input has the results' shape, or no axes."""
    types = list(map(np.dtype, mlir.attribute(op, "dtypes")))
    shape = max((x.shape for x in inputs), key=len)
    results = [lowering.new(shape, dtypes.dtype_of(x.type)) for x in op.results]
    arrays = [*map(lowering.contiguous, inputs), *results]
    starts = [lowering.pointer(array) for array in arrays]
    strides = [int(bool(array.shape)) for array in arrays]
    count = symbolic.product(shape)
    with tasks.parallel(count, count * _ELEMENT_CYCLES) as (first, last):
        places = [start + first * stride for start, stride in zip(starts, strides, strict=True)]
        steps = [dtype.itemsize * stride for dtype, stride in zip(types, strides, strict=True)]
        _run(_loop(mlir.attribute(op, "function"), types), places, [last - first], steps)
    return results


@rule("mb.native.fft")
def _fft(lowering: Lowering, op: mlir.Operation, array: Lazy, factor: Reg, n: Index) -> list[Any]:
    kind, axis = mlir.attribute(op, "kind"), mlir.attribute(op, "axis")
    before, after = (symbolic.product(x) for x in (array.shape[:axis], array.shape[axis + 1 :]))
    lengths = array.shape[axis], n // 2 + 1 if kind == "rfft" else n
    shape = (*array.shape[:axis], lengths[1], *array.shape[axis + 1 :])
    result = lowering.new(shape, dtypes.dtype_of(op.result.type))
    source, target = lowering.pointer(lowering.contiguous(array)), lowering.pointer(result)
    types = [array.dtype, factor.dtype, result.dtype]

    def transform(block: Index, first: Index, last: Index) -> None:
        """One call takes a batch of lines, which it transforms several at a time."""
        if kind == "rfft":
            even, odd = (_loop(f"{_TRANSFORMS}.rfft_n_{x}", types) for x in ("even", "odd"))
            loop = Pointer.at(to_i64(n % 2).eq(0).select(even.address, odd.address))
        else:
            loop = _loop(f"{_TRANSFORMS}.{kind}", types)
        places, apart, along = [], [], []
        for start, length in zip((source, target), lengths, strict=True):
            stride = length if after == 1 else 1
            places.append(start + (block * length * after + first * stride))
            apart.append(stride * start.dtype.itemsize)
            along.append(after * start.dtype.itemsize)
        places.insert(1, variable(factor, factor.dtype))
        _run(loop, places, [last - first, *lengths], [apart[0], 0, apart[1], *along])

    work = before * after * n * _POINT_CYCLES
    if 1 in (before, after):
        with tasks.parallel(before * after, work) as share:
            transform(0, *share)
    else:
        with tasks.grid((before,), work) as (block,):
            transform(block, 0, after)
    return [result]
