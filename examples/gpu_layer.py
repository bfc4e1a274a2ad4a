"""`tanh(x @ w + bias)` as a tiled GPU kernel, run on Vulkan.

Each workgroup computes one square tile of the result. Its threads copy a tile of `x` and one of
`w` into workgroup memory together, so that each element is read from the arguments only once.

Needs `pip install 'modelbuilder[vulkan]'` and a Vulkan driver; a software one will do.
"""

import numpy as np

import modelbuilder as mb


def build(tile=16):
    b = mb.ModelBuilder()
    shapes = [("rows", "inner"), ("inner", "columns"), ("columns",), ("rows", "columns")]
    args = [mb.spec(shape, np.float32) for shape in shapes]
    kernel = b.make_gpu_kernel("layer", b.make_gpu_module("kernels"), [tile, tile, 1], args)

    with b.scope(kernel) as (x, w, bias, out):
        x_tile = mb.gpu.workgroup_memory((tile, tile), np.float32)
        w_tile = mb.gpu.workgroup_memory((tile, tile), np.float32)
        i, j = mb.gpu.thread_id("y"), mb.gpu.thread_id("x")
        row, column = mb.gpu.block_id("y") * tile + i, mb.gpu.block_id("x") * tile + j

        total = mb.var(0.0, np.float32)
        for start in mb.range(0, x.shape[1], tile):
            x_tile[i, j] = element_or_zero(x, row, start + j)
            w_tile[i, j] = element_or_zero(w, start + i, column)
            mb.gpu.barrier()
            total.value += x_tile[i, :] @ w_tile[:, j]
            mb.gpu.barrier()

        with mb.if_((row < out.shape[0]) & (column < out.shape[1])):
            out[row, column] = np.tanh(total.value + bias[column])
    return b


def element_or_zero(matrix, row, column):
    """Pads the tiles that hang over the matrix's edge."""
    element = mb.var(0.0, matrix.dtype)
    with mb.if_((row < matrix.shape[0]) & (column < matrix.shape[1])):
        element.value = matrix[row, column]
    return element.value


def layer(runner, x, w, bias, tile=16):
    out = np.empty((len(x), len(bias)), np.float32)
    workgroups = (-(-out.shape[1] // tile), -(-out.shape[0] // tile), 1)
    runner.invoke("layer", x, w, bias, out, workgroups=workgroups)
    return out


def main():
    rng = np.random.default_rng(0)
    x, w, bias = (rng.normal(0, 0.2, s).astype(np.float32) for s in [(250, 333), (333, 130), 130])
    out = layer(mb.ModelRunner(build(), backend="vulkan"), x, w, bias)
    expected = np.tanh(x @ w + bias)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    print(f"{out.shape} results, at most {abs(out - expected).max():.1e} from NumPy's")


if __name__ == "__main__":
    main()
