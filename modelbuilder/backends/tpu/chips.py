"""What differs between the generations of TPU, and the options that kernels are planned with."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from ...errors import BackendError, UnsupportedError, Where
from ..protocol import require_precision

Precision = Literal["float32", "bfloat16"]
_MIB = 2**20


class TooLargeError(UnsupportedError):
    """A kernel that does not fit in VMEM. Another plan for it may."""


@dataclass(frozen=True)
class Chip:
    """What a kernel may use. The defaults suit every generation from v5 on."""

    vmem_limit: int = 32 * _MIB  # half of the least that those have
    budget: int = 12 * _MIB  # for blocks: the rest is for what the compiler spills
    multiplies_int8: bool = False  # on the matrix unit
    precision: Precision = "float32"

    @property
    def comfortable(self) -> int:
        """What a kernel may take before a plan that needs less is preferred."""
        return self.budget * 8 // 3

    def too_large(self, needed: int, where: Where | None) -> TooLargeError:
        return TooLargeError(
            f"this needs {needed / _MIB:.0f} MiB of a TPU's VMEM at once, and a kernel has "
            f"{self.vmem_limit // _MIB} MiB",
            fix="Each step of a loop keeps what it uses there, and so does a gather along columns. "
            "Take smaller slices, or use array operations, which are split into blocks.",
            where=where,
        )


_GENERATIONS = {
    "4": Chip(vmem_limit=16 * _MIB, budget=6 * _MIB),
    "5": Chip(multiplies_int8=True),
    "6": Chip(multiplies_int8=True),
}


def named(name: str | None, precision: Precision, vmem_bytes: int | None) -> Chip:
    """The chip of a topology such as "v5e:2x2" or of a device such as "TPU v5 lite"."""
    number = re.search(r"\d+", name or "")
    chip = _GENERATIONS.get(number[0] if number else "", Chip())
    require_precision(precision)
    budget = chip.budget if vmem_bytes is None else vmem_bytes
    if not isinstance(budget, int) or not 0 < budget <= chip.vmem_limit:
        raise BackendError(f"vmem_bytes must be an int from 1 to {chip.vmem_limit}, not {budget!r}")
    return replace(chip, budget=budget, precision=precision)
