"""Random programs in plain Python, with jumps, helpers, aliases and changing types.

Integers stay small and floats are multiples of 1/4, so every result is exact, and equals Python's
whichever type a name has been widened to.

    python -m tests.plain_programs 0 20000 cpu    # a long run over these seeds
"""

import copy
import linecache
import random
import re
import sys
import warnings

import numpy as np

import modelbuilder as mb

INTS, FLOATS, ARRAYS = ["i", "j", "k"], ["s", "t"], ["u", "v"]
SIZE = 19  # longer than the loops that unroll


class Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.helpers = random.Random(seed), [], []
        self.pick, self.serial = self.rng.choice, 0

    def chance(self, probability):
        return self.rng.random() < probability

    def integer(self, depth=2):
        if depth <= 0 or self.chance(0.25):
            return self.pick([*INTS, *INTS, "n", str(self.rng.randint(-3, 9))])
        a, b = self.integer(depth - 1), self.integer(depth - 1)
        return self.pick([
            lambda: f"({a} + {b}) % 23 - 5", lambda: f"({a}) * ({b}) % 11", lambda: f"({a}) // 2",
            lambda: f"p[({a}) % {SIZE}]", lambda: f"min({a}, {b})", lambda: f"abs({a})",
            lambda: f"int({self.real(depth - 1)})", lambda: f"(4, 0, -1)[({a}) % 3]",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})", lambda: "len(seen) % 7",
        ])()  # fmt: skip

    def place(self):
        return f"{self.pick(['x', *ARRAYS])}[({self.integer(1)}) % {SIZE}]"

    def real(self, depth=2):
        if depth <= 0 or self.chance(0.25):
            return self.pick([*FLOATS, self.place(), str(self.rng.randint(-8, 8) / 4)])
        a, b = self.real(depth - 1), self.real(depth - 1)
        return self.pick([
            lambda: f"({a} + {b}) % 8", lambda: f"({a}) * 3 % 5 - 2", lambda: f"max({a}, {b})",
            lambda: f"({a} - ({self.integer(1)})) % 4", lambda: f"float({a})",
            lambda: f"({a} or {b})", lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"{self.pick(ARRAYS)}[: ({self.integer(1)}) % 9].sum() % 8",
        ])()  # fmt: skip

    def condition(self, depth=2):
        if depth > 0 and self.chance(0.35):
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            return self.pick([f"({a} and {b})", f"({a} or {b})", f"(not {a})"])
        if self.chance(0.1):
            return f"(0 <= i + 9 < {SIZE} and x[i + 9] > 0)"
        value = self.pick([self.integer, self.real])
        return f"({value(1)} {self.pick(['<', '>', '<=', '!=', '=='])} {value(depth - 1)})"

    def simple(self):
        i, s, u = self.pick(INTS), self.pick(FLOATS), self.pick(ARRAYS)
        return self.pick([
            *[lambda: f"{i} = {self.integer()}", lambda: f"{s} = {self.real()}"] * 3,
            *[lambda: f"{self.place()} = {self.real()}"] * 3,
            lambda: f"{s} = {self.integer(1)}", lambda: f"{s} += {self.real(0)} % 1",
            lambda: f"{i} += 1", lambda: "i, j = j, i", lambda: "u, v = v, u",
            lambda: f"{u} = ({self.pick(ARRAYS)}[::-1] + {self.real(1)}) % 8",
            lambda: f"{u} = {self.pick(['x', *ARRAYS])}.copy()", lambda: f"{u} %= 2",
            lambda: f"{u} = {self.pick(['x', *ARRAYS])}" if self.chance(0.3) else "pass",
            lambda: f"{u}[1:] = {self.pick(['x', *ARRAYS])}[:-1]",
            lambda: f"pair = ({self.integer(1)}, {self.real(1)})", lambda: f"{i}, {s} = pair",
            lambda: f"seen.append({self.integer(1)})", lambda: f"maybe = {self.real(1)}",
            lambda: f"{s} = {s} if maybe is None else maybe",
            lambda: f"{s} = {self.call()}" if self.helpers else "pass",
        ])()  # fmt: skip

    def call(self):
        return f"{self.pick(self.helpers)}(x, p, {self.integer(1)})"

    def header(self):
        i, s = self.pick(INTS), self.pick(FLOATS)
        return self.pick([
            lambda: f"for {i} in range({self.pick([0, 2, 5, 18, 21])}):",
            lambda: f"for {i} in range(n):", lambda: f"for {i} in range(({self.integer(1)}) % 6):",
            lambda: f"for {i} in range({self.integer(0)} % 9, -2, -{self.rng.randint(1, 3)}):",
            lambda: f"for {s} in x:", lambda: f"for {i}, {s} in enumerate(x[2:]):",
            lambda: f"for {i}, {s} in zip(reversed(p), x):",
            lambda: "for i, j in np.ndindex(3, 6):",
            lambda: f"for {i} in (1, 5, 2):",
        ])()  # fmt: skip

    def block(self, indent, depth, in_loop, result):
        for _ in range(self.rng.randint(1, 3 if indent > 1 else 5)):
            self.statement(indent, depth, in_loop, result)

    def statement(self, indent, depth, in_loop, result):
        def write(line, extra=0):
            self.lines.append("    " * (indent + extra) + line)

        def nested(line, in_loop=in_loop):
            write(line)
            self.block(indent + 1, depth - 1, in_loop, result)

        roll = self.rng.random() if depth else self.rng.uniform(0.45, 1)
        if roll < 0.2:
            nested(f"if {self.condition()}:")
            for line in (f"elif {self.condition()}:", "else:"):
                if self.chance(0.35):
                    nested(line)
        elif roll < 0.45:
            if self.chance(0.7):
                nested(self.header(), in_loop=True)
            else:
                self.serial += 1
                fuel, is_endless = f"fuel{self.serial}", self.chance(0.3)
                write(f"{fuel} = {self.pick([3, 20, 'n'])}")
                write("while True:" if is_endless else f"while {fuel} > 0 and {self.condition(1)}:")
                write(f"{fuel} -= 1", 1)
                if is_endless:
                    write(f"if {fuel} < 0: break", 1)
                self.block(indent + 1, depth - 1, True, result)
            if self.chance(0.15):
                nested("else:")
        elif roll < 0.58:
            jumps = ["break", "break", "continue", "continue"] * in_loop + [f"return {result()}"]
            jumps += [f"raise KeyError('line {len(self.lines)}')"] * self.chance(0.2)
            write(f"if {self.condition()}:")
            if self.chance(0.3):
                write(self.simple(), 1)
            write(self.pick(jumps), 1)
        else:
            write(self.simple())

    def prologue(self):
        return []

    def function(self, name, depth, result):
        self.lines += [
            f"def {name}(x, p, n):",
            f"    i, j, k = 0, 1, {self.pick(['n', '2', 'p[0]'])}",
            f"    s, t = 0, {self.pick(['0.5', 'x[0]'])}",
            f"    u, v = {self.pick(['x', 'x.copy()', 'x.copy()'])}, np.ones({SIZE})",
            "    pair, seen, maybe = (0, 0.25), [], None",
            *(f"    {line}" for line in self.prologue()),
        ]
        self.block(1, depth, False, result)
        self.lines.append(f"    return {result()}")


def source_of(seed):
    writer = Writer(seed)
    for number in range(writer.pick([0, 0, 1, 2])):
        writer.function(f"helper{number}", 1, lambda: writer.pick([writer.real, writer.integer])(1))
        writer.helpers.append(f"helper{number}")
    names = writer.rng.sample([*INTS, *FLOATS, "u + 0", "v + 0", "pair[1]", "sum(seen)"], 4)
    writer.function("program", writer.pick([1, 2, 2, 3]), lambda: ", ".join(names))
    return "\n".join(writer.lines) + "\n"


def defined(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"np": np}
    exec(compile(source, name, "exec"), names)
    return names["program"]


def outcome(function, arguments):
    arguments = copy.deepcopy(arguments)
    try:
        return [np.asarray(x, float).tolist() for x in (*function(*arguments), arguments[0])]
    except KeyError as error:
        return error.args


def check(seed, backends, source_of=source_of, refusals="share|items widen"):
    """Raises if a back end disagrees with Python. Returns False if the program is refused."""
    source, rng = source_of(seed), np.random.default_rng(seed)
    function = defined(source, f"<program {seed}>")
    calls = [(rng.integers(-8, 9, SIZE) / 4, rng.integers(-3, 9, SIZE), n) for n in (7, 0, 2)]
    for backend in backends:
        kernel = mb.kernel(function, backend=backend)
        for arguments in calls:
            try:
                found = outcome(kernel, arguments)
            except mb.TraceError as error:
                if not re.search(refusals, error.args[0]):  # as the manual says
                    raise
                return False
            wanted = outcome(function, arguments)
            assert found == wanted, f"{backend} gave {found}, not {wanted}, for\n{source}"
    return True


def main(check):
    warnings.simplefilter("ignore")
    first, last, *backends = sys.argv[1:]
    tally = {"right": 0, "refused": 0, "failed": 0}
    for seed in range(int(first), int(last)):
        try:
            tally["right" if check(seed, backends) else "refused"] += 1
        except Exception as error:
            tally["failed"] += 1
            print(seed, type(error).__name__, str(error)[:300].split(", for\n")[0], flush=True)
    print(tally)


if __name__ == "__main__":
    main(check)
