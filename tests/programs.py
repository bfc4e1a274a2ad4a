"""Random NumPy programs, for comparing back ends with NumPy.

A program grows one line at a time, and NumPy runs each candidate line. Values are small multiples
of 1/4, so most arithmetic is exact in any order. A value that has been rounded is kept away from
comparisons, casts and the like, which would turn its last bit into a different answer.

    python -m tests.programs 0 20000 interpreter cpu    # a long run over these seeds
"""

import itertools
import math
import random
import re
import sys
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import modelbuilder as mb
from modelbuilder.ir import dtypes as known
from modelbuilder.testing.strategies import LAYOUTS, extremes, laid_out
from tests.helpers import BACKENDS, agree

DTYPES = tuple(dtype.name for dtype in known.ALL)
SIDES = (0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 17, 33)

# The lines of each feature. `a`, `b` and `c` are earlier values, `r` is the new one, and the other
# fields are filled by the methods of _Fields. A leading mark says how the line treats floats:
#   =  it never rounds           +  it rounds only if the result has too many bits
#   ~  it always rounds          !  like +, but rounded operands would make it jump
FEATURES = {
    "arithmetic": [
        *(f"+ r = a {op} {other}" for op in "+-*" for other in ("b", "b", "{number}")),
        "+ r = {number} - a", "+ r = a * b + c", "= r = -a", "+ r = abs(a)", "+ r = a ** 2",
        "= r = np.maximum(a, b)", "= r = np.minimum(a, {number})", "= r = np.clip(a, 0, 3)",
        "+ r = np.multiply.outer(a, b)", "= r = np.conj(a)",
    ],
    "division": [
        "~ r = a / np.where(b == 0, 2, b)", "! r = a // np.where(b == 0, 2, b)", "! r = a % b",
        "! r = a // {number}", "! r = a % {number}", "! r = np.fmod(a, b)", "! r = a / 4",
    ],
    "logic": [
        *(f"! r = a {op} {other}" for op in ("<", ">=", "==", "!=") for other in ("b", "{number}")),
        "! r = np.where(a > 0, b, c)", "! r = np.logical_xor(a, b)", "! r = np.isnan(a)",
        "! r = np.floor(a)", "! r = np.rint(a)", "! r = np.sign(a)", "! r = np.fmax(a, b)",
    ],
    "bits": [*(f"! r = a {op} b" for op in ("&", "|", "^", "<<", ">>")), "! r = ~a"],
    "elementary": [
        *(f"~ r = np.{name}(a)" for name in ("exp", "tanh", "sin", "cos", "arctan")),
        "~ r = np.sqrt(abs(a))", "~ r = np.log1p(abs(a))", "~ r = np.hypot(a, b)",
    ],
    "casts": ["! r = a.astype('{dtype}')"] * 3,
    "reductions": [
        *(f"+ r = np.{name}(a, {{axes}}, keepdims={{flag}})" for name in ("sum", "sum", "prod")),
        *(f"= r = np.{name}(a, {{axes}}, keepdims={{flag}})" for name in ("max", "min")),
        *(f"~ r = np.{name}(a, {{axes}}, keepdims={{flag}})" for name in ("mean", "var")),
        *(f"! r = np.{name}(a, {{axis}})" for name in ("argmax", "argmin", "any", "all")),
        "+ r = a - np.max(a, {axes}, keepdims=True)",
    ],
    "scans": ["+ r = np.cumsum(a, {axis})", "+ r = np.cumsum(a)"],
    "products": [
        "+ r = a @ b", "+ r = a @ np.swapaxes(b, -1, -2)", "+ r = np.swapaxes(a, -1, -2) @ b",
        "+ r = np.dot(a, b)", "+ r = np.einsum('...i,...i->...', a, b)", "+ r = np.outer(a, b)",
    ],
    "slices": ["= r = a[{key}]"] * 4 + ["= r = np.flip(a, {axes})"],
    "shapes": [
        "= r = np.transpose(a, {order})", "= r = a.T", "= r = np.reshape(a, {regrouped})",
        "= r = np.ravel(a)", "= r = np.broadcast_to(a, ({side}, *a.shape))",
        "= r = np.expand_dims(a, {axis})", "= r = a.copy()",
    ],
    "joins": [
        "= r = np.concatenate([a, b], {axis})", "= r = np.stack([a, b], {axis})",
        "= r = np.pad(a, (1, 2))", "= r = np.roll(a, {index}, {axis})", "= r = np.tril(a, {index})",
        "= r = np.repeat(a, 2, {axis})", "+ r = a + np.arange(a.shape[-1], dtype=a.dtype)",
    ],
    "gathers": [
        "= r = a[{fancy}]", "= r = a[{fancy}]", "! r = a[b % a.shape[0]]",
        "= r = np.diagonal(a, {index}).copy()",
    ],
    "writes": [
        "! a[{key}] = b", "! a[{key}] = {number}", "! a[{key}] = a[{key}]", "! a[{key}] += b",
        "! a += b", "! a[1:] -= a[:-1]", "! a[...] = a[::-1]", "! a[...] = a.T", "! a[b > 0] = 1",
        "! np.multiply(b, c, out=a)", "! r = np.zeros_like(a); r[{key}] = b",
        "! r = a.copy(); r.reshape(-1)[{index}::2] = {number}",
    ],
    "scatters": [
        "! a[{fancy}] = {number}", "! np.add.at(a, ({fancy},), True)", "! a[{fancy}] += 1",
    ],
    "loops": [
        "! r = a.copy()\nfor i in loop(1, a.shape[0]): r[i] += r[i - 1]",
        "! r = np.zeros_like(a)\nfor i in parallel(a.shape[0]): r[i] = a[i] * 2 + a[-1 - i]",
        "! r = np.zeros_like(a)\nfor i in parallel(a.shape[0]): r[i] = a[:i].sum(0)",
        "! r = a.copy()\nfor i in loop(a.shape[-1] - 1, -1, -2): r[..., i:] += b",
        "! for i in loop(a.shape[0]): a[i] = np.maximum(a[i], a[i // 2])",
        "! r = a.copy()\nfor i in loop(2): r[...] = r[::-1] + b",
    ],
}  # fmt: skip
_RTOL = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-5, "float64": 1e-12}


@dataclass
class Program:
    source: str
    args: list
    rtol: float
    atol: float

    def __repr__(self):
        listed = "".join(
            f"# x{i}: {x.dtype.str}{list(x.shape)}, strides {x.strides}\n"
            for i, x in enumerate(self.args)
        )
        return f"\n{listed}{self.source}"

    def function(self, loop=mb.range, parallel=mb.prange):
        names = {"np": np, "loop": loop, "parallel": parallel}
        exec(self.source, names)
        return names["program"]

    def check(self, backends=BACKENDS):
        twin = self.function(range, range)
        tolerances = {"rtol": self.rtol, "atol": self.atol}
        agree(self.function(), *self.args, twin=twin, backends=backends, **tolerances)


class _Fields:
    """Fills a line's fields, to suit its first operand."""

    def __init__(self, rng, a, dtypes, sides):
        self.rng, self.shape, self.dtypes, self.sides = rng, a.shape, dtypes, sides

    def __getitem__(self, name):
        return getattr(self, name)()

    def number(self):
        return self.rng.choice([0, 1, 2, 3, -1, -2, 0.5, -1.5, 2.0, True])

    def flag(self):
        return self.rng.random() < 0.5

    def dtype(self):
        return self.rng.choice(self.dtypes)

    def side(self):
        return self.rng.choice(self.sides)

    def index(self):
        return self.rng.randint(-2, 2)

    def axis(self):
        return self.rng.randint(-len(self.shape), max(len(self.shape) - 1, 0))

    def order(self):
        return tuple(self.rng.sample(range(len(self.shape)), len(self.shape)))

    def axes(self):
        return self.rng.choice([None, self.axis(), self.axis(), self.order()[:2]])

    def regrouped(self):
        return self.rng.choice([-1, (self.side(), -1), (-1, 2), self.shape[::-1]])

    def _item(self, size):
        if size and self.rng.random() < 0.25:
            return str(self.rng.randrange(-size, size))
        start, stop = (self.rng.choice(["", "", self.rng.randint(-size - 1, size)]) for _ in "ab")
        return f"{start}:{stop}:{self.rng.choice(['', '', '', 2, 3, -1, -1, -2])}"

    def key(self):
        count = self.rng.randint(min(1, len(self.shape)), len(self.shape))
        if self.rng.random() < 0.25:
            items = ["...", *map(self._item, self.shape[len(self.shape) - count :])]
        else:
            items = [*map(self._item, self.shape[:count])]
        if not items or self.rng.random() < 0.2:
            items.insert(self.rng.randint(0, len(items)), "None")
        return ", ".join(items)

    def fancy(self):
        count, items = self.rng.randint(1, 4), []
        for size in self.shape[: self.rng.randint(1, 3)]:
            listed = [self.rng.randint(-size, max(size - 1, 0)) for _ in range(count)]
            items.append(self.rng.choice([listed, listed, "slice(None)", self.index()]))
        return ", ".join(map(str, items)) or "()"


def _argument(rng, dtype, shape, special):
    source = np.random.default_rng(rng.randrange(2**16))
    values = source.integers(0 if dtype.kind in "bu" else -8, 2 if dtype.kind == "b" else 9, shape)
    if known.kind(dtype) in "fc":
        values = (values + (1j * source.integers(-8, 9, shape) if dtype.kind == "c" else 0)) / 4
    values = np.asarray(values).astype(dtype)
    if special and values.size and dtype.kind != "c" and rng.random() < 0.3:
        pool = extremes(dtype) if dtype.kind in "biu" else [math.nan, math.inf, -math.inf]
        values.flat[rng.randrange(values.size)] = rng.choice(pool)
    return values


def _is_float(x):
    return known.kind(x.dtype) in "fc"


def _finite(x):
    values = np.asarray(x).astype(complex).ravel()
    return values[np.isfinite(values)]


def _size(x):
    return float(abs(_finite(x)).max(initial=0))


def _is_exact(x, dtype):
    """Whether `x` has so few bits that no way of computing it in `dtype` could round."""
    scaled = _finite(x) * 16
    limit = 2 ** (ml_dtypes.finfo(dtype).nmant - 2)
    return bool((scaled == scaled.round()).all()) and _size(scaled) <= limit


class _Draft:
    """A program so far."""

    def __init__(self, args, dtypes):
        self.args, self.dtypes, self.lines = args, dtypes, []
        self.values = self.run([])
        self.rounded, self.limit = set(), max(4000, 4 * args[0].size)
        self.rtol = self.size = 0.0
        self.has_reshaped = False  # after which a write could depend on the layout

    def run(self, lines):
        values = {f"x{i}": x.copy() for i, x in enumerate(self.args)}
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error")
            exec("\n".join(lines), {"np": np, "loop": range, "parallel": range}, values)
        return {name: x for name, x in values.items() if name != "i"}

    def offer(self, mark, line, names):
        """Adds `line`, if NumPy runs it and its outcome is well defined."""
        used = [name for name in names.values() if name in self.values and name in line]
        is_write = not line.startswith(names["r"])
        was_rounded = bool(self.rounded & {*used})
        if (is_write and self.has_reshaped) or (was_rounded and mark in "!~"):
            return
        if _most_elements(line, [self.values[x] for x in used]) > 16 * max(self.limit, 2**20):
            return
        try:
            values = self.run([*self.lines, line])
        except (TypeError, ValueError, IndexError, ArithmeticError, Warning):
            return
        result, inputs = values[names["a" if is_write else "r"]], [self.values[x] for x in used]
        if is_write and not isinstance(result, np.ndarray):
            return
        if result.dtype.name not in self.dtypes or result.ndim > 4 or result.size > self.limit:
            return
        if not result.size and len(self.lines) % 3:  # or most programs would end up empty
            return
        if not _is_portable(line, result, inputs):
            return
        floats = [x for x in (result, *inputs) if _is_float(x)]
        rounds = was_rounded or (mark == "~" and _is_float(result))
        if mark in "+!" and floats:
            narrowest = min((x.dtype for x in floats), key=lambda t: ml_dtypes.finfo(t).nmant)
            rounds |= not all(_is_exact(x, narrowest) for x in (result, *inputs))
        if rounds:
            size = max(map(_size, (result, *inputs)))
            sums_narrowly = result.itemsize == 2 and re.search("sum|prod|mean|var|@|dot", line)
            if mark == "!" or size > 100 or sums_narrowly or not _is_float(result):
                return
            if was_rounded and not all(np.isfinite(x).all() for x in inputs):
                return  # infinity times a rounding error is not infinity times zero
            self.rounded.add(names["r"])
            self.size = max(self.size, size)
            self.rtol = max(self.rtol, *(_RTOL[known.real_part(x.dtype).name] for x in floats))
        self.has_reshaped |= bool(re.search(r"np\.(reshape|ravel)", line))
        self.lines.append(line)
        self.values = values


def _most_elements(line, inputs):
    """A bound on the size of a line's result, so that a huge one is never computed."""
    shapes = [tuple(max(side, 1) for side in x.shape) for x in inputs]
    all_pairs = math.prod(sorted(map(math.prod, shapes))[-2:])
    if "outer" in line or "%" in line.partition("[")[2]:
        return all_pairs
    if "@" in line or "dot" in line:
        summed = min(side for shape in shapes for side in shape[-2:] or [1])
        return all_pairs // summed**2
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _is_portable(line, result, inputs):
    """False where NumPy's own answer depends on the machine, or where kernels refuse to differ."""
    is_complex = any(x.dtype.kind == "c" for x in (result, *inputs))
    if is_complex and re.search(r"\.(arg)?(max|min)\(|arctan|clip", line):
        return False
    if is_complex and not all(np.isfinite(x).all() for x in (result, *inputs)):
        return False
    if "prod" in line and _is_float(result) and inputs[0].size > 12:
        return False  # a partial product may overflow before it meets a zero
    if result.dtype.kind in "iu" and any(map(_is_float, inputs)) and "arg" not in line:
        limits = np.iinfo(result.dtype)
        floats = (x.astype(complex).real for x in inputs if _is_float(x))
        return all(((x >= limits.min) & (x < limits.max)).all() for x in floats)
    return True


def generate(
    rng, dtypes=DTYPES, features=FEATURES, sides=SIDES, layouts=LAYOUTS, special=True, sizes=None
):
    """A program made from a `random.Random`, within these dtypes, features, sides and layouts.

    If `sizes` are given, its largest argument has one of them.
    """
    dtypes, features = [np.dtype(dtype).name for dtype in dtypes], list(features)
    ranks = (rng.choice([1, 2, 2, 2, 3]) for _ in itertools.count())
    shapes = ([rng.choice(sides) for _ in range(rank)] for rank in ranks)
    shape = next(x for x in shapes if sizes is None or math.prod(x) in sizes)
    common, args = rng.choice([*dtypes, *dtypes[:2] * 2]), []
    for number in range(rng.randint(1, 3)):
        own = [rng.choice([n, n, n, 1]) for n in shape[rng.choice([0, 0, 0, 1, 2]) :]]
        dtype = np.dtype(rng.choice([common, common, rng.choice(dtypes)]))
        args.append(_argument(rng, dtype, own if number else shape, special))
    draft, length = _Draft(args, dtypes), rng.randint(2, 6)
    for _ in range(10 * length):
        if len(draft.lines) == length:
            break
        pool = [*draft.values, *[*draft.values][-1:] * 2]
        names = {letter: rng.choice(pool) for letter in "abc"} | {"r": f"v{len(draft.lines)}"}
        mark, line = rng.choice(FEATURES[rng.choice(features)]).split(" ", 1)
        line = re.sub(r"\b[abcr]\b", lambda found, names=names: names[found[0]], line)
        fields = _Fields(rng, draft.values[names["a"]], dtypes, sides)
        draft.offer(mark, line.format_map(fields), names)
    made = [name for name in draft.values if name.startswith("v")]
    text = "\n".join(draft.lines)
    returned = [name for name in made if text.count(name) == 1 or rng.random() < 0.3] or made
    body = f"{text}\nreturn ({''.join(f'{name}, ' for name in returned)})".replace("\n", "\n    ")
    source = f"def program({', '.join(f'x{i}' for i in range(len(args)))}):\n    {body}\n"
    args = [laid_out(x, rng.choice(layouts)) for x in args]
    return Program(source, args, draft.rtol, draft.rtol * max(draft.size, 1))


def programs(**limits):
    """A Hypothesis strategy for programs. The keywords are those of `generate`."""
    return st.integers(0, 2**32).map(lambda seed: generate(random.Random(seed), **limits))


def main(start, stop, *backends):
    failures = 0
    for seed in range(int(start), int(stop)):
        program = generate(random.Random(seed))
        try:
            program.check(backends or BACKENDS)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error}{program}", flush=True)
        if (seed + 1) % 100 == 0:
            print(f"# through seed {seed}: {failures} failures", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
