"""Reads an array op as a nest, which can compute any block of its result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ....errors import UnsupportedError
from ....ir import combiners, dtypes, mlir, nests, routines
from ....ir.mlir import ir
from ..chips import Chip
from ..registers import arithmetic, gathers, reductions
from ..registers.arithmetic import both, compare, compute, select
from ..registers.blocks import Vregs
from ..registers.gathers import SOURCE, Line
from .terms import LENGTHS, RESHAPES, WIDENINGS, Access, Block, Nest, shape_of, widened

_TIMES = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


def nest_of(op: mlir.Operation, chip: Chip) -> Nest | None:
    """`op` as a nest, unless it is not an array op or its positions are dynamic."""
    name = routines.rule_name(op)
    if name.startswith("linalg.") and len(op.regions):
        return _Body(op, chip).nest()
    if name == "tensor.extract_slice" and len(op.operands) == 1:
        return _slice(op)
    if name == "tensor.insert_slice" and len(op.operands) == 2:
        return _insert(op, *nests.box_of(op, []))
    if name == "tensor.extract" and (at := _constants(op.operands[1:])) is not None:
        return _copy(op, [Line(None, offset=position) for position in at])
    if name == "tensor.insert" and (at := _constants(op.operands[2:])) is not None:
        return _insert(op, at, [1] * len(at), [1] * len(at))
    if name in RESHAPES:
        return with_unit_axes(op)
    return _scan(op) if name == "mb.scan" else None


def _constants(indices: Sequence[mlir.Value]) -> list[int] | None:
    found = [terms[None] for terms in map(_affine, indices) if terms and set(terms) == {None}]
    return found if len(found) == len(indices) else None


def _whole(tensor: mlir.Value) -> Access:
    return Access(tensor, tuple(map(Line, range(len(shape_of(tensor))))))


def _copy(op: mlir.Operation, lines: Sequence[Line]) -> Nest:
    shape, access = shape_of(op.result), Access(op.operands[0], tuple(lines))
    return Nest(
        op, shape, [access], [range(len(shape))], lambda block, so_far=None: [block.read(access)]
    )


def _slice(op: mlir.Operation) -> Nest:
    offsets, sizes, strides = nests.box_of(op, [])
    kept = nests.kept_axes(sizes, shape_of(op.result))
    loops = [kept.index(axis) if axis in kept else None for axis in range(len(sizes))]
    return _copy(op, list(map(Line, loops, strides, offsets)))


def with_unit_axes(op: mlir.Operation) -> Nest | None:
    """A reshape as a nest, if it only adds and removes axes of size 1."""
    old, new = shape_of(op.operands[0]), shape_of(op.result)
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    loops = (loop for loop, size in enumerate(new) if size != 1)
    return _copy(op, [Line(None if size == 1 else next(loops)) for size in old])


def _insert(
    op: mlir.Operation, offsets: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> Nest:
    lines = [
        Line(None) if sizes[axis] == 1 else Line(axis, 1, -offsets[axis], strides[axis])
        for axis in nests.kept_axes(sizes, shape_of(op.operands[0]))
    ]
    source, target = Access(op.operands[0], tuple(lines)), _whole(op.operands[1])

    def step(block: Block, so_far: Vregs | None = None) -> list[Vregs]:
        inside, old = arithmetic.number(1, dtypes.BOOL), block.read(target)
        for axis, span in enumerate(zip(offsets, sizes, strides, strict=True)):
            inside = both(inside, gathers.in_slice(block.position(axis, old.layout), *span))
        return [select(inside, block.read(source), old)]

    return Nest(op, shape_of(op.result), [source, target], [range(len(sizes))], step)


def _scan(op: mlir.Operation) -> Nest:
    access, axis, shape = _whole(op.operands[0]), mlir.attribute(op, "axis"), shape_of(op.result)
    combiner = combiners.for_ufunc(mlir.attribute(op, "combine"), dtypes.dtype_of(op.result.type))

    def step(block: Block, so_far: Vregs | None = None) -> list[Vregs]:
        totals = reductions.scan(combiner.op, block.read(access), axis, block.sizes[axis])
        return [totals if so_far is None else compute(combiner.op, so_far, totals)]

    return Nest(
        op, shape, [access], [range(len(shape))], step, unsplit=[axis], combiner=combiner.op
    )


def _affine(index: mlir.Value) -> dict[int | None, int] | None:
    """An index as a factor for each loop, and under None a constant; if it is such a sum."""
    if (op := mlir.producer(index)) is None:
        return None
    if (name := op.name) == "arith.constant":
        return {None: mlir.attribute(op, "value")}
    if name == "linalg.index":
        return {mlir.attribute(op, "dim"): 1}
    if name not in ("arith.addi", "arith.muli"):
        return None
    a, b = map(_affine, op.operands)
    if a is None or b is None:
        return None
    if name == "arith.addi":
        return {loop: a.get(loop, 0) + b.get(loop, 0) for loop in a | b}
    return {loop: factor * b[None] for loop, factor in a.items()} if set(b) == {None} else None


def _access(tensor: mlir.Value, sums: Sequence[dict[int | None, int] | None]) -> Access:
    lines: list[Line | None] = []
    for terms in sums:
        loops = [loop for loop in terms or () if loop is not None]
        taken = [line.loop for line in lines if line]
        if (
            terms is None
            or len(loops) > 1
            or (loops and (loops[0] in taken or not terms[loops[0]]))
        ):
            lines.append(None)
        else:
            scale = terms[loops[0]] if loops else 1
            lines.append(Line(loops[0] if loops else None, scale, terms.get(None, 0)))
    return Access(tensor, tuple(lines))


def _narrowest(matrices: Sequence[Access]) -> set[dtypes.DType]:
    return {dtypes.dtype_of((widened(x.tensor) or x.tensor).type) for x in matrices}


class _Body:
    """A linalg op, whose body is run once on whole blocks."""

    def __init__(self, op: mlir.Operation, chip: Chip) -> None:
        self.op, self.loops, self.chip = op, nests.Structured(op), chip
        loops = self.loops
        self.combiner = loops.combiner() if loops.reduced else None
        is_plain = all(
            d is not None or (isinstance(index, ir.AffineConstantExpr) and not index.value)
            for indices, dims in zip(loops.indices, loops.dims, strict=True)
            for index, d in zip(indices, dims, strict=True)
        )
        repeats = any(
            len({*dims} - {None}) < len(dims) - dims.count(None)
            for dims in loops.dims[loops.input_count :]
        )
        if not loops.is_pure or not is_plain or repeats or (loops.reduced and not self.combiner):
            raise UnsupportedError(
                "a TPU runs a loop nest only if its body is arithmetic on its own operands, and "
                "any reduction is a sum, a product, a minimum or a maximum",
                fix="Write it with mb.range.",
                where=mlir.where(op),
            )
        self.extents = [sizes[0] for sizes in loops.extents(list(map(shape_of, op.operands)))]
        # What each argument of the body reads, and each tensor.extract in it.
        self.reads = {
            argument: _access(operand, [{d: int(d is not None)} for d in dims])
            for argument, operand, dims in zip(
                loops.block.arguments, op.operands, loops.dims, strict=True
            )
            if list(argument.uses)
        }
        for inner in loops.body:
            if inner.name == "tensor.extract":
                tensor, *indices = inner.operands
                self.reads[inner.result] = _access(tensor, list(map(_affine, indices)))
        self.factors = self._factors()
        matrices = [self.reads[x] for x in self.factors if x in self.reads]
        self.matrices = matrices if self._is_matrix_product(matrices) else []
        if not self.matrices and self.combiner and self.combiner[0] == "arith.addi":
            self.factors = []
        short = mlir.attribute(op, LENGTHS, [])
        given = list(op.operands)[loops.input_count - len(short) : loops.input_count]
        self.lengths = dict(zip(short, given, strict=True))

    def _factors(self) -> list[mlir.Value]:
        """The two values whose product is summed, before any widening."""
        if not self.combiner or self.combiner[0] not in _TIMES:
            return []
        product = mlir.producer(self.combiner[1])
        if not product or product.parent != self.op or product.name != _TIMES[self.combiner[0]]:
            return []
        narrow = {op.result: op.operands[0] for op in self.loops.body if op.name in WIDENINGS}
        return [narrow.get(x, x) for x in product.operands]

    def _is_matrix_product(self, matrices: Sequence[Access]) -> bool:
        """Whether the matrix unit computes it, so that the terms are never all held at once."""
        spans = [
            {i for i in x.labels if i is not None and (i >= SOURCE or self.extents[i] > 1)}
            for x in matrices
        ]
        if len(spans) != 2 or max(spans[0] | spans[1], default=0) >= SOURCE:
            return False
        types = _narrowest(matrices)
        if any(map(dtypes.is_integer, types)) and not (
            self.chip.multiplies_int8 and types == {dtypes.I8}
        ):
            return False
        own = sorted(sorted(a - b - {*self.loops.reduced}) for a, b in (spans, spans[::-1]))
        inner = self.extents[self.loops.reduced[-1]]
        return all(own) or (any(own) and reductions.is_wide(self.extents[own[1][-1]], inner))

    def nest(self) -> Nest:
        loops = self.loops
        return Nest(
            self.op,
            self.extents,
            list(self.reads.values()),
            loops.dims[loops.input_count :],
            self._step,
            loops.reduced,
            start=self.reads[loops.block.arguments[loops.input_count]] if self.combiner else None,
            factors=self.matrices,
            combiner=self.combiner[0] if self.combiner else "",
            lengths=self.lengths,
            reads=self.reads,
        )

    def _step(self, block: Block, so_far: Vregs | None = None) -> list[Vregs]:
        values: dict[mlir.Value, Vregs] = {}

        def value_of(value: mlir.Value) -> Vregs:
            if value not in values:
                values[value] = self._evaluate(value, block, value_of)
            return values[value]

        if not self.combiner:
            return list(map(value_of, self.loops.yielded))
        name, term = self.combiner
        start = so_far or value_of(self.loops.block.arguments[self.loops.input_count])
        reduced = {loop: block.sizes[loop] for loop in self.loops.reduced}

        def masked(x: Vregs) -> Vregs:
            """What lies past the end of a loop may be anything, so it must not count."""
            for loop, size in reduced.items():
                if loop in self.lengths or self.extents[loop] % size:
                    end = value_of(self.lengths[loop]) if loop in self.lengths else None
                    inside = compare(
                        "slt", block.position(loop, x.layout), end or self.extents[loop]
                    )
                    x = select(inside, x, reductions.identity(name, x.dtype))
            return x

        if self.factors:
            a, b = (masked(value_of(factor)) for factor in self.factors)
            if _narrowest(self.matrices) == {dtypes.BF16}:  # one pass of the matrix unit is exact
                a, b = (replace(x, dtype=dtypes.BF16) for x in (a, b))
            return [reductions.contract(a, b, start, reduced, block.chip)]
        return [compute(name, start, reductions.reduce(name, masked(value_of(term)), reduced))]

    def _evaluate(
        self, value: mlir.Value, block: Block, value_of: Callable[[mlir.Value], Vregs]
    ) -> Vregs:
        op = mlir.producer(value)
        if access := self.reads.get(value):
            x = block.read(access)
            for axis in (axis for axis, line in enumerate(access.lines) if line is None):
                if op is None:
                    index = block.position(self.loops.dims[value.arg_number][axis] or 0)
                else:
                    index = value_of(op.operands[1 + axis])
                x = gathers.gather(x, SOURCE + axis, index)
            return x
        if op is None or op.parent != self.op or block.host.has(value):
            return block.read(Access(value, ()))
        if op.name == "linalg.index":
            return block.position(mlir.attribute(op, "dim"))
        return arithmetic.RULES[op.name](op, *map(value_of, op.operands))
