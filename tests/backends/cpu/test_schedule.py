"""No schedule changes a result beyond rounding."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from tests.helpers import agree, random


def softmax(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


# Each is a function and its arguments' axes.
PROGRAMS = {
    "layer": (lambda x, w, bias: np.tanh(x @ w / 16 + bias), "mk kn n"),
    "transposed product": (lambda x, w: x.T @ w.T, "km nk"),
    "batched product": (lambda a, b: a @ b, "bmk bkn"),
    "softmax": (softmax, "mn"),
    "reductions": (lambda x: (x.sum(axis=0), x.argmax(axis=1), (x * x).sum(), x.min()), "mn"),
    "transpose": (lambda x, y: x.T + y, "mn nm"),
    "stencil": (lambda x: x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] * x[1:-1, :-2], "mn"),
}

tiles = st.sampled_from([None, 1, 5, 16, 50, 1024])
schedules = st.builds(
    mb.Schedule,
    tile_m=tiles,
    tile_n=tiles,
    tile_k=tiles,
    vector_width=st.sampled_from([None, 128, 256, 512]),
    unroll=st.sampled_from([None, 1, 2, 4, 8]),
    threads=st.sampled_from([None, 1, 2, 5]),
)
sizes = st.sampled_from([67, 1, 3, 7, 16, 33, 130, 257])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=12)
@given(schedules, sizes, sizes, sizes, st.sampled_from([np.float32, np.float64]))
def test_every_schedule_gives_numpys_result(name, schedule, m, k, n, dtype):
    function, axes = PROGRAMS[name]
    size = {"b": 3, "m": m, "k": k, "n": n}
    args = [random(*map(size.get, x), dtype=dtype, seed=i) for i, x in enumerate(axes.split())]
    agree(function, *args, backends={"cpu": {"schedule": schedule}})


@pytest.mark.parametrize(
    "change", [{"tile_m": 12}, {"tile_n": 64}, {"tile_k": 7}, {"vector_width": 128}, {"threads": 1}]
)
def test_a_schedule_reaches_the_code(change):
    layer, args = mb.kernel(PROGRAMS["layer"][0]), (*random(2, 512, 512), random(512))
    base = mb.Schedule(vector_width=256, threads=2)
    changed = dataclasses.replace(base, **change)
    assert layer.lower(*args, schedule=changed) != layer.lower(*args, schedule=base)


@pytest.mark.parametrize(
    "bad", [{"tile_m": 0}, {"tile_k": -1}, {"vector_width": 100}, {"unroll": 3}, {"threads": 1.5}]
)
def test_a_bad_schedule_is_refused(bad):
    with pytest.raises(mb.ModelBuilderError, match=next(iter(bad))):
        mb.Schedule(**bad)


def test_a_schedule_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        mb.Schedule().threads = 2
