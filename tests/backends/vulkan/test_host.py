"""Ordinary kernels on the device: at sizes too large to simulate, and resident data."""

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends.vulkan.buffers import Buffer
from tests.backends.gpu.test_programs import layer, layer_norm, softmax
from tests.backends.vulkan.helpers import require_device
from tests.helpers import agree, random


@pytest.fixture(autouse=True)
def _device():
    require_device()


def attention(q, k, v):
    return softmax(q @ k.swapaxes(1, 2) / 8) @ v


def histogram(x):
    counts = np.zeros_like(x[:50])
    np.add.at(counts, (abs(x) * 9).astype(np.int64) % 50, 1)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (layer, [(515, 70), (70, 530), (530,)]),
        (attention, [(3, 70, 40)] * 3),
        (lambda x, y: (softmax(x), layer_norm(y)), [(40, 9000), (2, 100_000)]),
        (lambda x: (x.sum(), x.max(0), x.sum(1), np.cumsum(abs(x))), [(40_000, 9)]),
        (histogram, [(300_000,)]),
    ],
)
def test_large_arrays(function, shapes):
    args = [random(*shape, seed=i, dtype="f8") / 4 for i, shape in enumerate(shapes)]
    agree(function, *args, backends=["vulkan"])


@pytest.fixture
def transfers(monkeypatch):
    """The sizes of the large buffers that go to the device, and that come back."""
    up, down = [], []
    on_device, read = Buffer.on_device, Buffer.read

    def uploading(self, *args):
        if self._handle is None and self._mirror is not None and self.size > 1000:
            up.append(self.size)
        return on_device(self, *args)

    def downloading(self):
        down.extend([self.size] * (self.size > 1000))
        return read(self)

    monkeypatch.setattr(Buffer, "on_device", uploading)
    monkeypatch.setattr(Buffer, "read", downloading)
    return up, down


def test_weights_and_intermediates_stay_on_the_device(transfers):
    w, x = random(60, 60) / 8, random(20, 60)
    function = lambda x: np.tanh(np.tanh(x @ w) @ w)  # noqa: E731
    kernel = mb.kernel(function, backend="vulkan")
    for _ in range(2):
        np.testing.assert_allclose(kernel(x), function(x), atol=1e-5)
    assert (sorted(transfers[0]), transfers[1]) == ([1200, 1200, 3600], [1200, 1200])


def test_arrays_that_stay_between_calls(transfers):
    @mb.kernel(backend="vulkan")
    def step(u, v, rate):
        u += rate * v
        return u, v * 2, v.sum()

    start = random(1500, dtype="f8")
    u, v = mb.gpu.to_device(start), mb.gpu.to_device(start[::-1].astype(">f8"))
    for _ in range(3):
        same, v, total = step(u, v, 0.5)
    assert transfers == ([1500, 1500], [])
    assert same is u
    assert (v.shape, v.dtype) == (start.shape, start.dtype)
    np.testing.assert_allclose(total, 4 * start.sum())
    np.testing.assert_allclose(u, start + 3.5 * start[::-1])


def test_one_resident_array_as_two_arguments():
    def function(a, b):
        a[1:] += b[:-1]

    x = mb.gpu.to_device(expected := np.arange(500, dtype="u1"))
    mb.kernel(function, backend="vulkan")(x, x)
    function(expected, expected)
    np.testing.assert_array_equal(
        mb.kernel(lambda a, b: a + b, backend="vulkan")(x, x), 2 * expected
    )
    np.testing.assert_array_equal(mb.kernel(lambda a: a + 1)(x), expected + 1)


def test_a_resident_array_is_not_written_after_a_failed_check():
    def function(x, at):
        for i in range(len(at)):
            x[at[i]] = i + 1

    x, at = mb.gpu.to_device(np.zeros(6)), np.array([0, 2**32 + 3, *[5] * 38])
    with pytest.raises(mb.BoundsError):
        mb.kernel(function, backend="vulkan")(x, at)
    assert np.asarray(x).tolist() == [1, 0, 0, 0, 0, 0]


def test_what_cannot_go_to_the_device():
    with pytest.raises(mb.TraceError, match="needs an array"):
        mb.gpu.to_device("text")
    with pytest.raises(mb.BackendError, match="max-storage-buffer-binding-size"):
        mb.kernel(lambda x: x + np.arange(2**36), backend="vulkan")(np.ones(1))
