"""What has not been through the real compiler has the form that Pallas gives to the same thing.

Both are read back from the custom calls that JAX makes of them, so no libtpu is needed.
"""

import base64
import re

import numpy as np
import pytest

import modelbuilder as mb

jax = pytest.importorskip("jax")
pl = pytest.importorskip("jax.experimental.pallas")
pltpu = pytest.importorskip("jax.experimental.pallas.tpu")

CALL = re.compile(r"@tpu_custom_call.*?body\\22: ?\\22(.*?)\\22")


def operations(stablehlo):
    """Every op of the last kernel in a program."""
    from jax.experimental.mosaic.dialects import tpu
    from jax.interpreters import mlir
    from jaxlib.mlir import ir

    def inside(op):
        for block in (block for region in op.regions for block in region.blocks):
            for inner in block.operations:
                yield inner.operation
                yield from inside(inner.operation)

    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    tpu.register_dialect(context)
    module = ir.Module.parse(base64.b64decode(CALL.findall(stablehlo)[-1]), context)
    yield from inside(module.operation)


def forms(stablehlo, *names):
    """The attributes and types of these ops. A ref with no memory space is in VMEM."""
    found = set()
    for op in operations(stablehlo):
        name = op.name.removeprefix("stable_mosaic.")
        attributes = {key: str(op.attributes[key]) for key in op.attributes}
        if "window_params" in attributes:
            name, kept = "main", ("function_type", "iteration_bounds", "scalar_prefetch")
            windows = re.findall(r"\{\}|window_bounds = array<.*?>", attributes["window_params"])
            attributes = {key: attributes[key] for key in (*kept, "scratch_operands")}
            attributes["windows"] = windows
        if name.rstrip("2") in names:
            text = f"{name} {attributes} {[str(x.type) for x in (*op.operands, *op.results)]}"
            found.add(text.replace(", #tpu.memory_space<vmem>", ""))
    assert {text.split()[0].rstrip("2") for text in found} == {*names}
    return found


def pallas(function, *shapes):
    specs = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    return jax.jit(function).trace(*specs).lower(lowering_platforms=("tpu",)).as_text()


@pytest.fixture
def ours(launched):
    def lowered(function, *shapes, **options):
        mb.kernel(function).lower(*(mb.spec(*x) for x in shapes), backend="tpu", **options)
        return launched.stablehlo

    return lowered


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_dma_in_place_beside_a_window(ours, dtype):
    def update(large, x):
        for i in mb.range(len(x) // 16):
            row = i * i % 4096 * 16
            large[row : row + 16] += x[16 * i : 16 * i + 16]

    def kernel(_, x, large, *scratch):
        *_, staged, done = scratch
        part = large.at[pl.ds(pl.multiple_of(pl.program_id(0) ** 2 % 4096 * 16, 16), 16)]
        pltpu.async_copy(part, staged, done).wait()
        staged[...] += x[...]
        pltpu.async_copy(staged, part, done).wait()

    shapes, anywhere = [((65536, 512), dtype)] * 2, pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(*shapes[1]),
        grid=(4096,),
        in_specs=[anywhere, pl.BlockSpec((16, 512), lambda i: (i, 0))],
        out_specs=anywhere,
        scratch_shapes=[
            *(pltpu.VMEM((16, 512), x) for x in dict.fromkeys([np.float32, dtype])),
            pltpu.SemaphoreType.DMA,
        ],
        input_output_aliases={0: 0},
    )
    names = "main", "tpu.memref_slice", "tpu.enqueue_dma", "tpu.wait_dma"
    mine, theirs = ours(update, *shapes), pallas(call, *shapes)
    assert forms(mine, *names) == forms(theirs, *names)
    assert "output_operand_aliases" in mine


def test_windows_that_follow_prefetched_ids(ours):
    def kernel(ids, page, out):
        out[...] = page[...]

    table, block = ((8192, 16, 128), np.float32), (1, 16, 128)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(50, 1, 1),
        in_specs=[pl.BlockSpec(block, lambda i, j, k, ids: (ids[i], j, k))],
        out_specs=pl.BlockSpec(block, lambda i, j, k, ids: (i, j, k)),
    )
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((50, 16, 128), np.float32), grid_spec=grid)
    shapes, names = [((50,), np.int32), table], ("main", "memref.load", "vector.load")
    mine = ours(lambda ids, table: table[ids], *shapes)
    assert forms(mine, *names) == forms(pallas(call, *shapes), *names)


def test_a_product_of_int8(ours):
    def kernel(a, b, out):
        factors = (x[...].astype(np.int8) for x in (a, b))
        out[...] = jax.numpy.dot(*factors, preferred_element_type=np.int32)

    shapes, names = [(64, 256), (256, 128)], ("arith.trunci", "tpu.matmul")
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((64, 128), np.int32))
    mine = ours(lambda a, b: np.matmul(a, b, dtype=np.int32), *((x, np.int8) for x in shapes))
    assert forms(mine, *names) == forms(pallas(call, *((x, np.int32) for x in shapes)), *names)


def test_attention_has_the_products_and_reductions_of_flash_attention(ours, launched):
    from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention

    mine = ours(lambda q, k, v: mb.nn.attention(q, k, v), *[((4096, 128), jax.numpy.bfloat16)] * 3)
    steps = re.search(r"iteration_bounds = array<i64: (\d+), (\d+)>", launched[0].text()).groups()
    queries, keys = (4096 // int(count) for count in steps)
    sizes = BlockSizes(block_q=queries, block_k_major=keys, block_k=keys, block_b=1)
    theirs = pallas(
        lambda q, k, v: flash_attention(q, k, v, block_sizes=sizes),
        *[((1, 1, 4096, 128), np.float32)] * 3,
    )

    def shapes(text):
        """Our products are of float32 in full, and Pallas's leave the matrix unit to round."""
        found = forms(text, "tpu.matmul", "vector.multi_reduction")
        return {re.sub(r"'precision': '.*?', ", "", x).replace("bf16", "f32") for x in found}

    assert shapes(mine) == shapes(theirs)
