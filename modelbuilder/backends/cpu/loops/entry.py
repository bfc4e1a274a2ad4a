"""Entry points. Each function of a module becomes two C functions:

    void    SYMBOL_shapes(void **arguments, const int64_t *sizes, int64_t *shapes);
    int32_t SYMBOL(void **arguments, const int64_t *sizes, void **results, int64_t *error);

`arguments` points to the first element of each parameter, scalars too, and then of each hidden
constant. They are row-major, unless the signature gives strides. `sizes` holds the dynamic sizes
and strides, in the order of `Signature.size_names`. The first
function writes the sizes of all results that are not tied, one after another; the caller allocates
those. `results` has a place for every result, and ignores the tied ones, updated in place.
In place of a result whose shape depends on the data, there is a record of int64: the address of a
block that the caller must give to `mb_free`, and then the sizes.

The second returns 0, or else fills `error` with a site's number plus one, and that site's values.
No written argument may overlap another argument, and no result may.
"""

import re
from collections.abc import Sequence
from typing import Any

from ....errors import UnsupportedError
from ....fusion import rules  # noqa: F401  (importing rules fills their tables)
from ....fusion.formulas import Lazy, Storage
from ....fusion.rules.elements import element, node_of
from ....ir import dtypes, mlir, symbolic
from ....ir.dtypes import I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.signature import Parameter, Signature, defined_functions
from ....ir.symbolic import Index, Shape, Symbol
from ... import symbols
from ...llvm import unit
from ...llvm.functions import define
from ...llvm.pointers import Pointer, variable
from .. import lapack, native, sparse  # noqa: F401
from ..iterations import counted  # noqa: F401
from ..runtime import heap
from . import calls, ordered, selections, swapping, tasks  # noqa: F401
from .lowering import Lowering, is_whole_temporary


def emit_module(module: mlir.Module) -> dict[str, str]:
    """Lowers every function into the current unit, and returns the symbol for each name."""
    made = {}
    for number, (name, function) in enumerate(defined_functions(module).items()):
        prefix = "_mlir_ciface_" if symbols.has_c_interface(function) else "mb_"
        made[name] = f"{prefix}{re.sub(r'[^A-Za-z0-9]', '_', name)[:64]}_{number}"
        emit_function(module, function, made[name])
    return made


def emit_function(module: mlir.Module, function: mlir.Operation, symbol: str) -> None:
    state, signature = unit.current(), Signature.of(function)
    state.passthrough = mlir.attribute(function, "llvm.passthrough", [])
    with define(symbol, I32, [Pointer] * 4) as (arguments, sizes, results, error):
        frame, lowering = unit.frame(), Lowering(module)
        frame.error, frame.allocations = error, variable(0)
        frame.parameter_count = len(signature.parameters)
        unknowns = _unknowns(function, signature, arguments, sizes)
        named = {size for x in signature.parameters for size in x.shape if isinstance(size, str)}
        known = {
            key: Symbol(value, 0, role="size") if key in named else Symbol(value)
            for key, value in unknowns.items()
        }
        inputs = [
            _external(arguments, number, parameter, known)
            for number, parameter in enumerate(signature.parameters)
        ]
        places = [
            _base(results, number, result.dtype) for number, result in enumerate(signature.results)
        ]
        with tasks.outlined(tasks.APART):  # whose arguments can be marked as not overlapping
            lowering.hold(*inputs)
            block = mlir.body(function)
            values = [
                known[i].poly
                if i in known
                else x
                if isinstance(a.type, ir.ShapedType) or not signature.parameters[i].is_used
                else element(lowering, x, (), a.type)
                for i, (x, a) in enumerate(zip(inputs, block.arguments, strict=True))
            ]
            shapes = _return(lowering, signature, lowering.run(block, values), inputs, places)
        unit.ret(Reg.of(0, I32))
    state.has_scalar_loops |= lowering.has_scalar_loops
    if any(symbolic.leaves(size) - set(known.values()) for size in shapes):
        raise UnsupportedError(
            "the shape of a result cannot depend on the data", where=mlir.where(function)
        )
    with define(f"{symbol}_shapes", None, [Pointer] * 3) as (arguments, sizes, out):
        for key, value in _unknowns(function, signature, arguments, sizes).items():
            known[key].value = value
        for number, size in enumerate(shapes):
            reg = Reg(symbolic.to_value(size, afresh=True)).cast(I64)
            out[number] = reg.maximum(0)  # if it is negative, a check will fail


def _unknowns(
    function: mlir.Operation, signature: Signature, arguments: Pointer, sizes: Pointer
) -> dict[Any, mlir.Value]:
    """What shapes may depend on: dynamic sizes by name, and `index` arguments by number."""
    found: dict[Any, Reg] = {name: sizes[i] for i, name in enumerate(signature.size_names)}
    for number, argument in enumerate(mlir.body(function).arguments):
        if isinstance(argument.type, ir.IndexType):
            found[number] = arguments.follow(number)[0]
    return {key: reg.as_index() for key, reg in found.items()}


def _base(table: Pointer, number: int, dtype: dtypes.DType) -> Pointer:
    pointer = table.follow(number, dtypes.signless(dtype))
    unit.current().bases.add(pointer.value)
    return pointer


def _external(table: Pointer, number: int, parameter: Parameter, known: dict[Any, Symbol]) -> Lazy:
    shape, strides = (
        tuple(known[x].poly if isinstance(x, str) else x for x in numbers)
        for numbers in (parameter.shape, parameter.strides)
    )
    pointer = _base(table, number, parameter.dtype)
    # A tensor's memory may be reused when it dies, but a memref's is still the caller's.
    is_reusable = parameter.written and parameter.kind != "memref"
    storage = Storage(pointer.dtype, shape, 0, pointer, is_reusable, False, strides=strides or None)
    return Lazy.over(storage)


def _return(
    lowering: Lowering,
    signature: Signature,
    values: Sequence[Any],
    inputs: Sequence[Lazy],
    places: Sequence[Pointer],
) -> list[Index]:
    """Stores the results, and returns the sizes of those that the caller allocates."""
    shapes: list[Index] = []
    records: list[tuple[Pointer, Pointer, Shape]] = []
    for number, (value, place) in enumerate(zip(values, places, strict=True)):
        # Until it is stored, each counts as live, so that storing another does not disturb it.
        lowering.tensors[number] = (
            value if isinstance(value, Lazy) else Lazy((), node_of(value, place.dtype))
        )
    for number, result in enumerate(signature.results):
        if result.is_data_sized:
            array = lowering.tensors.pop(number)
            shapes.append(1 + len(array.shape))
            records.append((places[number].of(I64), lowering.surrender(array), array.shape))
        elif result.tied is None:
            array = lowering.tensors.pop(number)
            shapes += array.shape
            if is_whole_temporary(array):
                lowering.adopt(array.load.storage, places[number])
            elif spent := lowering.spent_on(array):
                lowering.adopt(spent, places[number])
                lowering.write(Lazy.over(spent), array)
            else:
                storage = Storage(
                    array.dtype, array.shape, pointer=places[number], is_temporary=False
                )
                lowering.write(Lazy.over(storage), array)
    for number, result in enumerate(signature.results):
        if result.tied is not None:
            lowering.write(inputs[result.tied], lowering.tensors.pop(number))
    lowering.finish()
    for record, block, shape in records:  # only now, when nothing can fail any more
        heap.detach(block.of(I64))
        for word, value in enumerate([block, *shape]):
            record[word] = value
    return shapes
