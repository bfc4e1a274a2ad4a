import sys

import pytest

from tests.backends.cpu.processes import printed_by

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_fused_chain_allocates_only_its_result():
    (ratio,) = printed_by("from benchmarks import memory; print(memory.chain_over_result())")
    assert 0.95 < float(ratio) < 1.1


@pytest.mark.slow
def test_a_sum_of_products_keeps_one_term_at_a_time():
    (ratio,) = printed_by("from benchmarks import memory; print(memory.sum_over_result(12))")
    assert float(ratio) < 2.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("term", "size"),
    [
        ("t += np.cumsum(x + i, 1)", 2112),
        ("u = np.exp(x * i); t = np.maximum(t, u + u[::-1])", 2112),
        ("p = x[:, i : i + 4] @ x[i : i + 4]; t += p; s += p * p", 2112),
        ("t = t / 2 + x[:, i : i + 4] @ x[i : i + 4]", "n"),
    ],
)
def test_the_peak_does_not_grow_with_the_terms(term, size):
    script = f"""
        from benchmarks.memory import watch_peak

        def total(x):
            t, s = np.zeros_like(x), np.zeros_like(x)
            for i in list(range(12)):
                {term}
            return t + s

        x = np.zeros((2112, 2112))
        run = mb.kernel(total).compile(mb.spec(({size!r}, 2112), x.dtype))
        peak = watch_peak()
        run(x)
        print(peak() / x.nbytes)
    """
    assert float(printed_by(script)[0]) < 6.2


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
