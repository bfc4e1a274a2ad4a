"""Makes long loops ask the runtime whether to stop, which is how Ctrl-C reaches them.

Each function has a tank of fuel, counted in ops. Loops burn it, and call `mb_poll` when it is
empty. A while loop pays at each step, or is unrolled if its steps are light. A counted loop must
stay plain enough to vectorise, so it runs in chunks and pays after each. An inner loop that walks
an array, which bounds its length, is not even split: the loop around it pays for a few steps, and
it pays if it has more.
"""

import zlib
from collections.abc import Callable
from contextlib import ExitStack

from ...ir import mlir, scf
from ...ir.dtypes import BOOL, I32, I64, U64
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.routines import MAX_CHECK_VALUES
from ...ir.trace import create, new_block
from . import unit
from .pointers import Pointer, call, variable
from .unit import FAIL, Frame

POLL, ASK = "mb_poll", "ask_"  # the runtime's function, and the unit's own ways to call it
SHARE = "share_"  # begins the name of a parallel loop's body
_TANK = 2**21  # about 0.5 ms of work, against the 50 ns that a poll takes
_CALL = _TANK // 16  # what a call may do without having polled for itself
_SMALL_CALL = _CALL // 8  # of a parallel loop that has too little work for the pool
_LIBM_CALL = 50
_FEW_STEPS = 128
_LONG_BODY = 1000  # in ops; beside these, chunks cost nothing
_LIGHT_BODY, _COPIES = 150, 4  # of a while loop that is unrolled
_HEAVY = (  # ops that leave the processor time to pay
    "scf.for", "scf.while", "arith.mulf", "arith.divf", "math.fma", "math.sqrt", "vector.broadcast",
)  # fmt: skip
_CALLS_PER_POLL = 128  # of a recursive function
_LINEAR = (
    "arith.addi", "arith.subi", "arith.muli", "arith.index_cast", "llvm.getelementptr",
)  # fmt: skip
_KEEPS_REGISTERS = "#llvm.cconv<preserve_allcc>"
_ONLY_HIDDEN_MEMORY = (
    "#llvm.memory_effects<other = none, argMem = none, inaccessibleMem = readwrite, "
    "errnoMem = none, targetMem0 = none, targetMem1 = none>"
)
_ACCESSES = ("llvm.load", "llvm.store", "llvm.intr.masked.load", "llvm.intr.masked.store")


def insert(state: unit.Unit) -> None:
    """Adds polls to every function that is able to fail."""
    for frame in list(state.finished):
        if frame.allocations is not None:
            state.frames.append(frame)
            _Function(frame).add_polls()
            state.frames.pop()


class _Function:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._body = frame, mlir.body(frame.op)
        self._fuel: Pointer | None = None

    def add_polls(self) -> None:
        self._block(self._body, is_nested=False)
        if self._frame.is_recursive:
            self._count_calls()

    def _block(self, block: mlir.Block, is_nested: bool) -> int:
        """Returns the ops of one run that have not been paid for."""
        ops = 0
        for op in mlir.operations(block):
            if (name := op.name) == "llvm.call":
                ops += _cost_of_call(op)
            elif name in ("scf.for", "scf.while", "scf.if"):
                ops += self._structured(op, is_nested)
            else:
                ops += name != "arith.constant"
        return ops

    def _structured(self, op: mlir.Operation, is_nested: bool) -> int:
        blocks = [block for region in op.regions for block in region.blocks]
        if op.name == "scf.if":
            return sum(self._branch(block, is_nested) for block in blocks)
        ops = sum(self._block(block, is_nested=True) for block in blocks)
        if op.name == "scf.for" and (step := mlir.constant_integer(op.operands[2])):
            with ir.InsertionPoint(op):
                return self._counted(op, step, ops, is_nested)
        if ops <= _LIGHT_BODY and _is_light(op):
            with ir.InsertionPoint(op):
                _unroll(op, lambda: self._pay(unit.to_i64(_COPIES * ops)))
            return _COPIES * ops
        # At the end of a step, it would come between a test and the branch that depends on it.
        with ir.InsertionPoint.at_block_begin(blocks[-1]):
            self._pay(unit.to_i64(ops))
        return ops  # for the last test, which no step follows

    def _branch(self, block: mlir.Block, is_nested: bool) -> int:
        """A costly branch pays for itself, so that steps which pass it by do not."""
        if (ops := self._block(block, is_nested)) < _SMALL_CALL or not is_nested:
            return ops
        with ir.InsertionPoint.at_block_begin(block):
            self._pay(unit.to_i64(ops))
        return 1

    def _counted(self, loop: mlir.Operation, step: int, ops: int, is_nested: bool) -> int:
        def pay(length: Reg) -> None:
            self._pay(length.cast(I64) * -(-ops // step))

        start, stop = map(mlir.constant_integer, loop.operands[:2])
        if start is not None and stop is not None:
            if (total := len(range(start, stop, step)[:_TANK]) * ops) < _TANK:
                return total
        elif is_nested and (ops < _LONG_BODY or step >= _FEW_STEPS) and _walks_an_array(loop):
            few = _FEW_STEPS if ops < _LONG_BODY else 1
            length = Reg(loop.operands[1]) - Reg(loop.operands[0])
            with scf.when((length > few * step).apply("llvm.intr.expect", False)):
                pay(length)
            return few * ops
        # A power of two of steps, so that only the last chunk has any left over from its vectors.
        _in_chunks(loop, step << (_TANK // ops).bit_length(), pay)
        return 1

    def _pay(self, ops: Reg) -> None:
        if self._fuel is None:
            with ir.InsertionPoint.at_block_begin(self._body):
                self._fuel = variable(_TANK)
        self._fuel[0] = left = self._fuel[0] - ops
        with scf.when(left < 0):
            self._fuel[0] = _TANK
            self._poll()

    def _poll(self) -> None:
        frame = self._frame
        status = call(_asking_function(frame.op), [], I32)
        unit.set_attribute(status.value.owner, "CConv", ir.Attribute.parse(_KEEPS_REGISTERS))
        with scf.when(status.ne(0)):
            call(FAIL, [frame.error, frame.allocations, -1, *[0] * MAX_CHECK_VALUES])

    def _count_calls(self) -> None:
        """All depths share one count, in a word of the error record, which is unused till then."""
        with ir.InsertionPoint(mlir.operations(self._body)[-1]):
            self._frame.error[1] = count = self._frame.error[1] + 1
            with scf.when((count & _CALLS_PER_POLL - 1).eq(0)):
                self._poll()


def _asking_function(caller: mlir.Operation) -> str:
    """A way to poll that disturbs neither registers nor visible memory, so loops lose nothing."""
    state, i32 = unit.current(), unit.native_type(I32)
    hidden = ir.Attribute.parse(_ONLY_HIDDEN_MEMORY)
    # It saves the registers that its own processor has, which must be the caller's.
    traits = [x for x in mlir.attribute(caller, "passthrough") if x[0].startswith("target-")]
    name = f"{ASK}{zlib.crc32(repr(traits).encode())}"
    if POLL not in state.names:
        unit.declare(POLL, i32, [], memory_effects=hidden)
    if name not in state.names:
        named = dict(traits)
        if state.target.is_x86:  # LLVM would clear the vectors' upper halves after restoring them
            features = named.get("target-features", state.target.features)
            named["target-features"] = f"{features},-vzeroupper".lstrip(",")
        with unit.function(name, i32, [], internal=True):
            op, rare = unit.frame().op, ["nounwind", "cold", "noinline"]
            unit.set_attribute(op, "passthrough", [*rare, *map(list, named.items())])
            unit.set_attribute(op, "CConv", ir.Attribute.parse(_KEEPS_REGISTERS))
            unit.set_attribute(op, "memory_effects", hidden)
            unit.ret(call(POLL, [], I32))
    return name


def _cost_of_call(op: mlir.Operation) -> int:
    callee = mlir.attribute(op, "callee", "")
    if callee == FAIL:
        return 0
    if callee.startswith(SHARE):
        return _SMALL_CALL
    if callee.endswith("_"):  # LAPACK, which never polls
        return _TANK
    is_arithmetic = len(op.results) and not isinstance(op.result.type, ir.IntegerType)
    return _LIBM_CALL if is_arithmetic else _CALL


def _walks_an_array(loop: mlir.Operation) -> bool:
    """Whether some address moves on with each step, so that the loop ends where an array does."""
    moving = [mlir.body(loop).arguments[0]]
    seen = set(moving)
    for value in moving:
        for user in (use.owner.operation for use in value.uses):
            if user.name in _ACCESSES and value.type == unit.pointer_type():
                return True
            found = [x for x in _moved_by(user, value, seen) if x not in seen]
            seen.update(found)
            moving += found
    return False


def _moved_by(user: mlir.Operation, value: mlir.Value, moving: set[mlir.Value]) -> list[mlir.Value]:
    if user.name == "scf.for" and user.operands[0] == value:  # which does one block of the array
        return [mlir.body(user).arguments[0]]
    if user.name == "scf.yield" and (choice := user.parent).name == "scf.if":  # a negative index
        sides = (mlir.operations(mlir.body(choice, side))[-1].operands for side in (0, 1))
        return [
            x for x, *ends in zip(choice.results, *sides, strict=True) if moving.issuperset(ends)
        ]
    return [user.result] if user.name in _LINEAR else []


def _is_light(loop: mlir.Operation) -> bool:
    """Whether `loop` is a plain `while` that two more instructions a step would slow down."""
    if loop.name != "scf.while" or len(loop.operands) or len(loop.results):
        return False
    return not any(
        op.name in _HEAVY or any(isinstance(x.type, ir.VectorType) for x in op.results)
        for op in mlir.walk(loop)
    )


def _unroll(loop: mlir.Operation, after: Callable[[], None]) -> None:
    """Replaces `loop`, which the insertion point is before, with one of several steps at a time."""
    goes_on = variable(True, BOOL)

    def take(block: mlir.Block) -> mlir.Operation:
        *ops, last = mlir.operations(block)
        for op in ops:
            ir.InsertionPoint.current.insert(op.detach_from_parent())
        return last

    def steps() -> Reg:
        with ExitStack() as stack:
            for _ in range(_COPIES):
                copy = loop.clone().operation
                goes_on[0] = condition = Reg(take(mlir.body(copy)).operands[0])
                stack.enter_context(scf.when(condition))
                take(mlir.body(copy, 1))
                copy.erase()
            after()
        return goes_on[0]

    with scf.while_loop(steps):
        pass
    loop.erase()


def _in_chunks(loop: mlir.Operation, span: int, after: Callable[[Reg], None]) -> None:
    """Puts a loop over chunks of its range around `loop`, which the insertion point is before."""
    first, stop, _, *state = loop.operands
    types = [value.type for value in (first, *state)]
    outer = create("scf.while", [first, *state], types, 2)
    for result, replacement in zip(loop.results, outer.results[1:], strict=True):
        result.replace_all_uses_with(replacement)
    with new_block(outer, types) as values:
        create("scf.condition", [(Reg(values[0]) < Reg(stop)).value, *values])
    with new_block(outer, types, region=1) as (start, *carried):
        left = Reg((Reg(stop) - Reg(start)).value, U64)  # which may not fit in a signed integer
        length = Reg(left.minimum(span).value)
        end = Reg(start) + length
        ir.InsertionPoint.current.insert(loop.detach_from_parent())
        loop.operands[0], loop.operands[1] = start, end.value
        for number, value in enumerate(carried, 3):
            loop.operands[number] = value
        after(length)
        create("scf.yield", [end.value, *loop.results])
