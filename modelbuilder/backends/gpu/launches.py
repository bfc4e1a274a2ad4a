"""Outlines code as a kernel and launches it, and shares work among the kernel's threads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...ir import gpu, mlir, scf, symbolic
from ...ir.gpu import Triple
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape, Symbol
from ...ir.trace import create, new_block, to_attribute

ANY_GRID = "mb.any_grid"  # marks a kernel that does the same on any number of workgroups but none
MOST_THREADS, FEWEST_THREADS = 256, 8
_MOST_WORKGROUPS = 65535  # that every device takes


def replace_operands(function: mlir.Operation, new: Mapping[mlir.Value, mlir.Value]) -> None:
    for op in mlir.walk(function):
        for number, operand in enumerate(op.operands):
            if operand in new:
                op.operands[number] = new[operand]


def capture(function: mlir.Operation, first: Sequence[mlir.Value] = ()) -> list[mlir.Value]:
    """Makes arguments of `first`, and then of the other outer values that `function` uses."""
    block, inner, captured = mlir.body(function), {}, []
    for value in dict.fromkeys([*first, *mlir.free_values(function)]):
        source = mlir.producer(value)
        is_passed = value in first or isinstance(value.type, ir.ShapedType)
        if source is not None and source.name == "arith.constant" and not is_passed:
            inner[value] = source.clone(ir.InsertionPoint.at_block_begin(block)).result
        else:
            inner[value] = block.add_argument(value.type, function.location)
            captured.append(value)
    replace_operands(function, inner)
    type_ = ir.FunctionType.get([value.type for value in captured], [])
    function.attributes["function_type"] = to_attribute(type_)
    return captured


def is_written(argument: mlir.Value) -> bool:
    """Whether a flat kernel, which makes no views, writes to one of its arguments."""
    is_buffer = isinstance(argument.type, ir.MemRefType)
    return is_buffer and any(use.owner.operation.name != "memref.load" for use in argument.uses)


def kernel_name(launch: mlir.Operation) -> str:
    return str(launch.attributes["kernel"].value[-1])


def kernel_of(launch: mlir.Operation) -> mlir.Operation:
    module = launch
    while module.parent is not None:
        module = module.parent
    return ir.SymbolTable(mlir.operations(mlir.body(module))[0])[kernel_name(launch)].operation


def ask(name: str, axis: str = "x", low: int = 0, high: int | None = None) -> Index:
    """`gpu.thread_id`, or another op of its family."""
    return Symbol(gpu.read(name, axis), low, high, name, "counter").poly


def barrier() -> None:
    create("gpu.barrier")


@contextmanager
def first(count: int, thread: Index) -> Iterator[None]:
    """Code for the first `count` threads of a workgroup."""
    if thread == 0:
        yield
        return
    with scf.when(symbolic.to_reg(thread) < count):
        yield


def threads_for(count: Index, most: int = MOST_THREADS) -> int:
    """A workgroup size for `count` things: a power of two."""
    bound = symbolic.upper_bound(count)
    return most if bound is None else min(max(1 << (bound - 1).bit_length(), FEWEST_THREADS), most)


class Launcher:
    """Appends kernels to a `gpu.module`, and their launches to the host function."""

    def __init__(self, holder: mlir.Operation) -> None:
        self._holder = holder
        self.is_inside = False  # a kernel

    @contextmanager
    def kernel(
        self, name: str, size: Triple, grid: Shape, first: Sequence[mlir.Value] = ()
    ) -> Iterator[mlir.Operation]:
        """The body of a kernel. Its arguments begin with `first`."""
        with ir.InsertionPoint(mlir.body(self._holder)):
            attributes = {"kernel": ir.UnitAttr.get(), **gpu.entry_point_abi(size)}
            function = create("gpu.func", [], [], 1, sym_name=name, **attributes)
        self.is_inside = True
        with new_block(function):
            yield function
            create("gpu.return")
        self.is_inside = False
        arguments, counts = capture(function, first), map(symbolic.to_value, (*grid, *size))
        symbol = ir.SymbolRefAttr.get([mlir.attribute(self._holder, "sym_name"), name])
        create("gpu.launch_func", [[], *counts, [], [], [], [], arguments, []], kernel=symbol)

    @contextmanager
    def _generated(self, kind: str, threads: int, groups: Index) -> Iterator[None]:
        name = f"{kind}_{len(mlir.body(self._holder).operations)}"
        grid = symbolic.minimum(groups, _MOST_WORKGROUPS), 1, 1
        with self.kernel(name, (threads, 1, 1), grid) as function:
            function.attributes[ANY_GRID] = ir.UnitAttr.get()
            yield

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        if self.is_inside:
            yield
            return
        with self._generated("serial", 1, 1):
            yield

    @contextmanager
    def thread_each(self, kind: str, count: Index, most: int = MOST_THREADS) -> Iterator[Index]:
        """A thread for each number below `count`. Inside a kernel, it is a plain loop."""
        if count == 1:
            with self.one_thread():
                yield 0
        elif self.is_inside:
            with scf.loop(0, count) as number:
                yield number
        else:
            threads = threads_for(count, most)
            with self._generated(kind, threads, symbolic.ceildiv(count, threads)):
                start = ask("block_id") * threads + ask("thread_id", high=threads - 1)
                with strided(start, count, ask("grid_dim", low=1) * threads) as number:
                    yield number

    @contextmanager
    def workgroup_each(
        self, kind: str, count: Index, threads: int
    ) -> Iterator[tuple[Index, Index]]:
        """A workgroup for each number below `count`. Yields that, and the thread's position."""
        with self._generated(kind, threads, count):
            thread = ask("thread_id", high=threads - 1)
            with strided(ask("block_id"), count, ask("grid_dim", low=1)) as number:
                yield number, thread


@contextmanager
def strided(start: Index, stop: Index, step: Index) -> Iterator[Index]:
    """`scf.loop`, with a step that need not be constant."""
    loop = create("scf.for", list(map(symbolic.to_value, (start, stop, step))), [], 1)
    with new_block(loop, [ir.IndexType.get()]) as (counter,):
        yield symbolic.from_reg(Reg(counter), low=0, high=stop - 1, role="counter")
        create("scf.yield")
