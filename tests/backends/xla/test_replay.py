import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings

import modelbuilder as mb
from examples.cholesky import cholesky, positive_definite
from modelbuilder.ir import scalar_ops
from tests import helpers
from tests.helpers import random
from tests.programs import programs

jax = pytest.importorskip("jax")
xla = pytest.importorskip("modelbuilder.backends.xla")

INDICES = np.array([3, -1, 0, 3])


def agree(*args, **options):
    return helpers.agree(*args, backends=["xla"], **options)


def refuses(*args):
    return helpers.refuses(*args, backends=["xla"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f4"])
def test_every_ufunc_at_awkward_values(dtype):
    values = [0, 1, -1, 2, 7, -7, 63, 100]
    if np.dtype(dtype).kind == "f":
        values += [-0.0, 0.5, -2.5, np.inf, -np.inf, np.nan]
    x = np.array(values).astype(dtype)
    if x.dtype.kind in "iu":
        x = np.append(x, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))

    def results(x):
        found = {}
        for name in scalar_ops.RULES:
            ufunc = getattr(np, name, None) or getattr(scipy.special, name)
            y = x & 127 if name == "power" and x.dtype.kind == "i" else x
            try:
                ufunc.resolve_dtypes((*[x.dtype] * ufunc.nin, None))
            except TypeError:
                continue
            if not (name == "reciprocal" and x.dtype.kind != "f"):
                found[name] = ufunc(*[x[:, None], y][: ufunc.nin])
        return found

    agree(results, x)


@pytest.mark.smoke
def test_wide_types_are_kept():
    big = np.array([2**63 + 1], np.uint64)
    agree(lambda x, n: (x + 1e-12, n // 3, n.astype(np.int64)), np.ones(2), big, rtol=0, atol=0)
    assert not jax.config.jax_enable_x64


def test_narrow_floats_are_rounded_where_the_program_says():
    agree(lambda x: x.astype(np.float16).astype(np.float32) - x, random(9), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_in_reductions(dtype):
    def extremes(x):
        plain = x.max(1), x.min(0), x.argmax(1), np.nanmax(x, 1), np.maximum.accumulate(x, 1)
        fused = np.maximum(x, 0).sum(1), np.minimum(0, x).sum(0), np.clip(x, -1, 1).sum(1)
        return plain, fused, np.fmax(x, 0).sum(1), np.fmin(0, x).sum(0)

    x = random(200, 200, dtype=dtype)
    x[range(0, 200, 2), range(0, 200, 2)] = np.nan
    agree(extremes, x)


def test_contractions():
    def products(a, b):
        return (
            a @ b,
            np.einsum("ij,jk,k->ki", a, b, b[0]),
            np.einsum("ii->", a @ a.T),
            (a > 0) @ (b > 0),
        )

    agree(products, random(3, 5), random(5, 4))


def test_gathers_and_scatters():
    def update(x, i):
        y = x.copy()
        y[i] = x[:4] * 2  # the last write to y[3] wins
        np.add.at(y, i, 1.0)
        y[::2] = x[i][:3]
        return y[::-1], y.cumsum()

    agree(update, random(5), INDICES)


def test_loops_and_conditions_over_elements():
    def triangle(a, out):
        for i in mb.prange(a.shape[0]):
            total = mb.var(0.0, a.dtype)
            for j in mb.range(i):
                with mb.if_(a[i, j] > 0):
                    total.value += a[i, j]
                with mb.else_():
                    total.value -= 1
            out[i] = total.value

    def twin(a, out):
        out[:] = np.tril(np.where(a > 0, a, -1), -1).sum(1)

    agree(triangle, random(5, 5), random(5), twin=twin)


def test_while_and_print(capsys):
    @mb.kernel(backend="xla")
    def halve(x):
        y = mb.var(x)
        for _ in mb.while_(lambda: y.value.max() > 1):
            y.value /= 2
            mb.print(y.value, y.value.astype(int).sum() + 2**40)
        return y.value

    assert halve(np.array([1.0, 4.0])).tolist() == [0.25, 1]
    assert capsys.readouterr().out == f"[0.5 2. ] {2**40 + 2}\n[0.25 1.  ] {2**40 + 1}\n"


def test_a_loop_whose_slices_change_size_is_unrolled():
    def factor(a):
        low = np.zeros_like(a)
        for j in mb.range(a.shape[0]):
            low[j:, j] = a[j:, j] - low[j:, :j] @ low[j, :j]
            low[j:, j] /= np.sqrt(low[j, j])
        return low

    a = random(5, 5, dtype=float)
    agree(factor, a @ a.T + np.eye(5), twin=np.linalg.cholesky)


def test_the_cholesky_example():
    agree(cholesky, positive_definite(8), twin=np.linalg.cholesky)


def test_generics_vectors_and_reshaped_buffers():
    def program(a):
        decayed, out = mb.zeros(5, a.dtype), mb.zeros((5, 5), a.dtype)
        mb.generic(lambda x, total: total * 0.5 + x, [(a, "ij")], [(decayed, "j")])
        for i in mb.range(0, 5, 4):
            x = mb.vector.load(a, (i, 0), (4, 4), padding=1.0)
            mb.vector.store(x @ x.T + x.sum(0), out, (i, 1))
            out.reshape(-1)[i * 3 : i * 3 + 2] += 1
        return decayed, out

    agree(program, random(5, 5))


def test_memrefs_are_updated_in_place():
    b = mb.ModelBuilder()
    with b.scope(b.make_function("f", args=[b.get_memref_type([-1], b.f32)] * 2)) as (x, out):
        out[1:] += x[:-1]
    out = np.ones(3, np.float32)
    mb.ModelRunner(b, backend="xla").invoke("f", np.arange(3, dtype=np.float32), out)
    assert out.tolist() == [1, 1, 2]


def test_the_first_failed_check_is_raised():
    def walk(x, i):
        for k in mb.range(i.shape[0]):
            x[i[k]] = 1

    x = np.zeros(5)
    refuses(mb.BoundsError, "index 7 is out", walk, x, np.array([0, 7, 9]))
    assert not x.any()


def test_a_failed_check_ends_a_while_loop():
    def search(x):
        i = mb.var(0)
        for _ in mb.while_(lambda: x[i.value] == 0):
            i.value += 1

    refuses(mb.BoundsError, "index 3 is out", search, np.zeros(3))


def test_a_certain_failure_counts_only_where_it_is_reached():
    def add(x, y):
        with mb.if_(x[0] > 0):
            x += y
        return x

    run = mb.kernel(add).compile(*[mb.spec((None,), float)] * 2, backend="xla")
    assert run(np.zeros(2), np.ones(3)).tolist() == [0, 0]
    with pytest.raises(mb.ShapeError, match=r"2 and 3|3 and 2"):
        run(np.ones(2), np.ones(3))


def test_refusals():
    refuses(
        mb.UnsupportedError, "depends on the data", lambda x, i: x[: i[0]].sum(), random(5), INDICES
    )
    with pytest.raises(mb.UnsupportedError, match="static"):
        mb.kernel(lambda x: x + 1).lower(mb.spec((None,), float), backend="xla")


@pytest.mark.slow
@settings(max_examples=12)
@given(programs())
def test_random_programs(program):
    program.check(backends=["xla"])
