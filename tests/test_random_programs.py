import random
import tracemalloc

import hypothesis
import pytest

from tests.programs import generate, programs


@hypothesis.settings(max_examples=80)
@hypothesis.given(programs())
def test_numpy_and_the_back_ends_agree(program):
    program.check()


@pytest.mark.smoke
@hypothesis.settings(max_examples=10)
@hypothesis.given(programs(features=["arithmetic", "slices", "writes", "loops"]))
def test_they_agree_on_writes_through_views(program):
    program.check()


def test_large_sides_ask_for_no_huge_array():
    tracemalloc.start()
    try:
        for seed in range(6):
            generate(random.Random(seed), ["int8"], ["products", "gathers"], sides=(1, 150))
        assert tracemalloc.get_traced_memory()[1] < 2**30
    finally:
        tracemalloc.stop()
