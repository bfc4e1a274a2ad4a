"""Rolls like layers back into a loop, which takes each one's arguments from a table."""

from collections.abc import Callable, Sequence

from ....fusion.formulas import Lazy, Storage, load
from ....fusion.lowering import Lowering, is_cheap
from ....fusion.repeats import Repeats, Step
from ....fusion.rules.control import Slots
from ....ir import mlir, scf
from ....ir.dtypes import I64
from ...llvm import unit
from ...llvm.pointers import stack


def _varying(found: Repeats) -> dict[mlir.Value, list[mlir.Value]]:
    return {first: values for first, values in found.inputs.items() if len(set(values)) > 1}


def can_roll(lowering: Lowering, found: Repeats) -> bool:
    """Whether the layers' inputs differ only in the addresses of the caller's arrays."""
    for first, values in _varying(found).items():
        arrays = [lowering.tensors.get(value) for value in values]
        layouts = {(x.shape, x.load.offset) if x and x.is_view else None for x in arrays}
        if None in layouts or len(layouts) > 1:
            return False
        for storage in (x.load.storage for x in arrays if x):
            is_given = not storage.is_temporary and storage.constant is None
            if not is_given or (first in found.updated and not storage.mutable):
                return False
    written = [lowering[x].load.storage for first in found.updated for x in found.inputs[first]]
    used = {value for values in found.inputs.values() for value in values} & lowering.tensors.keys()
    read = [x for value in used for x in lowering[value].node.storages]
    return bool(_varying(found)) and all(read.count(storage) == 1 for storage in written)


def roll(lowering: Lowering, found: Repeats, run: Callable[[Sequence[Step]], None]) -> None:
    """`run` lowers some steps."""
    template, count = found.layers[0], len(found.layers)
    arrays = {first: [lowering[x] for x in values] for first, values in _varying(found).items()}
    fixed = [x for x in found.inputs if x not in arrays and x in lowering.tensors]
    dying = [value for layer in found.layers for _, values in layer for value in values]
    carried = list(found.carried)
    slots = Slots(lowering, template[0][0], carried, [lowering[x] for x in carried])
    lowering.forget([x for x in dying if x not in fixed])
    for first in found.updated:
        for array in arrays[first]:
            lowering.protect(array.load.storage)
    for value in fixed:
        if not is_cheap(lowering[value]):
            lowering.bind(value, lowering.copy(lowering[value]))
    lowering.flush()
    lowering.prepare(*(lowering[x] for x in fixed))
    tables = {first: stack(I64, count) for first in arrays}
    for first, table in tables.items():
        for slot, array in enumerate(arrays[first]):
            table[slot] = array.load.storage.pointer
    with scf.loop(0, count) as number, lowering.region():
        views = {}
        for first, table in tables.items():
            model = arrays[first][0]
            pointer, is_written = table.follow(number, model.dtype), first in found.updated
            unit.current().bases.add(pointer.value)
            storage = Storage(
                model.dtype,
                model.load.storage.shape,
                lowering.queue.depth,
                pointer,
                is_written,
                False,
            )
            views[first] = Lazy(model.shape, load(storage, model.load.offset))
        for value, array in [*views.items(), *zip(carried, slots.load(), strict=True)]:
            lowering.bind(value, array)
        run(template)
        for first, results in found.updated.items():
            lowering.write(views[first], lowering[results[0]])
        slots.store([lowering[result] for result, _ in found.carried.values()])
    lowering.forget(dying)
    for (_, last), array in zip(found.carried.values(), slots.load(), strict=True):
        lowering.bind(last, array)
    for first, results in found.updated.items():
        for result, array in zip(results, arrays[first], strict=True):
            lowering.bind(result, Lazy(array.shape, array.node))
