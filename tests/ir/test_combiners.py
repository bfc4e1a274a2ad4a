import numpy as np
import pytest

from modelbuilder.backends.interpreter.scalars import FUNCTIONS
from modelbuilder.ir import combiners, dtypes
from tests.helpers import random

UFUNCS = sorted({combiner.ufunc.__name__ for combiner in combiners.COMBINERS.values()})


@pytest.mark.parametrize("dtype", [np.dtype(x) for x in "? i1 i8 u1 u8 f2 f8 c8".split()], ids=str)
def test_each_op_is_its_ufunc_and_its_identity_changes_nothing(dtype):
    x, held = random(20, dtype=dtype), dtypes.signless(dtype)
    if dtype.kind in "iu":
        x[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    names = [name for name in UFUNCS if combiners.has_combiner(name, dtype)]
    assert "add" in names
    for name in names:
        combiner, y = combiners.for_ufunc(name, dtype), x[::-1].copy()
        op = FUNCTIONS[combiner.op]
        found = op(x.view(held), y.view(held))
        np.testing.assert_array_equal(found.view(dtype), getattr(np, name)(x, y))
        identity = np.full(20, combiner.identity(held), held)
        np.testing.assert_array_equal(op(x.view(held), identity), x.view(held))
        assert identity.tobytes() == np.full(20, combiner.identity(dtype), dtype).tobytes()
