"""What a TPU cannot do is refused at the user's line, with no compiler needed."""

import re

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import modelbuilder as mb
from tests.helpers import random, refuses

SIMULATED = {"tpu": {"simulate": True}}


def column(x):
    for j in mb.range(x.shape[1]):
        x[:, j] = 0


def unaligned_vector(x):
    for j in mb.range(0, 128, 64):
        mb.vector.store(mb.vector.load(x, (0, j), (8, 128)), x, (0, 0))


def unbounded(x):
    return np.arange(x.astype(np.int64).sum()).sum()


def ordered_reduction(x):
    return mb.generic(lambda a, total: total * 2 + a, [(x, "ij")], [(x[0].copy(), "j")])


@pytest.mark.parametrize(
    ("match", "function"),
    [
        ("no float64", lambda x: x.astype(np.float64).sum()),
        ("no float64", lambda x: x + np.ones(256)),
        ("no float64", lambda x: x.astype(np.int32) > 0.5),
        ("no float16", lambda x: x.astype(np.float16)),
        ("no complex64", lambda x: x * 1j),
        ("no LAPACK", lambda x: np.linalg.cholesky(x[:, :8])),
        ("no erfc", lambda x: scipy.special.erfc(x)),
        ("cannot print", lambda x: mb.print(x)),
        ("dynamic column", column),
        ("dynamic column", unaligned_vector),
        ("static", unbounded),
        ("any reduction", ordered_reduction),
    ],
)
def test_refusals(match, function):
    error = refuses(mb.UnsupportedError, match, function, random(8, 256), backends=SIMULATED)
    assert error.where.line in {line for *_, line in function.__code__.co_lines()}
    assert error.fix


def test_arguments_that_a_tpu_cannot_take():
    refuses(mb.UnsupportedError, "no float64", lambda x: -x, np.ones(3), backends=SIMULATED)
    a = scipy.sparse.eye_array(4, dtype=np.float32, format="csr")
    refuses(mb.UnsupportedError, "sparse", lambda a, x: a @ x, a, random(4), backends=SIMULATED)
    with pytest.raises(mb.UnsupportedError, match="static"):
        mb.kernel(lambda x: -x).lower(mb.spec((None,), np.float32), backend="tpu")


def test_a_vector_larger_than_vmem():
    def kernel(x, y):
        for _ in mb.range(8):
            mb.vector.store(mb.vector.load(x, (0, 0), x.shape) * 2, x, (0, 0))
        return y + 1

    with pytest.raises(mb.UnsupportedError, match=r"\d+ MiB of a TPU's VMEM") as caught:
        mb.kernel(kernel).lower(mb.spec((4096, 4096), np.float32), random(8), backend="tpu")
    assert caught.value.where.file == __file__
    assert caught.value.where.line - kernel.__code__.co_firstlineno in (1, 2)


@pytest.mark.parametrize(
    "option", [{"precision": "half"}, {"vmem_bytes": 0}, {"vmem_bytes": 2**40}]
)
def test_bad_options(option):
    with pytest.raises(mb.BackendError, match=next(iter(option))):
        mb.kernel(lambda x: -x).lower(random(3), backend="tpu", **option)


def test_limits_follow_the_generation():
    def steps(x):
        for _ in mb.range(8):
            mb.vector.store(mb.vector.load(x, (0, 0), x.shape) * 2, x, (0, 0))

    def text(function, spec, topology):
        return mb.kernel(function).lower(spec, backend="tpu", topology=topology)

    large, codes = mb.spec((2560, 1024), np.float32), mb.spec((256, 256), np.int8)
    assert text(steps, large, "v5p:2x2x1")
    with pytest.raises(mb.UnsupportedError, match="a kernel has 16 MiB"):
        text(steps, large, "v4:2x2x1")
    names = ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]
    used = ["tpu.matmul" in text(lambda x: x @ x, codes, name) for name in names]
    assert used == [False, True, True, True, False]
    gathers = text(lambda x: (x[::2], x[x[0] % 5]), codes, "v4:2x2x1")
    assert set(re.findall(r"tpu.dynamic_gather.*array<i32: (\d)>", gathers)) == {"1"}  # only lanes
