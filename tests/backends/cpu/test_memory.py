import sys

import pytest

from tests.backends.cpu.processes import printed_by

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_fused_chain_allocates_only_its_result():
    (ratio,) = printed_by("from benchmarks import memory; print(memory.chain_over_result())")
    assert 0.95 < float(ratio) < 1.1


def test_calls_do_not_grow_the_process():
    (growth,) = printed_by("from benchmarks import memory; print(memory.growth(100_000))")
    assert int(growth) < 500_000  # one leaked pointer for each call would be more


def test_a_call_that_fails_frees_its_temporaries():
    script = """
        import contextlib
        from benchmarks.memory import resident

        run = mb.kernel(lambda x, i: (x @ x @ x)[i])
        x = np.ones((128, 128), np.float32)
        for attempt in range(1100):
            if attempt == 100:
                before = resident()
            with contextlib.suppress(mb.BoundsError):
                run(x, np.array([0, 999]))
                raise SystemExit("no error")
        print(resident() - before)
    """
    assert int(printed_by(script)[0]) < 4_000_000  # the temporaries come to 65 MB
