import numpy as np
import pytest

import modelbuilder as mb

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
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


def test_a_kernel_in_a_function_of_ones_own():
    x = torch.tensor([3.0], requires_grad=True)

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


@mb.kernel
def square(x):
    return x * x


def variables(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, dtype=dtype, generator=generator, requires_grad=True) for x in shapes]


@mb.kernel
def recurrent(x, w, rate):
    state = mb.var(w[0])
    for t in mb.range(x.shape[0]):
        state.value = np.tanh(x[t] + rate * state.value @ w)
    return state.value, np.exp(x @ w).sum(), abs(x).argmax()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype):
    args = (*variables((3, 2), (2, 2), dtype=dtype), 0.3)
    assert torch.autograd.gradcheck(recurrent, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(recurrent, args)


def test_dynamic_sizes_numpy_arguments_and_writes():
    def update(x, y, offsets):
        x[1:] *= np.sin(y[:-1]) + offsets
        return np.concatenate([x, y])

    like = mb.spec(("n",), np.float64)
    compiled = mb.kernel(update).compile(like, like, np.ones(1))

    def function(x, y):
        return compiled(x := x.clone(), y, np.ones(1)), x

    for size in (2, 3):
        assert torch.autograd.gradcheck(function, variables(size, size))
    with pytest.raises(mb.UnsupportedError, match="shares no memory"):
        compiled((x := variables(4)[0] * 1)[:2], x[2:], np.ones(1))


def test_torch_func():
    x = torch.tensor([1.0, 2, 3])
    assert torch.func.jvp(lambda x: square(x) + x, (x,), (x**0,))[1].tolist() == [3, 5, 7]
    assert torch.func.vmap(torch.func.grad(square))(x).tolist() == [2, 4, 6]
    assert torch.func.hessian(lambda x: square(x).sum())(x).tolist() == (2 * np.eye(3)).tolist()
    assert torch.func.vmap(square)(torch.ones(0, 2)).shape == (0, 2)


def test_a_captured_tensor_is_refused_if_pytorch_follows_it():
    def captures(w):
        return mb.kernel(lambda x: x * w)(torch.ones(2))

    def forward_mode(w):
        with torch.autograd.forward_ad.dual_level():
            return captures(torch.autograd.forward_ad.make_dual(w, w))

    assert captures(torch.full((2,), 3.0)).tolist() == [3, 3]
    for function in make_fx(captures), forward_mode, lambda w: captures(w.requires_grad_()):
        with pytest.raises(mb.TraceError, match="as an argument"):
            function(torch.ones(2))


class Model(torch.nn.Module):
    def forward(self, x):
        return square(x) + x


RECORDERS = {
    "jit.trace": lambda x: torch.jit.trace(Model(), x),
    "make_fx": lambda x: make_fx(Model())(x),
    "make_fx with fakes": lambda x: make_fx(Model(), tracing_mode="symbolic")(x),
    "export": lambda x: torch.export.export(Model(), (x,)).module(),
    "strict export": lambda x: torch.export.export(Model(), (x,), strict=True).module(),
    "compile": lambda x: torch.compile(Model(), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECORDERS)
def test_tracers_record_the_call(name):
    graph = RECORDERS[name](torch.tensor([1.0, 2, 3]))
    y = graph(x := torch.tensor([10.0, 20, 30], requires_grad=True))
    y.sum().backward()
    assert y.tolist() == [110, 420, 930] and x.grad.tolist() == [21, 41, 61]


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_tells_kernels_shapes_and_numbers_apart():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def apply(kernel, x, number):
        return kernel({"x": x}, number=number)["y"] + 1

    plus = mb.kernel(lambda p, number: {"y": p["x"] + number})
    times = mb.kernel(lambda p, number: {"y": p["x"] * number})
    for size, number in (2, 3.0), (3, 5.0), (4, 7.0):
        assert apply(plus, torch.ones(size), number).tolist() == [number + 2] * size
        assert apply(times, torch.ones(size), number).tolist() == [number + 1] * size
    x = torch.ones(2)
    torch.compile(lambda x: scale(x, 3.0) + 1, fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_runs_a_call_on_an_object_between_its_graphs():
    class Layer:
        def __init__(self):
            self.w = torch.full((2,), 3.0)

    layer, product = Layer(), mb.kernel(lambda layer, x: layer.w * x)
    compiled = torch.compile(lambda x: product(layer, x + 1) + 1, backend="aot_eager")
    assert compiled(torch.ones(2)).tolist() == [7, 7]


def test_tensors_whose_memory_is_not_their_values():
    lazy, negate = torch.tensor([1 + 2j]).conj(), mb.kernel(lambda x: -x)
    assert negate(lazy).tolist() == [-1 + 2j]
    with pytest.raises(mb.ShapeError, match="read-only"):
        scale(lazy, 2.0)
    for tensor in torch.ones(2, device="meta"), torch.ones(2).to_sparse():
        with pytest.raises(mb.TraceError, match="dense tensor on the CPU"):
            negate(tensor)
