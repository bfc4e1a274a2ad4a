"""The processor to compile for, and the choices that tune code to it."""

import dataclasses
import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from ...errors import DomainError
from ...system import arm_extensions, available_cores

MAX_THREADS = 256
MAX_DEPTH = 1024  # of one block of a product, so that a strip of it fits on the stack


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # LLVM's list, such as "+avx2,-avx512f"
    cores: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_macos(self) -> bool:
        return "-apple-" in self.triple

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @functools.cached_property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @functools.cached_property
    def has_fma(self) -> bool:
        return not self.is_x86 or self.has("fma")


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every Arm, where the CPU's name implies them
        features = ""
    found = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, available_cores())
    unlisted = [f"+{name}" for name in arm_extensions()] if found.is_arm else []
    return dataclasses.replace(found, features=",".join([features, *unlisted]).lstrip(","))


@dataclass(frozen=True)
class Schedule:
    """How the CPU back end tiles, vectorises and threads. None leaves a choice to it.

    A schedule changes the speed of a kernel and the rounding of its sums, never its meaning.

    >>> tuned = mb.kernel(lambda a, b: a @ b, schedule=mb.Schedule(tile_k=128, threads=1))
    >>> tuned(np.ones((1, 3)), np.ones((3, 1)))
    array([[3.]])
    """

    tile_m: int | None = None  # the most rows in one task of a product
    tile_n: int | None = None  # the most columns
    tile_k: int | None = None  # how much of the sum is packed at a time
    vector_width: int | None = None  # in bits
    unroll: int | None = None  # vectors in one step of a loop
    threads: int | None = None  # the most to use

    def __post_init__(self) -> None:
        allowed = {
            "tile_k": range(1, MAX_DEPTH + 1),
            "vector_width": (128, 256, 512),
            "unroll": (1, 2, 4, 8),
        }
        for name, value in dataclasses.asdict(self).items():
            choices = allowed.get(name, range(1, 2**31))
            if value is not None and (type(value) is not int or value not in choices):
                listed = f"1 to {choices[-1]}" if isinstance(choices, range) else str(choices)
                raise DomainError(f"a schedule's {name} cannot be {value!r}", fix=f"Use {listed}.")
