"""What Python does in a traced region either means the same as without tracing, or raises.

Each case is the body of a function of `x` that has no source, and so is not rewritten.
 Its plain twin has `range` for `mb.range`, and `if` for
`with mb.if_`.
"""

import collections
import contextlib
import itertools
import re
import textwrap
import types
from queue import SimpleQueue

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, refuses

pytestmark = pytest.mark.smoke  # the checks read bytecode, which differs between Pythons

X = np.float32([1, -2, 3, -4])
CHANGED, LEAVES, ESCAPES = "is changed inside", "cannot leave", "was used after it"


def defined(body):
    names = {"np": np, "mb": mb, "COUNT": 0}
    names |= {module.__name__: module for module in (collections, contextlib, itertools, types)}
    exec(f"def case(x):\n{textwrap.indent(textwrap.dedent(body), '    ')}", names)
    return names["case"]


def plain(body):
    body = re.sub(r"with mb\.if_(\(.*?\)):", r"if \1:", body).replace("with mb.else_()", "else")
    return defined(re.sub(r"mb\.p?range", "range", body))


REFUSED = {
    "if": ("&", "if x[0] > 0: x += 1"),
    "and": ("&", "return x[0] > 0 and x[0] < 5"),
    "chained comparison": ("&", "return 0 < x[0] < 5"),
    "while": ("mb.if_", "while x[0] < 5: x += 1"),
    "float": (r"np\.\*", "return float(x[0])"),
    "list index": ("mb.asarray", "return [1, 2][x.argmax()]"),
    "dict key": ("A dict or a set", "return {2: 1}.get(x.argmax())"),
    "rebound array": (CHANGED, "t = x * 0\nfor i in mb.range(4): t = t + x[i]\nreturn t"),
    "rebound number": (CHANGED, "t = 0\nfor i in mb.range(4): t += x[i]\nreturn t"),
    "counter": (CHANGED, "k = 0\nfor i in mb.range(4): x[k] = 0; k += 1"),
    "flag": (CHANGED, "k = False\nwith mb.if_(x[0] > 0): k = True\nreturn k"),
    "both branches": (CHANGED, "with mb.if_(x[0] > 0): k = 1\nwith mb.else_(): k = 2\nreturn k"),
    "swap": (CHANGED, "a, b = x, -x\nfor i in mb.range(3): a, b = b, a\nreturn a"),
    "shrinking view": (CHANGED, "for i in mb.range(3): x[0] = 0; x = x[1:]"),
    "while condition": (CHANGED, "k = x[0]\nfor _ in mb.while_(lambda: k < 0): k = x[1]"),
    "closure": (CHANGED, "k = 0\nget = lambda: k\nwith mb.if_(x[0] > 0): k = 1\nreturn get()"),
    "global": (CHANGED, "global COUNT\nwith mb.if_(x[0] > 0): COUNT = 1"),
    "list": (CHANGED, "out = []\nfor i in mb.range(4): out.append(1)\nreturn len(out)"),
    "nested dict": (CHANGED, "s = {'a': {'n': 0}}\nfor i in mb.range(4): s['a']['n'] += 1"),
    "attribute": (CHANGED, "s = types.SimpleNamespace(n=0)\nfor i in mb.range(4): s.n += 1"),
    "class attribute": (CHANGED, "class S: n = 0\nfor i in mb.range(4): S.n += 1"),
    "deque": (CHANGED, "q = collections.deque([1, 2])\nfor i in mb.range(2): x[i] = q.pop()"),
    "iterator": (CHANGED, "it = iter([1, 2])\nfor i in mb.range(2): x[i] = next(it)"),
    "count": (CHANGED, "it = itertools.count()\nfor i in mb.range(2): x[i] = next(it)"),
    "generator": (CHANGED, "it = (k for k in (1, 2))\nfor i in mb.range(2): x[i] = next(it)"),
    "untraced array": (CHANGED, "a = np.hanning(3)\nfor i in mb.range(2): a[0] += 1"),
    "helper's global": (CHANGED, """
        def bump():
            global COUNT
            COUNT += 1
        for i in mb.range(4): bump()"""),
    "helper's argument": (CHANGED, """
        def note(seen):
            with mb.if_(x[0] > 0): seen.append(1)
        note([])"""),
    "through a generator": (CHANGED, """
        def rows():
            for i in mb.range(4): yield i
        k = 0
        for i in rows(): k += 1
        return k"""),
    "through a context manager": (CHANGED, """
        @contextlib.contextmanager
        def positive():
            with mb.if_(x[0] > 0): yield
        k = 0
        with positive(): k = 1
        return k"""),
    "return through a context manager": (LEAVES, """
        @contextlib.contextmanager
        def positive():
            with mb.if_(x[0] > 0): yield
        with positive(): return 1
        return 2"""),
    "break": (LEAVES, "for i in mb.range(4): x[i] = 0; break"),
    "return from a loop": (LEAVES, "for i in mb.range(4): return 1"),
    "break from if_": (LEAVES, "for i in range(4):\n with mb.if_(x[i] < 0): break\n x[i] = 0"),
    "continue": (LEAVES, "for i in mb.range(4):\n with mb.if_(x[i] < 0): continue\n x[i] = 0"),
    "break at the end": (LEAVES, "for i in range(4):\n x[i] += 1\n with mb.if_(x[i] < 0): break"),
    "bare return": (LEAVES, "with mb.if_(x[0] < 0): return\nx[0] = 0"),
    "return a constant": (LEAVES, "with mb.if_(x[0] < 0): return 1\nreturn 2"),
    "return on one line": (LEAVES, "with mb.if_(x[0] < 0): return 1"),
    "return from a helper": (LEAVES, """
        def sign(v):
            with mb.if_(v < 0):
                return -1
            with mb.else_():
                return 1
        return sign(x[0])"""),
    "caught exception": ("unfinished", """
        try:
            with mb.if_(x[0] < 0): raise KeyError
        except KeyError: pass"""),
    "escaped temporary": (ESCAPES, "for i in mb.range(4): t = x[i]\nx[0] = t"),
    "escaped counter": (ESCAPES, "for i in mb.range(4): pass\nx[i] = 0"),
    "escaped view": (ESCAPES, "with mb.if_(x[0] > 0): t = x[1:]\nt[0] = 0"),
    "comprehension": ("for statement", "return sum([x[i] for i in mb.range(4)])"),
    "second clause": ("for statement", "return len([0 for k in [1] for i in mb.range(4)])"),
    "list of a generator": ("for statement", """
        def rows():
            for i in mb.range(4): yield 0
        return len(list(rows()))"""),
    "sum of a generator": ("for statement", "return sum(1 for i in mb.range(4))"),
    "enumerate": ("for statement", "for k, i in enumerate(mb.range(4)): x[k] = 0"),
    "if for with": ("with statement", "if mb.if_(x[0] > 0): x[0] = 0"),
    "exit stack": ("with statement", "contextlib.ExitStack().enter_context(mb.if_(x[0] > 0))"),
    "detached else": ("directly follow", "with mb.if_(x[0] > 0): pass\nx += 1\nwith mb.else_(): 0"),
}  # fmt: skip

ACCEPTED = {
    "reused temporary": "t = x * 2\nx += t\nfor i in mb.range(4): t = x[i] + 1; x[i] = t",
    "reused constant": "t = 1\nx += t\nfor i in mb.range(4): t = 2; x[i] *= t",
    "reused counter": "for i in range(2): x[i] = 0\nfor i in mb.range(4): x[i] += i",
    "reused across loops": """
        for i in mb.range(4): t = x[i]; x[i] = t * t
        for i in mb.prange(4): t = x[i]; x[i] = t + 1
        t = 5
        return x * t""",
    "reused across branches": """
        for i in mb.range(4):
            with mb.if_(x[i] > 0): t = 1; x[i] = t
            with mb.else_(): t = 2; x[i] = t""",
    "reused after a comprehension": """
        t = x * 2
        parts = [t[k] for k in range(2)]
        for i in mb.range(4): t = x[i]; x[i] = t + parts[1]""",
    "generator": """
        def rows():
            for i in mb.range(4): yield i
        for i in rows(): x[i] += i""",
    "comprehension inside": "for i in mb.range(4): x[i] = sum([x[k] for k in range(2)])",
    "in place": "t = x * 0\nfor i in mb.range(4): t += x[i]\nreturn t",
    "in place in a dict": "s = {'t': x * 0}\nfor i in mb.range(4): s['t'] += x[i]\nreturn s",
    "local list": "for i in mb.range(4): t = []; t.append(x[i]); x[i] = t[0] * 2",
    "unrolled around": "for k in range(2):\n for i in mb.range(4): t = x[i] + k; x[i] = t",
    "unrolled inside": "for i in mb.range(4):\n t = 0\n for k in range(3): t = t + x[k]\n x[i] = t",
    "break of an inner range": """
        with mb.if_(x[0] > 0):
            for k in range(4):
                if k == 2: break
                x[k] = 0""",
    "static continue": "for i in mb.range(4):\n if x.ndim: continue\n x[i] = 0",
    "if_ last in a loop": "for i in range(4):\n with mb.if_(x[i] > 0):\n  x[i] = 0",
    "if_ last in a while": "k = 0\nwhile k < 3:\n k += 1\n with mb.if_(x[k] > 0): x[k] = 0",
    "if_ last in a branch": "if x.ndim:\n with mb.if_(x[0] > 0): x[0] = 0\nelse: x += 1\nreturn 1",
    "if_ last in a try": "try:\n with mb.if_(x[0] > 0): x[0] = 0\nfinally: x[1] = 0",
    "if_ last in a with": "with np.errstate(all='ignore'):\n with mb.if_(x[0] > 0): x[0] = 0",
    "if_ last in an if_": "with mb.if_(x[0] > 0):\n with mb.if_(x[1] < 0):\n  x[0] = 0",
    "branches inside": "with mb.if_(x[0] > 0):\n if x.ndim: x[0] = 0\n else: x[1] = 0",
    "helper that returns": "def f(v): return v * 2\nwith mb.if_(x[0] > 0): x[0] = f(x[1])",
    "long body": "for i in range(2):\n with mb.if_(x[i] > 0):\n" + "  x[2] += 1\n" * 40,
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    match, body = REFUSED[name]
    refuses(mb.TraceError, match, defined(body), X.copy(), backends=["interpreter"])


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    agree(defined(ACCEPTED[name]), X, twin=plain(ACCEPTED[name]), backends=["interpreter"])


def test_a_traced_value_cannot_outlive_its_kernel():
    queue = SimpleQueue()  # which no one can look into
    mb.kernel(queue.put).mlir(X)
    kept = [queue.get()]
    refuses(mb.TraceError, "outside the function", lambda x: x + kept[0], X)


def test_a_long_loop_that_must_unroll_says_why():
    def slow(x):
        for i in range(10**9):
            x = x + len({0: "a"}.get(i, "bc"))

    refuses(mb.TraceError, r"(?s)50,000 operations.*A dict or a set", slow, X, backends=["cpu"])
