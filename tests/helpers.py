"""The one differential helper: NumPy, the interpreter and the back ends must agree."""

import inspect
import os

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.testing.strategies import ordinary

BACKENDS = tuple(os.environ.get("MODELBUILDER_TEST_BACKENDS", "interpreter,cpu").split(","))


def random(*shape, dtype=np.float32, seed=0):
    """Seeded values of modest size. Each shape gets different ones."""
    return ordinary(np.random.default_rng([seed, *shape]), np.dtype(dtype), shape)


def agree(function, *args, twin=None, backends=BACKENDS, **tolerances):
    """Checks that every back end does what `twin`, or else `function` itself, does under NumPy.

    `backends` holds names, or maps them to options. Returns the first back end's result.
    """
    result = mb.testing.check(function, *args, backends=backends, reference=twin, **tolerances)
    if isinstance(result, Exception):
        raise result
    return result


def refuses(error, match, function, *args, backends=BACKENDS):
    """Checks that every back end raises `error`, worded like `match`, at a line of the test."""
    function = inspect.unwrap(function)
    for name in backends:
        options = backends[name] if isinstance(backends, dict) else {}
        with pytest.raises(error, match=match) as caught:
            mb.kernel(function, backend=name, **options)(*args)
        assert caught.value.where.file == function.__code__.co_filename
    return caught.value


class Cases(list):
    """Parameters for a test. As a decorator, it adds a function with the arguments to try."""

    def __call__(self, *args, slow=False):
        def add(function):
            marks = [pytest.mark.slow] * slow
            self.append(pytest.param(function, args, id=function.__name__, marks=marks))
            return function

        return add
