"""Generated GPU kernels: static figures of their code, and races if this machine has a GPU."""

import collections
import functools
import re

import numpy as np

import modelbuilder as mb
from modelbuilder.backends.gpu import program, simulator
from modelbuilder.backends.gpu.native import codegen
from modelbuilder.backends.gpu.native.chips import AMD, Chip
from modelbuilder.backends.gpu.native.layout import Layout
from modelbuilder.backends.interpreter import gpu, machine
from modelbuilder.ir import mlir
from modelbuilder.ir.walking import RuleTable

from .harness import Figure, Race, random, with_jax

ROWS, COLUMNS = 4096, 1024
WARP, SECTOR_BYTES = 32, 32  # threads that load together, and the least that memory delivers


def bias_tanh(xp, x, bias):
    return xp.tanh(x + bias)


def softmax(xp, x, bias):
    e = xp.exp(x + bias - (x + bias).max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(xp, x, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) + bias


FUSED = {"bias-tanh": bias_tanh, "softmax": softmax, "layer norm": layer_norm}


@functools.cache
def lowered(function) -> program.Program:
    specs = mb.spec((ROWS, COLUMNS), np.float32), mb.spec((COLUMNS,), np.float32)
    text = mb.kernel(lambda x, bias: function(np, x, bias)).mlir(*specs)
    module = mlir.ir.Module.parse(text, mlir.new_context())
    (found,) = program.Prepared(module, lambda found: found).values()
    return found


def kernel_count(function) -> Figure:
    return Figure(len(lowered(function).kernels), " kernel", 1)


def spills(function) -> Figure:
    layouts = list(map(Layout, lowered(function).kernels.values()))
    text = "".join(codegen.assembly(x, Chip(AMD, arch)) for x in layouts for arch in AMD.archs)
    stack = sum(map(int, re.findall(r"\.private_segment_fixed_size: +(\d+)", text)))
    registers = max(map(int, re.findall(r"\.vgpr_count: +(\d+)", text)))
    return Figure(
        stack, " bytes", 0, f"at most {registers} vector registers, on the four AMD targets"
    )


def bytes_fetched(function) -> Figure:
    """What a warp's loads and stores move, over what they use, in one simulated workgroup."""
    places, turns = collections.defaultdict(set), collections.Counter()

    def noting(rule):
        def noted(thread, op, *operands):
            if isinstance(op.operands[-2].owner, mlir.ir.Block):  # an argument, in global memory
                me = thread.places["gpu.thread_id"][0]
                turns[op, me] += 1
                places[op, turns[op, me], me // WARP].add(4 * int(operands[-1]))
            return rule(thread, op, *operands)

        return noted

    host = simulator.Host(lowered(function))
    accesses = RuleTable({x: noting(machine.RULES[x]) for x in ("memref.load", "memref.store")})
    for kernel in host.kernels.values():
        settings = machine.Machine({}, {})
        settings.tables = accesses, *host.tables
        memories = [np.ones(ROWS * COLUMNS, np.float32) for _ in mlir.body(kernel).arguments]
        with np.errstate(all="ignore"), kernel.context:
            gpu.Grid(kernel, settings, (2**16 - 1, 1, 1)).run_workgroup((1, 0, 0), memories)
    moved = sum(len({at // SECTOR_BYTES for at in found}) for found in places.values())
    least = sum(-(-4 * len(found) // SECTOR_BYTES) for found in places.values())
    return Figure(moved / least, "x the least", 1, f"in sectors of {SECTOR_BYTES} bytes")


def _platform() -> str:
    import jax

    if jax.default_backend() != "gpu":
        raise ModuleNotFoundError(name="JAX's plugin for a GPU")
    return "rocm" if "rocm" in str(jax.devices()[0]).lower() else "cuda"


def against_jax(function) -> Race:
    import jax.numpy as jnp

    ours = mb.kernel(lambda x, bias: function(np, x, bias), backend=_platform(), kernels="all")
    args = random(ROWS, COLUMNS), random(COLUMNS)
    peers = {"JAX": with_jax(functools.partial(function, jnp), *args)}
    return Race(with_jax(ours, *args), peers, target=1)


def escape_time(re, im):
    x = y = 0.0
    for step in range(200):
        x, y = x * x - y * y + re, 2 * x * y + im
        if x * x + y * y > 4:
            return step
    return 200


def mandelbrot(re, im):
    out = np.empty((len(im), len(re)), np.int32)
    for i in mb.prange(len(im)):
        for j in mb.prange(len(re)):
            out[i, j] = escape_time(re[j], im[i])
    return out


def against_numba() -> Race:
    if _platform() != "cuda":
        raise ModuleNotFoundError(name="JAX's plugin for CUDA")
    from numba import cuda

    steps = cuda.jit(device=True)(escape_time)

    @cuda.jit
    def theirs(re, im, out):
        j, i = cuda.grid(2)
        out[i, j] = steps(re[j], im[i])

    axes = np.linspace(-2, 0.5, COLUMNS), np.linspace(-1, 1, ROWS)
    arrays = [cuda.to_device(x) for x in (*axes, np.empty((ROWS, COLUMNS), np.int32))]

    def launch():
        theirs[(COLUMNS // 64, ROWS), (64, 1)](*arrays)
        cuda.synchronize()
        return arrays[-1]

    def check(found, expected):  # Numba fuses multiplies and adds, which shows near the edge
        assert (np.asarray(found) == np.asarray(expected)).mean() > 0.99

    ours = with_jax(mb.kernel(mandelbrot, backend="cuda"), *axes)
    return Race(ours, {"Numba": launch}, target=1, check=check)


_MEASURES = {
    "kernels": kernel_count, "spills": spills, "bytes moved": bytes_fetched, "on a GPU": against_jax
}  # fmt: skip
BENCHMARKS = {
    f"GPU {name} {ROWS}x{COLUMNS}, {what}": functools.partial(measure, function)
    for what, measure in _MEASURES.items()
    for name, function in FUSED.items()
} | {"GPU Mandelbrot, on a GPU": against_numba}
