"""Our dense layer against the same layer in Pallas, by the bundles that the compiler schedules.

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

SIZE = 4096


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


def count_bundles(topology: str, precision: str) -> tuple[int, int, tuple[int, ...]]:
    """Ours, Pallas's, and the blocks. libtpu reads its flags once, so this needs a new process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = (
            f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final_bundles"
        )
        shapes = [(SIZE, SIZE), (SIZE, SIZE), (1, SIZE)]
        specs = [mb.spec(shape, np.float32) for shape in shapes]
        options = {"backend": "tpu", "topology": topology, "precision": precision}
        mb.kernel(layer).compile(*specs, **options)
        text = mb.kernel(layer).lower(*specs, **options)
        grid = re.search(r"iteration_bounds = array<i64: (\d+), (\d+), (\d+)>", text).groups()
        rows, columns, inner = (SIZE // int(steps) for steps in grid)
        theirs = pallas_layer(rows, inner, columns, precision)
        device.compile(theirs, [(s, np.float32) for s in shapes], device.described(topology), [])
        return _bundles(folder, "layer_1"), _bundles(folder, "pallas"), (rows, inner, columns)


def _bundles(folder: str, kernel: str) -> int:
    (report,) = pathlib.Path(folder).glob(f"*-{kernel}*schedule-analysis_final_bundles.txt")
    return int(re.search(r"total scheduled bundles:\s*(\d+)", report.read_text())[1])


def against_pallas(topology: str, precision: str) -> Figure:
    ours, theirs, blocks = in_new_process(count_bundles, topology, precision)
    detail = f"{ours} bundles against {theirs}, in blocks of {'x'.join(map(str, blocks))}"
    return Figure(ours / theirs, "x Pallas", 1.05, detail)


BENCHMARKS = {
    f"TPU {chip} dense layer {SIZE}, {precision}, bundles": functools.partial(
        against_pallas, f"{chip}:2x2", precision
    )
    for chip in ("v5e", "v6e")
    for precision in ("float32", "bfloat16")
}
