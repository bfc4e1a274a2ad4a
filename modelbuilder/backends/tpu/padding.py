"""Gives each array of dynamic size a static size that it never passes.

What lies past its true end may be anything, so reductions are told where to stop, and writes leave
it alone. A loop whose last block alone is shorter has that iteration split off instead. Whatever
has no bound is left as it is, for `limits` to refuse.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir import dtypes, effects, mlir, nests, structured, symbolic
from ...ir.dtypes import BOOL, DType
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.structured import Box, Operand
from ...ir.symbolic import Index, Symbol
from ...ir.trace import create, new_block, to_attribute
from ...ir.walking import RuleTable, rule_for
from .indices import Indices, is_counted
from .kernels.terms import LENGTHS, shape_of

Size = mlir.Value | int
Bounds = Sequence[int | None]
RULES = RuleTable()  # (padder, op) -> results
rule = RULES.register


class _UnboundedError(Exception):
    """The function cannot be made static."""


class Padded(NamedTuple):
    sizes: Sequence[Size]
    bounds: Bounds  # None where it can be made at any size, as np.arange can
    make: Callable[[Sequence[int]], mlir.Value]  # a tensor that begins with it, in this shape


class Part(NamedTuple):
    """A box of dynamic size, inside the static box `outer` of a tensor or a buffer."""

    outer: Box
    inner: Box  # its offsets are in `outer`
    sizes: Sequence[Size]
    bounds: Sequence[int]
    kept: Sequence[int]


def _is_dynamic(value: mlir.Value) -> bool:
    return DYNAMIC in shape_of(value)


def _as_index(size: Size) -> Index:
    return size if isinstance(size, int) else Symbol(size).poly


def _at_origin(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape), (1,) * len(shape))


def _sliced(tensor: mlir.Value, box: Box) -> mlir.Value:
    if box == _at_origin(shape_of(tensor)):
        return tensor
    type_ = structured.tensor_type(box.sizes, dtypes.dtype_of(tensor.type))
    return box.emit("tensor.extract_slice", [tensor], type_)


def _corner(tensor: mlir.Value, shape: Sequence[int]) -> mlir.Value:
    return _sliced(tensor, _at_origin(shape))


def _held(tensor: mlir.Value, sizes: Sequence[Size]) -> Padded:
    return Padded(sizes, shape_of(tensor), functools.partial(_corner, tensor))


def _limit(choice: mlir.Operation, arm: int, most: int) -> None:
    """Makes an `arith.select` fail, rather than choose an `arm` that is more than `most`."""
    mlir.load_dialects(choice.context, "cf")
    message = f"a TPU kernel needs a bound for each size, and this one has passed {most}"
    with ir.InsertionPoint(choice), choice.location:
        create("cf.assert", [(Reg(choice.clone().result) <= most).value], msg=message)
        choice.operands[arm] = Reg(choice.operands[arm]).minimum(most).value


class _Padder:
    def __init__(self) -> None:
        self.indices = Indices()
        self.values: dict[mlir.Value, Any] = {}  # a Padded, or for a view its buffer and Part
        self._bounds: dict[Index, int | None] = {}  # of the sizes of slices, and of choices

    def size(self, size: Size) -> Size:
        return index if isinstance(index := self.indices(size), int) else size

    def __getitem__(self, value: mlir.Value) -> Padded:
        if isinstance(found := self.values.get(value), Padded):
            return found
        if _is_dynamic(value) or not isinstance(value.type, ir.RankedTensorType):
            raise _UnboundedError
        return _held(value, shape_of(value))

    def shape(self, sizes: Sequence[Size], bounds: Bounds) -> list[int]:
        """The least shape that is known to hold these sizes."""
        shape = []
        for size, bound in zip(sizes, bounds, strict=True):
            known = [x for x in (bound, self._bound(size)) if x is not None]
            if not known:
                raise _UnboundedError
            shape.append(max(min(known), 0 if isinstance(size, int) else 1))
        return shape

    def _bound(self, size: Size) -> int | None:
        return self.choice_bound(size) or symbolic.upper_bound(self.indices(size))

    def choice_bound(self, size: Size) -> int | None:
        """For a size that is one of two, as a broadcast's is. One with no bound gets a check."""
        op = None if isinstance(size, int) else mlir.producer(size)
        if op is None or op.name != "arith.select":
            return None
        if self.indices(size) not in self._bounds:
            bounds = [self._bounds.get(self.indices(x)) or self._bound(x) for x in op.operands[1:]]
            if (most := max((x for x in bounds if x is not None), default=None)) is None:
                return None
            if None in bounds:
                _limit(op, 1 + bounds.index(None), most)
            self._bounds[self.indices(size)] = most
        return self._bounds[self.indices(size)]

    def tensor(self, value: mlir.Value) -> mlir.Value:
        x = self[value]
        return x.make(self.shape(x.sizes, x.bounds))

    def part(self, op: mlir.Operation, first: int, shape: Sequence[int], like: mlir.Value) -> Part:
        """What a slicing op takes of an array of `shape`. Its box starts at operand `first`."""
        places, given, strides = nests.box_of(op, list(op.operands)[first:])
        if not all(isinstance(stride, int) for stride in strides):
            raise _UnboundedError
        sizes, offsets = list(map(self.size, given)), list(map(self.size, places))
        starts = [at if isinstance(at, int) else 0 for at in offsets]
        room = [-((at - n) // step) for at, n, step in zip(starts, shape, strides, strict=True)]
        bounds, outer, inner = self.shape(sizes, room), [], []
        self._bounds.update(zip(map(self.indices, sizes), bounds, strict=True))
        for at, size, bound, step, n in zip(offsets, sizes, bounds, strides, shape, strict=True):
            spare = n - 1 - self.indices(at) - (bound - 1) * step
            fits = isinstance(size, int) or symbolic.is_nonnegative(spare)
            outer.append((_as_index(at), bound, step) if fits else (0, n, 1))
            inner.append(
                (0, _as_index(size), 1) if fits else (_as_index(at), _as_index(size), step)
            )
        kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), like.type.shape)
        return Part(
            Box(*zip(*outer, strict=True)), Box(*zip(*inner, strict=True)), sizes, bounds, kept
        )

    def run(self, op: mlir.Operation) -> None:
        if (found := rule_for(op, RULES)) is None:
            raise _UnboundedError
        with ir.InsertionPoint(op), op.location:
            for result, new in zip(op.results, found(self, op), strict=True):
                if _is_dynamic(result):
                    self.values[result] = new
                else:
                    is_padded = isinstance(new, Padded)
                    result.replace_all_uses_with(new.make(shape_of(result)) if is_padded else new)


def _read(around: mlir.Value, part: Part) -> Padded:
    """A part, from the tensor of its outer box."""
    dtype, box = dtypes.dtype_of(around.type), part.inner
    shape = tuple(part.bounds[axis] for axis in part.kept)

    def element() -> Reg:
        steps = {axis: structured.loop_index(loop) for loop, axis in enumerate(part.kept)}
        spans = enumerate(zip(box.offsets, box.strides, shape_of(around), strict=True))
        at = [
            symbolic.minimum(offset + steps.get(axis, 0) * step, n - 1) if offset != 0
            else steps.get(axis, 0) * step
            for axis, (offset, step, n) in spans
        ]  # fmt: skip
        return structured.extract(around, at, dtype)

    is_itself = not any(x != 0 for x in box.offsets) and shape == shape_of(around)
    tensor = around if is_itself else structured.tabulate(shape, dtype, [], element)
    return _held(tensor, [part.sizes[axis] for axis in part.kept])


def _written(old: Callable[[], mlir.Value], part: Part, source: Padded) -> mlir.Value:
    """The tensor of a part's outer box, once `source` has been written to the part."""
    box, wanted = part.inner, [part.bounds[axis] for axis in part.kept]
    pairs = zip(wanted, source.bounds, strict=True)
    new = source.make([n if bound is None else min(n, bound) for n, bound in pairs])
    dtype, shape = dtypes.dtype_of(new.type), part.outer.sizes
    if all(isinstance(size, int) for size in box.sizes) and shape_of(new) == shape:
        return new

    def element(before: Reg) -> Reg:
        inside, at = Reg.of(True, BOOL), list[Index]()
        for axis, (offset, size, step) in enumerate(zip(*box, strict=True)):
            assert isinstance(step, int)
            steps = structured.loop_index(axis) - offset
            if not isinstance(size, int):
                reg = symbolic.to_reg(steps)
                inside &= (reg >= 0) & (reg < symbolic.to_reg(size * step))
                inside &= (reg % step).eq(0) if step > 1 else Reg.of(True, BOOL)
            if axis in part.kept:
                last = shape_of(new)[len(at)] - 1
                is_aligned = offset == 0 and step == 1 and last + 1 == shape[axis]
                at.append(
                    steps if is_aligned else symbolic.minimum(symbolic.relu(steps) // step, last)
                )
        return inside.select(structured.extract(new, at, dtype), before)

    return structured.tabulate(
        shape, dtype, [Operand(old(), tuple(range(len(shape))), dtype)], element
    )


@rule("tensor.empty")
def _empty(padder: _Padder, op: mlir.Operation) -> list[Any]:
    sizes = list(map(padder.size, nests.merged(op.result.type.shape, iter(op.operands))))
    dtype = dtypes.dtype_of(op.result.type)
    return [Padded(sizes, [None] * len(sizes), lambda shape: structured.empty(tuple(shape), dtype))]


@rule("linalg.fill")
def _fill(padder: _Padder, op: mlir.Operation) -> list[Any]:
    value = Reg(op.operands[0])
    return [
        padder[op.operands[1]]._replace(make=lambda shape: structured.fill(tuple(shape), value))
    ]


@rule("tensor.dim")
def _dim(padder: _Padder, op: mlir.Operation) -> list[Any]:
    if not isinstance(axis := padder.indices(op.operands[1]), int):
        raise _UnboundedError
    return [symbolic.to_value(_as_index(padder[op.operands[0]].sizes[axis]))]


@rule("tensor.cast")
def _cast(padder: _Padder, op: mlir.Operation) -> list[Any]:
    return [padder[op.operands[0]]]


@rule("tensor.extract")
def _extract(padder: _Padder, op: mlir.Operation) -> list[Any]:
    tensor, *at = op.operands
    is_inner = op.parent.name.startswith("linalg.")
    with ir.InsertionPoint(op.parent if is_inner else op):
        static = padder.tensor(tensor)
    return list(create(op.name, [static, *at], [op.result.type]).results)


@rule("tensor.reshape")
def _reshape(padder: _Padder, op: mlir.Operation) -> list[Any]:
    """Padding stays in place if one axis is dynamic, with as many elements before it as before."""
    source, listing = padder[op.operands[0]], mlir.producer(op.operands[1])
    if listing is None or listing.name != "tensor.from_elements":
        raise _UnboundedError
    tensor, sizes = padder.tensor(op.operands[0]), list(map(padder.size, listing.operands))

    def before(sizes: Sequence[Size]) -> list[int]:
        static = [size if isinstance(size, int) else 1 for size in sizes]
        return [math.prod(static[:i]) for i, size in enumerate(sizes) if not isinstance(size, int)]

    others = math.prod(size for size in sizes if isinstance(size, int))
    bound, rest = divmod(math.prod(shape_of(tensor)), others or 1)
    if before(source.sizes) != before(sizes) or len(before(sizes)) > 1 or rest:
        raise _UnboundedError
    shape = tuple(size if isinstance(size, int) else bound for size in sizes)
    return [_held(structured.reshape(tensor, shape, dtypes.dtype_of(tensor.type)), sizes)]


@rule("mb.scan")
def _scan(padder: _Padder, op: mlir.Operation) -> list[Any]:
    source, callee = padder.tensor(op.operands[0]), effects.callee_of(op)
    name = f"mb.scan.{len(mlir.operations(mlir.body(callee.parent)))}_static"
    declared = callee.clone(ir.InsertionPoint(callee)).operation
    declared.attributes["sym_name"] = to_attribute(name)
    declared.attributes["function_type"] = to_attribute(ir.FunctionType.get(*[[source.type]] * 2))
    options = {key: op.attributes[key] for key in ("axis", "combine")}
    call = create(
        op.name, [source], [source.type], callee=ir.FlatSymbolRefAttr.get(name), **options
    )
    return [_held(call.result, padder[op.operands[0]].sizes)]


@rule("tensor.extract_slice")
def _extract_slice(padder: _Padder, op: mlir.Operation) -> list[Any]:
    source = padder.tensor(op.operands[0])
    part = padder.part(op, 1, shape_of(source), op.result)
    return [_read(_sliced(source, part.outer), part)]


@rule("tensor.insert_slice")
def _insert_slice(padder: _Padder, op: mlir.Operation) -> list[Any]:
    source, target = op.operands[0], padder.tensor(op.operands[1])
    part = padder.part(op, 2, shape_of(target), source)
    new = _written(lambda: _sliced(target, part.outer), part, padder[source])
    if shape_of(new) != shape_of(target):
        new = part.outer.emit("tensor.insert_slice", [new, target], target.type)
    return [_held(new, padder[op.operands[1]].sizes)]


@rule("memref.subview")
def _subview(padder: _Padder, op: mlir.Operation) -> list[Any]:
    if _is_dynamic(buffer := op.operands[0]):
        raise _UnboundedError
    part = padder.part(op, 1, shape_of(buffer), op.result)
    return [(structured.subview(buffer, part.outer), part)]


def _view(padder: _Padder, buffer: mlir.Value) -> tuple[mlir.Value, Part]:
    if buffer not in padder.values:
        raise _UnboundedError
    view, part = padder.values[buffer]
    return view, part


@rule("bufferization.to_tensor")
def _to_tensor(padder: _Padder, op: mlir.Operation) -> list[Any]:
    view, part = _view(padder, op.operands[0])
    return [_read(structured.snapshot(view), part)]


@rule("bufferization.materialize_in_destination")
def _overwrite(padder: _Padder, op: mlir.Operation) -> list[Any]:
    view, part = _view(padder, op.operands[1])
    new = _written(lambda: structured.snapshot(view), part, padder[op.operands[0]])
    create(op.name, [new, view], writable=ir.UnitAttr.get())
    return []


def _repeats(op: mlir.Operation) -> tuple[mlir.Value, dict[int, mlir.Value]] | None:
    """If `op` is a broadcast that the run decides: its source, and by axis each step of 0 or 1."""
    if op.name != "linalg.generic" or len(op.operands) != 1:
        return None
    extract = mlir.producer(mlir.operations(mlir.body(op))[-1].operands[0])
    if extract is None or extract.name != "tensor.extract" or extract.parent != op:
        return None
    (source, *at), steps = extract.operands, {}
    for axis, position in enumerate(at):
        counter = mlir.producer(position)
        if counter is not None and counter.name == "arith.muli":
            steps[axis], counter = counter.operands[0], mlir.producer(counter.operands[1])
        if (
            counter is None
            or counter.name != "linalg.index"
            or mlir.attribute(counter, "dim") != axis
        ):
            return None
    is_whole = len(at) == op.result.type.rank
    return (source, steps) if steps and is_whole and all(map(_is_bit, steps.values())) else None


def _is_bit(step: mlir.Value) -> bool:
    """Whether `step` is `min(max(x, 0), 1)`, from outside any linalg op."""
    for name, limit in (("arith.minsi", 1), ("arith.maxsi", 0)):
        op = mlir.producer(step)
        if op is None or op.name != name or op.parent.name.startswith("linalg."):
            return False
        if mlir.constant_integer(op.operands[1]) != limit:
            return False
        step = op.operands[0]
    return True


def _repeated(
    source: Padded, sizes: Sequence[Size], steps: dict[int, mlir.Value], dtype: DType
) -> Padded:
    """A choice between each element and the first, since a gather would need the whole axis."""

    def make(shape: Sequence[int]) -> mlir.Value:
        shape, loops = tuple(shape), tuple(range(len(shape)))
        x = source.make([min(n, most or n) for n, most in zip(shape, source.bounds, strict=True)])
        if shape_of(x) != shape:
            box, larger = _at_origin(shape_of(x)), structured.empty(shape, dtype)
            x = box.emit("tensor.insert_slice", [x, larger], larger.type)
        for axis, step in steps.items():
            first = _corner(x, [1 if i == axis else n for i, n in enumerate(shape)])
            dims = tuple(None if i == axis else i for i in loops)
            operands = [Operand(first, dims, dtype), Operand(x, loops, dtype)]
            x = structured.tabulate(shape, dtype, operands, Reg(step).eq(0).select)
        return x

    return Padded(sizes, [None if i in steps else n for i, n in enumerate(source.bounds)], make)


@rule("linalg.generic", "linalg.matmul")
def _structured(padder: _Padder, op: mlir.Operation) -> list[Any]:
    if found := _repeats(op):
        sizes, dtype = padder[op.operands[0]].sizes, dtypes.dtype_of(op.result.type)
        return [_repeated(padder[found[0]], sizes, found[1], dtype)]
    nest = nests.Structured(op)
    operands = [padder[operand] for operand in op.operands]
    sizes = [
        next((size for size in given if isinstance(size, int)), given[0])
        for given in nest.extents([x.sizes for x in operands])
    ]
    bounds = [
        size
        if isinstance(size, int)
        else min((x for x in given if x is not None), default=None) or padder.choice_bound(size)
        for size, given in zip(sizes, nest.extents([x.bounds for x in operands]), strict=True)
    ]
    short = [loop for loop in nest.reduced if not isinstance(sizes[loop], int)]
    count, maps = nest.input_count, mlir.indexing_maps(op) or []
    if len(op.results) != 1:
        raise _UnboundedError

    def make(shape: Sequence[int]) -> mlir.Value:
        wanted = dict(zip(nest.dims[-1], shape, strict=True))
        extents = [
            wanted.get(loop) or padder.shape([sizes[loop]], [bounds[loop]])[0]
            for loop in range(nest.rank)
        ]
        tensors = [
            x.make([1 if loop is None else extents[loop] for loop in dims])
            for x, dims in zip(operands, nest.dims, strict=True)
        ]
        inputs = [*tensors[:count], *(sizes[loop] for loop in short)]
        scalars = [structured.affine_map(nest.rank, ())] * len(short)
        new = create(
            "linalg.generic", [inputs, tensors[count:]], [tensors[-1].type], 1,
            indexing_maps=[*maps[:count], *scalars, maps[-1]],
            iterator_types=structured.iterator_types("linalg", nest.rank, nest.dims[-1]),
        )  # fmt: skip
        for name in op.attributes:
            if name.startswith("mb."):
                new.attributes[name] = op.attributes[name]
        new.attributes[LENGTHS] = to_attribute(short)
        _copy_body(op, new)
        return new.result

    def pick(values: Sequence[Any], unit: int) -> list[Any]:
        return [unit if loop is None else values[loop] for loop in nest.dims[-1]]

    result = Padded(pick(sizes, 1), pick(bounds, 1), make)
    if None in result.bounds:
        return [result]
    return [_held(make(padder.shape(result.sizes, result.bounds)), result.sizes)]


def _copy_body(old: mlir.Operation, new: mlir.Operation) -> None:
    types = [getattr(operand.type, "element_type", operand.type) for operand in new.operands]
    with new_block(new, types) as arguments:
        given = list(mlir.body(old).arguments)
        values = dict(zip(given, [*arguments[: len(given) - 1], arguments[-1]], strict=True))
        for op in mlir.operations(mlir.body(old)):
            copy = op.clone().operation
            for number, operand in enumerate(op.operands):
                copy.operands[number] = values.get(operand, operand)
            values.update(zip(op.results, copy.results, strict=True))


def _dynamic_ops(op: mlir.Operation) -> list[mlir.Operation]:
    """Those inside `op` that take or give a dynamic shape, each after the ops of its own body."""
    found = []
    for block in (block for region in op.regions for block in region.blocks):
        for inner in mlir.operations(block):
            repeats = _repeats(inner)
            found += [] if repeats else _dynamic_ops(inner)
            values = (*inner.operands, *inner.results, *(repeats or ())[:1])
            found += [inner] * any(map(_is_dynamic, values))
    return found


def _varies(loop: mlir.Operation) -> int:
    """How many slices in a loop have a size that is not constant."""
    indices = Indices()
    boxes = (
        nests.box_of(op, list(op.operands)[1:])
        for op in _dynamic_ops(loop)
        if op.name == "memref.subview"
    )
    return sum(not isinstance(indices(size), int) for _, sizes, _ in boxes for size in sizes)


def _peel(loop: mlir.Operation) -> None:
    """Splits off a loop's last iteration, if that leaves more of the others' slices one size."""
    count = Indices().count(loop)
    if count is None or not isinstance(count.trips, int) or count.trips < 2:
        return
    before, stop = _varies(loop), loop.operands[1]
    with ir.InsertionPoint(loop), loop.location:
        last = symbolic.to_value(_last_of(count))
    loop.operands[1] = last
    if _varies(loop) == before:
        loop.operands[1] = stop
        return
    rest = loop.clone(ir.InsertionPoint(loop)).operation
    with ir.InsertionPoint(rest), loop.location:
        loop.operands[0], loop.operands[1] = last, symbolic.to_value(_last_of(count) + 1)


def _last_of(count: Any) -> int:
    return int(count.start + count.step * (count.trips - 1))


def _peel_all(op: mlir.Operation) -> None:
    def children() -> list[mlir.Operation]:
        return [
            x for region in op.regions for block in region.blocks for x in mlir.operations(block)
        ]

    for inner in children():
        if is_counted(inner) and isinstance(Indices()(inner.operands[0]), int):
            _peel(inner)
    for inner in children():
        _peel_all(inner)


def make_static(function: mlir.Operation) -> None:
    """Rewrites a function in place. An op that cannot be made static stays, with what it uses."""
    if not _dynamic_ops(function):
        return
    _peel_all(function)
    padder, done = _Padder(), []
    for op in mlir.walk(function):
        is_sum = op.name.startswith("arith.") and isinstance(op.results[0].type, ir.IndexType)
        if (
            is_sum
            and op.name != "arith.constant"
            and isinstance(x := padder.indices(op.result), int)
        ):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(symbolic.to_value(x))
    for op in _dynamic_ops(function):
        with contextlib.suppress(_UnboundedError):
            padder.run(op)
            if op.parent.name.startswith("linalg."):  # before that body is copied
                op.erase()
            else:
                done.append(op)
    for op in reversed(done):
        if not any(list(result.uses) for result in op.results):
            op.erase()
