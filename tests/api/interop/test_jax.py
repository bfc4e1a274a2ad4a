import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from tests.helpers import random

jax = pytest.importorskip("jax")
jnp = jax.numpy


def close(found, wanted, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert isinstance(a, jax.Array)
        assert (a.shape, a.dtype) == (np.shape(b), jnp.asarray(b).dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def plain_layer(x, w, bias):
    return jnp.tanh(x @ w + bias)


layer = mb.kernel(lambda x, w, bias: np.tanh(x @ w + bias))
take = mb.kernel(lambda x, i: x[i])


@mb.kernel
def cubes(x):
    out = mb.empty(x.shape, x.dtype)
    for i in mb.prange(x.shape[0]):
        out[i] = x[i] * x[i] * x[i]
    return out


def layer_arguments(rows=5):
    return jax.device_put((random(rows, 7), random(7, 3), random(3)))


@pytest.mark.smoke
def test_a_jitted_kernel_is_one_custom_call():
    args = layer_arguments()
    close(layer(*args), plain_layer(*args))
    close(jax.jit(layer)(*args), plain_layer(*args))
    text = jax.jit(layer).lower(*args).compile().as_text()
    assert text.count('custom_call_target="modelbuilder_lambda_') == 1
    assert "callback" not in text and " copy(" not in text and " dot(" not in text


def test_loop_lapack_and_sparse_kernels_are_custom_calls():
    a, x = random(40, 40) + 20 * np.eye(40, dtype=np.float32), random(40)
    matrix = scipy.sparse.random_array((30, 40), density=0.2, format="csr", dtype=np.float32, rng=0)
    solve, product = mb.kernel(lambda a, x: np.linalg.solve(a, x)), mb.kernel(lambda a, x: a @ x)
    for function, wanted in [
        (cubes, x**3),
        (lambda x: solve(a, x), np.linalg.solve(a, x)),
        (lambda x: product(matrix, x), matrix @ x),
    ]:
        text = jax.jit(function).lower(x).as_text()
        assert "@modelbuilder_" in text and "callback" not in text
        close(jax.jit(function)(x), wanted)


def test_trees_keywords_constants_and_numpy_arguments():
    weights = random(7, 3)

    @mb.kernel
    def model(inputs, *, mode, scale):
        y = inputs["x"] @ weights + inputs["bias"]
        return {"y": y * scale, "best": y.argmax(axis=1), "total": y.sum(), "mode": None}

    x, bias = random(5, 7), random(3)
    wanted = model({"x": x, "bias": bias}, mode="fast", scale=0.1)

    def run(x, scale):
        return model({"x": x, "bias": bias}, mode="fast", scale=scale)

    close(run(jnp.asarray(x), 0.1), wanted)
    close(jax.jit(run)(x, 0.1), wanted)
    with jax.disable_jit():
        close(run(jnp.asarray(x), 0.1), wanted)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float64", "complex128"])
def test_dtypes(dtype):
    x, kernel = random(3, 4, dtype=jnp.dtype(dtype)), mb.kernel(lambda x: (x * x).T)
    with jax.enable_x64(True):
        found = jax.jit(kernel)(x)
    np.testing.assert_array_equal(found, kernel(x), strict=True)


def test_python_numbers_stay_weak_and_exact():
    assert jax.jit(mb.kernel(lambda x, a: x * a))(jnp.ones(2, "float16"), 2.0).dtype == "float16"
    close(mb.kernel(lambda x, n: x + n % 7)(jnp.arange(2), 2**40), np.arange(2) + 2**40 % 7)
    close(jax.jit(lambda x: mb.kernel(lambda x, n: x[:n])(x, 2))(jnp.arange(5)), np.arange(2))


def test_dynamic_sizes_and_empty_arrays():
    twice = mb.kernel(lambda x, y: np.concatenate([x, y]))
    compiled = twice.compile(*[mb.spec(("n", 2), np.float32)] * 2)
    for x in random(3, 2), random(0, 2):
        close(jax.jit(compiled)(x, -x), np.concatenate([x, -x]))
    with pytest.raises(mb.ShapeError, match="has made n 3"):
        jax.jit(compiled)(random(3, 2), random(4, 2))


def test_subnormals_survive_and_xla_keeps_its_own_mode():
    x = np.full(4, 1e-39, np.float32)
    ours, theirs = jax.jit(lambda x: (y := mb.kernel(lambda x: x + x)(x), y * 3))(x)
    np.testing.assert_array_equal(ours, x + x)
    np.testing.assert_array_equal(theirs, jax.jit(lambda y: y * 3)(x + x))


@pytest.mark.smoke
def test_failures_reach_the_user():
    x, bad = jnp.arange(4.0), jnp.array([1, 9])
    with pytest.raises(mb.BoundsError, match="9") as caught:
        take(x, bad)
    assert caught.value.where.file == __file__
    for function in take, jax.vmap(take, (None, 0)), jax.grad(lambda x, i: take(x, i).sum()):
        with pytest.raises(Exception, match=r"(?s)BoundsError.*9.*test_jax\.py"):
            jax.block_until_ready(jax.jit(function)(x, bad))
    close(take(x, jnp.array([1, -1])), np.array([1.0, 3.0]))


@pytest.mark.parametrize("size", [2, 40])
def test_a_failed_factorization_gives_nan_for_that_matrix(size):
    cholesky = mb.kernel(lambda a: np.linalg.cholesky(a))
    matrices = np.stack([4 * np.eye(size), -np.eye(size)]).astype(np.float32)
    for function in jax.jit(cholesky), jax.vmap(cholesky):
        good, bad = function(matrices)
        close(good, 2 * np.eye(size))
        assert np.isnan(np.diag(bad)).all()
    with pytest.raises(np.linalg.LinAlgError):
        cholesky(matrices)


def test_jax_arrays_cannot_be_written():
    @mb.kernel
    def assign(out, x):
        out[...] = x

    out, x = np.zeros(3, np.float32), jnp.ones(3)
    for call in lambda: assign(x, out), lambda: jax.jit(lambda x: assign(out, x))(x):
        with pytest.raises(mb.ShapeError, match=r"(?s)'out' is written.*mb\.empty"):
            call()
    assign(out, x)
    assert out.tolist() == x.tolist() == [1, 1, 1]


def test_printing_is_not_optimised_away(capsys):
    jax.jit(jax.vmap(mb.kernel(lambda x: mb.print(x))))(jnp.array([[7], [8]]))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["[7]", "[8]"]


@pytest.mark.parametrize("backend", ["interpreter", "xla"])
def test_other_back_ends(backend):
    kernel = mb.kernel(lambda x, a: (np.sin(x) * a, x.argmax(), x > 0), backend=backend)
    x = random(2, 3)
    close(jax.jit(jax.vmap(lambda x: kernel(x, 2.0)))(x), (np.sin(x) * 2, x.argmax(1), x > 0))
    close(jax.grad(lambda x: kernel(x, 2.0)[0].sum())(x), np.cos(x) * 2)


@pytest.mark.parametrize(
    ("platform", "sign"), [("tpu", "tpu_custom_call"), ("rocm", "dot_general"), ("cuda", "tanh")]
)
def test_lowering_for_a_device_uses_its_back_end(platform, sign):
    traced = jax.jit(jax.vmap(layer, (0, None, None))).trace(
        random(2, 8, 256), random(256, 128), random(128)
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert sign in text and "@modelbuilder_" not in text


@pytest.mark.parametrize("axes", [(0, None, None), (None, 2, 1), (1, 0, None)])
@pytest.mark.parametrize("count", [0, 1, 600])
def test_vmap(axes, count):
    shapes = [list(x.shape) for x in layer_arguments()]
    for shape, axis in zip(shapes, axes, strict=True):
        if axis is not None:
            shape.insert(axis, count)
    args = [random(*shape) for shape in shapes]
    close(jax.vmap(layer, axes)(*args), jax.vmap(plain_layer, axes)(*args))


def test_nested_vmap_and_its_gradient():
    def table(function):
        mapped = jax.vmap(jax.vmap(function, (0, None, None)), (None, 0, None))
        return jax.jit(jax.value_and_grad(lambda *args: (mapped(*args) ** 2).sum(), (0, 1, 2)))

    args = random(4, 7), random(2, 7, 3), random(3)
    close(table(layer)(*args), table(plain_layer)(*args))
    close(jax.vmap(jax.vmap(cubes), 1)(args[1]), args[1].transpose(1, 0, 2) ** 3)


@pytest.mark.smoke
def test_no_example_has_its_own_gradient_of_shared_weights():
    kernel = mb.kernel(lambda x, w: np.where(x @ w > 0, np.sqrt(x @ w), 0).sum())
    args = random(11, 13), random(13, 17)
    gradient = jax.jit(jax.grad(lambda *args: jax.vmap(kernel, (0, None))(*args).sum(), (0, 1)))
    close(gradient(*args), mb.grad(kernel, (0, 1))(*args), 1e-4)
    assert "11,13,17" not in gradient.lower(*args).compile().as_text()


STEPS = [
    lambda xp, x, w: xp.tanh(x @ w),
    lambda xp, x, w: xp.maximum(x, 0) + w[0],
    lambda xp, x, w: xp.exp(x - x.max(axis=1, keepdims=True)),
    lambda xp, x, w: x / xp.sqrt(1 + x.var(axis=0)),
    lambda xp, x, w: xp.where(x > 0.1, xp.sin(x), x * w.mean()),
    lambda xp, x, w: xp.cumsum(x[::-1], axis=1),
    lambda xp, x, w: xp.concatenate([x[1:], w[:1] ** 2]),
    lambda xp, x, w: xp.einsum("ij,kj->ik", x, w) / 3,
    lambda xp, x, w: xp.log1p(abs(x))[x.argmax(axis=0)[:1]] * x,
    lambda xp, x, w: xp.linalg.solve(w @ w.T + xp.eye(len(w)), x.T).T,
    lambda xp, x, w: x @ xp.linalg.cholesky(w @ w.T + xp.eye(len(w))),
]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3), *[st.integers(1, 9)] * 2)
def test_derivatives_match_those_of_jax_numpy(steps, rows, columns):
    def chain(xp, x, w):
        for step in steps:
            x = step(xp, x, w)
        return x

    def derivatives(function, *args):
        gradients = jax.grad(lambda *args: jnp.cos(function(*args)).sum(), (0, 1))(*args)
        return gradients, jax.jvp(function, args, tuple(map(jnp.sin, args)))

    args = random(rows, columns, dtype=float), random(columns, columns, dtype=float, seed=1)
    functions = mb.kernel(lambda x, w: chain(np, x, w)), lambda x, w: chain(jnp, x, w)
    with jax.enable_x64(True):
        close(*(jax.jit(derivatives, static_argnums=0)(f, *args) for f in functions), 1e-8)


@pytest.mark.smoke
def test_second_derivatives_scans_and_scalars():
    def uses(function):
        def loss(x, a):
            final = jax.lax.scan(lambda x, _: (function(x, a), None), x, length=3)[0]
            return jax.checkpoint(function)(final, 0.5).sum()

        return jax.hessian(loss)(random(3), 0.7), jax.jit(jax.grad(loss, 1))(random(3), 0.7)

    close(uses(mb.kernel(lambda x, a: np.sin(x) * a)), uses(lambda x, a: jnp.sin(x) * a))


@pytest.mark.smoke
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_derivatives_through_float64_while_jax_has_it_off(backend):
    weights, x = random(3, 2, dtype=float), random(4, 3)
    kernel = mb.kernel(lambda x, a: np.tanh(x @ weights * a).sum(), backend=backend)

    def uses(function):
        return jax.vmap(jax.grad(jax.jit(function)))(x), jax.hessian(function)(x[0])

    close(uses(lambda x: kernel(x, 0.1)), uses(lambda x: jnp.tanh(x @ weights * 0.1).sum()))


def test_a_kernel_is_the_operator_of_a_solver():
    a, b = random(5, 5) + 9 * np.eye(5, dtype=np.float32), random(5)
    operator = mb.kernel(lambda x: a @ x)
    found = jax.grad(lambda b: jax.scipy.sparse.linalg.bicgstab(operator, b)[0].sum())(b)
    close(found, np.linalg.solve(a.T, np.ones(5)), 1e-4)


def test_sparse_matrices_of_jax_arrays():
    a, x = scipy.sparse.csr_array(np.triu(random(3, 4))), random(4)
    product = mb.kernel(lambda a, x: a @ x)

    def total(data):
        return product(mb.sparse.CSR((data, a.indices, a.indptr), shape=a.shape), x).sum()

    close(jax.jit(jax.value_and_grad(total))(a.data), ((a @ x).sum(), x[a.indices]))


def test_an_integer_that_decides_a_shape_must_be_static():
    fold = mb.kernel(lambda x, rows: x.reshape(rows, -1))
    with pytest.raises(mb.UnsupportedError, match=r"(?s)test_jax\.py.*static_argnums"):
        jax.jit(fold)(jnp.ones(4), 2)
    close(jax.jit(fold, static_argnums=1)(jnp.ones(4), 2), np.ones((2, 2)))


def test_a_loop_has_a_derivative_and_may_have_a_backward_kernel():
    x = jnp.arange(4.0)
    close(jax.grad(lambda x: cubes(x).sum())(x), 3 * x * x)
    close(jax.jvp(cubes, (x,), (x,))[1], 3 * x**3)
    backward = mb.kernel(lambda x, gradient: (3 * x * x * gradient,))
    cube = jax.custom_vjp(cubes)
    cube.defvjp(lambda x: (cubes(x), x), backward)
    close(jax.jit(jax.grad(lambda x: cube(x).sum()))(x), 3 * x * x)
    close(jax.grad(lambda a: (a * cubes(x)).sum())(1.0), (x**3).sum())


def test_a_gradient_is_two_custom_calls_and_one_forward_pass(capsys):
    @mb.kernel
    def loss(table, w, rows):
        mb.print("forward")
        return np.tanh(table[rows] @ w).sum()

    args = random(9, 20), random(20, 30), jnp.array([1, 1, 8])
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    text = step.lower(*args).as_text()
    assert text.count("custom_call @modelbuilder_") == 2 == text.count("custom_call")
    assert "dot_general" not in text and "tanh" not in text
    close(step(*args), jax.value_and_grad(lambda t, w, i: jnp.tanh(t[i] @ w).sum(), (0, 1))(*args))
    jax.effects_barrier()
    assert capsys.readouterr().out == "forward\n"


def test_our_own_rules_hold_under_jax():
    @mb.with_backward(lambda gradient, y, x, factor: (factor * gradient, None))
    def scaled_gradient(x, factor):
        return x

    kernel = mb.kernel(lambda x: (scaled_gradient(x, 3) * mb.stop_gradient(x)).sum())
    close(jax.grad(kernel)(x := random(3)), 3 * x)
    close(jax.jvp(kernel, (x,), (x,))[1], 3 * x @ x)
    close(jax.grad(lambda x: (scaled_gradient(x, 3) * mb.stop_gradient(x)).sum())(x), 3 * x)


def test_python_that_could_be_unrolled_keeps_its_derivative():
    def states(xp, x):
        found, count = [x], 0
        for _ in range(20):
            found.append(xp.sin(found[-1]))
        while count < 20:
            x, count = xp.cos(x), count + 1
        return xp.stack(found).sum() + x.sum()

    x = random(3)
    close(jax.grad(mb.kernel(lambda x: states(np, x)))(x), jax.grad(lambda x: states(jnp, x))(x))


def test_a_while_loop_on_the_data():
    @mb.kernel
    def halved(x):
        while x[0] > 1:
            x = x / 2
        return x[0]

    starts = jnp.array([[0.5, 1], [3, 1], [9, 1]])
    close(jax.vmap(jax.grad(halved))(starts), np.array([[1, 0], [1 / 4, 0], [1 / 16, 0]], "f"))
    assert jax.jvp(halved, (starts[1],), (jnp.ones(2),))[1] == 1 / 4


def test_a_captured_tracer_is_refused():
    with pytest.raises(mb.TraceError, match="as an argument"):
        jax.grad(lambda w: mb.kernel(lambda x: x @ w)(jnp.ones(2)))(jnp.ones(2))


def test_numpy_calls_load_no_framework():
    program = (
        "import sys, numpy as np, modelbuilder as mb; mb.kernel(lambda x: -x)(np.ones(2));"
        "print({'jax', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
