"""Random programs: the simulator matches NumPy, whatever the blocks."""

import re

import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st

from tests.programs import programs

DTYPES = ["float32", "int32", "bool", "bfloat16", "int64", "int8", "int16"]
DTYPES += ["uint8", "uint16", "uint32", "uint64"]
QUICK = settings(max_examples=40, phases=[Phase.generate])  # a seed does not shrink
DOCUMENTED = "has no float64|every size to be static|dynamic column"


def check(program, options):
    try:
        program.check({"tpu": options})
    except AssertionError as error:
        if re.search(DOCUMENTED, str(error)):
            reject()
        raise


@QUICK
@given(programs(dtypes=DTYPES))
def test_small_programs(options, program):
    check(program, options)


def sized(low, high, **limits):
    return programs(dtypes=DTYPES, sizes=range(low, high), **limits)


BLOCKED = sized(0, 40_000, sides=(1, 3, 9, 19, 130, 270))
BUDGETS = st.sampled_from([1, 2**17])


@pytest.mark.slow
@QUICK
@given(BLOCKED, BUDGETS)
def test_programs_in_many_blocks(options, program, vmem_bytes):
    # Compiling is most of the time, so only a sample has it: see below.
    check(program, options | {"topology": None, "vmem_bytes": vmem_bytes})


@settings(QUICK, max_examples=8)
@given(BLOCKED, BUDGETS)
def test_the_compiler_accepts_programs_in_many_blocks(topology, program, vmem_bytes):
    check(program, {"topology": topology, "simulate": True, "vmem_bytes": vmem_bytes})


@pytest.mark.slow
@settings(QUICK, max_examples=12, suppress_health_check=list(HealthCheck))
@given(sized(40_000, 100_000, sides=(203, 270)))
def test_large_programs(options, program):
    check(program, options | {"topology": None, "vmem_bytes": 2**19})


@pytest.mark.slow
@settings(QUICK, max_examples=12, suppress_health_check=list(HealthCheck))
@given(sized(10_000, 40_000, sides=(40, 270), features=["loops", "scatters", "arithmetic"]))
def test_loops_and_scatters_on_arrays_that_do_not_fit(options, program):
    check(program, options | {"topology": None, "vmem_bytes": 2**15})
