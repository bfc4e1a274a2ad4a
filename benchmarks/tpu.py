"""Our dense layer and attention against Pallas's, by the bundles that the compiler schedules.

A bundle is one cycle's instructions. The count is static and covers one step of the grid, so the
two kernels have equal blocks and precision. No TPU runs either of them.
"""

import functools
import os
import pathlib
import re
import tempfile

import numpy as np

import modelbuilder as mb
from modelbuilder.backends.tpu import device

from .harness import Figure, in_new_process

SIZE, HEAD = 4096, 128


def layer(x, w, bias):
    return mb.nn.dense(x, w, bias)


def pallas_layer(rows: int, inner: int, columns: int, precision: str):
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(x, w, bias, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        a, b = x[...].astype(precision), w[...].astype(precision)
        exactness = "highest" if precision == "float32" else None
        total[...] += jnp.dot(a, b, precision=exactness, preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == SIZE // inner - 1)
        def _():
            out[...] = jnp.tanh(total[...] + bias[...])

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((SIZE, SIZE), jnp.float32),
        grid=(SIZE // rows, SIZE // columns, SIZE // inner),
        in_specs=[
            pl.BlockSpec((rows, inner), lambda i, j, k: (i, k)),
            pl.BlockSpec((inner, columns), lambda i, j, k: (k, j)),
            pl.BlockSpec((1, columns), lambda i, j, k: (0, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        name="pallas",
    )


def attention(q, k, v):
    return mb.nn.attention(q, k, v)


def _grid(function, shapes, options) -> list[int]:
    text = mb.kernel(function).lower(*(mb.spec(x, np.float32) for x in shapes), **options)
    return [*map(int, re.search(r"iteration_bounds = array<i64: ([\d, ]+)>", text)[1].split(","))]


def layers(options):
    """Our function, Pallas's with the same blocks, the shapes of the arguments, and the blocks."""
    shapes = [(SIZE, SIZE), (SIZE, SIZE), (1, SIZE)]
    rows, columns, inner = (SIZE // steps for steps in _grid(layer, shapes, options))
    blocks = rows, inner, columns
    return layer, pallas_layer(*blocks, options["precision"]), shapes, blocks


def attentions(options):
    from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention

    shapes = [(SIZE, HEAD)] * 3
    queries, keys = (SIZE // steps for steps in _grid(attention, shapes, options))
    sizes = BlockSizes(block_q=queries, block_k_major=keys, block_k=keys, block_b=1)

    def theirs(*arrays):
        heads = (x[None, None] for x in arrays)
        return flash_attention(*heads, sm_scale=HEAD**-0.5, block_sizes=sizes)

    return attention, theirs, shapes, (queries, keys)


def count_bundles(pair, topology: str, precision: str) -> tuple[int, int, tuple[int, ...]]:
    """Ours, Pallas's, and the blocks. libtpu reads its flags once, so this needs a new process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = (
            f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final_bundles"
        )
        chip = device.described(topology)
        options = {"backend": "tpu", "topology": topology, "precision": precision}
        ours, theirs, shapes, blocks = pair(options)
        mb.kernel(ours).compile(*(mb.spec(shape, np.float32) for shape in shapes), **options)
        device.compile(theirs, [(shape, np.float32) for shape in shapes], chip, [])
        names = f"{ours.__name__}_1", "pallas" if ours is layer else "flash_attention"
        return _bundles(folder, names[0]), _bundles(folder, names[1]), blocks


def _bundles(folder: str, kernel: str) -> int:
    (report,) = pathlib.Path(folder).glob(f"*-{kernel}*schedule-analysis_final_bundles.txt")
    return int(re.search(r"total scheduled bundles:\s*(\d+)", report.read_text())[1])


def against_pallas(pair, topology: str, precision: str, limit: float) -> Figure:
    ours, theirs, blocks = in_new_process(count_bundles, pair, topology, precision)
    detail = f"{ours} bundles against {theirs}, in blocks of {'x'.join(map(str, blocks))}"
    return Figure(ours / theirs, "x Pallas", limit, detail)


BENCHMARKS = {
    f"TPU {chip} dense layer {SIZE}, {precision}, bundles": functools.partial(
        against_pallas, layers, f"{chip}:2x2", precision, 1.05
    )
    for chip in ("v5e", "v6e")
    for precision in ("float32", "bfloat16")
} | {
    # Pallas's kernel leaves the matrix unit to round its factors.
    f"TPU {chip} attention {SIZE}, bundles": functools.partial(
        against_pallas, attentions, f"{chip}:2x2", "bfloat16", 1.1
    )
    for chip in ("v5e", "v6e")
}
