"""The simulator shows the faults that the real compiler lets through."""

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends.tpu.simulator import simulate
from modelbuilder.ir import mlir
from tests.helpers import random, refuses

REF, BLOCK = "memref<8x128xf32>", "vector<8x128xf32>"


def run(x, stored="%x", row=0, block="%i", rows=16):
    """Two steps, each of which stores a block of the input, or of scratch memory."""
    text = f"""
    func.func @main(%i: i32, %in: {REF}, %out: {REF}, %scratch: {REF}) attributes {{
        iteration_bounds = array<i64: 2>,
        window_params = [{{transform_indices = @source}}, {{transform_indices = @target}}]}} {{
      %zero = arith.constant 0 : index
      %row = arith.constant {row} : index
      %x = vector.load %in[%row, %zero] : {REF}, {BLOCK}
      %fresh = vector.load %scratch[%zero, %zero] : {REF}, {BLOCK}
      %unwritten = vector.load %out[%zero, %zero] : {REF}, {BLOCK}
      vector.store {stored}, %out[%zero, %zero] : {REF}, {BLOCK}
      return
    }}
    func.func @source(%i: i32) -> (i32, i32) {{
      %zero = arith.constant 0 : i32
      %twice = arith.addi %i, %i : i32
      return {block}, %zero : i32, i32
    }}
    func.func @target(%i: i32) -> (i32, i32) {{
      %zero = arith.constant 0 : i32
      return %i, %zero : i32, i32
    }}"""
    module = mlir.ir.Module.parse(text, mlir.new_context())
    return simulate(module, [x], [((rows, 128), np.dtype(np.float32))])[0]


def test_padding_and_blocks_never_visited_are_nan():
    x = random(13, 100)
    expected = np.full((24, 128), np.nan, np.float32)
    expected[:13, :100] = x
    np.testing.assert_array_equal(run(x, rows=24), expected)


@pytest.mark.parametrize("stored", ["%fresh", "%unwritten"])
def test_uninitialised_memory_is_nan(stored):
    assert np.isnan(run(random(16, 128), stored)).all()


def test_a_load_past_its_window_raises():
    with pytest.raises(mb.BoundsError, match="index 8 is out of bounds"):
        run(random(16, 128), row=1)


def test_a_window_past_its_array_raises():
    with pytest.raises(mb.BoundsError, match=r"block \[2, 0\]"):
        run(random(16, 128), block="%twice")


def test_an_operand_of_the_wrong_dtype_raises():
    with pytest.raises(mb.BackendError, match="cannot be a window onto i32"):
        run(random(16, 128, dtype=np.int32))


def test_an_unchecked_kernel_is_caught_at_its_line():
    backends = {"tpu": {"simulate": True, "bounds_check": False}}
    refuses(mb.BoundsError, "index 9", lambda x, i: x[i] + 1, random(8, 128), 9, backends=backends)


FAR, NEAR, DONE = 'memref<16x128xf32, "any">', 'memref<8x128xf32, "vmem">', 'memref<i32, "sem">'
PART = 'memref<8x128xf32, "any">'
STEPS = {
    "start": f'"tpu.enqueue_dma"(%part, %near, %done) : ({PART}, {NEAR}, {DONE}) -> ()',
    "wait": f'"tpu.wait_dma2"(%done, %part, %near) : ({DONE}, {PART}, {NEAR}) -> ()',
    "read": f"""%x = vector.load %near[%zero, %zero] : {NEAR}, {BLOCK}
                vector.store %x, %out[%zero, %zero] : {REF}, {BLOCK}""",
    "reach": f"%y = vector.load %far[%zero, %zero] : {FAR}, {BLOCK}",
}


def copied(x, steps, row=8):
    body = "\n".join(STEPS[step] for step in steps.split())
    text = f"""
    func.func @main(%far: {FAR}, %out: {REF}, %near: {NEAR}, %done: {DONE}) {{
      %zero = arith.constant 0 : index
      %row = arith.constant {row} : i32
      %column = arith.constant 0 : i32
      %part = "tpu.memref_slice"(%far, %row, %column) : ({FAR}, i32, i32) -> {PART}
      {body}
      return
    }}"""
    module = mlir.ir.Module.parse(text, mlir.new_context())
    return simulate(module, [x], [((8, 128), np.dtype(np.float32))])[0]


def test_a_dma_arrives_when_it_is_waited_for():
    np.testing.assert_array_equal(copied(x := random(16, 128), "start wait read"), x[8:])


@pytest.mark.parametrize(
    ("match", "steps", "row"),
    [
        ("does not wait", "start read wait", 8),
        ("does not wait", "start start", 8),
        ("nothing waits", "start", 8),
        ("has not started", "wait", 8),
        ("only DMA", "reach", 8),
        ("whole tiles", "start wait", 3),
        ("out of bounds", "start wait", 16),
    ],
)
def test_a_misused_dma_raises(match, steps, row):
    with pytest.raises(mb.ModelBuilderError, match=match):
        copied(random(16, 128), steps, row)
