import numpy as np
import pytest

import modelbuilder as mb

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.smoke


@mb.kernel
def scale(x, factor):
    x *= factor
    return x


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "complex64", "bool"])
def test_tensors_in_and_out(name):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    kernel = mb.kernel(lambda x: {"square": x * x, "corner": x[-1, -1]})
    for call, given in (kernel, x), (kernel, x.T), (kernel.compile(x), x):
        torch.testing.assert_close(call(given), {"square": given * given, "corner": x[-1, -1]})


def test_nothing_is_copied(monkeypatch):
    x, seen = torch.ones(4), []
    compiled = mb.kernel(lambda x, y: x + y).compile(x, np.ones(4, np.float32))
    run = compiled._variant.executable.run

    def watched(name, arrays):
        results = run(name, arrays)
        seen.extend([arrays[0].ctypes.data, results[0].ctypes.data])
        return results

    monkeypatch.setattr(compiled._variant.executable, "run", watched)
    result = compiled(x, np.ones(4, np.float32))
    assert seen == [x.data_ptr(), result.data_ptr()]


def test_writes_reach_the_tensor_and_autograd_notices():
    x, w = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss, column = (x * w).sum(), x[:, 0]
    assert scale(column, 3.0) is column
    assert x.tolist() == [[3, 1], [3, 1]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_is_never_dropped_silently():
    square, x = mb.kernel(lambda x: x * x), torch.tensor([3.0], requires_grad=True)
    with pytest.raises(mb.TraceError, match="detach"):
        square(x)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return square(x)

        @staticmethod
        def backward(context, gradient):
            return mb.kernel(lambda x, g: 2 * x * g)(*context.saved_tensors, gradient)

    Square.apply(x).sum().backward()
    assert x.grad.tolist() == [6]


def test_tensors_whose_memory_is_not_their_values():
    lazy, negate = torch.tensor([1 + 2j]).conj(), mb.kernel(lambda x: -x)
    assert negate(lazy).tolist() == [-1 + 2j]
    with pytest.raises(mb.ShapeError, match="read-only"):
        scale(lazy, 2.0)
    for tensor in torch.ones(2, device="meta"), torch.ones(2).to_sparse():
        with pytest.raises(mb.TraceError, match="dense tensor on the CPU"):
            negate(tensor)
