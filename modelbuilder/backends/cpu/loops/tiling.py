"""The blocked loops of a matrix product, around the register tile.

For each block of the result, shared among threads, and each block of the sum: pack that part of the
right-hand matrix, which then stays in L2, and multiply one strip of rows after another by it. After
the last block of the sum, the epilogue runs on each strip while that is still in L1.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from ....fusion.formulas import stride_of
from ....fusion.indices import to_i64, unravel
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.symbolic import ceildiv, is_nonnegative, maximum, minimum
from ...llvm import unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import call
from . import factors, tasks, thin
from .blocks import Product, even_blocks
from .factors import size_of
from .packing import Kept, Packer


def _emit_tiled(product: Product, epilogue: Sequence[Stage], kept: Kept | None) -> None:
    tile, m, stage = product.tile, product.m, product.stage
    unit.current().libraries.add(tile.library)
    block = product.depth_block()
    cut, deepest = next(iter(block.items()))
    whole = {axis: size for axis, size in product.depth.items() if axis not in block}
    steps = (*whole.values(), ceildiv(product.depth[cut], deepest))
    last_step = maximum(symbolic.product(steps), 1) - 1  # an empty sum still stores its zeros
    # Short runs of rows are cut evenly, so that none ends in a strip too thin to be fast.
    tall = even_blocks(m, maximum(ceildiv(m, tile.rows), 1), 1) if product.repeats else tile.rows
    strips = (*product.repeats.values(), ceildiv(m, tall))
    height, width = product.result_block(symbolic.product(strips), product.words(block))
    (column_axis, across), *inner_columns = product.columns.items()
    wide = width // factors.strides_of(product.columns)[0]
    blocks = ceildiv(symbolic.product(strips), height), ceildiv(across, wide)
    counts = (*product.batches.values(), *blocks)
    sizes = product.rows + 4, size_of(product.columns), size_of(product.depth) + 16
    work = symbolic.product((*product.batches.values(), *sizes)) // (2 * tile.lanes)
    if kept:
        with scf.when(to_i64(product.spare_rows) < 0):
            kept.extend(product)
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        stack.enter_context(tasks.serially())
        packer = Packer(product, kept, block, width, stack)
        *batch, down, right = unravel(stack.enter_context(scf.loop(*share)), counts)
        step = stack.enter_context(scf.loop(0, last_step + 1))
        *outer, deep = unravel(step, steps) if whole else [step]
        corner = Lanes(
            dict.fromkeys(stage.axes, 0)
            | dict(zip([*product.batches, *whole], [*batch, *outer], strict=True))
            | {column_axis: right * wide, cut: deep * deepest}
        )
        columns = {column_axis: factors.part(across, right * wide, wide), **dict(inner_columns)}
        depth = {**block, cut: factors.part(product.depth[cut], deep * deepest, deepest)}
        depth[cut] *= minimum(symbolic.product(steps), 1)
        b, *b_strides = packer.right(corner, depth, columns)
        stop = minimum((down + 1) * height, symbolic.product(strips))
        number = stack.enter_context(scf.loop(0, stop - down * height))
        *repeat, strip = unravel(down * height + number, strips)
        rows = factors.part(m, strip * tall, tall)
        place = corner.moved(dict(zip(product.repeats, repeat, strict=True)))
        place = place.moved({product.row_axis: strip * tall})
        a, *a_strides = packer.left(place, number, rows, depth)
        arguments = [
            a,
            b,
            place.address(stage.target),
            rows,
            size_of(columns),
            product.words(depth),
        ]
        arguments += [
            *a_strides,
            *b_strides,
            stride_of(stage.target.offset, product.row_axis),
            step,
        ]
        call(tile.symbol("strip"), [*arguments, *packer.scales(place, rows, depth)])
        with scf.when(to_i64(last_step - step).eq(0)):
            starts = tuple(place.point[axis] for axis in stage.axes[: stage.kept])
            ones = [1] * (len(batch) + len(repeat))
            factors.finish(epilogue, starts, (*ones, rows, *columns.values()))


def emit(stage: Stage, epilogue: Sequence[Stage], kept: Kept | None = None) -> None:
    """Emits a tiled product. The stages of `epilogue` have its kept loops."""
    product = Product(stage)
    spare_rows = thin.MOST_ROWS - product.rows
    if not product.is_depth_major or product.prepacked or is_nonnegative(-1 - spare_rows):
        _emit_tiled(product, epilogue, kept)
    elif is_nonnegative(spare_rows):
        thin.emit(product, epilogue)
    else:
        with scf.when(to_i64(spare_rows) >= 0):
            thin.emit(product, epilogue)
        with scf.when(to_i64(spare_rows) < 0):
            _emit_tiled(product, epilogue, kept)
