"""Checks gradients against finite differences."""

import numpy as np

import modelbuilder as mb
from tests.helpers import BACKENDS


def weighted(result):
    """One real number, to which each element of each array in `result` counts differently."""
    total = 0.0
    for number, x in enumerate(result if isinstance(result, tuple | list) else [result]):
        weights = np.cos(np.arange(x.size) + number + 0.5).reshape(x.shape)
        total = total + np.sum(x.real * weights + x.imag * (1 - weights))
    return total


def differences(function, args, number, step=1e-6):
    """The gradient by one argument. For a complex one it is JAX's, the conjugate of the slope."""
    point, found = np.array(args[number]), np.zeros_like(args[number])
    for at in np.ndindex(point.shape):
        for direction in (1, 1j)[: 1 + (point.dtype.kind == "c")]:
            ends = []
            for sign in (1, -1):
                moved = point.copy()
                moved[at] += sign * step * direction
                ends.append(function(*args[:number], moved, *args[number + 1 :]))
            found[at] += (ends[0] - ends[1]) / (2 * step) * np.conj(direction)
    return found


def slopes_agree(function, *args, backends=BACKENDS, dynamic=False, tolerance=2e-6):
    """Checks the gradient of `weighted(function(*args))` by each float argument."""

    def loss(*args):
        return weighted(function(*args))

    def compiled(kernel, backend):
        like = [mb.spec((None,) * x.ndim, x.dtype) if dynamic and np.ndim(x) else x for x in args]
        return kernel.compile(*like, backend=backend)

    numbers = tuple(i for i, x in enumerate(args) if np.asarray(x).dtype.kind in "fc")
    args = [np.asarray(x) if i in numbers else x for i, x in enumerate(args)]
    value = compiled(mb.kernel(loss), "interpreter")
    expected = [differences(value, args, number) for number in numbers]
    for backend in backends:
        found, gradients = compiled(mb.value_and_grad(loss, numbers), backend)(*args)
        np.testing.assert_allclose(found, value(*args), 1e-9, 1e-9)
        for ours, theirs in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
