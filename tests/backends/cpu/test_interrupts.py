"""Ctrl-C stops every kind of long kernel. Were it not to, the alarm would end the process."""

import sys
import textwrap

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.cpu.processes import printed_by

PRELUDE = """
    import signal, threading
    signal.alarm(300)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    mb.set_num_threads(3)

    def once_running(state, action=lambda: os.kill(os.getpid(), signal.SIGINT)):
        def wait():
            while not state[0]:
                time.sleep(0.001)
            action()
        threading.Thread(target=wait, daemon=True).start()

    def interrupted(kernel, *args):
        once_running(state := np.zeros(2))
        try:
            kernel(state, *args)
        except KeyboardInterrupt:
            print("stopped")

    @mb.kernel
    def endless(state):
        for _ in mb.while_(lambda: state[1] == 0):
            state[0] += np.sin(state[0] + 1)
"""


def test_each_kind_of_loop_stops_and_the_pool_works_afterwards():
    script = """
    @mb.kernel
    def counted(state, n):
        for i in mb.range(n):
            state[i & 1] += np.sin(state[0] + 1)

    @mb.kernel
    def long_inside_short(state, n):
        for _ in mb.range(n % 7 + 2):
            for i in mb.range(n):
                state[i & 1] += np.sin(state[0] + 1)

    @mb.kernel
    def short_inside_long(state, x, n):
        for _ in mb.range(n):
            for i in mb.range(len(x)):
                state[0] += np.sin(x[i] + state[0])

    @mb.kernel
    def in_lanes_and_parts(state, n):
        state[0] = 1
        for i in mb.range(n):
            state[1] += np.sin(i)

    @mb.kernel
    def some_threads(state, x):
        for i in mb.prange(len(x)):
            for _ in mb.while_(lambda: x[i] > 0):
                x[i] += 1
                state[i % 2] += np.sin(x[i])

    @mb.kernel
    def sweeps(state, x, n):
        for _ in mb.range(n):
            x[1:] = np.tanh(x[:-1])
            state[0] += x[0]

    @mb.kernel
    def windows(state, x, n):
        for i in mb.range(n):
            state[0] += x[: i % 50].sum() + x[i % 9 : i % 77].sum()

    @mb.kernel
    def light(state):
        for _ in mb.while_(lambda: state[0] < 3):
            state[0] = 2 - state[1]
            state[1] = 1 - state[1]

    interrupted(endless)
    interrupted(windows, np.ones(100_000), 2**50)
    interrupted(light)
    interrupted(counted, 2**50)
    interrupted(long_inside_short, 2**50)
    interrupted(in_lanes_and_parts, 2**50)
    dynamic = short_inside_long.compile(np.zeros(2), mb.spec((None,), float), 1)
    interrupted(dynamic, np.ones(3), 2**50)
    for where in (0, 99_998, slice(None)):  # the caller's share, a worker's, and all
        x = np.zeros(100_000)
        x[where] = 1
        interrupted(some_threads, x)
    interrupted(sweeps, np.ones(200_000), 2**50)
    print(mb.kernel(lambda x: (2 * x).sum())(np.ones(1 << 22)))
    """
    assert printed_by(PRELUDE + script) == ["stopped"] * 11 + [str(2.0**23)]


@pytest.mark.slow
def test_whole_array_work_stops_and_lapack_gets_its_threads_back():
    script = """
    import ctypes, scipy.linalg

    def raised_by(kernel, *args):
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)  # of this process's own time
        try:
            kernel(*args)
        except KeyboardInterrupt:
            print("stopped")

    raised_by(mb.kernel(lambda: np.sin(np.arange(2**42) * 0.5).max()).compile())

    @mb.kernel
    def spectra(a, n):
        for _ in mb.range(n):
            a[:, 0] = np.linalg.eigvalsh(a)

    a = np.random.default_rng(0).random((500, 60, 60))
    library = ctypes.CDLL(scipy.linalg.cython_lapack.__file__)
    threads = getattr(library, "scipy_openblas_get_num_threads", lambda: 2)
    before = threads()
    raised_by(spectra.compile(a, 1), a, 2**50)
    print(threads() == before)
    """
    assert printed_by(PRELUDE + script, OPENBLAS_NUM_THREADS="2") == ["stopped"] * 2 + ["True"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_temporaries_are_freed():
    script = """
    @mb.kernel
    def holding(state, x):
        large = np.cumsum(x)
        for _ in mb.while_(lambda: state[1] == 0):
            state[0] += np.sin(state[0] + 1) + large[state[1].astype(int)]

    x, resident = np.ones(2**23), []
    for _ in range(5):
        interrupted(holding, x)
        resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
    print(resident[-1] - resident[0] < x.nbytes)
    """
    assert printed_by(PRELUDE + script) == ["stopped"] * 5 + ["True"]


def test_handlers_run_as_in_python_and_other_threads_go_on():
    script = """
    other = threading.Thread(target=endless, args=(theirs := np.zeros(2),))
    other.start()
    interrupted(endless)
    print(other.is_alive())

    state = np.zeros(2)
    handled = []
    signal.signal(signal.SIGINT, lambda *_: handled.append(1) or len(handled) < 2 or 1 / 0)

    def twice():
        os.kill(os.getpid(), signal.SIGINT)
        while not handled:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    once_running(state, twice)
    try:
        endless(state)
    except ZeroDivisionError:
        print(len(handled), flush=True)
    os._exit(0)
    """
    assert printed_by(PRELUDE + script) == ["stopped", "True", "2"]


def test_what_printing_raises_stops_the_kernel():
    script = """
    import sys

    class Closed:
        def write(self, text):
            raise KeyboardInterrupt

    @mb.kernel
    def chatty(state):
        for _ in mb.while_(lambda: state[1] == 0):
            mb.print(state[0])

    stream, sys.stdout = sys.stdout, Closed()
    try:
        chatty(np.zeros(2))
    except KeyboardInterrupt:
        sys.stdout = stream
        print("stopped")
    """
    assert printed_by(PRELUDE + script) == ["stopped"]


def test_the_earliest_failure_is_raised_and_it_stops_later_shares():
    script = """
    @mb.kernel
    def gather(x, at):
        for i in mb.prange(len(at)):
            for _ in mb.while_(lambda: at[i] == -1):
                x[i & 1] += np.sin(x[0] + 1)
            at[i] = np.tanh(x[at[i]])

    for _ in range(20):
        at = np.zeros(100_000, int)
        at[[30_000, 40_000, 70_000, 99_999]] = 77, 88, -1, 99
        try:
            gather(np.zeros(3), at)
        except IndexError as error:
            print("index 77 " in str(error))
    """
    assert printed_by(PRELUDE + script) == ["True"] * 20


@pytest.mark.parametrize("step", [1, 3])
def test_a_loop_taken_in_chunks_visits_each_step_once(step):
    @mb.kernel
    def total(start, stop):
        found = mb.var(np.int64(0))
        for i in mb.range(start, stop, step):
            found.value += np.int64(i) * i
        return found.value

    for start, stop in [(5, 5), (9, 2), (-7, 2**17), (0, 2**18 + 1), (1, 10**6)]:
        assert total(start, stop) == (np.arange(start, stop, step) ** 2).sum()


@pytest.mark.smoke
def test_vectors_survive_a_poll():
    run = mb.kernel(lambda x: (x.max(), x.sum()), schedule=mb.Schedule(threads=1))
    x = np.arange(2**23, 0, -1) % (2**23 - 5)
    assert run.compile(mb.spec((None,), int))(x) == (x.max(), x.sum())


def test_a_kernel_that_is_sure_to_be_short_does_not_poll():
    kernel = mb.kernel(lambda x: np.tanh(x @ x))
    assert "mb_poll" not in kernel.lower(mb.spec((256, 256), np.float32), stage="llvm")
    assert "mb_poll" in kernel.lower(mb.spec((4096, 4096), np.float32), stage="llvm")


def test_plain_python_stops(tmp_path):
    (tmp_path / "plain.py").write_text(
        textwrap.dedent("""
        import math

        def empty(state):
            while True:
                if state[1]:
                    break
                state[0] += math.sin(state[0] + 1)

        def collatz(state, n):
            while n != 1:
                n = 3 * n + 1 if n % 2 else n // 2
                state[0] += math.sin(state[0] + 1)
        """)
    )
    script = f"""
    import sys
    sys.path.append({str(tmp_path)!r})
    import plain
    interrupted(mb.kernel(plain.empty))
    interrupted(mb.kernel(plain.collatz), np.int64(0))
    """
    assert printed_by(PRELUDE + script) == ["stopped"] * 2


def test_recursion_stops():
    script = """
    b = mb.ModelBuilder()
    f = b.make_function("tree", [], [b.get_memref_type([2], b.f64), b.i64])
    with b.scope(f) as (state, depth):
        state[0] += np.sin(state[0] + 1)
        with mb.if_(depth > 0):
            b.call(f, state, depth - 1)
            b.call(f, state, depth - 1)
        b.ret()
    interrupted(lambda state: mb.ModelRunner(b).invoke("tree", state, 80))
    """
    assert printed_by(PRELUDE + script) == ["stopped"]
