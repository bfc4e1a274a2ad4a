"""ModelRunner and `interpret`."""

import ctypes
import gc
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, random

on_each = pytest.mark.parametrize("backend", BACKENDS)
Unary = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)

MATMUL = """
func.func @matmul(%a: memref<?x5xf32>, %b: memref<5x3xf32>, %c: memref<?x3xf32>) {
  linalg.matmul ins(%a, %b : memref<?x5xf32>, memref<5x3xf32>) outs(%c : memref<?x3xf32>)
  return
}"""


def product(config=None):
    b = mb.ModelBuilder()
    x, w, out = (b.get_memref_type(shape, b.f32) for shape in [(-1, 5), (5, 3), (-1, 3)])
    with b.scope(b.make_function("matmul", [], [x, w, out], config)) as (x, w, out):
        out += x @ w
    return b


def require_product(runner):
    x, w, out = random(4, 5), random(5, 3), np.ones((4, 3), "f4")
    assert runner.invoke("matmul", x, w, out) is None
    np.testing.assert_allclose(out, 1 + x @ w, atol=1e-5)


def caller_of(name):
    b = mb.ModelBuilder()
    with b.scope(b.make_function("f", [b.f32], [b.f32])) as (x,):
        b.ret(b.emit_call_to_registered_symbol(name, [b.f32], [x]))
    return b


@on_each
@pytest.mark.smoke
def test_a_builder_a_module_or_text(backend):
    before = str(b := product())
    for source in (b, b.module, before, MATMUL):
        require_product(mb.ModelRunner(source, backend))
    assert str(b) == before


@on_each
def test_parsed_text_checks_that_sizes_agree(backend):
    with pytest.raises(mb.ShapeError):
        mb.ModelRunner(MATMUL, backend).invoke("matmul", random(4, 5), random(5, 3), random(2, 3))


@on_each
def test_compiling_again_sees_new_functions(backend):
    (runner := mb.ModelRunner(b := product(), backend)).compile()
    with b.scope(b.make_function("one", [b.i32])):
        b.ret(1)
    with pytest.raises(mb.BackendError, match=r"(?s)no function 'one'.*are: matmul"):
        runner.invoke("one")
    runner.compile()
    assert runner.invoke("one") == 1


@on_each
def test_one_runner_in_several_threads(backend):
    runner = mb.ModelRunner(product(), backend)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(require_product, [runner] * 16))


def attributes_in_llvm(config):
    text = mb.ModelRunner(product(config)).lower(stage="llvm")
    groups = re.findall(r"^define .*matmul.* (#\d+)", text, re.MULTILINE)
    return " ".join(re.search(f"attributes {group} = (.*)", text)[1] for group in groups), text


def test_function_attributes_reach_llvm():
    config = mb.FuncConfig(True, prefer_avx512=True, target_cpu="generic", emit_c_interface=True)
    (attributes, text), (plain, plain_text) = attributes_in_llvm(config), attributes_in_llvm(None)
    for wanted in ("noinline", '"prefer-vector-width"="512"', '"target-cpu"="generic"'):
        assert wanted in attributes
        assert wanted not in plain
    assert "_mlir_ciface_matmul" in text
    assert "_mlir_ciface_matmul" not in plain_text
    require_product(mb.ModelRunner(product(config)))


@pytest.mark.parametrize(
    "options",
    [
        mb.CompilationOptions(llvm_opt_level=0, llc_opt_level=0),
        mb.CompilationOptions(contraction_lowering="dot"),
        mb.CompilationOptions(contraction_lowering="outerproduct"),
        mb.CompilationOptions(pipeline="canonicalize,cse"),
    ],
)
def test_options_keep_the_result(options):
    (runner := mb.ModelRunner(product())).compile(options)
    require_product(runner)


def test_options_change_the_code():
    def code(**options):
        (runner := mb.ModelRunner(product())).compile(mb.CompilationOptions(**options))
        return runner.lower(stage="asm")

    assert len({code(), code(llvm_opt_level=0), code(llc_opt_level=0)}) == 3
    assert code(contraction_lowering="dot") != code(contraction_lowering="outerproduct")
    with pytest.raises(mb.BackendError, match="no-such-pass"):
        code(pipeline="no-such-pass")


@on_each
def test_registered_symbols_are_kept_alive_and_apart(backend):
    runners = [mb.ModelRunner(caller_of("hook"), backend) for _ in range(2)]
    for number, runner in enumerate(runners):
        runner.compile(symbols={"hook": Unary(lambda x, number=number: x + number)})
    gc.collect()
    assert [runner.invoke("f", 1.5) for runner in runners] == [1.5, 2.5]


@on_each
def test_a_symbol_overrides_the_process(backend):
    runner = mb.ModelRunner(caller_of("tanhf"), backend)
    assert runner.invoke("f", 30.0) == 1
    runner.compile(symbols={"tanhf": Unary(lambda x: -x)})
    assert runner.invoke("f", 30.0) == -30


@on_each
@pytest.mark.parametrize(
    ("symbols", "match"),
    [
        ({}, "'hook' was not found"),
        ({"hook": abs}, "must be a ctypes function"),
        ({"hook": ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs)}, "does not match"),
    ],
)
def test_bad_symbols(backend, symbols, match):
    runner = mb.ModelRunner(caller_of("hook"), backend)
    with pytest.raises(mb.BackendError, match=match):
        runner.compile(symbols=symbols)
        runner.invoke("f", 1.0)


@on_each
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_runtime_libraries(backend, tmp_path):
    (tmp_path / "fill.c").write_text("""
        typedef struct { float *base, *data; long offset, size, stride; } Row;
        void fill(float *base, float *data, long offset, long size, long stride, float x) {
          for (long i = 0; i < size; i++) data[offset + i * stride] = x;
        }
        float _mlir_ciface_last(Row *r) { return r->data[r->offset + (r->size - 1) * r->stride]; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "fill.c", "-o", "fill.so"], cwd=tmp_path, check=True)
    b = mb.ModelBuilder()
    row = b.get_memref_type([-1], b.f32)
    last = b.make_function(
        "last", [b.f32], [row], mb.FuncConfig(decl_only=True, emit_c_interface=True)
    )
    with b.scope(b.make_function("f", [b.f32], [row])) as (x,):
        b.emit_call_to_registered_symbol("fill", [], [x[1::2], b.constant_f32(7)])
        b.ret(b.call(last, x))
    (runner := mb.ModelRunner(b, backend)).compile(runtime_libraries=[tmp_path / "fill.so"])
    x = np.zeros(4, "f4")
    assert runner.invoke("f", x) == 7
    assert x.tolist() == [0, 7, 0, 7]
    with pytest.raises(mb.BackendError, match="cannot load"):
        runner.compile(runtime_libraries=tmp_path / "absent.so")


def read_only(array):
    array.flags.writeable = False
    return array


@on_each
@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        (lambda x, w, out: (x, w), mb.TraceError, "takes 3 arguments .* but got 2"),
        (lambda x, w, out: (x, w, out, x), mb.TraceError, "but got 4"),
        (lambda x, w, out: (x.astype(float), w, out), mb.TraceError, r"must be f32\[\?, 5\]"),
        (lambda x, w, out: (x.tolist(), w, out), mb.TraceError, "but is list"),
        (lambda x, w, out: (x, None, out), mb.TraceError, "argument 1"),
        (lambda x, w, out: (x, w.T, out), mb.ShapeError, r"but is f32\[3, 5\]"),
        (lambda x, w, out: (x[0], w, out), mb.ShapeError, r"but is f32\[5\]"),
        (lambda x, w, out: (x[1:], w, out), mb.ShapeError, "3"),
        (lambda x, w, out: (x, w, read_only(out)), mb.ShapeError, "read-only"),
        (lambda x, w, out: (x, out, out), mb.ShapeError, "overlaps"),
    ],
)
def test_wrong_arguments(backend, change, error, match):
    out = np.ones((5, 3), "f4")
    with pytest.raises(error, match=match) as caught:
        mb.ModelRunner(product(), backend).invoke(
            "matmul", *change(random(5, 5), random(5, 3), out)
        )
    assert caught.value.where.file == __file__
    assert (out == 1).all()


def test_bad_modules():
    with pytest.raises(mb.BackendError, match="cannot parse"):
        mb.ModelRunner("func.func @f(")
    with pytest.raises(mb.TraceError, match="not int"):
        mb.ModelRunner(3)
    with pytest.raises(mb.BackendError, match="no back end called 'gpu'"):
        mb.ModelRunner(MATMUL, "gpu")
    with pytest.raises(mb.BackendError, match="does not take these options"):
        mb.ModelRunner(MATMUL, speed=11).compile()
    f = (b := mb.ModelBuilder()).make_function("forgotten")
    with pytest.raises(mb.BackendError, match="'forgotten' has no body"):
        mb.ModelRunner(b).compile()
    with pytest.raises(mb.TraceError, match="has no body"):
        mb.interpret(f)


def test_custom_rules_add_and_replace():
    text = """func.func @f(%x: i32) -> i32 {
      %y = math.ctpop %x : i32
      %z = arith.addi %y, %x : i32
      return %z : i32
    }"""
    rules = {"math.ctpop": lambda op, x: [np.int32(int(x).bit_count())]}
    assert mb.ModelRunner(text, "interpreter", custom_rules=rules).invoke("f", 7) == 10
    runner = mb.ModelRunner(text)
    f = runner.module.body.operations[0]
    rules["arith.addi"] = lambda op, a, b: [a * b]
    assert mb.interpret(f, 7, custom_rules=rules) == [21]
    with pytest.raises(mb.UnsupportedError, match=r"no rule for math\.ctpop"):
        mb.interpret(f, 7)


@pytest.mark.parametrize("backend", ["interpreter", "cpu", "xla"])
def test_a_module_with_affine_ops_runs_and_is_left_as_it_is(backend):
    text = """func.func @f(%i: index) -> index {
      %j = affine.min affine_map<(i) -> (i floordiv 3, 7)>(%i)
      return %j : index
    }"""
    module = mb.ModelRunner(text).module
    runner = mb.ModelRunner(module, backend)
    assert [runner.invoke("f", i) for i in (-4, 100)] == [-2, 7]
    assert "affine.min" in str(module)
