"""Random nested containers and objects, with a function that reads and changes them.

The function is called several times, as a kernel on one copy and by Python on another, and between
the calls both copies get the same random edits. After each call they must still be alike.

    python -m tests.structures 0 2000 interpreter cpu    # a long run over these seeds
"""

import collections
import copy
import dataclasses
import linecache
import random
import sys
import types
import warnings

import numpy as np

import modelbuilder as mb
from tests.helpers import BACKENDS

CALLS = 5
Pair = collections.namedtuple("Pair", "a b")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object


NAMES = {"np": np, "Pair": Pair, "Plain": Plain, "Slotted": Slotted} | {
    class_.__name__: class_
    for class_ in (collections.OrderedDict, collections.deque, types.SimpleNamespace)
}
CONTAINERS = [
    "[{}, {}]", "({}, {})", "deque([{}, {}], 3)", "{{'a': {}, 1: {}}}", "Pair({}, {})",
    *(f"{name}(a={{}}, b={{}})" for name in ("Plain", "Slotted", "SimpleNamespace", "OrderedDict")),
]  # fmt: skip
NUMBERS = ["2", "2.0", "-3", "0.0", "-0.0", "0.5", "True", "np.float32(2)", "np.int8(3)"]
CONSTANTS = ["None", "'on'", "'off'", "np.add", "frozenset([2])"]
DTYPES = ["float64", "float64", "float32", "int64", "int8"]
# `a`, `b` and `c` are arrays, `n` and `m` numbers, `k` a constant, `box` a container, and `any` and
# `other` are places that may hold anything.
LINES = [
    "{a} = {b} * {n}", "{a} = {a} - {b}", "{a} += {b}", "{a}[0] = {b}[1]", "{a} = {b}",
    "np.add({b}, {c}, out={a})", "np.multiply({b}, {n}, out={a})", "np.clip({b}, -2, 2, out={a})",
    "{any} = np.maximum({b}, {c}, out={a})", "{n} += 1", "{n} = {m} * 2", "{n} = {a}.max()",
    "{a} = {a} + 1 if {k} == 'on' else -{a}", "{any} = {constant}",
    "{any}, {other} = {other}, {any}",
    "{any} = {new}", "{any} = {box}", "{box}.append({a} * 2)", "{box}.pop()", "{box}.reverse()",
    "{box}['c'] = {n}", "{box}.c = {a} + {b}", "del {any}",
]  # fmt: skip
EDITS = [
    "{a} = {array}", "{a} = {a} * 2", "{a} += 1", "{a} = {b}", "{n} = {number}", "{n} = {n} + 1",
    "{k} = {constant}", "{any} = {box}", "{box}.c = {number}", "pass", "pass",
]  # fmt: skip


def _array(rng):
    return f"np.array({[rng.randint(-4, 4) for _ in range(3)]}, '{rng.choice(DTYPES)}')"


def _tree(rng, depth):
    if depth and rng.random() < 0.7:
        return rng.choice(CONTAINERS).format(_tree(rng, depth - 1), _tree(rng, depth - 1))
    return rng.choice([_array(rng), _array(rng), rng.choice(NUMBERS), rng.choice(CONSTANTS)])


def places(value, path, seen):
    """Each path into `value` with what is there, which for a container met before is its path."""
    if id(value) in seen:
        yield path, seen[id(value)]
        return
    if isinstance(value, dict):
        parts = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, list | tuple | collections.deque):
        parts = {f"[{number}]": item for number, item in enumerate(value)}
    elif isinstance(value, Plain | Slotted | types.SimpleNamespace):
        names = vars(value) if hasattr(value, "__dict__") else value.__slots__
        parts = {f".{name}": getattr(value, name) for name in names if hasattr(value, name)}
    else:
        yield path, value
        return
    if not isinstance(value, tuple):
        seen[id(value)] = path
    yield path, type(value)
    for step, part in parts.items():
        yield from places(part, path + step, seen)


class _Fields:
    def __init__(self, rng, state):
        self.rng, self.found = rng, list(places(state, "s", {}))[1:]

    def __getitem__(self, name):
        rng = self.rng
        texts = {
            "array": _array(rng),
            "number": rng.choice(NUMBERS),
            "constant": rng.choice(CONSTANTS),
        }
        if name == "new":
            return rng.choice(CONTAINERS).format(f"{self['a']} + 1", self["any"])
        classes = dict.fromkeys("abc", np.ndarray) | dict.fromkeys("nm", int | float | np.number)
        class_ = (classes | {"k": str | None, "box": type}).get(name, object)
        return texts.get(name) or rng.choice([at for at, x in self.found if isinstance(x, class_)])


def _grown(rng, templates, state, count):
    """`count` lines that Python can run on `state`, and the state that they leave."""
    lines = []
    while len(lines) < count:
        trial = copy.deepcopy(state)
        try:
            line = rng.choice(templates).format_map(_Fields(rng, trial))
            exec(line, NAMES | {"s": trial})
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError):
            continue
        if len(trial) == len(state):
            lines, state = [*lines, line], trial
    return lines, state


def _described(state, result):
    """All that a caller could see. Which arrays are one matters only among the arguments."""
    arrays = {}
    return [
        (path, repr(x), arrays.setdefault(id(x), path))
        if isinstance(x, np.ndarray) and path.startswith("[0]")
        else (path, repr(x))
        for path, x in places((state, result), "", {})
    ]


def check(seed, backend):
    rng = random.Random(seed)
    text = f"[{_array(rng)}, {_tree(rng, 3)}, {_tree(rng, 2)}]"
    ours, theirs = eval(text, NAMES), eval(text, NAMES)
    lines, after = _grown(rng, LINES, theirs, rng.randint(1, 5))
    returned = rng.choice(["None", "s", "{any}", "({any}, {other})", "Slotted({any}, [{other}])"])
    lines.append("return " + returned.format_map(_Fields(rng, after)))
    source, file, names = (
        "\n    ".join(["def f(s):", *lines]) + "\n",
        f"<structure {seed}>",
        dict(NAMES),
    )
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    kernel, story = mb.kernel(names["f"], backend=backend), [source, f"s = {text}"]
    for _ in range(CALLS):
        story.append("f(s)")
        try:
            wanted = names["f"](theirs)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            return  # the last call has left it a state that it cannot take
        try:
            assert _described(ours, kernel(ours)) == _described(theirs, wanted)
        except Exception as error:
            error.add_note("\n".join(story))
            raise
        for edit in _grown(rng, EDITS, theirs, rng.randint(0, 2))[0]:
            story.append(edit)
            for state in (ours, theirs):
                exec(edit, NAMES | {"s": state})


def main(start, stop, *backends):
    warnings.simplefilter("ignore", RuntimeWarning)
    failures = 0
    for seed in range(int(start), int(stop)):
        for backend in backends or BACKENDS:
            try:
                check(seed, backend)
            except Exception as error:
                failures += 1
                print(
                    f"seed {seed} on {backend}: {error!r}", *error.__notes__, sep="\n", flush=True
                )
    print(f"# {failures} failures")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
