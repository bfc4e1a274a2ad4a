"""On XLA, `mb.linalg` has gradients, which match differences taken with NumPy's numbers."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.xla.test_executable import replayed
from tests.matrices import general

jax = pytest.importorskip("jax")
la = np.linalg

FUNCTIONS = {
    "inv": lambda a: la.inv(a),
    "det": lambda a: la.det(a) + la.slogdet(a)[1],
    "triangular": lambda a: mb.linalg.solve_triangular(a, a.T, "T"),
    "lu": lambda a: mb.linalg.lu(a, True)[0],
    "qr": lambda a: la.qr(a)[0] + la.qr(a)[1] + la.qr(a, "r"),
    "svd": lambda a: la.svd(a)[0] ** 2 * la.svd(a)[1],
    "eigh": lambda a: la.eigh(a)[1] ** 2 * la.eigh(a)[0],
    "lstsq": lambda a: la.lstsq(a[:, :2], a[0])[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    def total(a):
        return np.sin(FUNCTIONS[name](a)).sum()

    a, direction = general(3, 3), general(3, 3, seed=1)
    expected = (total(a + 1e-6 * direction) - total(a - 1e-6 * direction)) / 2e-6
    with jax.enable_x64(True):
        gradient = np.asarray(jax.grad(replayed(total, a))(a))
    np.testing.assert_allclose(np.vdot(gradient, direction), expected, rtol=1e-5)
