"""Matrix products: recognising them among reductions, and the blocked loops around the tile.

for each block of the result, shared among threads
    for each block of the sum
        pack that part of the right-hand matrix, which then stays in L2
        for each strip of rows, which stays in L1
            multiply; after the last block of the sum, run the epilogue on the strip
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ...dsl import dtypes, scf, symbolic
from ...dsl.dtypes import F32, F64
from ...dsl.symbolic import Index, Shape, ceildiv, maximum, minimum
from . import constants, pointwise, tasks, unit
from .expressions import (
    Apply,
    Constant,
    Lazy,
    Load,
    Node,
    apply,
    axes,
    axis_indices,
    stride_of,
    substituted,
)
from .memory import call
from .microkernels import Tile
from .scalars import Operation
from .stages import Stage
from .unit import to_i64
from .vectorize import Lanes

_SMALLEST = 4096  # multiply-adds; below this, calling the tile costs more than it saves
_DEPTH_BYTES = 2048  # of one row of a strip, so that the strip takes under half of L1
_PACKED_BYTES = 256 * 1024  # half of a small L2
_ROWS = 1026
_FEWEST_ROWS = 48  # in a block; with fewer, packing the same columns again would show


def _most(size: Index) -> float:
    bound = symbolic.upper_bound(size)
    return float("inf") if bound is None else bound


def _trailing_run(stage: Stage, loops: Sequence[int]) -> list[int]:
    """The longest end of `loops` that can be walked as one loop."""
    return next((list(loops[i:]) for i in range(len(loops)) if stage.can_merge(loops[i:])), [])


def recognise(stage: Stage, store: Callable[[Lazy], Lazy]) -> tuple[Stage, list[list[int]]] | None:
    """`stage` as a tiled product, if it is a sum of products that is worth tiling.

    Also gives the groups of its kept loops that became batches, rows and columns. `store` puts a
    factor into memory.
    """
    value, symbols, kept = stage.value, stage.axes, stage.kept
    is_product = (
        isinstance(value, Apply)
        and value.operation.name == "arith.mulf"
        and value.dtype in (F32, F64)
    )
    if not (
        is_product
        and stage.combine
        and stage.combine.name == "arith.addf"
        and kept
        and stage.reduced
    ):
        return None
    assert isinstance(value, Apply)
    left, right = sorted(value.inputs, key=lambda factor: symbols[kept - 1] in factor.axes)
    depth = list(range(kept, len(symbols)))
    rows, columns = (
        [i for i in range(kept) if symbols[i] not in other.axes] for other in (right, left)
    )
    columns = [loop for loop in columns if loop not in rows]
    m, n, k = (
        _most(symbolic.product(stage.loops[i] for i in group)) for group in (rows, columns, depth)
    )
    is_fixed = isinstance(right, Load) and right.storage.constant is not None
    # With one row nothing is reused, so only weights that are packed beforehand gain.
    if kept - 1 not in columns or m * n * k < _SMALLEST or n < 4 or (m == 1 and not is_fixed):
        return None

    def in_memory(factor: Node) -> Node:
        if (
            isinstance(factor, Load)
            and not factor.inputs
            and replace(stage, value=factor).can_merge(depth)
        ):
            return factor
        used = [loop for loop, axis in enumerate(symbols) if axis in factor.axes or loop in depth]
        if factor is right:
            used.sort(key=lambda loop: loop in columns)
        compact = substituted(
            factor, dict(zip((symbols[i] for i in used), axis_indices(len(used)), strict=True))
        )
        return store(Lazy(tuple(stage.loops[i] for i in used), compact)).at(
            [symbols[i].poly for i in used]
        )

    stage = replace(stage, value=apply(value.operation, in_memory(left), in_memory(right)))
    rows, columns = _trailing_run(stage, rows), _trailing_run(stage, columns)
    groups = [*([loop] for loop in range(kept) if loop not in rows + columns), rows, columns]
    return replace(stage.regrouped([*groups, depth]), is_tiled=True), groups


def by_parts(terms: Lazy, count: int, reduce: Callable[..., Lazy]) -> Node | None:
    """A large complex product, summed over its last `count` axes, as four real ones."""
    product, symbols = terms.node, axes(len(terms.shape) - count)
    if not isinstance(product, Apply) or product.operation.name != "complex.mul":
        return None
    for other in product.inputs:
        own = (
            size for axis, size in zip(symbols, terms.shape, strict=False) if axis not in other.axes
        )
        if _most(symbolic.product(own)) < 16:
            return None
    real = dtypes.real_part(terms.dtype)
    add, subtract, multiply = (
        Operation(f"arith.{name}f", real, real) for name in ("add", "sub", "mul")
    )
    left, right = (
        [apply(Operation(f"complex.{part}", terms.dtype, real), factor) for part in ("re", "im")]
        for factor in product.inputs
    )
    rr, ri, ir, ii = (
        reduce(Lazy(terms.shape, apply(multiply, a, b)), count, add, Constant(real, (), 0)).node
        for a in left
        for b in right
    )
    create = Operation("complex.create", real, terms.dtype)
    return apply(create, apply(subtract, rr, ii), apply(add, ri, ir))


def _even_blocks(size: Index, count: Index, multiple: int) -> Index:
    """The size of each of about `count` blocks."""
    return maximum(ceildiv(ceildiv(size, multiple), count), 1) * multiple


def _blocks(loops: Shape, tile: Tile) -> tuple[Index, Index, Index]:
    """How many rows, columns and steps of the sum go into one block."""
    state = unit.current()
    *batches, m, n, k = loops
    schedule, batch = state.schedule, maximum(symbolic.product(batches), 1)
    threads = 1 if unit.frame().serial else state.threads
    deepest = schedule.tile_k or _DEPTH_BYTES // tile.dtype.itemsize
    depth = _even_blocks(k, maximum(ceildiv(k, deepest), 1), 1)
    fits = _PACKED_BYTES // tile.dtype.itemsize // (depth if isinstance(depth, int) else deepest)
    widest = max((schedule.tile_n or min(fits, 512)) // tile.columns, 1) * tile.columns
    down, across = maximum(ceildiv(m, schedule.tile_m or _ROWS), 1), maximum(ceildiv(n, widest), 1)
    if isinstance(batch, int) and batch >= 4 * threads:
        threads = 1
    # Cutting columns costs nothing, but balances only if they make many whole panels.
    panels = ceildiv(n, tile.columns)
    wanted = ceildiv(across, threads) * threads
    if (
        isinstance(panels, int)
        and isinstance(wanted, int)
        and (panels % wanted == 0 or panels >= 16 * wanted)
    ):
        across = wanted
    else:
        down = minimum(ceildiv(down, threads) * threads, maximum(down, m // _FEWEST_ROWS))
        across = maximum(across, ceildiv(threads, down))
    return _even_blocks(m, down, tile.rows), _even_blocks(n, across, tile.columns), depth


def emit(stage: Stage, epilogue: Sequence[Stage]) -> None:
    """Emits a tiled product. The stages of `epilogue` have its kept loops."""
    state = unit.current()
    tile = Tile.of(stage.target.dtype, state.vector_bytes)
    state.libraries.add(tile.library)
    *batches, m, n, k = stage.loops
    *batch_axes, row_axis, column_axis, depth_axis = stage.axes
    a, b = (factor for factor in stage.value.inputs if isinstance(factor, Load))
    a_strides = [stride_of(a.offset, axis) for axis in (row_axis, depth_axis)]
    b_strides = [stride_of(b.offset, axis) for axis in (depth_axis, column_axis)]
    block_rows, block_columns, block_depth = _blocks(stage.loops, tile)
    prepacked = (
        None if b.axes & set(batch_axes) else constants.packed(b, (k, n), b_strides, tile.columns)
    )
    # One strip uses each element just once, so it reads contiguous rows where they are.
    in_place: Any = b_strides[1] == 1 and (
        m <= tile.rows if isinstance(m, int) else to_i64(m) <= tile.rows
    )
    packs = prepacked is None and in_place is not True
    if in_place is True and prepacked is None and not state.schedule.tile_k:
        block_depth = minimum(block_depth, 32)  # few enough rows for the prefetcher to follow

    counts = (*batches, ceildiv(m, block_rows), ceildiv(n, block_columns))
    work = symbolic.product((*batches, m + 4, n, k + 16)) // (2 * tile.lanes)
    with (
        tasks.parallel(symbolic.product(counts), work) as share,
        tasks.scratch(tile.dtype, block_depth * block_columns)
        if packs
        else nullcontext() as panels,
        scf.loop(*share) as task,
    ):
        *batch, down, across = tasks.unravel(task, counts)
        top, left = down * block_rows, across * block_columns
        bottom, columns = minimum(top + block_rows, m), minimum(block_columns, n - left)
        if n % block_columns == 0:
            columns = block_columns
        steps = maximum(ceildiv(k, block_depth), 1)  # an empty sum still stores its zeros
        with scf.loop(0, steps) as step:
            start = step * block_depth
            depth = minimum(block_depth, k - start)
            corner = Lanes(
                dict(zip(batch_axes, batch, strict=True)) | {column_axis: left, depth_axis: start}
            )
            if prepacked is not None:
                right = [
                    prepacked + (left * k + start * tile.columns),
                    tile.columns,
                    k * tile.columns,
                ]
            else:
                right = [corner.address(b), b_strides[0], tile.columns]
                if packs:
                    right = _packed(tile, right, [depth, columns, *b_strides], panels, in_place)
            with scf.loop(top, bottom, tile.rows) as row:
                place, rows = corner.moved({row_axis: row}), minimum(tile.rows, bottom - row)
                pointers = [place.address(a), right[0], place.address(stage.target)]
                strides = [*a_strides, *right[1:], stride_of(stage.target.offset, row_axis)]
                call(tile.symbol("strip"), [*pointers, rows, columns, depth, *strides, step])
                if epilogue:
                    with scf.when(to_i64(steps - step).eq(1)), scf.loop(row, row + rows) as i:
                        for follower in epilogue:
                            point = dict(zip([*batch_axes, row_axis], [*batch, i], strict=True))
                            pointwise.emit_row(follower, Lanes(point), left, columns)


def _packed(
    tile: Tile, unpacked: list[Any], extent: list[Index], panels: Any, in_place: Any
) -> list[Any]:
    """Packs a block unless `in_place`. Gives its address, its depth stride and its panel stride."""
    packed = [panels, tile.columns, extent[0] * tile.columns]
    with nullcontext() if in_place is False else scf.when(~in_place):
        call(tile.symbol("pack"), [unpacked[0], *extent, panels])
    if in_place is False:
        return packed
    pointer = in_place.select(unpacked[0].address, panels.address)
    strides = [
        in_place.select(to_i64(x), to_i64(y)) for x, y in zip(unpacked[1:], packed[1:], strict=True)
    ]
    return [type(panels).at(pointer, tile.dtype), *strides]
