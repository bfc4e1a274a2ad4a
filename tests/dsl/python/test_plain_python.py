"""Loops and branches as people write them. The undecorated function is the oracle."""

import cmath
import math

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, random

X = random(40, dtype="d")
A = random(20, 20, dtype="d")
N = np.array([27, 1, 6, 97] * 5)
case = Cases()


@case(X)
def total(x):
    s = 0
    for i in range(len(x)):
        s += x[i]
    return s


@case(N)
def collatz(starts):
    steps = np.zeros(len(starts), int)
    for i, n in enumerate(starts):
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps[i] += 1
    return steps


@case(np.sort(X), X[7])
def binary_search(x, value):
    low, high = 0, len(x)
    while low < high:
        middle = (low + high) // 2
        if x[middle] == value:
            return middle
        elif x[middle] < value:
            low = middle + 1
        else:
            high = middle
    return -1


@case(X)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


@case(X)
def jumps(x):
    s = 0.0
    for value in x:
        if value < 0:
            continue
        if s > 3:
            break
        s += value
    else:
        s = -1.0
    return s


@case(X, 100.0)
def loop_else(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            break
    else:
        return -i
    return i


@case(X)
def counter_after_the_loop(x):
    for i in range(3, len(x), 2):
        x[i] += 1
    return i


@case(X)
def chained(x):
    n = 0
    for i in range(len(x) + 5):
        if 0 <= i < len(x) and not -0.5 < x[i] <= 0.5 or i == 44:  # noqa: RUF021
            n += 1
    return n


@case(X)
def values_of_and_and_or(x):
    return x[0] and x[1], (x[0] - x[0]) or x[2], x[0] > 100 or x[1] > 100


def sign(v):
    if v > 0:
        return 1
    if v < 0:
        return -1.0
    return 0


@case(X)
def helpers(x):
    halve = lambda v: v / 2 if v > 0 else v  # noqa: E731
    for i in range(len(x)):
        x[i] = sign(x[i]) + halve(x[i])


@case(X)
def closure_assigns(x):
    count = 0

    def bump(v):
        nonlocal count
        if v > 0:
            count += 1

    for v in x:
        bump(v)
    return count


@case(X, X + 1, 21)
@case(X, X + 1, 20)
def swaps(u, v, steps):
    for _ in range(steps):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u
    return u + 0


@case(X)
def static_swaps(u):
    v = u.copy()
    for _ in range(31):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u
    u[0] = 5
    return u + v


@case(X)
def three_buffers(x):
    old, now, new = x.copy(), x.copy(), np.zeros_like(x)
    for _ in range(50):
        new[1:-1] = now[1:-1] + 0.1 * (now[2:] - old[:-2])
        if new[5] > 1e9:
            break
        old, now, new = now, new, old
    return now, old


@case(X, 30)
def rebinds(x, n):
    for _ in range(n):
        x = np.tanh(x) + 0.1
    return x


@case(X, 30)
def writes_then_rebinds(x, n):
    for _ in range(n):
        x[0] = 1
        x = x * 0.5
    return x


@case(A)
def number_becomes_array(a):
    t = 0
    for i in range(len(a)):
        t = t + a[i]
    return t


@case(A)
def previous_row(a):
    previous = np.zeros(a.shape[1])
    for row in a:
        row += previous
        previous = row


@case(A)
def chosen_view(a):
    row = a[0] if a[0, 0] > a[1, 0] else a[1]
    row[:] = 7


@case(X)
def shrinking(x):
    while len(x) > 1 and x[0] < 1.5:
        x[0] = 0
        x = x[1:]
    return x.sum()


@case(X)
def growing(x):
    kept = np.zeros(0)
    for v in x:
        if v > 0:
            kept = np.append(kept, v)
    return kept


@case(X)
def tuples(x):
    best = (0, x[0])
    for i in range(len(x)):
        if x[i] > best[1]:
            best = i, x[i]
    return best


@case(X)
def starts_as_none(x):
    best = None
    for v in x:
        if best is None or v > best:
            best = v
    return best + 1


@case(X)
def assigned_on_one_path(x):
    for i in range(len(x)):
        if x[i] > 0:
            last = i
    return last


@case(A, X)
def iterators(a, x):
    s = 0.0
    for i, (p, q) in enumerate(zip(reversed(x), a[0], strict=False), 1):
        s += i * p * q
    for at in np.ndindex(a.shape):
        s += a[at] * at[1]
    for (i, j), v in np.ndenumerate(a):
        if v > 1.9:
            break
        s -= v * (i - j)
    for i in reversed(range(2, 30, 3)):
        s = s / 2 + i
    return s


@case(A)
def flat(a):
    s = 0.0
    for v in a.T.flat:
        s = s / 2 + v
    return s


@case(X)
def builtins_that_loop(x):
    return (
        sum(x),
        sum(v * v for v in x if v > 0),
        max(x),
        min(x[i] for i in range(len(x))),
        max(range(len(x)), key=lambda i: x[i]),
        any(v > 1 for v in x),
        all(x > -100),
        int(x[0] * 10) in (1, 2, 3),
        pow(int(abs(x[0]) * 100), 77, 1009),
    )


@case(X)
def conversions(x):
    v = x[3] * 10
    return int(v), float(v), complex(v, 1), bool(v), round(v), round(float(v), 2), divmod(int(v), 3)


@case(X)
def mathematics(x):
    v = abs(x[0]) + 0.1
    return math.sqrt(v), math.log(v, 3), math.floor(-v), math.hypot(v, 1), math.isqrt(int(v * 999))


@case(X)
def table_of_numbers(x):
    steps = (1, 0, -1, 5)
    for i in range(len(x)):
        x[i] = steps[int(abs(x[i]) * 10) % 4]


@case(X)
def unrolls_for_a_list(x):
    layers = [x * k for k in range(20)]
    out = []
    for i in range(20):
        out.append(layers[i].sum())
    return out


@case(X)
def needs_the_total_afterwards(x):
    n = 0
    for i in range(20):
        x[i] += 1
        n += i % 2
    return [x, -x][n - 10] + 0


@case(X)
def big_integers(x):
    f = 1
    for i in range(1, 30):
        f *= i
    return x[0] * (f % 1000)


@case(X)
def endless(x):
    i = 0
    while True:
        i += 1
        if x[i] > 1:
            return i


@case(A)
def triangle(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[j, :j] / 50


@case(A)
def reductions(a):
    s, p, top, rows = 0, 1.0, -np.inf, np.ones(a.shape[1])
    for i in mb.prange(len(a)):
        s += a[i, 0]
        if a[i, 1] > 0:
            p *= a[i, 1]
        top = max(top, a[i, 2])
        rows += a[i]
    return s, p, top, rows, i


@case(N)
def chosen_range(n):
    total = 0
    for v in n:
        span = range(v % 5) if v % 2 else range(9, 2, -2)
        for i in span:
            total += i
    return total


@case(X, 1.0)
def status(x, tolerance):
    state = "running"
    for _ in range(200):
        x *= 0.9
        if abs(x).max() < tolerance:
            state = "converged"
        elif x[0] != x[0]:
            state = "failed"
        if state != "running":
            break
    return state, state in ("failed", "lost"), isinstance(state, str)


class Tracker:
    def __init__(self):
        self.best, self.steps, self.weights = np.inf, 0, np.ones(3)

    def note(self, loss):
        if loss > 1.5:
            return
        self.steps += 1
        if loss < self.best:
            self.best = loss


@case(np.tile(X, 4), {"t": 0, "w": np.ones(3)})
def rebinds_parts_of_objects(x, state):
    tracker = Tracker()
    for v in x:
        tracker.note(v)
        if v < 0:
            state["t"] += 1
        else:
            state["w"] = state["w"] * 0.5 + v
    return tracker.best, tracker.steps


def smoothed(previous, value):
    return value if previous is None else (previous + value) / 2


@case(np.tile(X, 30))
def uses_what_an_earlier_iteration_left(x):
    last = mean = never = None
    for i in range(len(x)):
        if i == 0:  # noqa: SIM108
            total = 1.0
        else:
            total = total / 2 + (x[i] - last)
        last, mean = x[i], smoothed(mean, x[i])
        if mean > 100:
            never = i
    return total, mean, never


@case(np.array(5.0))
def array_with_no_axes(x):
    while x > 1:
        x = x / 2
    return x


@case(X)
def assigns_in_a_condition(x):
    i = 0
    while i < len(x) and (v := x[i]) < 1.5:
        i += 1
    return i, v


@case(N, X)
def more_mathematics(n, x):
    v, z = abs(x[0]) + 0.3, complex(x[0], x[1])
    counts = math.factorial(n[2]), math.comb(n[0], 3), math.gcd(n[0], 12), math.lcm(n[0], 12)
    reals = math.gamma(v), math.erf(v), math.frexp(v), math.fmod(v, 0.2), math.isclose(v, 1)
    return counts, reals, math.prod(k % 3 + 1 for k in n), cmath.exp(z), cmath.polar(z)


@case(X + 2j)
def returns_a_real_part(z):
    if z[0] == 0:
        return np.zeros(len(z))
    return (z / z[0]).real


@case(N, 7)
def returns_from_a_loop_of_large_products(p, n):
    for j in range(20):
        if p[j] < j * n % 11:
            return j
    return -1


@case(X, A)
def reads_a_copy_while_it_writes_the_original(x, a):
    for t in range(20):
        old, row = x.copy(), a[t].copy()
        for i in range(1, 20):
            x[i] = old[i - 1] + old[i] / 2
            a[t, i] = row[i - 1]
        before = x.copy()
        if x[t] > 0:
            x[0] = 9
            x[1] = before[0]


@case(N)
def matches(n):
    out = np.zeros(len(n))
    for i in range(len(n)):
        kind = n[i] % 3
        match kind:
            case 0:
                out[i] = 5
            case 1 | 7:
                out[i] = 6
    return out


@case(X, 100.0)
def may_return_none(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            return i, x[i]
    return None


@case(A[:3, :3] @ A[:3, :3].T)
def leaves_an_endless_loop_with_a_new_name(a):
    v = np.ones(3)
    while True:
        u = a @ v
        u /= np.linalg.norm(u)
        if np.allclose(u, v):
            break
        v = u
    return u


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)
