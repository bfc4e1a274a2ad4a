"""The table of LAPACK routines, from which the tracer and the back ends all work.

Each is the routine call "mb.lapack.NAME" on row-major tensors of one dtype, with equal leading
batch axes. Its options are boolean attributes. Operands are never changed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from . import dtypes, mlir, routines, symbolic
from .dtypes import C64, C128, F32, F64, I32, DType
from .symbolic import Index, Shape

PREFIX = "lapack."
PRECISIONS = {F32: "s", F64: "d", C64: "c", C128: "z"}
MAX_INTEGER = 2**31 - 1
NOT_FINITE = -1  # the `info` of an iterative routine whose input holds NaN or infinity

Options = Mapping[str, bool]
Sizes = Mapping[str, Index]


class Slot(NamedTuple):
    """An operand or a result, for one matrix of the batch."""

    name: str
    axes: str  # one letter of `sizes` for each
    element: Literal["same", "real", "complex", "integer"] = "same"
    option: str = ""  # if given, the result exists only when this is set

    def dtype(self, given: DType) -> DType:
        real, complex_ = dtypes.real_part(given), np.promote_types(given, C64)
        return {"same": given, "real": real, "complex": complex_, "integer": I32}[self.element]


@dataclass(frozen=True)
class Routine:
    operands: Sequence[Slot]
    results: Sequence[Slot]
    options: Sequence[str] = ()
    # LAPACK may hang on NaN or infinity, so such a matrix is not passed on.
    iterates: bool = False
    # Where `info` is not 0, the floating-point results are all NaN.
    fails: bool = False
    # A bound on the longest workspace, whose length LAPACK computes in its own integers.
    workspace: Callable[[Sizes, Options], Index] = lambda size, options: 0

    def results_for(self, options: Options) -> list[Slot]:
        return [slot for slot in self.results if not slot.option or options[slot.option]]


def _gesdd_workspace(size: Sizes, options: Options) -> Index:
    k, longer = size["k"], size["m"] + size["n"] - size["k"]
    return (3 * k * k + 2 * k * longer if options["compute_uv"] else 0) + 7 * k + longer


def _syevd_workspace(size: Sizes, options: Options) -> Index:
    n = size["n"]
    return 1 + 6 * n + (2 * n * n if options["compute_v"] else 0)


_SQUARE, _GENERAL, _INFO = Slot("a", "nn"), Slot("a", "mn"), Slot("info", "", "integer")

# A result with an operand's name is what LAPACK leaves in that operand's place.
ROUTINES = {
    "trsm": Routine(
        [Slot("a", "ss"), Slot("b", "mn")],
        [Slot("b", "mn")],
        ["left_side", "lower", "trans_a", "conj_a", "unit_diagonal"],
    ),
    "getrf": Routine(
        [_GENERAL],
        [
            _GENERAL,
            Slot("ipiv", "k", "integer"),
            Slot("rows", "m", "integer", option="permutation"),
            _INFO,
        ],
        ["permutation"],
    ),
    "geqrf": Routine([_GENERAL], [_GENERAL, Slot("tau", "k"), _INFO]),
    "orgqr": Routine([_GENERAL, Slot("tau", "k")], [_GENERAL, _INFO]),
    "potrf": Routine([_SQUARE], [_SQUARE, _INFO], ["lower"], fails=True),
    "gesdd": Routine(
        [_GENERAL],
        [
            Slot("s", "k", "real"),
            Slot("u", "mu", option="compute_uv"),
            Slot("vt", "vn", option="compute_uv"),
            _INFO,
        ],
        ["full_matrices", "compute_uv"],
        iterates=True, fails=True, workspace=_gesdd_workspace,
    ),
    "syevd": Routine(
        [_SQUARE],
        [Slot("a", "nn", option="compute_v"), Slot("w", "n", "real"), _INFO],
        ["lower", "compute_v"],
        iterates=True, fails=True, workspace=_syevd_workspace,
    ),
    "geev": Routine(
        [_SQUARE],
        [
            Slot("w", "n", "complex"),
            Slot("vl", "nn", "complex", "jobvl"),
            Slot("vr", "nn", "complex", "jobvr"),
            _INFO,
        ],
        ["jobvl", "jobvr"],
        iterates=True, fails=True,
    ),
    "gees": Routine(
        [_SQUARE], [_SQUARE, Slot("vs", "nn", option="jobvs"), _INFO], ["jobvs"],
        iterates=True, fails=True,
    ),
    "gehrd": Routine([_SQUARE], [_SQUARE, Slot("tau", "p"), _INFO]),
    "sytrd": Routine(
        [_SQUARE],
        [_SQUARE, Slot("d", "n", "real"), Slot("e", "p", "real"), Slot("tau", "p"), _INFO],
        ["lower"],
    ),
    # These two are whole calls, rather than pairs of the above, so that a back end can keep the
    # factors in registers, or differentiate the result.
    "gesv": Routine(
        [Slot("a", "mm"), Slot("b", "mn")], [Slot("b", "mn"), _INFO], fails=True
    ),
    "qr": Routine([_GENERAL], [Slot("q", "mu"), Slot("r", "un")], ["full_matrices"]),
}  # fmt: skip


@dataclass(frozen=True)
class Call:
    """One use of a routine."""

    name: str
    dtype: DType
    options: Options
    shapes: Sequence[Shape]  # of the operands

    @staticmethod
    def of(op: mlir.Operation, shapes: Sequence[Shape]) -> "Call":
        name = routines.rule_name(op).removeprefix("mb." + PREFIX)
        options = {key: bool(mlir.attribute(op, key)) for key in ROUTINES[name].options}
        return Call(name, dtypes.dtype_of(op.operands[0].type), options, shapes)

    @property
    def routine(self) -> Routine:
        return ROUTINES[self.name]

    @property
    def results(self) -> list[Slot]:
        return self.routine.results_for(self.options)

    @property
    def batch(self) -> Shape:
        return self.shapes[0][:-2]

    @property
    def sizes(self) -> Sizes:
        """What each letter of the slots' axes stands for."""
        size: dict[str, Index] = {}
        for slot, shape in zip(self.routine.operands, self.shapes, strict=True):
            size.update(zip(slot.axes, shape[len(self.batch) :], strict=True))
        n = size["n"]
        m = size.setdefault("m", n)
        k = size.setdefault("k", symbolic.minimum(m, n))
        u, v = (m, n) if self.options.get("full_matrices") else (k, k)
        return {**size, "u": u, "v": v, "p": symbolic.relu(n - 1)}

    def shape(self, slot: Slot) -> Shape:
        return (*self.batch, *(self.sizes[axis] for axis in slot.axes))
