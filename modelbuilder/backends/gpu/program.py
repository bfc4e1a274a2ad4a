"""Lowers a function, or a user's kernel, to a host function and flat kernels.

The host function takes a flat memref for each parameter, scalars too, then the dynamic sizes (and
the grid, for a user's kernel), then the constants. It updates written parameters in place, and for
each other result it returns a flat memref and the sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...fusion.formulas import Lazy, Storage
from ...fusion.rules.elements import element, node_of
from ...ir import dtypes, gpu, mlir, symbolic, trace
from ...ir.dtypes import I32, NDArray
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.signature import Signature, defined_functions
from ...ir.symbolic import Index, Symbol
from ...ir.trace import create, new_block, to_attribute
from . import ordered, rules  # noqa: F401  (they fill the rule table)
from .launches import Launcher
from .memory import Memory, flat_type
from .target import Device, Lowering

Ready = TypeVar("Ready")
HOST, _HOLDER = "mb.host", "kernels"


@dataclass(frozen=True)
class Known:
    """What a program is specialised on."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    integers: Mapping[int, int] = field(default_factory=dict)  # arguments, by number


@dataclass(frozen=True)
class Program:
    signature: Signature
    module: mlir.Module
    host: mlir.Operation
    constants: list[NDArray]

    @property
    def kernels(self) -> dict[str, mlir.Operation]:
        return gpu.kernels(self.module)

    def host_arguments(
        self, arguments: Sequence[Any], memories: Sequence[Any], grid: Sequence[int]
    ) -> list[Any]:
        """`memories` has those of the `arguments`, and then those of the constants."""
        indices = map(np.int64, [*sizes_of(self.signature, arguments).values(), *grid])
        return [*memories[: len(arguments)], *indices, *memories[len(arguments) :]]


def sizes_of(signature: Signature, arguments: Sequence[Any]) -> dict[str, int]:
    return {
        name: size
        for parameter, array in zip(signature.parameters, arguments, strict=True)
        for name, size in zip(parameter.shape, array.shape, strict=True)
        if isinstance(name, str)
    }


def entries(module: mlir.Module) -> dict[str, mlir.Operation]:
    """What a module is compiled for at once: its kernels, or else its public functions."""
    functions = defined_functions(module).items()
    public = {k: op for k, op in functions if mlir.attribute(op, "sym_visibility") != "private"}
    return gpu.kernels(module) or public


class Prepared(dict[str, Ready]):
    """`prepare` of each of a module's programs. All but its `entries` wait until they are used."""

    def __init__(self, module: mlir.Module, prepare: Callable[[Program], Ready]) -> None:
        self._module, self._prepare = mlir.clone(module), prepare
        for name in entries(module):
            self.__missing__(name)

    def __missing__(self, name: str) -> Ready:
        module = self._module
        function = (defined_functions(module) | gpu.kernels(module))[name]
        with trace.activated(None), module.context, ir.Location.unknown():
            return self.setdefault(name, self._prepare(lower(module, function)))


def lower(module: mlir.Module, function: mlir.Operation, known: Known | None = None) -> Program:
    """`function` is a `func.func` or a `gpu.func` of `module`."""
    signature, known = Signature.of(function), known or Known()
    is_kernel = function.name == "gpu.func"
    mlir.load_dialects(module.context, "gpu", "spirv")
    lowered = ir.Module.create()
    lowered.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    types = [flat_type(parameter.dtype) for parameter in signature.parameters]
    types += [ir.IndexType.get()] * (len(signature.size_names) + 3 * is_kernel)
    with function.location, ir.InsertionPoint(lowered.body):
        holder = create("gpu.module", [], [], 1, sym_name=_HOLDER)
        holder.regions[0].blocks.append()
        host = create("func.func", [], [], 1, sym_name=HOST)
        with new_block(host, types) as arguments:
            device = Device(module, mlir.body(host), Launcher(holder), rules.table_for(module))
            entry = _Entry(Lowering(module, device), function, signature, arguments, known)
            returned = entry.launch() if is_kernel else entry.call()
            create("func.return", returned)
    inputs = [argument.type for argument in mlir.body(host).arguments]
    type_ = ir.FunctionType.get(inputs, [value.type for value in returned])
    host.attributes["function_type"] = to_attribute(type_)
    # Indices are written out afresh at each use, which would be slow to interpret.
    mlir.run_passes(lowered, "cse,loop-invariant-code-motion,cse")
    return Program(signature, lowered, mlir.operations(lowered.body)[-1], device.constants)


class _Entry:
    """Emits the body of the host function."""

    def __init__(
        self,
        lowering: Lowering,
        function: mlir.Operation,
        signature: Signature,
        arguments: Sequence[mlir.Value],
        known: Known,
    ) -> None:
        self._lowering, self._function, self._signature = lowering, function, signature
        count, self._known = len(signature.parameters), known
        self._buffers, self._indices = arguments[:count], arguments[count:]
        lowering.inlined.append(function)

    def _run(self, sizes: Sequence[mlir.Value]) -> tuple[list[Lazy], list[Any]]:
        """The function's arguments as arrays, and what it returns."""
        lowering, block = self._lowering, mlir.body(self._function)
        named: dict[str, Index] = {
            name: self._known.sizes.get(name, Symbol(value, 0, role="size").poly)
            for name, value in zip(self._signature.size_names, sizes, strict=True)
        }
        inputs = []
        for parameter, buffer in zip(self._signature.parameters, self._buffers, strict=True):
            shape = tuple(named[n] if isinstance(n, str) else n for n in parameter.shape)
            dtype, depth = dtypes.signless(parameter.dtype), -(parameter.kind == "memref")
            memory = Memory(buffer, dtype)
            storage = Storage(dtype, shape, depth, memory, parameter.written, is_temporary=False)
            inputs.append(Lazy.over(storage))
        if lowering.launcher.is_inside:
            lowering.device.shared += [x.load.storage for x in inputs if x.load.storage.mutable]
        lowering.hold(*inputs)
        values = [
            self._argument(i, x, a.type)
            for i, (x, a) in enumerate(zip(inputs, block.arguments, strict=True))
        ]
        return inputs, lowering.run(block, values)

    def _argument(self, number: int, array: Lazy, type_: mlir.Type) -> Any:
        if isinstance(type_, ir.ShapedType):
            return array
        if (value := self._known.integers.get(number)) is not None:
            return value if isinstance(type_, ir.IndexType) else Reg.of(value, array.dtype)
        return element(self._lowering, array, (), type_)

    def launch(self) -> list[mlir.Value]:
        """A user's kernel takes its own arguments first, and then the sizes as i32."""
        sizes = [Reg(size).cast(I32) for size in self._indices[:-3]]
        grid = tuple(symbolic.from_reg(Reg(count)) for count in self._indices[-3:])
        size = gpu.workgroup_size(self._function)
        first = [*self._buffers, *(x.value for x in sizes)]
        with self._lowering.launcher.kernel(self._signature.name, size, grid, first):
            self._run([size.as_index() for size in sizes])
            self._lowering.finish()
        return []

    def call(self) -> list[mlir.Value]:
        lowering, results = self._lowering, self._signature.results
        inputs, values = self._run(self._indices)
        # Until it is stored, each counts as live, so that storing another does not disturb it.
        for number, (value, result) in enumerate(zip(values, results, strict=True)):
            dtype = dtypes.signless(result.dtype)
            lowering.tensors[number] = (
                value if isinstance(value, Lazy) else Lazy((), node_of(value, dtype))
            )
        outputs: dict[Storage, Lazy] = {}
        for number, result in enumerate(results):
            if result.tied is None:
                array = lowering.tensors.pop(number)
                is_own = array.is_contiguous and array.load.storage.is_temporary
                if not is_own or array.offset != 0 or array.load.storage in outputs:
                    array = lowering.copy(array)
                lowering.hold(array)
                outputs[array.load.storage] = array
        for number, result in enumerate(results):
            if result.tied is not None:
                lowering.write(inputs[result.tied], lowering.tensors.pop(number))
        lowering.flush()
        lowering.prepare(*outputs.values())
        return [
            value
            for storage, array in outputs.items()
            for value in (storage.pointer.buffer, *map(symbolic.to_value, array.shape))
        ]
