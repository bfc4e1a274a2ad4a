"""The hipSPARSE and cuSPARSE calls. With --hardware, the numeric tests also run on a GPU."""

import importlib.util
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import modelbuilder as mb
from tests.helpers import agree, random
from tests.sparse_cases import (
    dense_solve,
    everything,
    fromdense,
    messy,
    operands_for,
    tridiagonal,
)

jax = pytest.importorskip("jax")
jnp = jax.numpy
jax_sparse = pytest.importorskip("jax.experimental.sparse")
gpu = pytest.importorskip("modelbuilder.backends.xla.gpu")
sparse_calls = pytest.importorskip("modelbuilder.backends.xla.sparse_calls")

needs_new_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="needs a device to lower"
)
LIBRARIES = {"rocm": "hipsparse", "cuda": "cusparse"}
FORMATS = ["csr", "coo"]


def custom_calls(text):
    """Each sparse call's target, attributes, layouts, aliases and types."""
    calls = re.findall(r"custom_call @((?:hip|cu)sparse\w+)\([^)]*\) (.*)", text)
    # These two tell XLA how to shard a batch, and never reach the library.
    sharding = r"mhlo.frontend_attributes = \{.*?\}, |, sdy.sharding_rule = .*>(?=\} :)"
    return [(target, re.sub(sharding, "", rest)) for target, rest in calls]


def in_jax(format, a):
    if format == "csr":
        return jax_sparse.CSR((a.data, a.indices, a.indptr), shape=a.shape)
    return jax_sparse.COO((a.data, a.row, a.col), shape=a.shape, rows_sorted=True)


def pairs(dtype, index, platform="rocm"):
    """Each operation, as our kernel with its arguments and as JAX's function with its own."""
    for format in FORMATS:
        a = messy(format, (5, 4), 7, dtype, index)
        theirs, dense = in_jax(format, a), a.toarray()
        yield lambda a: a.toarray(), [a], getattr(jax_sparse, f"{format}_todense"), [theirs]
        convert = getattr(jax_sparse, f"{format}_fromdense")
        yield (
            lambda m, f=format: fromdense(f)(m, nnz=7, index_dtype=index), [dense],
            lambda m, f=convert: f(m, nse=7, index_dtype=index), [dense],
        )  # fmt: skip
        used = "coo" if platform == "rocm" else format  # hipSPARSE's CSR products are avoided
        theirs = in_jax(used, a.asformat(used))
        for x in operands_for(a):
            product = getattr(jax_sparse, f"{used}_{'matvec' if x.ndim == 1 else 'matmat'}")
            flip = len(x) == 5
            yield (
                lambda a, x, flip=flip: (a.T if flip else a) @ x, [a, x],
                lambda a, x, f=product, flip=flip: f(a, x, transpose=flip), [theirs, x],
            )  # fmt: skip
    system = tridiagonal(6, (2,), dtype)
    yield mb.sparse.gtsv, system, jax.lax.linalg.tridiagonal_solve, system


@needs_new_jax
@pytest.mark.parametrize(
    ("platform", "dtype", "index"),
    [
        ("rocm", np.float32, np.int32),
        ("rocm", np.complex128, np.int64),
        ("cuda", np.float64, np.int32),
    ],
)
def test_calls_equal_jaxs_own(platform, dtype, index):
    targets = set()
    with jax.enable_x64(True):
        for ours, arguments, theirs, jax_arguments in pairs(dtype, index, platform):
            lowered = jax.jit(theirs).trace(*jax_arguments).lower(lowering_platforms=(platform,))
            (expected,) = custom_calls(lowered.as_text())
            assert custom_calls(mb.kernel(ours).lower(*arguments, backend=platform)) == [expected]
            targets.add(expected[0])
    assert len(targets) == {"rocm": 7, "cuda": 9}[platform]
    assert all(target.startswith(LIBRARIES[platform]) for target in targets)


@needs_new_jax
def test_sparse_and_dense_work_share_a_program():
    layer = mb.kernel(lambda a, x, w: np.tanh(a @ x @ w))
    text = layer.lower(messy("csr", (5, 4), 7), random(4, 3), random(3, 2), backend="rocm")
    assert text.count("func.func public") == 1
    assert re.search("hipsparse_coo_matmat.*dot_general.*tanh", text, re.DOTALL)


@needs_new_jax
def test_amds_handlers_accept_the_calls(tmp_path):
    plugin = importlib.util.find_spec("jax_rocm7_plugin")
    if plugin is None or not shutil.which("cc"):
        pytest.skip("needs a C compiler and `pip install --no-deps jax-rocm7-plugin`")
    handlers = pathlib.Path(plugin.origin).with_name("_sparse.so")
    symbols = subprocess.check_output(["nm", "-D", "-u", handlers], text=True)
    source = "".join(f"int {name}() {{ return 1; }}\n" for name in re.findall(r"\bhip\w+", symbols))
    library = tmp_path / "libhipsparse.so.4"
    compiler = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    # Its own process, since neither a library nor a handler can be unloaded.
    script = [sys.executable, "-m", "tests.backends.xla.amd_handlers", library]
    root = pathlib.Path(__file__).parents[3]
    lines = subprocess.check_output(script, text=True, cwd=root).splitlines()
    *well_formed, extra_operand, wrong_attribute = lines
    assert len(well_formed) == 13
    assert all("stream" in line for line in well_formed), well_formed
    assert "Wrong number of arguments" in extra_operand
    assert "attribute" in wrong_attribute.lower()


def strict_library(target, results, **options):
    """Stands in for `jax.ffi.ffi_call`. It notes bad input, and leaves spare room as rubbish."""
    format, operation, *_ = target.split("_")[1:]

    def call(*operands, transpose=False, opaque=None):
        if format == "gtsv2":
            assert len(operands[1]) >= 3
            return jax.lax.linalg.tridiagonal_solve(*operands)
        assert all(x.size for x in operands)
        workspace = [jnp.zeros(16, np.int8)] * (opaque is not None)
        transpose = transpose or b"True" in (opaque or b"")
        if operation == "fromdense":
            return [*from_dense(*operands, *results[0].shape, results[1].dtype), *workspace]
        data, rows, columns, *x = operands
        shape = (
            (results[0].shape[0], len(x[0]))[:: -1 if transpose else 1] if x else results[0].shape
        )
        valid = True
        if format == "csr":
            valid = (columns[0] == 0) & (columns[-1] == len(data)) & (jnp.diff(columns) >= 0).all()
            rows, columns = jnp.searchsorted(columns, jnp.arange(len(data)), "right") - 1, rows
        valid &= (jnp.diff(rows * shape[1] + columns) >= 0).all()
        valid &= ((rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])).all()
        jax.debug.callback(lambda ok: CALLS.append((target, bool(ok))), valid)
        place = jnp.zeros(shape, data.dtype).at[rows, columns]
        dense = place.add(data) if x else place.set(data)
        return [(dense.T if transpose else dense) @ x[0] if x else dense, *workspace]

    def from_dense(dense, size, index):
        count = jnp.count_nonzero(dense)
        jax.debug.callback(lambda ok: CALLS.append((target, bool(ok))), count <= size)
        rows, columns = (x.astype(index) for x in jnp.nonzero(dense, size=size))
        written = jnp.arange(size) < count
        data = jnp.where(written, dense[rows, columns], np.nan)
        rows, columns = (jnp.where(written, x, 12345) for x in (rows, columns))
        if format == "coo":
            return data, rows, columns
        return data, columns, jnp.searchsorted(rows, jnp.arange(len(dense) + 1)).astype(index)

    return call


CALLS = []  # the stand-in's targets, and whether each got input that the real library could take


class Descriptors:
    def __getattr__(self, name):
        return lambda *arguments: (16, repr((name, *arguments)).encode())


@pytest.fixture(params=["stand-in", "device"])
def backend(request, monkeypatch):
    if request.param == "device":
        if not request.config.getoption("--hardware") or jax.default_backend() != "gpu":
            pytest.skip("needs a GPU and --hardware")
        yield "rocm" if "rocm" in str(jax.devices()[0]).lower() else "cuda"
        return
    monkeypatch.setattr(gpu.Vendor, "_device", lambda self: jax.devices("cpu")[0])
    monkeypatch.setattr("jaxlib.gpu_sparse._hipsparse", Descriptors())
    monkeypatch.setattr(jax.ffi, "ffi_call", strict_library)
    CALLS.clear()
    yield "rocm"
    assert all(ok for _, ok in CALLS), CALLS


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "index", "nnz"),
    [
        pytest.param("f4", "i4", 30, marks=pytest.mark.smoke),
        ("f8", "i8", 30), ("c8", "i4", 30), ("c16", "i8", 30), ("f4", "i4", 0), ("i4", "i4", 30),
    ],
)  # fmt: skip
def test_numerics(backend, format, dtype, index, nnz):
    a = messy(format, (9, 7), nnz, np.dtype(dtype), index)
    agree(everything, a, *operands_for(a), backends=[backend])


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_fromdense_with_spare_room(backend, format):
    def round_trip(m, x):
        a = fromdense(format)(m, nnz=20)
        return a, a.toarray(), a @ x

    agree(round_trip, messy(format, (5, 6), 9).toarray(), random(6), backends=[backend])


@pytest.mark.parametrize("n", [1, 2, 20])
def test_gtsv(backend, n):
    agree(mb.sparse.gtsv, *tridiagonal(n, (3,), np.float64), twin=dense_solve, backends=[backend])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "name", "value"), [("csr", "indices", 9), ("csr", "indptr", -7), ("coo", "row", -1)]
)
def test_bad_input_raises_and_never_reaches_the_library(backend, format, name, value):
    a = scipy.sparse.eye_array(3, format=format)
    getattr(a, name)[1] = value
    with pytest.raises((mb.BoundsError, mb.ShapeError)):
        mb.kernel(everything, backend=backend)(a, *operands_for(a))
    with pytest.raises(mb.ShapeError, match="3 nonzeros"):
        mb.kernel(lambda m: fromdense(format)(m, nnz=2), backend=backend)(np.eye(3))


@pytest.mark.skipif(not sparse_calls._NEEDS_DESCRIPTORS, reason="this JAX has none to compare with")
def test_descriptors_of_older_jax_equal_its_own(monkeypatch):
    monkeypatch.setattr(gpu.Vendor, "_device", lambda self: jax.devices("cpu")[0])
    monkeypatch.setattr("jaxlib.gpu_sparse._hipsparse", Descriptors())
    monkeypatch.setattr(jax_sparse._lowerings, "jaxlib_extension_version", 0, raising=False)
    for ours, arguments, theirs, jax_arguments in pairs(np.complex64, np.int32):
        lowered = jax.jit(theirs).trace(*jax_arguments).lower(lowering_platforms=("rocm",))
        (expected,) = custom_calls(lowered.as_text())
        assert custom_calls(mb.kernel(ours).lower(*arguments, backend="rocm")) == [expected]


@pytest.mark.smoke
@pytest.mark.parametrize("platform", LIBRARIES)
def test_without_a_device(platform, monkeypatch):
    if jax.default_backend() == "gpu":
        pytest.skip("there is a GPU")
    product, arguments = (
        mb.kernel(lambda a, x: a @ x, backend=platform),
        (messy("csr", (3, 3), 4), random(3)),
    )
    with pytest.raises(
        mb.BackendError, match=rf"(?s)no {platform} device.*pip install 'jax\[{platform}"
    ):
        product(*arguments)
    monkeypatch.setattr(sparse_calls, "_NEEDS_DESCRIPTORS", True)
    with pytest.raises(mb.BackendError, match=r"Use JAX 0\.12"):
        product.lower(*arguments)
