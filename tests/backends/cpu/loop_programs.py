"""Random programs of scalar loops, whose oracle is Python itself.

Every value is a small whole number, so no order of arithmetic can round. Some programs read what
other iterations write, and some index out of bounds.

    python -m tests.backends.cpu.loop_programs 0 2000    # a long run over these seeds
"""

import itertools
import linecache
import math
import random
import sys
from unittest import mock

import numpy as np

import modelbuilder as mb
from modelbuilder.backends.cpu.iterations import counted, divergence


class _Writer:
    def __init__(self, rng):
        self.rng, self.names = rng, (f"j{number}" for number in itertools.count())
        self.is_wild, self.has_records = rng.random() < 0.4, rng.random() < 0.5

    def pick(self, *choices):
        return self.rng.choice(choices)

    def row(self):
        return self.pick(*["i"] * 6, *["i - 1", "i + n", "n", "-i", "i // 2", "k"] * self.is_wild)

    def column(self, counters):
        j = self.pick(*counters, "3")
        wild = [f"{j} + n", "k", f"2 * {j}", f"at[i, {j}] * 2"] * self.is_wild
        return self.pick(j, j, f"{j} - 1", f"at[i, {j}]", "k % 7", "-2", *wild)

    def element(self, counters, arrays=("a", "a", "a", "out")):
        return f"{self.pick(*arrays)}[{self.row()}, {self.column(counters)}]"

    def value(self, counters):
        def term():
            plain = ["x", "y", "v[1]", "v[k % 3]", "v.sum()", "k", "i", "2.0", "z.imag", *counters]
            return self.pick(*plain, self.element(counters), f"line[{self.row()}]")

        return f"min(max({term()} {self.pick(*'+-*')} {term()} * 1.0, -9.0), 9.0)"

    def condition(self, counters):
        def test():
            number = self.pick("x", "y", "k", "i % 5", "n", *counters, self.element(counters))
            return f"{number} {self.pick('<', '>', '!=')} {self.pick('0', '2', 'y', 'k')}"

        return self.pick(test(), test(), f"{test()} and {test()}", f"not ({test()} or flag)")

    def record(self, counters):
        """Mostly a way to keep the best so far, and sometimes one that only looks like it."""
        bid, also = self.value(counters), self.condition(counters)
        test = self.pick(
            *["y > best", "best < y", f"{also} and y > best"] * 3, "y >= best", "y < best"
        )
        taken = self.pick(*["best, where = y, i"] * 6, "best = y", "best, where = y, where + 1")
        return self.pick(
            *[[f"y = {bid}", f"if {test}:", f"    {taken}"]] * 3,
            [f"least = min({self.pick(f'least, {bid}', f'least, {bid}', f'{bid}, least')})"],
            [f"most = max({self.pick('most, k * i % 11', 'k + i % 7, most', 'most + 1, k')})"],
            [f"if {also}:", f"    seen = {self.pick('True', 'True', 'True', 'not seen')}"],
            self.pick(*[[f"seen = seen or ({also})"]] * 3, ["x = best"]),
        )

    def block(self, counters, depth, in_loop=False):
        count = self.rng.randint(1, 3)
        lines = (line for _ in range(count) for line in self.statement(counters, depth, in_loop))
        return [f"    {line}" for line in lines]

    def statement(self, counters, depth, in_loop):
        kind = self.pick(
            *["assign"] * 3,
            *["record"] * self.has_records,
            *["if", "for", "while"] * (depth > 0),
            *["jump"] * in_loop,
        )
        if kind == "jump":
            return [f"if {self.condition(counters)}:", f"    {self.pick('break', 'continue')}"]
        if kind == "if":
            then, otherwise = (self.block(counters, depth - 1, in_loop) for _ in "ab")
            return [f"if {self.condition(counters)}:", *then, *self.pick([], ["else:", *otherwise])]
        if kind == "for":
            span = self.pick(
                "20", "i % 4, 19", "at[i, 0], at[i, 1]", "n + 9", "18, k % 5, -2", "i - 9, 21"
            )
            body = self.block([*counters, j := next(self.names)], depth - 1, True)
            return [f"for {j} in range({span}):", *body]
        if kind == "while":
            body = self.block([*counters, j := next(self.names)], depth - 1, True)
            test = f"{j} < 6 and ({self.condition(counters)})"
            return [f"{j} = 0", f"while {test}:", f"    {j} += 1", *body]
        if kind == "record":
            return self.record(counters)
        return [
            self.pick(
                *(f"{name} = {self.value(counters)}" for name in ("x", "y", "v[k % 3]")),
                f"{self.element(counters, ['out'])} = {self.value(counters)}",
                f"total += {self.value(counters)}",
                f"flag = {self.condition(counters)}",
                f"v[:] = np.minimum(abs(v - a[{self.row()}, 2:5]), 9.0)",
                "out[i, 1:4] = v",
                "z = z * 1j + x",
                "x, y = y, x",
                "k += 1",
            )
        ]


def generate(seed):
    """A program's source, and its arguments."""
    rng, source = random.Random(seed), np.random.default_rng(seed)
    writer, rows = _Writer(rng), rng.choice([19, 40, 67])
    body = [
        "    x, y, z, k, total, flag, v = line[i], a[i, 1], 1j, 0, 0.0, False, a[i, :3].copy()",
        *writer.block([], 3),
        *writer.block([], 2),
        "    sums[i] = x + 3 * y + z.real + k + total + flag + v[0]",
    ]
    loop = f"for i in range({rng.choice(['len(a)', '1, len(a) - 2', 'n, len(a)'])}):"
    first, last = "best, where, least, most, seen", "return best, where, least, most, seen"
    lines = [f"{first} = -20.0, -1, 20.0, 0, False", loop, *body, last]
    text = "\n    ".join(["def program(a, line, at, out, sums, n):", *lines]) + "\n"
    a, out = source.integers(-4, 5, (2, rows, 24)).astype(float)
    at = source.integers(-3, 14, a.shape)
    return text, [a, a[:, 5].copy(), at, out, np.zeros(rows), rng.choice([0, 0, 1, 3, -2])]


def _outcome(function, args):
    args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    try:
        found = function(*args)
    except IndexError as error:
        return error.args[0]
    return args[3].tolist(), args[4].tolist(), found


def check(seed):
    """Compares a program with Python, using lanes and threads wherever they are allowed."""
    text, args = generate(seed)
    name, names = f"<loop program {seed}>", {"np": np}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), names)
    kernel = mb.kernel(names["program"])
    with (
        mock.patch.object(divergence, "_WORTHWHILE", math.inf),
        mock.patch.object(counted, "_work", lambda *_: 10**7),
    ):
        if seed % 3 == 0:
            kernel = kernel.compile(*(mb.spec((None, *x.shape[1:]), x.dtype) for x in args[:-1]), 0)
        got, expected = _outcome(kernel, args), _outcome(names["program"], args)
    assert got == expected, f"seed {seed}: {got!s:.80} for {expected!s:.80}\n{text}"


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        check(number)
