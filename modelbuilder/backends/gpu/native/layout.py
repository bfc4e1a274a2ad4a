"""What a kernel needs of a launch.

Every parameter is an address: of each of the flat kernel's arguments, scalars too, then of the
status, and then of the scratch memory. A kernel does nothing unless the status begins with 0. The
first thread whose check fails puts the check's number there, counting from 1, then its values.
"""

import math

from ....errors import BackendError, UnsupportedError
from ....ir import dtypes, gpu, mlir
from ....ir.gpu import Triple
from ....ir.routines import MAX_CHECK_VALUES
from ..launches import ANY_GRID, is_written
from .chips import MOST_THREADS, Maker

CLAIM = 1 + MAX_CHECK_VALUES  # the word of the status that decides which thread is the first
STATUS_WORDS = CLAIM + 1
_STACK_BYTES = 1024  # of a thread; drivers set this much aside for all that could ever run at once
_SCRATCH_BYTES = 2**28  # a kernel that takes any grid gets no more workgroups than fit in this
_ALIGNMENT = 16


def bytes_of(allocation: mlir.Operation) -> int:
    type_ = allocation.result.type
    return int(-(-type_.shape[0] * dtypes.dtype_of(type_).itemsize // _ALIGNMENT) * _ALIGNMENT)


def has_dynamic_arrays(kernel: mlir.Operation) -> bool:
    """Whether its threads have arrays whose size has no known bound, which none can be given."""
    return any(op.name == "memref.alloca" and len(op.operands) for op in mlir.walk(kernel))


class Layout:
    def __init__(self, kernel: mlir.Operation) -> None:
        if has_dynamic_arrays(kernel):
            message = "on this back end, a thread's own arrays need a bound on their size"
            raise UnsupportedError(
                message, fix="Give the sizes as numbers.", where=mlir.where(kernel)
            )
        ops = list(mlir.walk(kernel))
        self.kernel, self.size = kernel, gpu.workgroup_size(kernel)
        self.written = list(map(is_written, mlir.body(kernel).arguments))
        self.checks = [op for op in ops if op.name == "mb.check"]
        self.takes_any_grid = ANY_GRID in kernel.attributes
        self.workgroup_bytes = sum(bytes_of(op) for op in ops if op.name == "memref.alloc")
        self.scratch_offsets: dict[mlir.Operation, int] = {}  # of the arrays that are too large
        self.scratch_bytes = stack_bytes = 0  # for each thread
        for op in sorted((op for op in ops if op.name == "memref.alloca"), key=bytes_of):
            stack_bytes += bytes_of(op)
            if stack_bytes > _STACK_BYTES and bytes_of(op) > _ALIGNMENT:
                self.scratch_offsets[op] = self.scratch_bytes
                self.scratch_bytes += bytes_of(op)

    def fitted(self, grid: Triple) -> tuple[Triple, int]:
        """The grid to launch, and the bytes of scratch memory for it."""
        each = self.scratch_bytes * math.prod(self.size)
        if each and self.takes_any_grid:
            grid = min(grid[0], max(_SCRATCH_BYTES // each, 1)), 1, 1
        return grid, each * math.prod(grid)

    def require_fits(self, maker: Maker, grid: Triple = (1, 1, 1)) -> None:
        amounts = [
            *(
                (f"the workgroup size along {x}", n, most)
                for x, n, most in zip(gpu.AXES, self.size, maker.largest_workgroup, strict=True)
            ),
            *(
                (f"the number of workgroups along {x}", n, most)
                for x, n, most in zip(gpu.AXES, grid, maker.largest_grid, strict=True)
            ),
            ("a workgroup's thread count", math.prod(self.size), MOST_THREADS),
            ("workgroup memory in bytes", self.workgroup_bytes, maker.workgroup_bytes),
        ]
        for what, amount, most in amounts:
            if amount > most:
                message = f"{what} is {amount}, beyond the limit of {most} on {maker.platform}"
                raise BackendError(message, where=mlir.where(self.kernel))
