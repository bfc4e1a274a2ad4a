"""ModelBuilder: a module under construction, with the helpers of IREE's C++ class."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.interpreter.folding import Folder
from ..dsl.core import functions, operands
from ..dsl.core.values import Array, MemRef, Scalar, Tensor, Value, as_index, describe
from ..dsl.intrinsics import allocation, calls, printing
from ..dsl.intrinsics.gpu import declare as declare_for_gpu
from ..errors import ShapeError, TraceError, UnsupportedError, user_line
from ..ir import dtypes, gpu, mlir, trace
from ..ir.mlir import DYNAMIC, ir
from ..ir.registers import Reg
from ..ir.symbolic import Symbol, to_value
from . import layers

Declared = Sequence[tuple[mlir.Type, dict[str, Any]]]  # each type, with its attributes


@dataclass(frozen=True)
class FuncConfig:
    """A function's attributes. All but `decl_only` are passed on to LLVM."""

    no_inline: bool = False
    prefer_avx512: bool = False
    target_cpu: str = ""
    decl_only: bool = False
    emit_c_interface: bool = False

    def _attributes(self) -> dict[str, Any]:
        passed: list[Any] = ["noinline"] if self.no_inline else []
        passed += [["prefer-vector-width", "512"]] if self.prefer_avx512 else []
        passed += [["target-cpu", self.target_cpu]] if self.target_cpu else []
        return {
            "llvm.passthrough": passed or None,
            "llvm.emit_c_interface": ir.UnitAttr.get() if self.emit_c_interface else None,
            "sym_visibility": "private" if self.decl_only else None,
        }


class ModelBuilder:
    """Builds one MLIR module. Each builder has its own context, so builders are independent.

    >>> b = mb.ModelBuilder()
    >>> row = b.get_memref_type([-1], b.f32)
    >>> f = b.make_function("total", results=[b.f32], args=[row])
    >>> with b.scope(f) as (x,):
    ...     b.ret((x * x).sum())
    >>> mb.interpret(f, np.arange(4, dtype=np.float32))
    [np.float32(14.0)]
    """

    def __init__(self) -> None:
        self.context = mlir.new_context()
        with self.context:
            self.loc = ir.Location.file(*user_line(), 0)
            self.module = ir.Module.create(self.loc)
            self.symbol_table = ir.SymbolTable(self.module.operation)
            self.index = ir.IndexType.get()
            self.i1, self.i8, self.i16, self.i32, self.i64 = map(
                ir.IntegerType.get_signless, (1, 8, 16, 32, 64)
            )
            self.f16, self.bf16 = ir.F16Type.get(), ir.BF16Type.get()
            self.f32, self.f64 = ir.F32Type.get(), ir.F64Type.get()
        self._in_scope: set[mlir.Operation] = set()

    def __str__(self) -> str:
        return str(self.module)

    @contextmanager
    def _here(self) -> Iterator[None]:
        with self.context, ir.Location.file(*user_line(), 0):
            yield

    def _own(self, like: Any) -> Any:
        """A type of this builder's context. Mixing contexts would corrupt the module."""
        if isinstance(like, ir.Type) and like.context is not self.context:
            return ir.Type.parse(str(like), self.context)
        return like

    def _declared(self, types: Any, declare: Callable[[Any], Any] = functions.declare) -> Declared:
        if not isinstance(types, Iterable) or isinstance(types, str):
            raise TraceError(
                f"expected a list of types, but got {types}", fix="Put it in brackets."
            )
        types = list(types)
        if any(like is None for like in types):  # which NumPy would read as f64
            raise TraceError("None is not a type", fix="For no results, pass an empty list.")
        return [declare(self._own(like)) for like in types]

    def _element(self, like: Any, kind: Any) -> mlir.Type:
        ((type_, facts),) = self._declared([like])
        is_lanes = isinstance(type_, ir.VectorType) and kind is ir.MemRefType
        if isinstance(type_, ir.ShapedType) and not is_lanes:
            raise TraceError(f"{type_} cannot be an element: only a memref holds more than numbers")
        if facts.get("mb.dtype", "").startswith("uint"):
            fix = "Declare the argument with mb.spec, or convert with .astype inside."
            raise UnsupportedError("MLIR's integer types have no sign", fix=fix)
        return type_

    def _shaped_type(
        self, kind: Any, shape: Sequence[int | None], element_type: Any, **more: Any
    ) -> mlir.Type:
        with self._here():
            sizes = [
                size if isinstance(size, int) else DYNAMIC
                for size in functions.spec(shape, float).shape
            ]
            try:
                return kind.get(sizes, self._element(element_type, kind), **more)
            except ir.MLIRError as error:
                raise ShapeError(f"{list(shape)}: {error.error_diagnostics[0].message}") from None

    def get_vector_type(self, shape: Sequence[int], element_type: Any) -> mlir.Type:
        """A vector's sizes are static and positive."""
        return self._shaped_type(ir.VectorType, shape, element_type)

    def get_memref_type(
        self, shape: Sequence[int | None], element_type: Any, address_space: int = 0
    ) -> mlir.Type:
        """A size of -1 or None is dynamic. The elements may be vectors."""
        with self._here():
            space = trace.to_attribute(address_space) if address_space else None
        return self._shaped_type(ir.MemRefType, shape, element_type, memory_space=space)

    def get_ranked_tensor_type(self, shape: Sequence[int | None], element_type: Any) -> mlir.Type:
        """A size of -1 or None is dynamic."""
        return self._shaped_type(ir.RankedTensorType, shape, element_type)

    def make_function(
        self,
        name: str | Callable[[mlir.Type], str],
        results: Sequence[Any] = (),
        args: Sequence[Any] = (),
        config: FuncConfig | None = None,
    ) -> mlir.Operation:
        """Adds a function. `name` may be a callable that makes the name from the function's type.

        Besides MLIR types, `args` and `results` may hold dtypes, and tensors as `mb.spec`.
        """
        config = config or FuncConfig()
        with self._here():
            inputs, outputs = self._declared(args), self._declared(results)
            attributes = _signature_attributes(inputs, outputs) | config._attributes()
            type_ = attributes["function_type"]
            name = name(type_) if callable(name) else name
            self._require_free(name, gpu.kernels(self.module))
            arguments = None if config.decl_only else type_.inputs
            return self._define(self.module.operation, "func.func", name, arguments, attributes)

    def add_gpu_attr(self) -> None:
        """Marks the module as a container of GPU modules, and gives it a SPIR-V target."""
        mlir.load_dialects(self.context, "gpu", "spirv")
        with self._here():
            for key, value in gpu.container_attributes().items():
                self.module.operation.attributes[key] = value

    def make_gpu_module(self, name: str) -> mlir.Operation:
        """Adds a `gpu.module`, to hold kernels. It calls `add_gpu_attr`."""
        self._require_free(name)
        self.add_gpu_attr()
        return self._define(self.module.operation, "gpu.module", name, [], {})

    def make_gpu_kernel(
        self,
        name: str,
        gpu_module: mlir.Operation,
        workgroup_size: int | Sequence[int],
        args: Sequence[Any] = (),
        results: Sequence[Any] = (),
    ) -> mlir.Operation:
        """Adds a kernel, whose body says what one thread does. See `mb.gpu`.

        `args` holds memrefs, scalars and vectors; an `mb.spec` stands for a memref here. `results`
        is the C++ class's parameter, and must be empty.
        """
        holder = self._owned(gpu_module, "a module from make_gpu_module", "gpu.module")
        size = gpu.triple(workgroup_size, "a workgroup's size", 1)
        if results:
            raise TraceError("a GPU kernel cannot return results", fix="Write them to a memref.")
        self._require_free(name, gpu.kernels(self.module), beside="gpu.module")
        with self._here():
            inputs = self._declared(args, declare_for_gpu)
            attributes = _signature_attributes(inputs, []) | gpu.entry_point_abi(size)
            attributes["kernel"] = ir.UnitAttr.get()
            return self._define(holder, "gpu.func", name, [t for t, _ in inputs], attributes)

    def _require_free(self, name: str, taken: Container[str] = (), beside: str = "") -> None:
        """Refuses a name that is `taken`, or that any op but one of the kind `beside` has."""
        if not isinstance(name, str) or not name or not name.isprintable():
            raise TraceError(f"a name must be printable text, not {name!r}")
        if name.startswith(("mb.", "llvm.")):
            raise TraceError(f"the name {name!r} is reserved, like all that start with its prefix")
        is_used = name in self.symbol_table and mlir.name_of(self.symbol_table[name]) != beside
        if is_used or name in taken:
            raise TraceError(f"the name {name!r} is already taken")

    def _define(
        self,
        holder: mlir.Operation,
        kind: str,
        name: str,
        arguments: Sequence[mlir.Type] | None,
        attributes: dict[str, Any],
    ) -> mlir.Operation:
        """Adds a named op, with an empty block unless `arguments` is None."""
        symbols = self._symbols_of(holder)
        with self._here(), trace.activated(None), ir.InsertionPoint(mlir.body(holder)):
            op = trace.create(kind, [], [], 1, sym_name=name, **attributes)
            if arguments is not None:
                op.regions[0].blocks.append(*arguments)
        symbols.insert(op)
        return symbols[name]  # unlike `op`, this keeps the module alive

    def _symbols_of(self, holder: mlir.Operation) -> Any:
        return self.symbol_table if holder == self.module.operation else ir.SymbolTable(holder)

    def _owned(self, op: Any, what: str, *kinds: str) -> mlir.Operation:
        if not isinstance(op, ir.Operation | ir.OpView) or mlir.name_of(op) not in kinds:
            raise TraceError(f"expected {what}, but got {describe(op)}")
        if op.context is not self.context:
            raise TraceError(f"'{mlir.attribute(op, 'sym_name')}' belongs to another builder")
        return op.operation

    @contextmanager
    def scope(
        self, function: mlir.Operation, *, bounds_check: bool = True
    ) -> Iterator[tuple[Any, ...]]:
        """Builds the body of a function or kernel from the `with` block, and yields its arguments.

        If the block raises, the body is left empty, and can be built again.
        """
        function = self._owned(function, "a function or a GPU kernel", "func.func", "gpu.func")
        name = mlir.attribute(function, "sym_name")
        if not len(function.regions[0].blocks):
            raise TraceError(f"'{name}' is only a declaration")
        if function in self._in_scope or len(mlir.body(function).operations):
            raise TraceError(f"'{name}' already has a body")
        folder, symbols = Folder({}), self._symbols_of(function.parent)
        state = trace.Trace(function, symbols, bounds_check, folder, folder.origin)
        self._in_scope.add(function)
        try:
            with self._here(), functions.opened(state) as arguments:
                yield arguments
                if not state.has_returned:
                    functions.return_declared([])
        except BaseException:
            for op in reversed(mlir.operations(mlir.body(function))):
                op.erase()
            raise
        finally:
            self._in_scope.remove(function)

    def _require_scope(self) -> None:
        if trace.current().function.context is not self.context:
            raise TraceError("this builder is being used inside the scope of another")

    def _require_host(self, action: str) -> None:
        self._require_scope()
        if mlir.name_of(trace.current().function) == "gpu.func":
            fix = "Use NumPy's functions, and share code through plain Python functions."
            raise UnsupportedError(f"a GPU kernel cannot {action}", fix=fix)

    def ret(self, *values: Any) -> None:
        """Returns `values` from the function in scope."""
        self._require_scope()
        functions.return_declared(values)

    def call(self, function: mlir.Operation, *args: Any) -> Any:
        """Calls a function of this module. Gives None, its result, or a tuple of results."""
        self._require_host("call a function")
        function = self._owned(function, "a function from make_function", "func.func")
        return calls.call(function, args)

    def emit_call_to_registered_symbol(self, name: str, return_types: Any, values: Any) -> Any:
        """Calls the C function `name`, declaring it if need be. Gives results as `call` does."""
        self._require_host(f"call the C function '{name}'")
        types = return_types if isinstance(return_types, list | tuple) else [return_types]
        args = [
            operands.as_operand(x)
            for x in (values if isinstance(values, list | tuple) else [values])
        ]
        if name not in self.symbol_table:
            inputs = [x.value.type if isinstance(x, Value) else np.result_type(x) for x in args]
            self.make_function(name, types, inputs, FuncConfig(decl_only=True))
        function = self._owned(self.symbol_table[name], f"'{name}' to be a function", "func.func")
        declared = mlir.attribute(function, "function_type")
        if list(declared.results) != [type_ for type_, _ in self._declared(types)]:
            listed = ", ".join(map(str, types))
            raise TraceError(f"'{name}' is declared as {declared}, but is called for ({listed})")
        return self.call(function, *args)

    def constant_f32(self, value: float) -> Scalar:
        """An f32 constant. Unlike a Python number, it keeps its dtype in promotion."""
        self._require_scope()
        return Scalar(operands.to_reg(value, dtypes.F32))

    def constant_f64(self, value: float) -> Scalar:
        """An f64 constant."""
        self._require_scope()
        return Scalar(operands.to_reg(value, dtypes.F64))

    def constant_index(self, value: int) -> Scalar:
        """A constant of MLIR's `index` type. It promotes as a Python int does."""
        self._require_scope()
        index = as_index(value)
        return Scalar(Symbol(to_value(index), index, index, str(index), "argument").poly)

    def alloc(self, type_: mlir.Type, *dynamic_sizes: Any) -> MemRef:
        """A new, uninitialised memref. It is freed with or without `dealloc`."""
        self._require_scope()
        return allocation.alloc(self._own(type_), list(dynamic_sizes))

    def dealloc(self, memref: MemRef) -> None:
        """Ends the life of a memref from `alloc`: any later use of it raises."""
        self._require_scope()
        allocation.dealloc(memref)

    def call_tanhf(self, value: Any) -> Any:
        """Calls the C library's `tanhf` on an f32 scalar."""
        self._require_scope()
        argument = Scalar(Reg(functions.as_type(value, self.f32, "the argument of tanhf")))
        if mlir.name_of(trace.current().function) == "gpu.func":  # a device has no C library
            return np.tanh(argument)
        return self.emit_call_to_registered_symbol("tanhf", self.f32, argument)

    def call_print_memref_f32(self, memref: Array) -> None:
        """Prints an f32 array, with its sizes, when the program runs."""
        if not isinstance(memref, Array) or memref.dtype != dtypes.F32:
            raise TraceError(f"expected an array of f32, but got {describe(memref)}")
        printing.print("rank =", memref.ndim, "sizes =", *memref.shape, "data =")
        printing.print(memref)

    fused_bias_tanh = staticmethod(layers.fused_bias_tanh)

    def fc_bias_tanh(self, fc_args: Sequence[Any], bias: Any) -> Any:
        """With `fc_args = (x, w, out)`, sets `out` to `fused_bias_tanh(out + x @ w, bias)`.

        The product accumulates into `out`, so zero that first. The ordinary layer is `mb.nn.dense`.
        """
        self._require_scope()
        if len(fc_args) != 3 or not isinstance(out := fc_args[2], Array):
            raise TraceError("fc_args must be (x, w, out), where out is a traced array")
        out[...] = layers.fc_bias_tanh(fc_args[0], fc_args[1], out, bias)
        return out

    def fc_bias_tanh_tensors(
        self, out_type: mlir.Type, fc_args: Sequence[Any], init: Any, bias: Any
    ) -> Tensor:
        """With `fc_args = (x, w)`, a tensor of `fused_bias_tanh(init + x @ w, bias)`."""
        self._require_scope()
        if len(fc_args) != 2:
            raise TraceError("fc_args must be (x, w)")
        result = layers.fc_bias_tanh(fc_args[0], fc_args[1], init, bias)
        functions.as_type(result, self._own(out_type), "the layer's result")
        return result


def _signature_attributes(inputs: Declared, outputs: Declared) -> dict[str, Any]:
    attributes = {
        key: [facts for _, facts in declared]
        for key, declared in (("arg_attrs", inputs), ("res_attrs", outputs))
        if any(facts for _, facts in declared)
    }
    type_ = ir.FunctionType.get([t for t, _ in inputs], [t for t, _ in outputs])
    return {"function_type": type_, **attributes}
