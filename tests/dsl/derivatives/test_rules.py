"""Each rule against finite differences, away from kinks."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import modelbuilder as mb
from tests.differences import slopes_agree, weighted


def normal(*shape, seed=0, dtype=float):
    rng = np.random.default_rng([seed, *shape])
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is complex else 0)


X, Y, W, V = normal(3, 4), normal(3, 4, seed=1), normal(4, 2), normal(4)
UNARY = """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan
    arcsinh arctanh absolute fabs square reciprocal negative sign floor rint deg2rad sinc
"""
BINARY = """
    add subtract multiply divide power maximum minimum fmax fmin hypot arctan2 remainder fmod
    floor_divide logaddexp logaddexp2 copysign heaviside
"""


@pytest.mark.slow
def test_functions_of_one_number():
    special = [getattr(scipy.special, name) for name in ("erf", "erfc", "expit", "log_expit")]
    functions = [*(getattr(np, name) for name in UNARY.split()), *special]
    slopes_agree(lambda x: [*(f(x) for f in functions), np.arccosh(x + 1)], np.array([0.02, 0.7]))
    slopes_agree(lambda x: [f(x[()]) for f in functions], 0.3)


def test_special_functions():
    s = scipy.special
    names = "gammaln gamma psi erfinv ndtr log_ndtr ndtri logit entr i0 i0e i1e"

    def every(x, y):
        pairs = [f(x, y) for f in (s.betaln, s.rel_entr, s.xlogy, s.xlog1py)]
        last = [s.gammainc(1.5, x), s.gammaincc(1.5, x), s.betainc(2, 3, x), np.ldexp(x, 3)]
        last.append(np.frexp(x * 3)[0])
        return [*(getattr(s, name)(x) for name in names.split()), *pairs, *last]

    slopes_agree(every, np.array([0.2, 0.7]), 1.3, backends=["cpu"])


@pytest.mark.slow
def test_functions_of_two_numbers():
    functions = [getattr(np, name) for name in BINARY.split()]
    slopes_agree(lambda x, y: [f(x, y) for f in functions], abs(X[:, :1]), V)
    slopes_agree(lambda x, y: [f(x[()], y) for f in functions], 0.3, V)


def test_complex_numbers():
    functions = [np.exp, np.log, np.sqrt, np.tanh, np.sinh, abs, np.conj, np.angle, np.sign]

    def mixed(z, x):
        return *(f(z) for f in functions), z * x, x / z, z**z, z.prod(), z @ z, z.cumprod()

    slopes_agree(mixed, normal(4, dtype=complex), V)


def assigned(x, y):
    x = x * 1
    x[1:, ::2] = y[:2, :2] ** 2
    x[0, 1] *= y[2, 2]
    x.T[3] += x[0, :3]
    x[[0, 0, 2], [1, 1, 3]] = y[0, :3]
    x[y > 0] *= 3
    np.add.at(x, ([1, 1], [0, 0]), y[1, :2])
    np.maximum.at(x, ([2, 2, 0], [0, 0, 2]), y[2, 1:] + 1)
    return x


def shortest(x, y):
    paths = mb.full((3, 3), np.inf)
    step = lambda a, b, best: np.minimum(best, np.logaddexp(a, b) * a)  # noqa: E731
    paths = mb.generic(step, [(x, "ik"), (y, "jk")], [(paths, "ij")])
    return mb.generic(lambda a, b: b + a * a, [(paths, "ii")], [(mb.zeros(3), "i")])


def vectors(x, y):
    out, total = mb.zeros((3, 3)), mb.var(mb.vector.broadcast(y[0, 0], 4))
    for i in mb.range(3):
        row = mb.vector.load(x, (i, 2), 4, padding=y[1, 1])
        total.value = mb.vector.fma(total.value, mb.nn.sigmoid(row), row[i])
        mb.vector.store(total.value, out, (i, 1))
    tile = mb.vector.load(y.T, (1, 0), (2, 3))
    products = tile @ tile.T[:, 1:]
    return out, total.value.max(), products.reshape(-1).prod(), tile.sum(0)[1]


ARRAYS = {
    "sums": lambda x, y: (x.sum(), (x * y).mean(0), x.var(1), y.std(), np.average(x, 0, abs(y))),
    "extremes": lambda x, y: (x.max(0), y.min(), np.ptp(x, 1), x.max(1, initial=y[0, 0] + 1)),
    "products": lambda x, y: (x.prod(), y.prod(1), x.cumprod(1), y.cumsum(0), x.cumsum()),
    "ufunc methods": lambda x, y: (
        np.logaddexp.reduce(x, 1), np.fmax.reduce(y), np.logaddexp.accumulate(x),
        np.multiply.outer(x[0], y[1]),
    ),
    "contractions": lambda x, y: (
        x @ y.T, x[0] @ y[1], x @ y[0], x[:, None] @ y.T[None], np.einsum("ij,ij->j", x, y),
        np.einsum("ij,kl->ik", x, y), np.einsum("ii", x[:, :3]), np.kron(x, y),
    ),
    "shapes": lambda x, y: (
        x.T.reshape(2, 6), x[::-1, 1::2], np.concatenate([x, y], 1), np.roll(x, 1, 1),
        np.pad(y, 1, "reflect"), np.tile(x, 2), np.triu(y), np.diag(x[0]), np.diagonal(y, 1),
    ),
    "gathers": lambda x, y: (
        x[[0, 0, 2]], x[y.argmax(0), np.arange(4)], np.convolve(x[0], y[0]), x[y.argmin() % 3],
    ),
    "masks": lambda x, y: (x[y > 0].sum(), np.cumsum(x[y > 0]).sum(), mb.nn.relu(x[y > 0]).mean()),
    "choices": lambda x, y: (np.where(x > y, x, y * y), np.clip(x, -0.5, abs(y)), np.modf(x)[0]),
    "interp": lambda x, y: np.interp(x, np.cumsum(abs(y[0])) - 1, y[1], left=y[2, 0]),
    "sorting": lambda x, y: (np.sort(x, 0), np.median(x, 1), np.quantile(y, 0.3)),
    "fourier": lambda x, y: (
        np.fft.fft2(x + 1j * y), np.fft.rfft(x, 5, 0), np.fft.irfft(x + 1j * y, 4),
        np.fft.irfft(x + 1j * y, 9), np.fft.ifft(x, 3, norm="ortho"),
    ),
    "assignment": assigned,
    "generic": shortest,
    "vectors": vectors,
    "layers": lambda x, y: (
        mb.nn.softmax(x, 0), mb.nn.softmax(x, mask=y > 0), mb.nn.gelu(x), mb.nn.silu(x),
        mb.nn.relu(x), mb.nn.layer_norm(x, y[0], y[1]), mb.nn.rms_norm(x, y[0]), mb.nn.rope(x, 2),
        mb.nn.embedding(np.array([2, 2, 0]), x), mb.nn.dense(x, y.T, y[:, 0]),
        mb.nn.gelu(x, approximate=True),
    ),
    "images": lambda x, y: (
        mb.nn.conv2d(x[..., None], y[:2].reshape(2, 2, 1, 2), padding="same"),
        mb.nn.max_pool2d(x[..., None]), mb.nn.avg_pool2d(x[..., None], 2, stride=1),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(name):
    slopes_agree(ARRAYS[name], X, Y)


def test_dynamic_sizes():
    def mixed(x, w):
        h = np.tanh(x @ w)
        return h.max(0), h[1:] * h[:-1], x.reshape(-1).cumprod(), np.concatenate([x, x]).mean(0)

    slopes_agree(mixed, X, W, dynamic=True)


def hermitian(a):
    return a @ a.conj().mT + np.eye(a.shape[-2])


def reconstructed(values, left, right):
    """What does not depend on the signs of eigenvectors."""
    return values, (left * np.cos(values)[..., None, :]) @ right


def eigh(a, triangle):
    values, vectors = np.linalg.eigh(a, triangle)
    return reconstructed(values, vectors, vectors.conj().mT)


def svd(a):
    u, s, vt = np.linalg.svd(a, full_matrices=False)
    return *reconstructed(s, u, vt), np.linalg.svdvals(a)


SQUARE = {
    "solve": lambda a: (np.linalg.solve(a, a[0, :, :2] ** 2), np.linalg.inv(a[0])),
    "det": lambda a: (np.linalg.det(a), *np.linalg.slogdet(a)),
    "cholesky": lambda a: [np.linalg.cholesky(a + 9 * np.eye(3), upper=x) for x in (False, True)],
    "eigh": lambda a: (*eigh(a, "L"), *eigh(a, "U"), np.linalg.eigvalsh(a)),
    "eigvals": lambda a: np.exp(np.linalg.eigvals(a)).sum(-1),
    "triangular": lambda a: [
        mb.linalg.solve_triangular(a + 3 * np.eye(3), a[0], trans, lower, unit)
        for trans, lower, unit in [("N", True, False), ("T", False, False), ("C", True, True)]
    ],
}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", SQUARE)
def test_square_matrices(name, dtype):
    slopes_agree(SQUARE[name], normal(2, 3, 3, dtype=dtype))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (4, 2)])
def test_factorizations(shape, dtype):
    def factors(a):
        return *np.linalg.qr(a), *svd(a), *mb.linalg.lu(a)[1:], np.linalg.pinv(a)

    slopes_agree(factors, normal(*shape, dtype=dtype))


@pytest.mark.parametrize(
    "a",
    [np.eye(3, 2), np.eye(2, 3) * 1j, np.eye(3), np.diag([2, 2, 0.5]), normal(2, 3, 2)],
    ids=["tall", "wide", "square", "cut", "stacked"],
)
def test_least_squares_where_singular_values_are_equal(a):
    def fits(a, b):
        inverse = np.linalg.pinv(a, 0.3, hermitian=a.shape == (3, 3))
        return inverse, np.linalg.lstsq(a, b, 0.3)[0]

    slopes_agree(fits, a, normal(a.shape[-2], 2))


def test_linear_algebra_on_the_cpu():
    def mixed(a, b):
        norms = [np.linalg.norm(a, order) for order in (None, 1, "nuc")]
        return np.linalg.lstsq(a.T, b)[0], np.linalg.det(a[:, :3]), *norms

    slopes_agree(mixed, X, V, backends=["cpu"])


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_sparse_products(format):
    a = scipy.sparse.csr_array(np.where(Y > 0, X, 0)).asformat(format)
    pattern = (a.indices, a.indptr) if format == "csr" else ((a.row, a.col),)

    def products(data, x):
        matrix = getattr(mb.sparse, format.upper())((data, *pattern), shape=a.shape)
        return matrix @ x, matrix @ x[:, 0], matrix.T @ x[:3], matrix.toarray()

    slopes_agree(products, a.data, W, backends=["cpu"])


def test_tridiagonal_systems():
    slopes_agree(lambda x, b: mb.sparse.gtsv(x[0], x[1] + 4, x[2], b), X, W)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    def attention(x, y, bias, scale):
        options = {"causal": causal, "kv_heads": 1, "bias": bias, "scale": scale}
        return mb.nn.attention(x, y[:, :2], y[:, 2:], 2, np.array([True, False, True]), **options)

    slopes_agree(attention, X, Y, normal(2, 1, 3), 0.7)


@pytest.mark.parametrize("with_bias", [False, True])
def test_long_attention_never_holds_all_its_scores(with_bias):
    tokens = 300
    args = normal(2, tokens, 8), normal(2, tokens, 4), normal(2, tokens, 4, seed=1)
    args += (normal(4, 1, tokens),) * with_bias

    def ours(q, k, v, bias=None):
        return weighted(mb.nn.attention(q, k, v, 4, causal=True, kv_heads=2, bias=bias))

    def plain(q, k, v, bias=0.0):
        q, k, v = (x.reshape(2, tokens, -1, 2).swapaxes(1, 2) for x in (q, k, v))
        scores = q @ k.repeat(2, 1).mT / np.sqrt(2) + bias
        mixed = mb.nn.softmax(scores, mask=np.tri(tokens, dtype=bool)) @ v.repeat(2, 1)
        return weighted(mixed.swapaxes(1, 2).reshape(2, tokens, 8))

    numbers = tuple(range(len(args)))
    for found, expected in zip(*(mb.grad(f, numbers)(*args) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9)
    backward = mb.grad(ours, numbers).mlir(*args).partition("scf.")[2]
    assert backward and f"{tokens}x{tokens}" not in backward


def normed_layers(x, w, scale):
    y = mb.nn.layer_norm(x, scale, V)
    for _ in mb.range(2):
        x = y * np.sin(mb.nn.rms_norm(x, scale) @ w @ w.T)
    return x, y @ w


def test_the_result_of_a_norm_is_computed_again():
    slopes_agree(normed_layers, X, W, V + 2, backends=["interpreter", "cpu"])
    slopes_agree(normed_layers, X, W, V + 2, dynamic=True)
    slopes_agree(mb.grad(lambda x, w: weighted(mb.nn.rms_norm(x) @ w), 1), X, W)
