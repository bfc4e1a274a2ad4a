"""What differs between neighbouring iterations of a loop, and whether lanes would pay."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....fusion.operations import ELEMENTARY, KNOWN
from ....fusion.variables import is_inside, is_variable, users
from ....ir import mlir, routines, symbolic
from ....ir.mlir import DYNAMIC, ir
from ....ir.nests import Structured
from ...llvm import unit
from .costs import TYPICAL_TRIPS, cycles, is_scalar_only
from .independence import Gathered, gathered_by, is_independent, shared_accesses
from .survey import Access, Loop, Survey

_LARGEST_BODY = 3000  # ops
_LARGEST_ARRAY = 32  # elements of an array that is made inside; its operations are unrolled
_SHORT = 16  # trips of a loop that LLVM unrolls
_UNROLLED = 32  # cycles of a body that it vectorises well after that
_LONG_SEARCH = 128  # trips, after which a new record is rare enough for lanes to pay
_GATHER, _SCATTER = 1.5, 2.5  # for each lane, in scalar accesses; twice that under a mask
_IDLING = 1.5  # how much longer lanes take over a loop that they leave at different times
_MISPREDICTION = 4  # cycles, on average, of a branch that iterations take differently
_WORTHWHILE = 0.8
_CHEAP_BRANCH = 24  # cycles; doing less than this for no lane beats asking whether any needs it

_COUNTED = ("scf.for", "scf.parallel")
_VIEWS = ("memref.subview", "memref.reinterpret_cast")
_HARMLESS = KNOWN | {
    "arith.constant", "complex.constant", "mb.check", "memref.alloca",
    "scf.if", "scf.yield", "scf.condition",
}  # fmt: skip
_SUPPORTED = _HARMLESS | {
    *_VIEWS, *_COUNTED, "scf.while", "scf.reduce", "memref.load", "memref.store",
    "linalg.generic", "linalg.matmul", "linalg.fill",
    "tensor.empty", "tensor.extract", "tensor.insert", "tensor.extract_slice", "tensor.reshape",
    "tensor.insert_slice", "tensor.from_elements", "bufferization.to_tensor",
    "bufferization.to_buffer", "bufferization.materialize_in_destination",
}  # fmt: skip


class Divergence:
    """The values that may differ between lanes, and the regions that only some lanes may enter."""

    def __init__(self, survey: Survey, gathered: Gathered) -> None:
        self._survey, loop = survey, survey.loop
        self.values = {mlir.body(loop.op).arguments[0], *gathered.buffers}
        self.regions: set[mlir.Operation] = set()
        impure = [x for x in loop.ops if x.name not in KNOWN and x.name != "arith.constant"]
        self.deferred = {  # the checks that another follows, with only arithmetic between them
            op
            for op, after in itertools.pairwise(impure)
            if routines.rule_name(op) == routines.rule_name(after) == "mb.check"
        }
        while True:
            known = len(self.values) + len(self.regions)
            for op in loop.ops:
                self._visit(op)
            if known == len(self.values) + len(self.regions):
                break

    def _visit(self, op: mlir.Operation) -> None:
        varies = not self.values.isdisjoint(op.operands)
        if op.name == "memref.store":
            if varies or not self._is_together(op):
                self.values.add(op.operands[1])
        elif op.name.startswith("scf."):
            if varies:
                self.regions.add(op.parent if op.name == "scf.condition" else op)
            if op.name in _COUNTED and self.values.issuperset(op.operands[:2]):
                self.values.add(mlir.body(op).arguments[0])
        elif varies or any(_is_private_array(x) for x in op.results):
            self.values.update(op.results)

    def _is_together(self, store: mlir.Operation) -> bool:
        """Whether every lane that may read the variable again takes part in this store."""
        variable = store.operands[1]
        if not self.is_private(variable):
            return True
        home, region = variable.owner.operation.parent, store.parent
        while region != home and region not in self.regions:
            region = region.parent
        return region == home or self.is_confined(variable, region)

    def is_confined(self, buffer: mlir.Value, loop: mlir.Operation) -> bool:
        """Whether `buffer` is a variable that a lane never reads once it has left `loop`."""
        if loop.name == "scf.if" or self.joins_late(loop) or not self.is_private(buffer):
            return False
        loads = (
            x
            for x in self._survey.lowering.variables.needed_users(buffer)
            if x.name == "memref.load"
        )
        return buffer.owner.operation.parent == loop.parent and all(
            is_inside(x, loop) for x in loads
        )

    def joins_late(self, loop: mlir.Operation) -> bool:
        """Whether the lanes of `loop` start apart but stop together, and so share a counter."""
        bounds = loop.operands[:2] if loop.name in _COUNTED else ()
        return [x in self.values for x in bounds] == [True, False]

    def is_light(self, block: mlir.Block) -> bool:
        """Whether `block` is quick, and harmless to run when no lane needs it."""
        ops = [inner for op in mlir.operations(block) for inner in (op, *mlir.walk(op))]
        needed = filter(self._survey.lowering.variables.is_needed, ops)
        return sum(map(cycles, needed)) <= _CHEAP_BRANCH and all(
            routines.rule_name(op) in _HARMLESS
            or (op.name == "memref.load" and is_variable(op.operands[0]))
            or (op.name == "memref.store" and self.is_private(op.operands[1]))
            for op in ops
        )

    def is_private(self, buffer: mlir.Value) -> bool:
        """Whether `buffer` is a variable that each iteration makes for itself."""
        return buffer in self._survey.depths and is_variable(buffer)

    def is_masked(self, op: mlir.Operation) -> bool:
        return any(is_inside(op, region) for region in self.regions)


def is_end_of_step(branch: mlir.Operation) -> bool:
    """Whether `branch` ends the body of a `while`, and only the lanes that take it go on."""
    loop, flag = branch.parent, _unless(branch.operands[0])
    if loop.name != "scf.while" or flag is None:
        return False
    *earlier, last, _ = mlir.operations(mlir.body(loop, 1))
    terms = [mlir.operations(mlir.body(loop))[-1].operands[0]]
    for source in map(mlir.producer, terms):
        terms += source.operands if source and source.name == "arith.andi" else []
    tests = (test for test in map(_unless, terms) if test and is_inside(test, loop))
    if (
        last != branch
        or flag not in earlier
        or not any(x.operands[0] == flag.operands[0] for x in tests)
    ):
        return False
    later = (*earlier[earlier.index(flag) :], branch, *mlir.operations(mlir.body(loop)))
    stores = (user for user in users(flag.operands[0]) if user.name == "memref.store")
    return not any(is_inside(store, op) for store in stores for op in later)


def _unless(condition: mlir.Value) -> mlir.Operation | None:
    """The load in `not variable`."""
    op = mlir.producer(condition)
    if op is None or op.name != "arith.xori":
        return None
    load, one = map(mlir.producer, op.operands)
    is_not = one and one.name == "arith.constant" and mlir.attribute(one, "value")
    return (
        load
        if is_not and load and load.name == "memref.load" and is_variable(load.operands[0])
        else None
    )


def _is_private_array(value: mlir.Value) -> bool:
    if isinstance(value.type, ir.MemRefType):
        return value.owner.operation.name not in _VIEWS and not is_variable(value)
    return isinstance(value.type, ir.ShapedType)


class LaneChoice(NamedTuple):
    width: int  # iterations at a time
    itemsize: int  # of the numbers that the body mostly computes with
    divergence: Divergence


def plan_lanes(survey: Survey, gathered: Gathered) -> LaneChoice | None:
    """How many iterations to run in lanes, if that is safe and likely to be quicker."""
    loop, state = survey.loop, unit.current()
    if len(loop.ops) > _LARGEST_BODY or not all(_is_supported(survey, op) for op in loop.ops):
        return None
    is_plain = not any(survey.remains(op) or op.name in ELEMENTARY for op in loop.ops)
    is_plain &= not any(x.variables[1:] or x.beats.name == "arith.cmpf" for x in gathered.records)
    is_flat = all(_trips(x) <= _SHORT for x in loop.loops) and _cost_alone(survey, 1) <= _UNROLLED
    if (is_plain and (is_flat or not loop.loops)) or not all(map(_is_simple, loop.loops)):
        return None  # LLVM vectorises the first kind by itself
    if any(_trips(inner) > _SHORT and is_independent(survey, inner) for inner in loop.loops):
        return None  # which is the better place for lanes
    if any(total.type.rank for total in gathered.totals) or not _can_start_again(survey, gathered):
        return None
    floats = (x.type for op in loop.ops for x in op.results if isinstance(x.type, ir.FloatType))
    itemsize = max(4, max((x.width // 8 for x in floats), default=8))
    lanes, divergence = state.vector_bytes // itemsize, Divergence(survey, gathered)
    forks = sum(_repeats(survey.around[op]) for op in divergence.regions if op.name == "scf.if")
    alone = _cost_alone(survey, lanes) + _MISPREDICTION * forks
    if _cost_in_lanes(survey, divergence, lanes) > _WORTHWHILE * alone:
        return None
    # Several vectors at once hide the time that each step waits for the one before.
    most = math.inf if loop.trips is None else symbolic.upper_bound(loop.trips) or math.inf
    widths = (lanes * n for n in (4, 2, 1) if n <= (state.schedule.unroll or 2))
    width = next((width for width in widths if 2 * width <= most), None)
    return None if width is None else LaneChoice(width, itemsize, divergence)


def has_ragged_nest(loop: Loop) -> bool:
    """Whether `loop` holds a short loop in a short loop, and the inner one's length varies."""
    short = [x for x in loop.loops if _trips(x) <= _SHORT]
    inner = (x for outer in short for x in outer.loops if x in short)
    return any(mlir.constant_integer(end) is None for x in inner for end in x.op.operands[:2])


def _is_simple(loop: Loop) -> bool:
    return loop.counter is not None or (loop.op.name == "scf.while" and not len(loop.op.operands))


def _is_supported(survey: Survey, op: mlir.Operation) -> bool:
    if routines.rule_name(op) not in _SUPPORTED or survey.lowering.checks_indices:
        return False
    if op.name.startswith("scf."):
        return not len(op.results)
    if op.name.startswith("linalg."):
        nest = Structured(op)
        if not nest.is_pure or (nest.reduced and not nest.combiner()):
            return False
    is_element = op.name in ("memref.load", "memref.store", "tensor.extract")
    is_slice = op.name in (*_VIEWS, "tensor.extract_slice")
    if any(isinstance(x.type, ir.VectorType) for x in (*op.operands, *op.results)):
        return False
    if is_element or op.name in _VIEWS:
        return not any(isinstance(x.type, ir.IndexType) for x in op.results)
    types = (x.type for x in (*(() if is_slice else op.operands), *op.results))
    shapes = [x.shape for x in types if isinstance(x, ir.ShapedType)]
    return all(DYNAMIC not in shape and math.prod(shape) <= _LARGEST_ARRAY for shape in shapes)


def _can_start_again(survey: Survey, gathered: Gathered) -> bool:
    """Whether iterations that meet a failing check have changed nothing that they read.

    They are then run again one at a time, which raises the error of the earliest.
    """
    loop = survey.loop
    groups = [x for x in shared_accesses(survey, loop) if not all(access.writes for access in x)]
    groups = [group for group in groups if group[0].window.root not in gathered.buffers]
    if not groups:
        return True
    # What is inside an inner loop may come after anything else in it.
    writes = (access for group in groups for access in group if access.writes)
    firsts = {x.loops[1].op if x.loops[1:] else x.op for x in writes}
    first = next(number for number, op in enumerate(loop.ops) if op in firsts)
    is_proved = gathered_by(survey, loop) == gathered
    return is_proved and not any(map(survey.remains, loop.ops[first:]))


def _trips(loop: Loop) -> int:
    most = None if loop.trips is None else symbolic.upper_bound(loop.trips)
    return TYPICAL_TRIPS if most is None else max(most, 0)


def _repeats(loops: Sequence[Loop]) -> int:
    return math.prod(map(_trips, loops[1:]))


def _in_memory(loop: Loop, survey: Survey) -> list[Access]:
    """The accesses that are not to variables and small arrays, which live in registers."""
    return [x for x in loop.accesses if x.window.root not in survey.depths and x.window.offsets]


def _stride(access: Access, loop: Loop) -> symbolic.Index | None:
    """How far an access moves with each step of `loop`, if that is regular."""
    window = access.window
    offset = symbolic.dot(window.offsets, window.strides)
    stride, rest = symbolic.split(offset, loop.counter) if loop.counter else (0, offset)
    return None if loop.counter in symbolic.leaves(rest) else stride


def _volume(access: Access) -> int:
    return symbolic.upper_bound(symbolic.product(access.window.sizes)) or 1


def _is_vectorised(survey: Survey, loop: Loop) -> bool:
    """Whether an inner loop is likely to get vectors as it stands, from LLVM or as lanes."""
    if loop.counter is None or loop.loops or _trips(loop) < _SHORT:
        return False
    if any(map(survey.remains, loop.ops)):
        return False
    if not all(_stride(access, loop) in (0, 1) for access in _in_memory(loop, survey)):
        return False
    sums = [op for op in loop.ops if survey.lowering.variables.accumulates(op)]
    if len(shared_accesses(survey, loop)) <= len(sums):
        return True
    gathered = gathered_by(survey, loop) if _trips(loop) >= _LONG_SEARCH else None
    return gathered is not None and not gathered.totals


def _cost_alone(survey: Survey, lanes: int) -> float:
    quick = {loop for loop in survey.loop.loops if _is_vectorised(survey, loop)}

    def weight(loops: Sequence[Loop]) -> float:
        return _repeats(loops) / (lanes if loops[-1] in quick else 1)

    arithmetic = sum(cycles(op) * weight(survey.around[op]) for op in survey.needed)
    return arithmetic + sum(_volume(x) * weight(x.loops) for x in _in_memory(survey.loop, survey))


def _cost_in_lanes(survey: Survey, divergence: Divergence, lanes: int) -> float:
    """For each iteration."""
    outermost = survey.loop

    def weight(loops: Sequence[Loop]) -> float:
        return _repeats(loops) * _IDLING ** sum(x.op in divergence.regions for x in loops)

    def arithmetic(op: mlir.Operation) -> float:
        share = 1.5 if is_scalar_only(op) else 1 / lanes
        return cycles(op) * share * weight(survey.around[op])

    def memory(access: Access) -> float:
        symbols = {x for index in access.window.offsets for x in symbolic.leaves(index)}
        inner = {x for x in symbols if x in survey.depths} - {outermost.counter}
        is_regular = divergence.values.isdisjoint(survey.sources[x] for x in inner)
        if is_regular and _stride(access, outermost) in (0, 1, -1):
            return weight(access.loops) / lanes
        each, loops = _SCATTER if access.writes else _GATHER, access.loops
        if divergence.is_masked(access.op):
            return 2 * each * weight(loops)
        # A read that only short loops move is lifted out of the others.
        short = [x for x in loops if x.counter in inner and _trips(x) <= _SHORT]
        is_lifted = len(short) == len(inner) and not access.writes
        return each * weight([outermost, *short] if is_lifted else loops)

    accesses = _in_memory(outermost, survey)
    return sum(map(arithmetic, survey.needed)) + sum(memory(x) * _volume(x) for x in accesses)
