"""Containers and objects as arguments and results: what Python does with them, or an error."""

import collections
import concurrent.futures
import dataclasses
import decimal
import enum
import functools
import gc
import logging
import math
import sys
import threading
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.api import compiled
from modelbuilder.api.structures import trees
from tests.helpers import BACKENDS, agree, random, refuses

every_backend = pytest.mark.parametrize("backend", BACKENDS)
X = np.array([1.0, 2.0])


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(slots=True)
class Slotted:
    w: Any
    t: Any = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: Any


class Mixed(Slotted):
    pass


class Pair(NamedTuple):
    w: Any
    t: Any


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def compilations(kernel):
    return len(kernel._ages)


@pytest.fixture
def slow_calls(monkeypatch):
    """The calls that have not taken the native path."""
    calls, run = [], compiled.run
    monkeypatch.setattr(compiled, "run", lambda *args: calls.append(args) or run(*args))
    return calls


@every_backend
def test_a_layer_trains(backend):
    class Layer:
        def __init__(self):
            self.w, self.bias, self.rate, self.steps = np.zeros((3, 2)), np.zeros(2), 0.1, 0

        def forward(self, x):
            self.x = x
            return x @ self.w + self.bias

        def step(self, x, y):
            error = self.forward(x) - y
            self.w = self.w - self.rate * self.x.T @ error
            self.bias -= self.rate * error.sum(0)
            self.rate *= 0.9
            self.steps += 1
            return (error**2).mean()

    class Fast(Layer):
        step = mb.kernel(Layer.step, backend=backend)

    ours, theirs, x, y = Fast(), Layer(), random(4, 3, dtype=float), random(4, 2, dtype=float)
    bias = ours.bias
    for _ in range(5):
        np.testing.assert_allclose(ours.step(x, y), theirs.step(x, y))
    np.testing.assert_allclose(ours.w, theirs.w)
    assert (ours.rate, ours.steps, type(ours.steps)) == (theirs.rate, 5, int)
    assert ours.bias is bias
    assert ours.x is x
    assert compilations(Fast.step) == 2  # before it has an x, and after


@pytest.mark.parametrize("make", [Plain, Slotted, Mixed, AttrDict, types.SimpleNamespace])
def test_attributes_are_read_and_written_on_each_call(make, slow_calls):
    @mb.kernel
    def step(state, x):
        assert isinstance(state, make)
        state.w, state.t = state.w + x, state.t + 1
        return state

    first, second = make(w=X, t=0), make(w=-X, t=10)
    assert [step(state, X) is state for state in (first, second, first)] == [True] * 3
    first.w = first.w * 10
    step(first, X)
    assert (first.w.tolist(), first.t, second.w.tolist(), second.t) == ([31, 62], 3, [0, 0], 11)
    assert len(slow_calls) == 1


def test_a_bound_method_and_a_callable_object_pass_their_self(slow_calls):
    class Net(Plain):
        def __call__(self, x):
            self.calls += 1
            return self.w * x

    net = Net(w=X, calls=0)
    for kernel in mb.kernel(net), mb.kernel(net.__call__), mb.kernel(net).compile(X):
        for _ in range(2):
            net.w = net.w + 1
            np.testing.assert_array_equal(kernel(X), net.w * X)
    assert (net.calls, len(slow_calls)) == (6, 2)


def rebinds_items(p, g):
    p["w"] = p["w"] - 0.5 * g
    p["t"] += 1


def adds_and_removes(p, g):
    p["old"] = p.pop("w")
    p["new"] = [g * 2, {"k": (g.sum(), "text", None)}]


def swaps_and_nests(p, g):
    p["w"], p["t"] = p["t"], Plain(a=p["w"], b=g + 1)
    return p["t"]


@pytest.mark.parametrize("function", [rebinds_items, adds_and_removes, swaps_and_nests])
@pytest.mark.parametrize(
    "make", [dict, collections.OrderedDict, collections.UserDict, collections.Counter, AttrDict]
)
def test_changes_to_a_mapping_are_written_back(function, make):
    agree(function, make(w=X, t=3), X)


@pytest.mark.parametrize("make", [list, collections.deque, lambda x: collections.deque(x, 3)])
def test_changes_to_a_sequence_are_written_back(make):
    def edit(items, x):
        items[0] = items[0] * x
        items.append(items[1] + 1)
        items.reverse()
        return len(items)

    agree(edit, make([X, 2, 3.5]), X)


def test_containers_keep_their_class():
    def count(table, pair, seen):
        table["missing"].append(pair.w * pair.t)
        seen.add("it")
        return pair._replace(t=0), collections.deque([pair.w + 1]), Slotted(-pair.w), {1, 2}

    kernel = mb.kernel(count)
    for _ in range(2):
        table, seen = collections.defaultdict(list), set()
        pair, queue, slotted, numbers = kernel(table, Pair(X, 2), seen)
        assert (table["missing"][0].tolist(), seen) == ([2, 4], {"it"})
        assert (type(pair), queue.pop().tolist(), slotted.w.tolist()) == (Pair, [2, 3], [-1, -2])
        assert (numbers.pop(), numbers.pop()) == (1, 2)


def test_each_call_returns_a_bytearray_of_its_own():
    kernel = mb.kernel(lambda: bytearray(2))
    kernel()[0] = 5
    assert kernel() == bytes(2)


def test_an_inner_kernel_rebinds_for_the_outer_one():
    inner = mb.kernel(rebinds_items)
    agree(lambda p, g: (inner(p, g), p["w"] * 2), {"w": X, "t": 0}, X)


def test_one_container_in_two_places():
    @mb.kernel
    def bump(p, q):
        p[0] += 1
        return q[0]

    p, q = [1], [1]
    assert [bump(p, q), bump(p, q), bump(p, p), bump(p, p), bump(p, q)] == [1, 1, 4, 5, 1]
    ahead = bump.compile(q, q)
    assert (ahead(p, q), p) == (1, [7])
    with pytest.raises(mb.TraceError, match="two of them are the same"):
        ahead(p, p)


def test_cycles_methods_and_objects_as_keys(slow_calls):
    class Node(Plain):
        def scaled(self, x, by=1):
            return self.w * x * by

    @mb.kernel
    def run(node, momentum, x):
        node.child.parent.w = node.child.act(x) + momentum[node.child]
        ring = [x + 1]
        ring.append(ring)
        return node.twice(x), ring

    node = Node(w=X)
    node.child, node.twice = (
        Node(parent=node, act=node.scaled),
        functools.partial(node.scaled, by=2),
    )
    for wanted in ([4, 20], [6, 44]):
        result, ring = run(node, {node.child: np.ones(2)}, X)
        assert result.tolist() == wanted
        assert ring[1] is ring
    assert len(slow_calls) == 1


def test_a_structure_past_the_limits_is_refused():
    deep = wide = X
    for _ in range(5000):
        deep = Plain(inner=deep)
    for _ in range(60):
        wide = (wide, wide)
    long = (0.0,) * (trees.MAX_SIZE + 1)
    for tree, limit in (deep, "100 levels"), (wide, "50,000 values"), (long, "50,000 values"):
        with pytest.raises(mb.TraceError, match=limit):
            mb.kernel(lambda tree: tree.inner)(tree)
    refuses(mb.TraceError, "100 levels", lambda: functools.reduce(lambda x, _: [x], range(200), 0))


@pytest.mark.parametrize(
    "values",
    [(2, 2.0, True, 2 + 0j, np.int8(2), np.float32(2)), (0.0, -0.0, 0, False)],
    ids=["types", "zeros"],
)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Frozen, lambda c: c.scale),
        (lambda v: Frozen((Frozen(v),)), lambda c: c.scale[0].scale),
        (lambda v: frozenset([(v,)]), lambda c: min(c)[0]),
        (lambda v: {v: None}, min),
        (lambda v: {Frozen(v)}, lambda c: min(c).scale),
        (lambda v: Plain(cut=slice(v)), lambda c: c.cut.stop),
    ],
)
def test_equal_constants_share_code_only_if_they_behave_alike(values, wrap, unwrap):
    kernel, x = mb.kernel(lambda c, x: x * unwrap(c)), np.int8([100, 3])
    for value in values * 2:
        assert repr(kernel(wrap(value), x)) == repr(x * value)


def test_a_number_that_the_trace_needs_is_checked_with_its_sign():
    sign = mb.kernel(lambda c: str(c.scale))
    values = [0.0, -0.0, math.nan, 1.5, 0j, -0j, decimal.Decimal("1.0"), decimal.Decimal("1")] * 2
    assert [sign(Frozen(value)) for value in values] == list(map(str, values))
    assert compilations(sign) == 8


def test_other_attributes_are_constants_that_are_checked():
    mode = enum.Enum("Mode", "ADD SCALE")
    model = Plain(mode=mode.ADD, names=np.array(["a"]), log=logging.getLogger(), big=10**30)
    model.lock, model.masked = threading.Lock(), np.ma.array([1, 2], mask=[0, 1])
    kernel = mb.kernel(
        lambda m, x: x + len(m.names[0]) if m.mode is mode.ADD else x * m.masked.sum()
    )
    assert kernel(model, X).tolist() == [2, 3]
    model.names[0] = ""
    assert kernel(model, X).tolist() == [1, 2]
    model.mode, model.masked[1] = mode.SCALE, 2
    assert kernel(model, X).tolist() == [3, 6]


def test_an_object_whose_arrays_python_needs_is_a_checked_constant():
    kernel = mb.kernel(lambda c, x: x * len(frozenset(c.labels.tolist())) + c.bias)
    config = Plain(labels=np.array([1, 1, 2]), bias=1.0)
    assert [kernel(config, X).tolist() for _ in range(2)] == [[3, 5]] * 2
    config.labels[0] = 0
    assert kernel(config, X).tolist() == [4, 7]
    assert compilations(kernel) == 2


def test_a_captured_object_keeps_its_identity():
    fast, slow, net = Plain(level=1), Plain(level=1), Plain(w=X)
    pick = mb.kernel(lambda mode, x: (x * 2 if mode is fast else x, slow))
    found = [pick(mode, 1) for mode in (Plain(level=1), fast, slow, fast, Plain(level=1))]
    assert found == [(value, slow) for value in (1, 2, 1, 2, 1)]

    @mb.kernel
    def step(model):
        model.w = model.w * 2
        return net.w

    assert [step(net).tolist() for _ in range(3)] == [[2, 4], [4, 8], [8, 16]]
    assert compilations(step) == 1


def test_an_object_may_be_the_key_of_a_cache():
    table = functools.cache(lambda config: np.array([1, 2]) * config.scale)
    for _ in range(2):
        assert mb.kernel(lambda c, x: x + table(c))(Frozen(3), X).tolist() == [4, 8]
    assert table(Frozen(3)).tolist() == [3, 6]


def test_no_copy_is_finalised():
    class Handle(Plain):
        def __del__(self):
            closed.append(id(self))

    closed, handle = [], Handle(w=X)
    assert mb.kernel(lambda h: h.w * 2)(handle).tolist() == [2, 4]
    assert handle.w is X
    assert not closed


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: f"{y.sum():.2f}",
        lambda y: ["value: " + str(y)],
        lambda y: lambda: y,
        lambda y: (item for item in [y]),
        lambda y: slice(y[0]),
        lambda y: ValueError(y),
        lambda y: {y: 1},
        lambda y: {Plain(y=y).__eq__},
        lambda y: mb.var(y),
    ],
)
def test_no_traced_value_escapes_in_a_result_or_an_argument(wrap):
    state = Plain()
    refuses(mb.TraceError, "a kernel cannot", lambda x: wrap(x * 2), X)
    refuses(mb.TraceError, "a kernel cannot", lambda s, x: setattr(s, "h", wrap(x * 2)), state, X)
    assert not vars(state)


LAST = None


def test_no_traced_value_escapes_into_what_is_captured():
    history, cache, holder, last = [1], {"h": 1}, Plain(), None

    def to_global(x):
        global LAST
        LAST = x

    def to_closure(x):
        nonlocal last
        last = [x]

    def to_class(x):
        Plain.shared = x

    stores = [history.append, lambda x: cache.update(h=(x,)), lambda x: setattr(holder, "h", x)]
    for store in (*stores, to_global, to_closure, to_class):
        refuses(mb.TraceError, "leaves a traced value", lambda x: store(x * 2), X)  # noqa: B023
    assert (history, cache, vars(holder), last, LAST) == ([1], {"h": 1}, {}, None, None)
    assert not hasattr(Plain, "shared")


def test_a_log_of_traces_holds_the_real_arguments():
    log, p = [], {"w": X}
    kernel = mb.kernel(lambda p, n: log.extend([p, p["w"], n]))
    for _ in range(2):
        kernel(p, 3)
    assert log == [p, X, 3]


def test_a_failure_rebinds_nothing():
    def step(p, at):
        p["t"] += 1
        p["w"] = p["w"][at]

    kernel, p = mb.kernel(step), {"w": X, "t": 0}
    for _ in range(2):
        with pytest.raises(IndexError):
            kernel(p, np.array([5]))
    assert p == {"w": X, "t": 0}


def test_an_attribute_that_is_not_used_may_overlap_a_written_one(slow_calls):
    def step(net):
        net.w -= 1
        net.bias += net.w[0]

    kernel, net = mb.kernel(step), Plain(w=X.copy(), bias=np.zeros(1))
    net.first = net.w[:1]
    for _ in range(3):
        kernel(net)
    assert (net.first.tolist(), net.bias.tolist(), len(slow_calls)) == ([-2], [-3], 1)


def test_threads_share_an_object():
    net, kernel = Plain(w=X), mb.kernel(lambda net, x: net.w * x.sum())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: kernel(net, np.ones(n))[1], [1, 2, 3] * 4))
    assert found == [2, 4, 6] * 4


def test_an_exported_kernel_has_its_objects_compiled_in(tmp_path):
    kernel = mb.kernel(lambda net, x: net.w * x * net.scale).compile(Plain(w=X, scale=2.0), X)
    assert kernel(Plain(w=-X, scale=1.0), X).tolist() == [-1, -4]
    header, _ = kernel.export(tmp_path, name="f")
    assert "int f(const double *x, double *result);" in header.read_text()
    with pytest.raises(mb.TraceError, match="rebinds"):
        mb.kernel(rebinds_items).compile({"w": X, "t": 0}, X).export(tmp_path)


@pytest.mark.smoke
def test_ordinary_calls_are_native_and_hold_no_references(slow_calls):
    def everything(x, pair, items, *, scale, options):
        x += 0
        numbers = x.sum(), x[0].item(), pair.t + 1, pair.t > 0, scale * 1j, x[0].astype("bfloat16")
        return numbers, [items[1]["k"] * scale, None], Pair(x, options.scale), Plain(a=pair.w + 1)

    x, inner = X.copy(), X.copy()
    args = x, Pair(X, 2), [np.float32(1), {"k": inner, 1: "one"}]
    kwargs = {"options": Frozen("text"), "scale": 2.0}
    wanted = everything(*args, **kwargs)
    for kernel in mb.kernel(everything), mb.kernel(everything).compile(*args, **kwargs):
        kernel(*args, **kwargs)
        slow_calls.clear()
        gc.collect()  # the trace's garbage may still refer to them
        counts = [sys.getrefcount(thing) for thing in (x, inner, args[2], kwargs["options"])]
        for _ in range(3):
            *found, made = kernel(*args, **kwargs)
            assert repr(found) == repr([*wanted[:3]])
            assert made.a.tolist() == [2, 3]
        last = weakref.ref(made.a)
        del found, made
        assert last() is None
        assert counts == [
            sys.getrefcount(thing) for thing in (x, inner, args[2], kwargs["options"])
        ]
        assert not slow_calls


@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_a_call_that_differs_anywhere_leaves_the_native_path():
    def describe(*args, **kwargs):
        leaves = []
        return repr(trees.flatten((args, kwargs), leaves)), [x for x in leaves if x is not None]

    kernel = mb.kernel(describe)
    trials = [(1, 2), [1, 2], [1], (1, 2, 3), Pair(1, 2), {"a": 1}, {"b": 1}, {"a": 1, "b": 1}]
    trials += [{"b": 1, "a": 1}, Plain(a=1), Plain(a=None), Slotted(1, 2), Slotted([1], 2)]
    for tree in trials * 2:
        assert kernel(tree) == describe(tree)
    for kwargs in [{"a": 1, "b": 2}, {"b": 1, "a": 2}, {"a": 1}] * 2:
        assert kernel(**kwargs) == describe(**kwargs)
