"""The prover removes bounds checks, so it must never prove something false."""

import itertools
import operator

import hypothesis
from hypothesis import strategies as st

from modelbuilder.ir import symbolic

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (symbolic.minimum, min),
    (symbolic.maximum, max),
    (lambda a, b: symbolic.relu(a - 2) + b, lambda a, b: max(a - 2, 0) + b),
    (lambda a, b: a // 3 + b, lambda a, b: a // 3 + b),
    (lambda a, b: a % (symbolic.relu(b) + 1), lambda a, b: a % (max(b, 0) + 1)),
    (lambda a, b: a // (symbolic.relu(b) + 1), lambda a, b: a // (max(b, 0) + 1)),
]
TREES = st.recursive(
    st.sampled_from("nik") | st.integers(-3, 3),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)


def evaluate(tree, names, side):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    return tree[0][side](*(evaluate(child, names, side) for child in tree[1:]))


@hypothesis.settings(max_examples=400)
@hypothesis.given(TREES)
def test_what_is_proved_holds_for_every_value(tree):
    n = symbolic.Symbol(low=0)
    symbols = {"n": n, "i": symbolic.Symbol(low=0, high=n.poly - 1), "k": symbolic.Symbol()}
    index = evaluate(tree, {name: symbol.poly for name, symbol in symbols.items()}, 0)
    proved, top = symbolic.is_nonnegative(index), symbolic.upper_bound(index)
    for size, k in itertools.product(range(1, 5), range(-4, 5)):
        for i in range(size):
            point = {"n": size, "i": i, "k": k}
            value = evaluate(tree, point, 1)
            assert symbolic.substitute(index, {symbols[x]: v for x, v in point.items()}) == value
            assert value >= 0 or not proved
            assert top is None or value <= top


BENDS = st.lists(st.tuples(st.integers(-3, 3), st.integers(-6, 6)), min_size=1, max_size=4)


@hypothesis.given(BENDS, st.integers(-3, 3), st.integers(-9, 9), st.sampled_from([None, 0]))
def test_a_bent_line_has_one_spelling(bends, slope, start, low):
    def line(x, relu):
        return start + slope * x + sum(factor * relu(x - knee) for factor, knee in bends)

    x = symbolic.Symbol(low=low)
    index = line(x.poly, symbolic.relu)
    above, below = symbolic.relu(index), symbolic.relu(-index)
    assert above - below == index
    for value in range(-40 if low is None else low, 40):
        assert symbolic.substitute(above, {x: value}) == max(line(value, symbolic.relu), 0)
