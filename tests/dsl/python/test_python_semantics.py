"""What is special about a rewritten function: errors, state, compilations and threads."""

import collections
import dataclasses
import itertools
import math
import traceback
import types

import numpy as np
import pytest

import modelbuilder as mb
from tests import plain_programs
from tests.helpers import BACKENDS, agree, random, refuses

pytestmark = pytest.mark.smoke  # the syntax tree differs between Pythons

X = random(30, dtype="d")
TABLE = random(50, 3)
CALLS = 0


class OutOfStockError(Exception):
    def __init__(self, item, count):
        super().__init__(f"no {item}")
        self.count = count


def raises(x, kind):
    for i in range(len(x)):
        if x[i] > 100:
            if kind == "own class":
                raise OutOfStockError("tea", 3)
            assert kind != "assert", "too large"
            raise ValueError(f"x[{i}] is {x[i]:.2f}, {{really}} {x[i]}")
    return x.sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["own class", "assert", "numbers"])
def test_an_exception_is_the_users_and_waits_to_be_reached(backend, kind):
    kernel, bad = mb.kernel(raises, backend=backend), X.copy()
    assert kernel(X, kind) == pytest.approx(X.sum())
    bad[7] = 123.456
    errors = []
    for function in (raises, kernel):
        with pytest.raises(Exception) as caught:
            function(bad, kind)
        last = traceback.extract_tb(caught.tb)[-1]
        text = str(caught.value).splitlines()[0]
        errors.append((caught.type, text, getattr(caught.value, "count", 0), last.lineno))
    assert errors[0] == errors[1]


def test_a_shape_error_waits_to_be_reached():
    def function(x):
        if x[0] > 100:
            return (x + x[1:]).sum()
        return x[0]

    agree(function, X)
    refuses(mb.ShapeError, "broadcast", function, X + 200)


def test_a_name_that_no_path_has_assigned():
    def function(x):
        for v in x:
            if v > 100:
                found = v
        return found

    with pytest.raises(UnboundLocalError):
        mb.kernel(function)(X)


@pytest.mark.parametrize(
    ("error", "function"),
    [
        (ValueError, lambda x: math.sqrt(-abs(x[0]))),
        (ValueError, lambda x: math.log(x[0] * 0)),
        (OverflowError, lambda x: math.exp(x[0] * 0 + 1000)),
        (ValueError, lambda x: int(x[0] * np.nan)),
        (OverflowError, lambda x: math.floor(x[0] * np.inf)),
        (ValueError, lambda x: max(v for v in x if v > 100)),
        (IndexError, lambda x: (1, 2)[int(x[0] * 0) + 2]),
    ],
)
def test_pythons_own_errors(error, function):
    for run in (function, mb.kernel(function)):
        with pytest.raises(error):
            run(X)


def test_round_goes_by_the_exact_value():
    def rounded(x):
        return [round(float(v), 2) for v in x]

    x = np.array([2.675, 0.125, 0.375, -1.005, 1e300, 0.285, -0.001])
    assert mb.kernel(rounded)(x) == rounded(x)


def count():
    global CALLS
    CALLS += 1
    return CALLS % 2


class Ticker:
    ticks = 0

    @property
    def tick(self):
        self.ticks += 1
        return self.ticks

    def __add__(self, other):
        return self.tick


def state_changers():
    signs, squares = itertools.cycle([1, -1]), map(abs, range(100))
    queue, table, box = collections.deque(range(100)), {"n": 0}, types.SimpleNamespace(n=0)
    ticker, box.array, numbers = Ticker(), np.hanning(3), (k for k in range(100))

    def in_a_dict():
        table["n"] += 1
        return table["n"]

    def in_an_attribute():
        box.n += 1
        return box.n

    def in_an_array():
        np.add(box.array, 1, box.array)
        return box.array[0]

    return [
        lambda: next(signs), lambda: next(squares), lambda: numbers.__next__(), queue.pop, count,
        lambda: table.setdefault(len(table), len(table)), lambda: ticker.tick, lambda: ticker + 1,
        in_a_dict, in_an_attribute, in_an_array,
    ]  # fmt: skip


@pytest.mark.parametrize("number", range(len(state_changers())))
def test_a_change_of_state_unrolls_a_loop_or_is_refused(number):
    def loop(x, change):
        for i in range(len(x)):
            x[i] = change()
        return x

    def branch(x, change):
        return change() if x[0] > 0 else 0

    def fresh(function):
        change = state_changers()[number]
        return lambda x: function(x, change)

    found = mb.kernel(fresh(loop), backend="interpreter")(X.copy())
    np.testing.assert_array_equal(found, fresh(loop)(X.copy()))
    refuses(mb.TraceError, "runs only once", fresh(branch), X, backends=["interpreter"])


def test_a_large_copy_is_not_written_by_a_branch_that_is_not_taken():
    weights = np.ones(20_001)

    def function(x):
        a = weights.copy()
        if x[0] > 100:
            a[0] = 99
        a[1] = x[1]
        return a[:3] + x[0]

    agree(function, X)


@dataclasses.dataclass
class Point:
    x: float
    y: float

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __reach(self):
        return self.x if self.x > self.y else self.y

    def reach(self):
        return self.__reach()


class Far(Point):
    def reach(self):
        if self.x < 0:
            return 0.0
        return 2 * super().reach()


def test_objects_made_in_a_loop_are_its_own():
    def function(x):
        for i in range(len(x)):
            p = Point(x[i], 1.0) + Point(0.5, x[i - 1])
            p.y -= 1
            x[i] = Far(p.x, p.y).reach()

    agree(function, X)
    assert "scf.for" in mb.kernel(function).mlir(X)


def test_type_tests_in_a_method_and_in_a_pattern():
    class Kinds:
        def of(self, value):
            match value:
                case np.ndarray():
                    return isinstance(value, np.ndarray)
                case float(number):
                    return hasattr(number, "shape")
            return None

    agree(lambda x, s: [Kinds().of(value) for value in (x, s, x[0], "a")], X, 2.5)


def test_a_handler_never_hides_the_tracer():
    def tolerant(x):
        names = {3: 1.0}
        for i in range(len(x)):
            try:
                x[i] = names[i]
            except Exception:
                x[i] = 0

    def caught(x):
        try:
            if x[0] > 0:
                raise KeyError
        except KeyError:
            return 1
        return 0

    def skipped(x):
        try:
            if x[0] > 0:
                return
        finally:
            x[1] = 0

    agree(tolerant, X)
    refuses(mb.TraceError, "cannot be caught", caught, X)
    refuses(mb.TraceError, "finally", skipped, X)


def test_text_made_from_a_counter():
    def function(x):
        known = {"w3": 2.0}
        for i in range(len(x)):
            x[i] *= known.get(f"w{i}", 1.0)

    agree(function, X)


def test_integers_past_64_bits_in_a_short_loop():
    def function(x):
        factorial = 1
        for i in range(1, len(x)):
            factorial *= i
            x[i] /= factorial % 1000 + 2**-i

    agree(function, X)


def test_a_ragged_last_block():
    def function(x, n):
        start, total = 0, 0.0
        while start < n:
            total += x[start : start + 8].mean()
            start += 8
        return total

    agree(function, X, 30)


def test_a_write_that_a_copy_would_miss_is_refused():
    def function(x):
        y = x if x[0] > 0 else x + 1
        y[0] = 5

    refuses(mb.TraceError, "share memory", function, X)


def test_which_array_a_branch_chose_is_not_guessed():
    def function(x):
        y = x if x[0] > 0 else x + 1
        return y is x

    refuses(mb.TraceError, "`is`", function, X)


def test_an_option_that_starts_as_none():
    def function(a):
        axis, total = None, 0.0
        for _ in range(20):
            total += np.sum(a, axis=axis).max()
            axis = 0
        return total

    agree(function, TABLE)


def test_number_arguments_stay_run_time_values():
    traces = []

    def function(cache, n):
        traces.append(None)
        out = np.zeros(n)
        for i in range(n):
            out[i] = cache[: i + 1].sum() + TABLE[n, 0]
        while n > 1 and n != 7:
            n //= 2
        return out, cache[: n + 1], n

    kernel = mb.kernel(function)
    found = [kernel(X, n) for n in range(20)]
    assert len(traces) == 1
    for n, results in enumerate(found):
        for a, b in zip(results, function(X, n), strict=True):
            np.testing.assert_allclose(a, b)


def test_the_warning_names_the_argument_and_the_line():
    kernel = mb.kernel(lambda x, parts: x[:1] * len((0,) * parts), backend="interpreter")
    with pytest.warns(UserWarning, match=r"(?s)value of 'parts'.*\(0,\) \* parts"):
        for parts in range(16):
            kernel(X, parts)


def test_a_size_of_one_from_an_argument_broadcasts():
    kernel = mb.kernel(lambda x, n: np.ones(n) + x)
    assert [kernel(X, n).shape for n in (30, 1)] == [(30,), (30,)]


def test_the_trace_does_not_grow_with_the_trip_count():
    def steps(count):
        def function(x):
            for _ in range(count):
                for i in range(count):
                    x[i % 30] += 1

        return len(mb.kernel(function).mlir(X).splitlines())

    assert steps(100) == steps(10**9) < 60


def test_recursion_has_a_limit():
    def down(n):
        return 0 if n == 0 else down(n - 1) + 1

    kernel = mb.kernel(down)
    assert kernel(2500) == 2500
    with pytest.raises(RecursionError):
        kernel(-1)


def test_reductions_do_not_depend_on_the_threads():
    @mb.kernel
    def totals(a):
        total, columns = np.float32(0), np.zeros(a.shape[1], a.dtype)
        for i in mb.prange(len(a)):
            total += np.sin(a[i]).sum()
            columns += a[i]
        return np.append(columns, total)

    a, before, found = random(50_001, 7), mb.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            mb.set_num_threads(threads)
            found.add(totals(a).tobytes())
    finally:
        mb.set_num_threads(before)
    assert len(found) == 1
    np.testing.assert_allclose(totals(a), totals.__wrapped__(a), rtol=1e-3, atol=0.1)


def test_a_name_that_is_no_reduction_would_race():
    def function(x):
        s = 0.0
        for i in mb.prange(len(x)):
            s = s / 2 + x[i]
        return s

    refuses(mb.TraceError, "would race", function, X)


def test_a_value_that_may_be_none_in_expressions():
    def first_over(x, limit):
        for i, v in enumerate(x):
            if v > limit:
                return i
        return None

    def uses(x, limit):
        at = first_over(x, limit)
        found = -1 if (also := first_over(x, limit)) is None else also
        tests = at == 2, at != also, at in (None, 3), bool(at), isinstance(at, int)
        return found, at or 7, at and 7, tests, (lambda a: a is None)(first_over(x, limit))

    for limit in (-1, 1.5, 100):
        agree(uses, np.arange(20.0), limit)


def test_a_function_with_a_branch_and_no_variables():
    def constant():
        if np.pi > 3:
            return 1
        return 2

    agree(lambda x: x + constant(), np.ones(2))


def test_math_on_an_argument_that_numpy_is_left_to_compute():
    agree(lambda a: (math.gamma(a), math.lgamma(a), math.frexp(a), math.ldexp(a, 2)), 2.5)


def test_numbas_ufuncs():
    numba = pytest.importorskip("numba")
    lazy = numba.vectorize(lambda a, b: a * b if a > 3 else b)
    typed = numba.vectorize(["float32(float32)"])(lambda a: a / 4)
    agree(lambda x: (lazy(x, 2.0), lazy(x[0], x[1]), typed(x.astype(np.int8))), np.arange(20.0))


def test_numbas_helpers_and_prange():
    numba = pytest.importorskip("numba")

    @numba.njit
    def clipped(v):
        return numba.float32(0) if v < 0 else numba.float32(v)

    @numba.njit
    def running(x):
        totals = x.copy()
        for i in numba.prange(1, len(x)):
            totals[i] += totals[i - 1]
        return totals[-1]

    def function(x):
        total, last = 0.0, running(x)
        for i in numba.prange(len(x)):
            total += clipped(x[i])
        for i in numba.prange(len(x)):
            last = last / 2 + x[i]
        return total, last

    assert mb.kernel(function)(X) == pytest.approx(function(X))
    assert mb.kernel(function).mlir(X).count("scf.parallel") == 1


def test_a_function_without_source_says_so():
    names = {}
    exec("def sign(x):\n    return 1 if x[0] > 0 else -1", names)
    refuses(mb.TraceError, "'sign' has no source", names["sign"], X)


def test_a_file_that_has_changed_is_not_trusted(tmp_path):
    path, names = tmp_path / "edited.py", {}
    path.write_text("def scaled(x):\n    return x * 3\n")
    exec(compile("def scaled(x):\n    return x * 2\n", str(path), "exec"), names)
    agree(names["scaled"], X)


def test_a_closure_that_outlives_the_trace_is_plain_python():
    kept = {}

    def function(x):
        def first_even(numbers):
            for n in numbers:
                if n % 2 == 0:
                    return n
            return None

        kept["function"] = first_even
        return x

    mb.kernel(function).mlir(X)
    assert [kept["function"](numbers) for numbers in ([1, 4, 6], [1])] == [4, None]


def test_a_traceback_has_the_users_lines_and_few_others():
    def function(x):
        for i in range(len(x)):
            if x[i] > 0:
                x[i] = x.missing

    with pytest.raises(AttributeError) as caught:
        mb.kernel(function)(X)
    frames = traceback.extract_tb(caught.tb)
    assert [frame.line for frame in frames if frame.name == "function"] == ["x[i] = x.missing"]


def test_random_programs():
    assert sum(plain_programs.check(seed, ["cpu"]) for seed in range(15)) > 12
