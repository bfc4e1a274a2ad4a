"""The GPUs that code is generated for, and what differs between their makers."""

from dataclasses import dataclass

from ....errors import BackendError
from ...llvm.target import Target


@dataclass(frozen=True)
class Maker:
    platform: str  # JAX's name for it
    triple: str
    convention: str  # of a kernel, as MLIR spells it
    stack_space: int
    comment: str  # begins a comment in its assembly
    workgroup_bytes: int
    largest_workgroup: tuple[int, int, int]
    largest_grid: tuple[int, int, int]
    archs: tuple[str, ...]  # the first is shown when there is no device to ask


AMD = Maker(
    "rocm", "amdgcn-amd-amdhsa", "amdgpu_kernelcc", 5, ";", 64 * 1024, (1024, 1024, 1024),
    (2**31 - 1, 65535, 65535), ("gfx942", "gfx90a", "gfx1100", "gfx1201"),
)  # fmt: skip
NVIDIA = Maker(
    "cuda", "nvptx64-nvidia-cuda", "ptx_kernelcc", 0, "//", 48 * 1024, (1024, 1024, 64),
    (2**31 - 1, 65535, 65535), ("sm_90", "sm_80"),
)  # fmt: skip
MOST_THREADS = 1024  # in a workgroup


@dataclass(frozen=True)
class Chip:
    maker: Maker
    arch: str

    def __post_init__(self) -> None:
        if self.arch not in self.maker.archs:
            message = f"the {self.maker.platform} back end generates no code for {self.arch!r}"
            raise BackendError(message, fix=f"Choose from: {', '.join(self.maker.archs)}.")

    @property
    def target(self) -> Target:
        # Narrow accesses are not merged into unaligned words. On RDNA, "cumode" keeps a workgroup
        # on one compute unit, so that a barrier need not clear a cache.
        features = "-unaligned-access-mode" if self.maker is AMD else ""
        if self.arch.startswith("gfx1"):
            features += ",+cumode"
        return Target(self.maker.triple, self.arch, features, cores=1)


def arch_of(maker: Maker, capability: str) -> str | None:
    """The code to run on a device of which JAX gives this `compute_capability`, if any will do."""
    if maker is AMD:
        return next((arch for arch in maker.archs if capability.partition(":")[0] == arch), None)
    major = capability.partition(".")[0]  # the driver compiles PTX for any later GPU too
    return next((x for x in maker.archs if major.isdigit() and int(x[3:-1]) <= int(major)), None)
