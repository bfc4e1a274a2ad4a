"""Random programs: the simulator matches NumPy, whatever the blocks."""

import re

from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

from tests.programs import FEATURES, programs

DTYPES = ["float32", "int32", "bool", "bfloat16", "int64"]
BLOCKED = [feature for feature in FEATURES if feature not in ("loops", "scatters")]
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


@QUICK
@given(
    programs(dtypes=DTYPES, features=BLOCKED, sides=(1, 3, 9, 19, 130, 270)).filter(
        lambda program: max(x.size for x in program.args) < 40_000
    ),
    st.sampled_from([1, 2**17]),
)
def test_programs_in_many_blocks(options, program, vmem_bytes):
    # Compiling is most of the time, and the small programs have had it.
    check(program, options | {"topology": None, "vmem_bytes": vmem_bytes})
