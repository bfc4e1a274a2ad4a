import hypothesis
import pytest

from tests.programs import programs


@hypothesis.settings(max_examples=80)
@hypothesis.given(programs())
def test_numpy_and_the_back_ends_agree(program):
    program.check()


@pytest.mark.smoke
@hypothesis.settings(max_examples=10)
@hypothesis.given(programs(features=["arithmetic", "slices", "writes", "loops"]))
def test_they_agree_on_writes_through_views(program):
    program.check()
