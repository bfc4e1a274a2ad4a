"""Every refusal is an error of ours, at the user's line. The user's own errors stay theirs."""

import operator
import subprocess
import sys
from queue import SimpleQueue

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats

import modelbuilder as mb
from tests.helpers import agree, refuses

X = np.arange(4.0) + 1
A = scipy.sparse.csr_array(np.arange(12.0).reshape(3, 4) % 5)
INTERPRETER = ["interpreter"]


@pytest.mark.parametrize(
    ("function", "argument", "error"),
    [
        (lambda x: setattr(x, "dtype", int), X, AttributeError),
        (lambda x: setattr(x, "strides", (0,)), X, AttributeError),
        (lambda x: x[0].hex(), X, AttributeError),
        (lambda x: x.view(type=np.ndarray), X, TypeError),
        (lambda x: x.astype("no such"), X, TypeError),
        (lambda x: x.sum(axis=1.5), X, TypeError),
        (lambda x: list(x[0]), X, TypeError),
        (lambda x: memoryview(x), X, TypeError),
        (lambda x: np.delete(x, 9), X, IndexError),
        (lambda x: mb.range(3)[0], X, TypeError),
        (lambda a: a.toarray(order="F"), A, TypeError),
        (lambda a: operator.setitem(a, (0, 0), 1), A, TypeError),
        (lambda a: np.sin(a), A, TypeError),
    ],
)
def test_pythons_errors_about_traced_values_become_ours(function, argument, error):
    caught = refuses(mb.ModelBuilderError, None, function, argument, backends=INTERPRETER)
    assert isinstance(caught, error)
    assert caught.where.line == function.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: {}["key"], KeyError),
        (lambda x: int("a"), ValueError),
        (lambda x: 1 + "", TypeError),
    ],
)
def test_other_errors_are_left_alone(function, error):
    with pytest.raises(error) as caught:
        mb.kernel(function)(X)
    assert type(caught.value) is error


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: scipy.stats.skew(x), "scipy.stats.skew"),
        (lambda x: scipy.linalg.polar(np.outer(x, x)), "scipy.linalg.polar"),
        (lambda x: scipy.special.erf(x, order="C"), "scipy.special.erf"),
        (lambda x: scipy.special.xlogy.reduce(x), "scipy.special.xlogy"),
    ],
)
def test_scipys_functions_are_named(function, name):
    refuses(mb.UnsupportedError, f"^{name}", function, X, backends=INTERPRETER)


@pytest.mark.parametrize("decimals", [308, 400, -400])
def test_rounding_to_more_places_than_a_float_has(decimals):
    agree(lambda x: np.round(x, decimals), X)


def test_item_takes_an_index():
    agree(lambda x: (x.item(3), x.item(-1, 0), x.item((0, 1))), X.reshape(2, 2))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "dok", "bsr", "lil"])
def test_sparse_diagonals_and_sums(format):
    def read(a):
        return [a.diagonal(k) for k in (-4, -1, 0, 1, 3)], a.sum(dtype=np.float32), a @ X

    agree(read, A.asformat(format), backends=INTERPRETER)


@pytest.mark.parametrize("format", ["dia", "dok", "bsr", "lil"])
@pytest.mark.parametrize(
    "function", [lambda a: a.__imul__(2), lambda a: a.T.__itruediv__(2), lambda a: a.data + 1]
)
def test_the_arrays_of_a_converted_matrix_are_not_its_own(function, format):
    refuses(mb.UnsupportedError, "tocsr", function, A.asformat(format), backends=INTERPRETER)


@pytest.mark.parametrize(
    "use",
    ["v + 1", "np.sin(v)", "v.sum()", "float(v)", "np.asarray(v)", "v > 0", "v.astype(int)",
     "v.reshape(-1)", "v.tolist()", "np.zeros_like(v)", "np.stack([v, v])", "mb.kernel(abs)(v)"],
)  # fmt: skip
def test_a_traced_value_is_of_no_use_after_its_kernel(use):
    queue = SimpleQueue()
    mb.kernel(lambda x: queue.put([x * 2, x.sum(), x.argmax().item()])).mlir(X)
    for value in queue.get():
        with pytest.raises(mb.TraceError, match="traced"):
            eval(use, {"v": value, "np": np, "mb": mb})


def test_a_failure_to_compile_names_the_call():
    @mb.kernel(options=mb.CompilationOptions(pipeline="no-such-pass"))
    def double(x):
        return x * 2

    with pytest.raises(mb.BackendError) as caught:
        double(X)
    assert "double(X)" in str(caught.value)


def test_a_missing_back_end_names_the_call():
    script = "import sys; sys.modules['jax'] = None; import modelbuilder as mb\n"
    script += "mb.kernel(abs, backend='xla')(1.0)"
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert "needs JAX\n  <string>:2" in run.stderr


@pytest.mark.parametrize(
    "function",
    [
        lambda: mb.vector.load(np.ones(8), 0, 4),
        lambda: mb.vector.broadcast(1.0, 4),
        lambda: mb.vector.iota(4),
        lambda: mb.vector.fma(1.0, 2.0, 3.0),
        lambda: mb.tpu.create_mask((8, 128), (0, 0), (1, 1)),
        lambda: mb.tpu.iota((8, 128), 0),
        lambda: mb.var(np.ones(2)),
        lambda: mb.if_(True),
    ],
)
def test_the_language_says_when_it_is_used_outside_a_kernel(function):
    with pytest.raises(mb.TraceError, match="only works while a function is being traced"):
        function()
