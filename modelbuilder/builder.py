"""ModelBuilder: a module under construction, with the helpers of IREE's C++ class."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from .backends.interpreter.folding import Folder
from .dsl import creation, dtypes, functions, mlir, operands, printing, routines, structured, trace
from .dsl.cells import Cell
from .dsl.errors import ShapeError, TraceError, UnsupportedError, user_line
from .dsl.mlir import DYNAMIC, ir
from .dsl.registers import Reg
from .dsl.symbolic import Symbol, to_value
from .dsl.values import Array, MemRef, Scalar, Tensor, Value, as_index, describe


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

    def _element(self, like: Any) -> mlir.Type:
        if not isinstance(like, ir.Type) and dtypes.canonical(like).kind == "u":
            fix = "Declare the argument with mb.spec, or convert with .astype inside."
            raise UnsupportedError("MLIR's integer types have no sign", fix=fix)
        return functions.declare(self._own(like))[0]

    def _shaped_type(
        self, kind: Any, shape: Sequence[int | None], element_type: Any, **more: Any
    ) -> mlir.Type:
        with self._here():
            sizes = [
                size if isinstance(size, int) else DYNAMIC
                for size in functions.spec(shape, float).shape
            ]
            try:
                return kind.get(sizes, self._element(element_type), **more)
            except ir.MLIRError as error:
                raise ShapeError(f"{list(shape)}: {error.error_diagnostics[0].message}") from None

    def get_vector_type(self, shape: Sequence[int], element_type: Any) -> mlir.Type:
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
        with self._here(), trace.activated(None), ir.InsertionPoint(self.module.body):
            inputs, outputs = (
                [functions.declare(self._own(x)) for x in xs] for xs in (args, results)
            )
            type_ = ir.FunctionType.get([t for t, _ in inputs], [t for t, _ in outputs])
            name = name(type_) if callable(name) else name
            if not name or name.startswith("mb.") or name in self.symbol_table:
                raise TraceError(f"the function name {name!r} is empty, reserved or already taken")
            attributes = {
                key: [facts for _, facts in declared]
                if any(facts for _, facts in declared)
                else None
                for key, declared in (("arg_attrs", inputs), ("res_attrs", outputs))
            }
            function = trace.create(
                "func.func",
                [],
                [],
                1,
                sym_name=name,
                function_type=type_,
                **attributes,
                **config._attributes(),
            )
            if not config.decl_only:
                function.regions[0].blocks.append(*type_.inputs)
            self.symbol_table.insert(function)
        view = function.opview
        view.__dict__["_module"] = self.module  # an op does not keep its module alive
        return view

    @contextmanager
    def scope(
        self, function: mlir.Operation, *, bounds_check: bool = True
    ) -> Iterator[tuple[Any, ...]]:
        """Builds the body of `function` from the `with` block, and yields its arguments."""
        function = function.operation
        name = mlir.attribute(function, "sym_name")
        if function.context is not self.context:
            raise TraceError(f"'{name}' belongs to another builder")
        if not len(function.regions[0].blocks) or len(mlir.body(function).operations):
            raise TraceError(f"'{name}' is only a declaration, or already has a body")
        state = trace.Trace(function, self.symbol_table, bounds_check, Folder({}))
        with self._here(), functions.opened(state) as arguments:
            yield arguments
            if not state.has_returned:
                functions.return_declared([])

    def _require_scope(self) -> None:
        if trace.current().function.context is not self.context:
            raise TraceError("this builder is being used inside the scope of another")

    def ret(self, *values: Any) -> None:
        """Returns `values` from the function in scope."""
        self._require_scope()
        functions.return_declared(values)

    def call(self, function: mlir.Operation, *args: Any) -> Any:
        """Calls a function of this module. Gives None, its result, or a tuple of results."""
        self._require_scope()
        function = function.operation
        name, type_ = (mlir.attribute(function, key) for key in ("sym_name", "function_type"))
        if function.context is not self.context:
            raise TraceError(f"'{name}' belongs to another builder")
        if len(args) != len(type_.inputs):
            raise TraceError(f"'{name}' takes {len(type_.inputs)} arguments, but got {len(args)}")
        pairs = enumerate(zip(args, type_.inputs, strict=True))
        values = [
            functions.as_type(arg, wanted, f"argument {i} of '{name}'")
            for i, (arg, wanted) in pairs
        ]
        results = zip(
            routines.call_symbol(name, values, type_.results),
            functions.attributes_of(function, "res"),
            strict=True,
        )
        return functions.packed([functions.wrap(value, facts, {}) for value, facts in results])

    def emit_call_to_registered_symbol(self, name: str, return_types: Any, values: Any) -> Any:
        """Calls the C function `name`, declaring it if need be. Gives results as `call` does."""
        self._require_scope()
        types = return_types if isinstance(return_types, list | tuple) else [return_types]
        args = [
            operands.as_operand(x)
            for x in (values if isinstance(values, list | tuple) else [values])
        ]
        if name not in self.symbol_table:
            inputs = [x.value.type if isinstance(x, Value) else np.result_type(x) for x in args]
            self.make_function(name, types, inputs, FuncConfig(decl_only=True))
        function = self.symbol_table[name]
        declared = mlir.attribute(function, "function_type")
        if list(declared.results) != [functions.declare(self._own(x))[0] for x in types]:
            raise TraceError(
                f"'{name}' is declared as {declared}, but is called for {list(map(str, types))}"
            )
        return self.call(function, *args)

    def constant_f32(self, value: float) -> Scalar:
        self._require_scope()
        return Scalar(operands.to_reg(value, dtypes.F32))

    def constant_f64(self, value: float) -> Scalar:
        self._require_scope()
        return Scalar(operands.to_reg(value, dtypes.F64))

    def constant_index(self, value: int) -> Scalar:
        self._require_scope()
        index = as_index(value)
        return Scalar(Symbol(to_value(index), index, index, str(index), "argument").poly)

    def alloc(self, type_: mlir.Type, *dynamic_sizes: Any) -> MemRef:
        """A new, uninitialised memref. It is freed after its last use, with or without `dealloc`."""
        self._require_scope()
        type_, sizes = self._own(type_), list(dynamic_sizes)
        if not isinstance(type_, ir.MemRefType) or type_.shape.count(DYNAMIC) != len(sizes):
            raise TraceError(f"cannot allocate {type_} with {len(sizes)} dynamic sizes")
        dtype = dtypes.dtype_of(type_)
        shape = creation.new_shape(
            [sizes.pop(0) if n == DYNAMIC else n for n in type_.shape], dtype
        )
        known = ir.MemRefType.get(
            structured.static_sizes(shape), type_.element_type, None, type_.memory_space
        )
        buffer = trace.emit("memref.alloc", [structured.dynamic_values(shape), []], known)
        return MemRef(Cell(buffer, shape, dtype))

    def dealloc(self, memref: MemRef) -> None:
        """Ends the life of a memref from `alloc`: any later use of it raises."""
        self._require_scope()
        op = mlir.producer(memref._cell.reach()) if isinstance(memref, MemRef) else None
        if (
            op is None
            or op.name != "memref.alloc"
            or memref._cell.home is not trace.current().region
        ):
            raise TraceError("only a memref from alloc can be freed, in the region that made it")
        trace.create("memref.dealloc", [op.result])
        memref._cell.home = trace.Region(
            "its life, which dealloc ended,", memref._cell.home, open=False
        )

    def call_tanhf(self, value: Any) -> Any:
        """Calls the C library's `tanhf` on an f32 scalar."""
        return self.emit_call_to_registered_symbol(
            "tanhf",
            [self.f32],
            [Scalar(Reg(functions.as_type(value, self.f32, "the argument of tanhf")))],
        )

    def call_print_memref_f32(self, memref: Array) -> None:
        """Prints an f32 array, with its sizes, when the program runs."""
        if not isinstance(memref, Array) or memref.dtype != dtypes.F32:
            raise TraceError(f"expected an array of f32, but got {describe(memref)}")
        printing.print("rank =", memref.ndim, "sizes =", *memref.shape, "data =")
        printing.print(memref)

    @staticmethod
    def fused_bias_tanh(x: Any, bias: Any) -> Any:
        """`x + 0.5 * tanh(0.5 * (x + bias)) + 0.5`, as the C++ class computes it."""
        return x + 0.5 * np.tanh((x + bias) * 0.5) + 0.5

    def fc_bias_tanh(self, fc_args: Sequence[Any], bias: Any) -> Any:
        """With `fc_args = (x, w, out)`, sets `out` to `fused_bias_tanh(out + x @ w, bias)`.

        The product accumulates into `out`, so zero that first. The ordinary layer is `mb.nn.dense`.
        """
        x, w, out = fc_args
        out[...] = self._fc_bias_tanh(x, w, out, bias)
        return out

    def fc_bias_tanh_tensors(
        self, out_type: mlir.Type, fc_args: Sequence[Any], init: Any, bias: Any
    ) -> Tensor:
        """With `fc_args = (x, w)`, a tensor of `fused_bias_tanh(init + x @ w, bias)`."""
        x, w = fc_args
        result = self._fc_bias_tanh(x, w, init, bias)
        functions.as_type(result, self._own(out_type), "the layer's result")
        return result

    def _fc_bias_tanh(self, x: Any, w: Any, start: Any, bias: Any) -> Tensor:
        self._require_scope()
        arrays = x, w, start, bias = [operands.as_array(array) for array in (x, w, start, bias)]
        listed = ", ".join(map(describe, arrays))
        if [array.ndim for array in arrays] != [2, 2, 2, 1]:
            raise ShapeError(f"a layer needs three matrices and a bias vector, not {listed}")
        if len({array.dtype for array in arrays}) != 1 or dtypes.kind(x.dtype) != "f":
            raise TraceError(f"a layer needs arrays of one float dtype, not {listed}")
        product = x @ w
        message = (
            routines.literal(f"the layer {listed} does not fit together")
            + ": the sizes {} and {} differ"
        )
        for have, want in zip(
            (*start._shape, *bias._shape), (*product._shape, w._shape[1]), strict=True
        ):
            routines.require_equal(have, want, ShapeError, message)
        return self.fused_bias_tanh(start + product.astype(x.dtype, copy=False), bias)  # type: ignore[no-any-return]
