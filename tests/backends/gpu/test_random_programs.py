"""Random programs, run as generated kernels and compiled to machine code."""

import random
import shutil
import subprocess

import pytest

from modelbuilder.backends.gpu.native import codegen
from modelbuilder.backends.gpu.native.chips import AMD, NVIDIA, Chip
from tests.backends.gpu.helpers import layouts, on_each
from tests.programs import SIDES, generate

SMALL = SIDES[:-1]  # the simulator takes seconds over a product of the largest
CHIPS = [Chip(maker, arch) for maker in (AMD, NVIDIA) for arch in maker.archs]


def programs(seeds, **limits):
    return (generate(random.Random(seed), sides=SMALL, **limits) for seed in seeds)


@pytest.mark.slow
@on_each
def test_they_agree_with_numpy(backends):
    for each in programs(range(25)):
        each.check(backends)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "limits"), [("all", {}), ("loops", {"features": ["loops", "writes", "casts"]})]
)
def test_they_agree_inside_an_xla_program(kernels, limits):
    pytest.importorskip("jax")
    for each in programs(range(100, 108), **limits):
        each.check({"rocm": {"simulate": True, "kernels": kernels}})


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.arch)
def test_they_link_or_assemble(chip, tmp_path):
    if chip.maker is NVIDIA and not shutil.which("ptxas"):
        pytest.skip("needs ptxas")
    first = 200 + 5 * CHIPS.index(chip)
    binaries = [
        codegen.binary(layout, chip)
        for each in programs(range(first, first + 5))
        for layout in layouts(each.function(), *each.args)
    ]
    assert binaries
    for binary in binaries:
        if chip.maker is AMD:
            assert f"amdgcn-amd-amdhsa--{chip.arch}".encode() in binary
        else:
            (path := tmp_path / "kernel.ptx").write_bytes(binary[:-1])
            subprocess.run(["ptxas", "-arch", chip.arch, path, "-o", tmp_path / "out"], check=True)
