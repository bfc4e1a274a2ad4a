"""What fusion asks of the processor that it emits code for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..errors import Where
from ..ir.dtypes import DType
from ..ir.registers import Reg
from ..ir.symbolic import Index, Shape
from ..ir.walking import RuleTable
from .formulas import Load, Node, Storage
from .grouping import Group
from .operations import Operation
from .stages import Stage


class Target(Protocol):
    """Each method emits its code at the insertion point."""

    name: str
    rules: RuleTable  # for the ops that it lowers in its own way; these come first
    # Whether a tiled product may sum integers, have formulas as its factors, and have several
    # loops of columns and of depth. Otherwise it is two views of floats, with one loop of each.
    # Such a target also gets bands, and loops that a mask has shortened.
    computes_factors: bool

    def allocate(self, dtype: DType, shape: Shape) -> tuple[Any, bool]:
        """Uninitialised memory, as a `Storage.pointer`, and whether it has to be freed."""

    def free(self, pointer: Any) -> None: ...

    def row_loops(self, stage: Stage) -> int:
        """How many outer loops `stage` can share with others."""

    def emit(
        self, group: Group, local: list[Storage], allocate: Callable[[Storage], None], depth: int
    ) -> None:
        """Loops on a CPU, and a launch on a GPU. Nothing else uses the `local` storages."""

    def compute(self, operation: Operation, *operands: Any) -> Any:
        """One scalar op."""

    def element(self, node: Node) -> Any:
        """The value of a formula that mentions no axis."""

    def store(self, place: Load, value: Any) -> None:
        """Writes one element."""

    def parallel(self, count: Index, work: Index) -> AbstractContextManager[Index]:
        """A loop of about `work` cycles in all, whose steps are independent. Yields its counter."""

    def check(
        self, ok: Reg, error: str, message: str, values: Sequence[Any], where: Where | None
    ) -> None:
        """Fails unless `ok`. `error` names a class in `errors`, and `values` fill `message`."""

    def before_op(self, count: int) -> None:
        """Called before the `count`-th op of each block."""
