"""The only module that imports MLIR, with helpers that read IR."""

import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from iree.compiler import ir as _ir
from iree.compiler._mlir_libs import _mlirDialectsLLVM
from iree.compiler.dialects import _ods_common
from iree.compiler.dialects import func as _func  # noqa: F401  (gives functions their own class)
from iree.compiler.passmanager import PassManager

from ..errors import BackendError, Where

# The wheel ships no type stubs. These let the type checker at least tell its classes apart.
ir: Any = _ir
if TYPE_CHECKING:

    class _Opaque:
        def __getattr__(self, name: str) -> Any: ...

    class Block(_Opaque): ...

    class Module(_Opaque): ...

    class Operation(_Opaque): ...

    class Type(_Opaque): ...

    class Value(_Opaque): ...

else:
    Block, Module, Operation, Type, Value = ir.Block, ir.Module, ir.Operation, ir.Type, ir.Value
Context: TypeAlias = Any

LINKER = str(Path(_mlirDialectsLLVM.__file__).with_name("iree-lld"))  # the wheel has LLVM's own
DYNAMIC: int = ir.ShapedType.get_dynamic_size()
_ADVANCE = ir.WalkResult.ADVANCE
_DIALECTS = "arith bufferization complex func linalg math memref scf tensor vector"

# Left alone, the bindings import a dialect's Python classes whenever they meet one of its ops. That
# costs a third of a second, and we use none of them. Importing one by name still works.
_ods_common._cext.globals.dialect_search_modules = []


def new_context() -> Context:
    context = ir.Context(load_on_create_dialects=[])
    load_dialects(context, *_DIALECTS.split())
    context.enable_multithreading(False)  # MLIR's own threads would not survive a fork
    context.allow_unregistered_dialects = True  # Mosaic's tpu dialect is not in this MLIR
    return context


def load_dialects(context: Context, *names: str) -> None:
    """Creating an op of a dialect that is not loaded crashes."""
    for name in names:
        context.get_dialect_descriptor(name)


def run_passes(module: Module, pipeline: str) -> None:
    try:
        passes = PassManager.parse(f"builtin.module({pipeline})", module.context)
        passes.enable_verifier(False)  # once is enough
        passes.run(module.operation)
        module.operation.verify()
    except (ir.MLIRError, ValueError) as error:
        raise BackendError(f"the passes '{pipeline}' failed: {error}") from None


def to_llvm_text(module: Module) -> str:
    """Translates a module that holds only ops of the llvm dialect."""
    for op in walk(module.operation):
        if not op.name.startswith("llvm."):  # the translator would segfault on it
            raise BackendError(f"{op.name} was not lowered to LLVM", where=where(op))
    return str(_mlirDialectsLLVM.translate_module_to_llvmir(module.operation))


def indexing_maps(op: Operation) -> list[Any] | None:
    """A structured linalg op's affine maps, one for each operand."""
    if name_of(op) in ("linalg.generic", "linalg.matmul"):
        return list(attribute(op, "indexing_maps"))
    if name_of(op) == "linalg.fill":
        rank = op.operands[1].type.rank
        return [ir.AffineMap.get(rank, 0, []), ir.AffineMap.get_identity(rank)]
    from iree.compiler.dialects import linalg  # slow to import, and only parsed text gets here

    maps = linalg.get_indexing_maps(op)
    return None if maps is None else [entry.value for entry in maps]


def with_accessors(op: Operation) -> Operation:
    """`op` as its dialect's Python class, which has a property for each operand and attribute."""
    name = f"iree.compiler.dialects.{op.name.partition('.')[0]}"
    if importlib.util.find_spec(name):
        importlib.import_module(name)
    return op.opview


def name_of(op: Operation) -> str:
    """The op's name, such as "func.func". On some ops `.name` is the symbol instead."""
    return str(op.operation.name)


def walk(op: Operation) -> Iterator[Operation]:
    """Every op nested inside `op`, parents first."""
    if not len(op.regions):
        return iter(())
    found: list[Operation] = []

    def visit(inner: Operation) -> object:
        found.append(inner)
        return _ADVANCE

    op.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return iter(found[1:])


def body(op: Operation, region: int = 0) -> Block:
    return op.regions[region].blocks[0]


def operations(block: Block) -> list[Operation]:
    return [op.operation for op in block.operations]


def producer(value: Value) -> Operation | None:
    """The op that defines `value`, or None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def constant_integer(value: Value) -> int | None:
    """The value of an integer or an index, if it is a constant."""
    op = producer(value)
    return attribute(op, "value") if op is not None and op.name == "arith.constant" else None


def free_values(op: Operation) -> list[Value]:
    """What `op` uses from outside: its operands, then whatever its regions capture."""
    used = dict.fromkeys(op.operands)
    if len(op.regions):
        defined, inside = set[Value](), list[Value]()
        for inner in (op, *walk(op)):
            defined.update(inner.results)
            inside += inner.operands
            for region in regions if len(regions := inner.regions) else ():
                for block in region.blocks:
                    defined.update(block.arguments)
        used |= dict.fromkeys(itertools.filterfalse(defined.__contains__, inside))
    return list(used)


def attribute(op: Operation, name: str, default: Any = None) -> Any:
    """An attribute as a plain Python value: a number, a string, a list or a dict."""
    attributes = op.attributes
    return _plain(attributes[name]) if name in attributes else default


def _plain(attr: Any) -> Any:
    if hasattr(attr, "value"):
        return attr.value
    if isinstance(attr, ir.ArrayAttr):
        return [_plain(item) for item in attr]
    if isinstance(attr, ir.DictAttr):
        return {attr[i].name: _plain(attr[i].attr) for i in range(len(attr))}
    if isinstance(attr, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr):
        return list(attr)
    return isinstance(attr, ir.UnitAttr) or str(attr)


def where(op: Operation) -> Where | None:
    """The user's line that made `op`."""
    location = op.location
    if isinstance(location, ir.FileLineColLoc):
        return Where(location.filename, location.start_line)
    return None


def serialize_spirv(executables: list[str]) -> list[bytes]:
    """The binary of the `spirv.module` in each `hal.executable`, in the order of their names."""
    # The bindings have no serializer, but the compiler writes the binary on its way to a VM module.
    from iree.compiler.tools import CompilerToolError, compile_str

    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--compile-from=executable-targets",
            "--compile-to=hal",
            "--iree-hal-target-device=vulkan",
            f"--iree-hal-dump-executable-binaries-to={folder}",
        ]
        try:
            compile_str("\n".join(executables), extra_args=flags)
        except CompilerToolError as error:
            raise BackendError(f"cannot write the SPIR-V binary: {error}") from None
        return [path.read_bytes() for path in sorted(Path(folder).glob("*.spv"))]


def clone(module: Module) -> Module:
    """A copy in the same context."""
    copy = ir.Module.create(module.operation.location)
    for name in module.operation.attributes:
        copy.operation.attributes[name] = module.operation.attributes[name]
    for op in operations(module.body):
        op.clone(ir.InsertionPoint(copy.body))
    return copy
