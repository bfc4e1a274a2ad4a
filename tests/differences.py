"""Checks gradients against finite differences."""

import numpy as np

import modelbuilder as mb


def weighted(result):
    """One real number, to which each element of each array in `result` counts differently."""
    total = 0.0
    for number, x in enumerate(result if isinstance(result, tuple | list) else [result]):
        weights = np.cos(np.arange(x.size) + number + 0.5).reshape(x.shape)
        total = total + np.sum(x.real * weights + x.imag * (1 - weights))
    return total


def difference(function, args, number, direction, step=1e-6):
    """The slope of `function` as one argument moves in `direction`."""
    ends = [
        function(*args[:number], np.asarray(args[number] + x * direction), *args[number + 1 :])
        for x in (step, -step)
    ]
    return (ends[0] - ends[1]) / (2 * step)


def slopes_agree(function, *args, backends=("interpreter",), dynamic=False, tolerance=2e-6):
    """Checks the gradient of `weighted(function(*args))` by each float argument."""

    def loss(*args):
        return weighted(function(*args))

    def compiled(kernel, backend):
        like = [mb.spec((None,) * x.ndim, x.dtype) if dynamic and np.ndim(x) else x for x in args]
        return kernel.compile(*like, backend=backend)

    numbers = tuple(i for i, x in enumerate(args) if np.asarray(x).dtype.kind in "fc")
    args = [np.asarray(x) if i in numbers else x for i, x in enumerate(args)]
    value = compiled(mb.kernel(loss), "interpreter")
    rng, probes = np.random.default_rng(0), []
    for place, number in [*enumerate(numbers)] * 2:
        real, imag = rng.normal(size=(2, *args[number].shape))
        direction = real + 1j * imag if args[number].dtype.kind == "c" else real
        probes.append((place, direction, difference(value, args, number, direction)))
    for backend in backends:
        found, gradients = compiled(mb.value_and_grad(loss, numbers), backend)(*args)
        np.testing.assert_allclose(found, value(*args), 1e-9, 1e-9)
        assert [(x.shape, x.dtype) for x in gradients] == [
            (args[i].shape, args[i].dtype) for i in numbers
        ]
        for place, direction, slope in probes:
            ours = np.sum(gradients[place] * direction).real
            np.testing.assert_allclose(ours, slope, tolerance, tolerance)
