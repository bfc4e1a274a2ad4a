"""An attribute that a kernel does not read costs no compilation, and one that it does is seen."""

import copy
import dataclasses
import threading

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree

X = np.arange(3.0)


@dataclasses.dataclass
class Model:
    w: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(3))
    losses: list = dataclasses.field(default_factory=list)
    last: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))
    name: str = "first"

    def loss(self, x):
        return ((self.w - x) ** 2).sum()

    def step(self, x):
        self.w = self.w - 0.25 * (self.w - x)
        self.losses.append(self.loss(x))
        self.last = x * 2

    def fit(self, x):
        for _ in range(300):
            self.step(x)

    def best(self):
        return min(self.losses)


def counted(function):
    traces = []

    def wrapper(*args):
        traces.append(None)
        return function(*args)

    return mb.kernel(wrapper), traces


def test_what_is_not_read_may_change_freely():
    (kernel, traces), model = counted(Model.loss), Model(losses=[0.0] * 100_000)
    model.lock = threading.Lock()
    compiled = mb.kernel(model.loss).compile(X)
    for count in range(20):
        model.losses.append(kernel(model, X))
        model.last, model.name = np.zeros(count), str(count)
        assert model.losses[-1] == compiled(X) == 2
    assert len(traces) == 1


@pytest.mark.parametrize("method", [Model.step, Model.fit])
def test_a_list_that_is_only_appended_to(method):
    (kernel, traces), ours, theirs = counted(method), Model(), Model()
    log = ours.losses
    ours.last = theirs.last = X
    for _ in range(3):
        traces.clear()
        kernel(ours, X), method(theirs, X)
    assert ours.losses is log
    np.testing.assert_allclose(log, theirs.losses, atol=1e-20)
    np.testing.assert_array_equal(ours.last, theirs.last)
    assert not traces


def test_a_log_that_is_also_read_under_another_name():
    @mb.kernel
    def note(model, seen):
        model.losses.append(model.w[0])
        return len(seen)

    model = Model()
    assert [note(model, []), note(model, [])] == [0, 0]
    model.losses.clear()
    assert [note(model, model.losses), note(model, model.losses)] == [1, 2]


def swallowing(model):
    try:
        return len(vars(model)["losses"])
    except BaseException:
        return -1


@pytest.mark.parametrize(
    "function",
    [
        lambda model: model.best(),
        lambda model: len(getattr(model, "los" + model.name[-1] + "es", ())),
        lambda model: sum(x.sum() for x in vars(model).values() if isinstance(x, np.ndarray)),
        lambda model: dataclasses.astuple(model)[1:],
        lambda model: copy.copy(model),
        lambda model: copy.deepcopy(model),
        lambda model: dataclasses.replace(model, w=X * model.w),
        lambda model: delattr(model, "last"),
        swallowing,
    ],
)
def test_what_is_reached_in_any_other_way_is_seen(function):
    agree(function, Model(losses=[3.0, 2.0], name="s"), backends=["interpreter"])


def test_a_gradient_has_every_attribute():
    gradient = mb.grad(Model.loss)(Model(), X)
    assert (gradient.w.tolist(), gradient.last.tolist()) == ([2, 0, -2], [0])
