import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.cpu.processes import printed_by
from tests.helpers import random

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets affinity")

# Defines workers(), the threads that have been started since, and a kernel with enough work.
COUNTING = """
    before = set(os.listdir("/proc/self/task"))
    workers = lambda: set(os.listdir("/proc/self/task")) - before
    double, large = mb.kernel(lambda x: 2 * x), np.ones(1 << 22, np.float32)
"""


@pytest.fixture
def threads():
    """`mb.set_num_threads`, undone afterwards."""
    before = mb.get_num_threads()
    yield mb.set_num_threads
    mb.set_num_threads(before)


@mb.kernel
def layer(x, w):
    return np.tanh(x @ w)


@pytest.mark.smoke
@pytest.mark.parametrize("count", [1, 2, 3, 7, 33])
def test_any_number_of_threads_gives_the_result(threads, count):
    x, w = random(301, 130), random(130, 257)
    threads(count)
    assert mb.get_num_threads() == count
    np.testing.assert_allclose(layer(x, w), np.tanh(x @ w), atol=1e-3)


@pytest.mark.parametrize("count", [0, -1, 1.5, None])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(mb.ModelBuilderError, match="positive integer"):
        mb.set_num_threads(count)


def test_callers_on_several_threads_get_their_own_results(threads):
    threads(4)
    w, inputs = random(130, 257), [random(301, 130, seed=seed) for seed in range(4)]
    expected = [layer(x, w) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: layer(x, w), inputs * 50)
        for result, wanted in zip(results, expected * 50, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_an_error_on_a_worker_reaches_the_caller_and_spares_the_pool(threads):
    @mb.kernel
    def gather(table, positions, out):
        for i in mb.prange(positions.shape[0]):
            out[i] = table[positions[i]]

    threads(4)
    table, positions, out = random(10), np.arange(1 << 20) % 10, np.empty(1 << 20, np.float32)
    for place in (0, len(positions) // 2, -1):
        wrong = positions.copy()
        wrong[place] = 77
        with pytest.raises(mb.BoundsError, match="77"):
            gather(table, wrong, out)
        gather(table, positions, out)
        np.testing.assert_array_equal(out, table[positions])


def test_python_runs_during_a_call():
    @mb.kernel
    def churn(state):
        for _ in mb.range(20_000_000):
            state[0] = np.tanh(state[0] + 1)

    run, finished = churn.compile(state := np.zeros(1, np.float32)), []
    caller = threading.Thread(target=lambda: finished.append(run(state)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now a thread runs until it gives up the GIL of its own accord
    try:
        caller.start()
        ran_meanwhile = not finished
        caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile
    assert state[0] > 0.9


@pytest.mark.slow
@on_linux
def test_the_default_follows_affinity():
    script = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(double(large).min(), mb.get_num_threads(), len(workers()))
    """
    assert printed_by(COUNTING + script) == ["2.0", "1", "0"]


@on_linux
def test_workers_start_only_for_large_work_and_then_sleep():
    script = """
    double(large[:100])
    mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))(large[:100])
    mb.kernel(lambda x: 2 * x, schedule=mb.Schedule(threads=1))(large)
    print(len(workers()))
    double(large)
    print(len(workers()))

    state = lambda worker: open(f"/proc/self/task/{worker}/stat").read().rpartition(")")[2][1]
    for _ in range(1000):
        if (states := {state(worker) for worker in workers()}) == {"S"}:
            break
        time.sleep(0.01)
    print(*states)
    """
    assert printed_by(COUNTING + script, MODELBUILDER_NUM_THREADS="3") == ["0", "2", "S"]


@pytest.mark.slow
@on_linux
def test_a_forked_child_has_a_pool_of_its_own():
    script = """
    import signal, threading
    double(large)
    stop = threading.Event()
    busy = threading.Thread(target=lambda: [double(large).size for _ in iter(stop.is_set, True)])
    busy.start()  # so that some forks come in the middle of a call
    for _ in range(5):
        if (child := os.fork()) == 0:
            signal.alarm(300)
            right = (double(large) == 2).all() and mb.kernel(lambda x: x + 2)(large).min() == 3
            os._exit(0 if right and len(os.listdir("/proc/self/task")) == 3 else 1)
        print(os.waitpid(child, 0)[1])
    stop.set()
    """
    assert printed_by(COUNTING + script, MODELBUILDER_NUM_THREADS="3") == ["0"] * 5
