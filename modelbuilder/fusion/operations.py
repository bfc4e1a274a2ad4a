"""The scalar ops that formulas are made of."""

from typing import Any, NamedTuple

from ..errors import UnsupportedError
from ..ir import dtypes, mlir
from ..ir.combiners import COMBINERS
from ..ir.dtypes import F32, F64, DType


def ops_of(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


ELEMENTARY = (
    ops_of("math", "exp exp2 expm1 log log2 log10 log1p cbrt erf erfc sin cos tan sinh cosh tanh")
    | ops_of("math", "asin acos atan atan2 asinh acosh atanh powf")
)  # fmt: skip
COMPLEX_ELEMENTARY = ops_of("complex", "sqrt exp log sin cos tan tanh pow")
KNOWN = (
    ELEMENTARY
    | COMPLEX_ELEMENTARY
    | ops_of("arith", "addf subf mulf divf remf negf maxnumf minnumf maximumf minimumf")
    | ops_of("arith", "addi subi muli divsi divui remsi remui floordivsi ceildivsi")
    | ops_of("arith", "andi ori xori shli shrsi shrui maxsi maxui minsi minui select cmpi cmpf")
    | ops_of("arith", "extsi extui trunci extf truncf sitofp uitofp fptosi fptoui bitcast")
    | ops_of("arith", "index_cast index_castui")
    | ops_of("math", "absf absi sqrt rsqrt floor ceil trunc round roundeven copysign fma")
    | ops_of("math", "ctlz ipowi")
    | ops_of("complex", "create re im add sub mul div expm1 log1p")
)
_SLOW = COMPLEX_ELEMENTARY | {"math.cbrt", "math.erfc"}  # no short polynomial


class Operation(NamedTuple):
    """A scalar op, apart from its operands."""

    name: str
    source: DType  # of the last operand
    result: DType
    predicate: int | None = None

    @staticmethod
    def of(op: mlir.Operation) -> "Operation":
        name = "math.fma" if op.name == "vector.fma" else op.name
        if name not in KNOWN:
            raise UnsupportedError(f"this back end has no rule for {name}", where=mlir.where(op))
        source, result = dtypes.dtype_of(op.operands[-1].type), dtypes.dtype_of(op.result.type)
        return Operation(name, source, result, mlir.attribute(op, "predicate"))

    @property
    def cost(self) -> int:
        """Roughly the cycles that one vector takes."""
        if self.name in _SLOW:
            return 150
        if (self.name, self.result) == ("math.powf", F64):
            return 60
        if self.name in ELEMENTARY or self.name == "arith.remf":
            return 12 if self.result in (F32, F64) else 150
        return (
            5 if any(word in self.name for word in ("div", "rem", "sqrt", "pow", "complex.")) else 1
        )


def identity(combine: Operation) -> Any:
    return COMBINERS[combine.name].identity(combine.result)
