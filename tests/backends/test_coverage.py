"""The interpreter's rules are the IR's vocabulary. Each back end has them all, or a reason."""

import importlib

import pytest

from modelbuilder.backends.interpreter.machine import RULES as INTERPRETED
from modelbuilder.fusion.operations import KNOWN

_LOWERED_BY_THE_RUNNER = ("affine.",)
_OTHER_MACHINES = ("gpu.", "tpu.")
_ONLY_IN_TEXT = ("math.ctlz", "memref.collapse_shape", "memref.expand_shape")
_NEED_A_HOST = ("mb.lapack.", "mb.native.", "mb.print", "mb.random.", "mb.sparse.")
_GROWING = ("mb.growable", "mb.reserve")

# For each back end: the modules that hold its `RULES`, and the ops that it leaves out on purpose.
BACKENDS = {
    "cpu": (["fusion.lowering", "backends.cpu.loops.lowering"], _OTHER_MACHINES),
    "xla": (["backends.xla.replay"], (*_OTHER_MACHINES, *_GROWING, "mb.compress", "mb.random.")),
    "vulkan": (
        ["fusion.lowering", "backends.gpu.target"],
        ("tpu.", *_GROWING, *_NEED_A_HOST),
    ),
    "tpu": (
        ["backends.tpu.loops.resident"],
        (
            *("gpu.", "complex.", "math.erfc", "mb.compress"),
            *(*_GROWING, *_NEED_A_HOST, *_ONLY_IN_TEXT),
            *("arith.ceildivsi", "arith.floordivsi", "vector.type_cast"),  # only in text, too
            *("arith.constant", "tensor.empty", "linalg.index"),  # handled without a rule
        ),
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_op_has_a_rule_or_is_left_out_on_purpose(backend):
    modules, left_out = BACKENDS[backend]
    importlib.import_module(f"modelbuilder.backends.{backend}")
    tables = [importlib.import_module(f"modelbuilder.{name}").RULES for name in modules]
    missing = set(INTERPRETED).difference(*tables, KNOWN if "fusion.lowering" in modules else ())
    assert not [name for name in missing if not name.startswith(left_out + _LOWERED_BY_THE_RUNNER)]
    assert not [prefix for prefix in left_out if not any(x.startswith(prefix) for x in missing)]
