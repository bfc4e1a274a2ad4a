"""Random numbers: the very ones that NumPy draws, and never frozen."""

import random
import threading

import numpy as np
import pytest
from scipy import stats

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, refuses

X = np.array([0.5, 1.5, 2.0])
WEIGHTS = [0.2, 0.3, 0.5]


def same_draws(function, make, *args):
    """Two calls give NumPy's numbers exactly, and leave the generator as NumPy does."""

    def observed(run):
        rng = make()
        return [run(rng, *(np.copy(x) for x in args)) for _ in range(2)], rng.normal(size=3)

    wanted = observed(function)
    for backend in BACKENDS:
        found = observed(mb.kernel(function, backend=backend))
        np.testing.assert_equal(found, wanted)
        for a, b in zip(found[0][0], wanted[0][0], strict=True):
            assert (type(a), np.result_type(a)) == (type(b), np.result_type(b))


def shared(rng, x):
    y, rows = x.copy(), np.outer(x, x)
    rng.shuffle(y)
    rng.shuffle(rows)
    return (
        rng.random(), rng.random((2, 3)), rng.random(0), rng.standard_normal(), rng.normal(x, 2),
        rng.normal(1, x[0], (2, 2)), rng.uniform(), rng.uniform(-x, x, (2, 3)), rng.poisson(x * 20),
        rng.poisson(), rng.exponential(x), rng.standard_exponential(2), rng.lognormal(sigma=x),
        rng.laplace(x), rng.gumbel(), rng.logistic(size=2), rng.triangular(0, x, 3), y, rows,
        rng.permutation(7), rng.permutation(x), rng.permutation(0), rng.choice(9), rng.choice(x),
        rng.choice(x, (2, 2)), rng.choice(3, 5, p=WEIGHTS), rng.choice(x, p=x / x.sum()),
        rng.choice(3, p=WEIGHTS), rng.choice(x, 2, replace=False), rng.choice(5, replace=False),
        rng.normal(size=(x > 1).sum()), rng.normal(np.nan),
    )  # fmt: skip


def newer(rng, x):
    out = np.empty(3, np.float32)
    rng.standard_normal(dtype=np.float32, out=out)
    return (
        out, rng.random(2, np.float32), rng.random(dtype="f4"), rng.beta(x, 2), rng.chisquare(x),
        rng.binomial(100, x / 3), rng.binomial(5, 0.5), rng.f(x, 3), rng.gamma(x, 2),
        rng.geometric(x / 2), rng.logseries(x / 3), rng.noncentral_chisquare(x, 1), rng.pareto(x),
        rng.power(x), rng.rayleigh(), rng.standard_cauchy(2), rng.standard_gamma(x), rng.wald(x, 1),
        rng.standard_t(x), rng.vonmises(0, x), rng.weibull(x), rng.permutation(np.outer(x, x), 1),
        rng.choice(20_000, 1500, replace=False), rng.choice(50, 40, replace=False, shuffle=False),
        rng.choice(10**12, 3, replace=False), rng.choice(np.outer(x, x), 2, axis=1),
        rng.integers(1, 6, 4, endpoint=True), rng.integers(3, dtype=int), rng.zipf(x + 1),
    )  # fmt: skip


def older(rng, x):
    return rng.rand(), rng.rand(2, 2), rng.randn(), rng.randn(3), rng.random_sample(2)


def integers(rng, n):
    draw = rng.integers if isinstance(rng, np.random.Generator) else rng.randint
    return (
        draw(10), draw(-5, n[1], 7), draw(n), draw(n, 2**40, (2, 3)), draw(0, 2**64, 2, np.uint64),
        draw(2, size=40, dtype=bool), draw(-100, 100, 9, np.int8), draw(0, 999, 5, np.uint16),
        draw(-(2**31), 2**31, dtype=np.int32), draw(0, n, dtype=np.uint32), draw(0, size=0),
    )  # fmt: skip


@pytest.mark.parametrize("function", [shared, newer])
def test_a_generator(function):
    same_draws(function, lambda: np.random.default_rng(1), X)


@pytest.mark.parametrize("function", [shared, older])
def test_a_random_state(function):
    same_draws(function, lambda: np.random.RandomState(1), X)


@pytest.mark.parametrize(
    "make", [lambda: np.random.Generator(np.random.Philox(1)), lambda: np.random.RandomState(1)]
)
def test_integers(make):
    same_draws(integers, make, np.array([1, 7, 1000]))


def test_every_generator_shares_one_compilation():
    kernel = mb.kernel(lambda rng: rng.random())
    for seed in range(20):  # a warning would follow 16 compilations
        assert kernel(np.random.default_rng(seed)) == np.random.default_rng(seed).random()
    assert kernel._count == 1


def test_draws_in_a_loop():
    def walk(rng, x, loop=mb.range):
        for _ in loop(50):
            x += rng.normal(size=x.shape) + rng.random()
        return [x]

    rng, twin = np.random.default_rng(2), np.random.default_rng(2)
    np.testing.assert_allclose(mb.kernel(walk)(rng, X.copy()), walk(twin, X.copy(), range))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_generators_lock_is_taken_only_once(backend):
    class Lock:  # in NumPy 2.2 it is not reentrant, so a second time would wait for ever
        depth = most = 0

        def acquire(self):
            self.depth += 1
            self.most = max(self.most, self.depth)

        def release(self, *error):
            self.depth -= 1

        __enter__, __exit__ = acquire, release

    class Watched(np.random.PCG64):
        lock = Lock()

    drawn = mb.kernel(lambda rng: rng.normal(), backend=backend)(np.random.Generator(Watched(1)))
    assert drawn == np.random.default_rng(1).normal()
    assert (Watched.lock.most, Watched.lock.depth) == (1, 0)


def test_threads_take_turns_with_a_generator():
    kernel, found = mb.kernel(lambda rng: rng.random(50_000)), []
    rng, twin = np.random.RandomState(3), np.random.RandomState(3)
    threads = [threading.Thread(target=lambda: found.append(kernel(rng))) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(np.sort(found, None), np.sort(twin.random(200_000)))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (ValueError, "normal is outside", lambda rng, x: rng.normal(0, -x)),
        (ValueError, "poisson is outside", lambda rng, x: rng.poisson(-1)),
        (ValueError, "no integer", lambda rng, x: rng.integers(x.argmin())),
        (ValueError, "bounds for int8", lambda rng, x: rng.integers(999, dtype=np.int8)),
        (ValueError, "sum to 1", lambda rng, x: rng.choice(3, p=x)),
        (ValueError, "more than there are", lambda rng, x: rng.choice(x, 4, replace=False)),
        (mb.ShapeError, "broadcast", lambda rng, x: rng.normal(x, size=2)),
        (mb.UnsupportedError, "Generator.dirichlet", lambda rng, x: rng.dirichlet(x)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, np.random.default_rng(0), X)


def test_a_shared_generator_is_refused_in_parallel():
    def fill(rng, x):
        for i in mb.prange(len(x)):
            x[i] = rng.random()

    assert "[seed, i]" in refuses(mb.TraceError, "race", fill, np.random.default_rng(0), X).fix


def test_what_cannot_hold_a_generator_refuses(tmp_path):
    kernel, rng = mb.kernel(lambda rng, x: x + rng.random()), np.random.default_rng(0)
    with pytest.raises(mb.UnsupportedError, match="exported"):
        kernel.compile(rng, X).export(tmp_path, name="noisy")
    with pytest.raises(mb.UnsupportedError, match="tuned"):
        kernel.autotune(rng, X)
    refuses(mb.UnsupportedError, "random", kernel, rng, X, backends=["xla"])


def test_a_strided_argument_beside_a_generator():
    found = mb.kernel(lambda x, rng: rng.normal(x))(X[::2], np.random.default_rng(0))
    np.testing.assert_array_equal(found, np.random.default_rng(0).normal(X[::2]))


CAPTURED = np.random.default_rng(5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_global_state_and_a_captured_generator(backend):
    def draws(x):
        y = x.copy()
        np.random.shuffle(y)
        first = np.random.rand(2), np.random.randn(), np.random.randint(9), CAPTURED.random()
        np.random.seed(np.random.randint(99))
        return first, y, np.random.normal(x), np.random.choice(x), np.random.ranf()

    def observed(function):
        np.random.seed(4)
        CAPTURED.bit_generator.state = np.random.PCG64(5).state
        return np.random.randn(), function(X), function(X), np.random.randn(3), CAPTURED.random()

    np.testing.assert_equal(observed(mb.kernel(draws, backend=backend)), observed(draws))


def test_generators_made_in_a_kernel():
    def made(seed, x):
        constant, legacy = np.random.default_rng(3), np.random.RandomState(3)
        early = constant.dirichlet([1, 2]), constant.random(dtype=np.float32), legacy.randn()
        seeds = seed, [seed, 2**70, seed * 2**32, 5, 6], x.argmax()
        return (
            early, constant.integers(x.argmax() + 9, size=3), legacy.normal(x),
            [np.random.default_rng(one).random(2) for one in seeds],
            np.random.RandomState(seed).randn(2), random.Random(1).random(),
            np.random.Generator(np.random.PCG64(seed)).random(),
            np.random.Generator(np.random.Philox(1)).random(),
        )  # fmt: skip

    for backend in BACKENDS:
        kernel = mb.kernel(made, backend=backend)
        for seed in (0, 0, 2**30):
            np.testing.assert_equal(kernel(seed, X), made(seed, X))


def test_constant_draws_suit_any_back_end():
    agree(lambda x: x + np.random.default_rng(0).normal(size=3), X, backends=["xla"])


def test_an_unseeded_generator_differs_on_each_call():
    kernel = mb.kernel(lambda: np.random.default_rng().random())
    assert kernel() != kernel()


def test_a_stream_for_each_iteration():
    def ends(seed, out):
        for i in mb.prange(len(out)):
            rng = np.random.default_rng([seed, i])
            for _ in range(30):
                out[i] = max(out[i], rng.normal())
        return out

    wanted = [np.random.default_rng([7, i]).normal(size=30).max() for i in range(3000)]
    assert mb.kernel(ends)(7, np.full(3000, -9.0)).tolist() == wanted


def test_a_seeded_generator_goes_on_in_a_plain_loop():
    def walk(count):
        rng = np.random.default_rng(0)
        position = rng.normal()
        for _ in range(count):
            position += rng.normal() if rng.random() < 0.5 else 1
        return position, rng.random()

    agree(walk, 100)


@pytest.mark.parametrize(
    ("match", "function"),
    [
        ("default_rng", lambda x: x + np.random.gamma(2)),
        ("repeat the same", lambda x: x + random.random()),
        ("repeat the same", lambda x: x + random.gauss(0, 1)),
        ("constant seed", lambda x: x + random.Random().random()),
        ("constant seed", lambda x: np.random.default_rng(np.random.SeedSequence()).normal(x)),
        ("repeat the same", lambda x: x + CAPTURED.bit_generator.random_raw()),
        ("cannot see into", lambda x: x + stats.norm.rvs()),
        ("cannot see into", lambda x: x + stats.norm.rvs(random_state=CAPTURED)),
    ],
)
def test_no_draw_is_frozen(match, function):
    with pytest.raises(mb.ModelBuilderError, match=match):
        mb.kernel(function)(X)


def test_jax_arrays_work_but_tracers_do_not():
    import jax

    kernel, x = mb.kernel(lambda x: x + np.random.rand()), jax.numpy.zeros(1)
    assert kernel(x) != kernel(x)
    with pytest.raises(mb.UnsupportedError, match="generator"):
        jax.jit(kernel)(x)


def test_later_calls_check_their_arguments():
    kernel = mb.kernel(lambda x, rng, *, scale: x + scale * rng.random() + np.random.rand() * 0)
    for x in (X, X, X, X[::-1], X[:2], X):
        for make in (np.random.default_rng, np.random.default_rng, np.random.RandomState):
            np.testing.assert_allclose(kernel(x, make(1), scale=2.0), x + 2 * make(1).random())


def test_a_seeded_generator_in_conditions():
    def waits(x):
        rng, total = np.random.default_rng(1), 0.0
        while rng.random() < 0.995:
            total += rng.random()
        while rng.random() < x[0] + 0.4:
            total += 1
        other = np.random.default_rng(2)
        while other.random() < 0.9 and total > 0:
            total -= other.random()
        last = np.random.default_rng(3)
        for value in x:
            if last.random() < value:
                break
        return total, rng.random(), other.random(), last.random()

    agree(waits, X)
