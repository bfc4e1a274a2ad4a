import time

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.api import autotune
from modelbuilder.backends import cpu
from tests.helpers import random


def accumulate(out, x):
    out += np.tanh(x)


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "_winners", {})
    key = autotune._key
    monkeypatch.setattr(autotune, "_key", lambda *args: cpu.cache.key_of(key(*args), tmp_path))


@pytest.fixture
def fastest(monkeypatch):
    """Replaces the clock, so that the schedule it returns is the fastest."""

    def seconds(trial):
        return 1 - (trial.schedule.unroll == 2) / 4 - (trial.schedule.vector_width == 128) / 4

    monkeypatch.setattr(autotune._Trial, "seconds", seconds)
    return mb.Schedule(unroll=2, vector_width=128 if cpu.host().vector_bytes > 16 else None)


@pytest.fixture
def schedules(monkeypatch):
    """The schedule of each compilation."""
    seen, build = [], cpu.build
    monkeypatch.setattr(cpu, "build", lambda *args: seen.append(args[2]) or build(*args))
    return seen


@pytest.mark.smoke
def test_leaves_the_arguments_alone_and_shows_progress(capsys):
    out, x = random(64, 33), random(64, 33, seed=1)
    kernel, before = mb.kernel(accumulate), out.copy()
    assert isinstance(kernel.autotune(out, x, budget=1), mb.Schedule)
    np.testing.assert_array_equal(out, before)
    assert "tuning accumulate [########################] 100%" in capsys.readouterr().err
    kernel(out, x)
    np.testing.assert_allclose(out, before + np.tanh(x), atol=1e-6)


def test_later_calls_use_the_winner(fastest, schedules):
    kernel, args = mb.kernel(accumulate), (random(50), random(50, seed=1))
    kernel(*args)
    assert kernel.autotune(*args, budget=np.inf, progress=False) == fastest
    schedules.clear()
    kernel(*args)
    autotune._winners.clear()  # as in a new process
    mb.kernel(accumulate).compile(*args)
    kernel(random(51), random(51, seed=1))
    assert schedules == [fastest, fastest, mb.Schedule()]


def test_the_winner_is_kept_without_a_disk_cache(fastest, schedules, monkeypatch):
    monkeypatch.setenv("MODELBUILDER_CACHE_DIR", "/dev/null/cache")
    kernel, args = mb.kernel(accumulate), (random(50), random(50, seed=1))
    kernel.autotune(*args, budget=np.inf, progress=False)
    kernel.compile(*args)
    assert schedules[-1] == fastest


def test_a_candidate_with_another_result_is_passed_over(fastest, monkeypatch):
    run = autotune._Trial.run

    def faulty(trial):
        results, seconds = run(trial)
        return [x + (trial.schedule.unroll == 2) for x in results], seconds

    monkeypatch.setattr(autotune._Trial, "run", faulty)
    with pytest.warns(UserWarning, match="unroll=2.* changes the result"):
        winner = mb.kernel(lambda x: x * 3).autotune(random(50), budget=np.inf, progress=False)
    assert winner.unroll is None


def test_the_budget_bounds_the_search(fastest, schedules, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: len(schedules))  # a second to compile
    mb.kernel(lambda a, b: a @ b).autotune(random(40, 70), random(70, 50), budget=4.5)
    assert len(schedules) == 4
    assert schedules[-1].tile_k is not None


def test_refusals():
    with pytest.raises(mb.BackendError, match="interpreter back end cannot be tuned"):
        mb.kernel(lambda x: -x, backend="interpreter").autotune(random(3))
    with pytest.raises(mb.TraceError, match="no data"):
        mb.kernel(lambda x: -x).autotune(mb.spec(3, np.float32))
    with pytest.raises(ValueError, match="number of seconds"):
        mb.kernel(lambda x: -x).autotune(random(3), budget=-1)


def test_captured_weights_are_no_part_of_a_winners_key(monkeypatch):
    keys, key = [], autotune._key
    monkeypatch.setattr(autotune, "_key", lambda *args: keys.append(key(*args)) or keys[-1])

    def layer(weights):
        return mb.kernel(lambda x: x @ weights)

    for seed in range(2):
        layer(random(128, 128, seed=seed))(random(128))
    assert len(keys) == 2 and keys[0] == keys[1]
