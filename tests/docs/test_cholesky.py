import numpy as np

from examples.cholesky import cholesky, positive_definite
from tests.helpers import agree


def test_the_example_matches_numpy():
    agree(cholesky, positive_definite(33), twin=np.linalg.cholesky, atol=1e-5)
