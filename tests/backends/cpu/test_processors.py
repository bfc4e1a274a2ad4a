"""Code for processors other than this one. CI also runs the smoke tests on two, under qemu."""

import itertools
import random
import re
import shutil
import subprocess

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends import cpu
from modelbuilder.backends.cpu.calling import export, libraries
from modelbuilder.backends.llvm.target import Target, host
from tests.backends.cpu.processes import printed_by
from tests.helpers import agree
from tests.programs import generate

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "arm": Target(_ARM, "neoverse-n1", "+dotprod", 4),
    "arm-sve": Target(_ARM, "neoverse-v2", "+bf16,+dotprod,+sve,+sve2", 4),
    "apple": Target("arm64-apple-darwin23.0.0", "apple-m1", "+dotprod", 4),
    "sse2": Target(_X86, "x86-64", "", 4),
    "avx2": Target(_X86, "haswell", "+avx,+avx2,+f16c,+fma", 4),
    "avx512": Target(_X86, "skylake-avx512", "+avx,+avx2,+avx512f,+f16c,+fma", 4),
}
DTYPES = "? u1 i2 i4 i8 f2 f4 f8 c8".split()


def casts(x):
    return [x.real.astype(dtype) for dtype in DTYPES]


def compile_for(name, count):
    """Builds object files. LLVM aborts when it cannot, so this runs in a process of its own."""
    target = TARGETS[name]
    cpu.host = lambda: target
    for library in ("core", "launcher"):
        libraries.compiled(library, target)
    first = count * list(TARGETS).index(name)
    programs = (generate(random.Random(seed)) for seed in range(first, first + count))
    cases = [(program.function(), program.args) for program in programs]
    cases += [(casts, [np.ones(size, np.int64)]) for size in (3, 7)]
    cases.append((lambda x: np.tanh(x @ x), [mb.spec(("n", "n"), np.float32)]))
    for function, args in cases:
        print(bool(mb.kernel(function).lower(*args, stage="asm")))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_random_programs_compile(name):
    script = f"from tests.backends.cpu.test_processors import *; compile_for({name!r}, 12)"
    assert printed_by(script) == ["True"] * 15


@pytest.mark.parametrize(
    ("name", "saved"), [("avx2", "%ymm15"), ("avx512", "%ymm15"), ("arm", "q31"), ("apple", "q31")]
)
def test_a_poll_gives_the_registers_back(name, saved, monkeypatch):
    monkeypatch.setattr(cpu, "host", lambda: TARGETS[name])
    text = mb.kernel(lambda x: x.sum()).lower(mb.spec((None,), float), stage="asm")
    body = re.search(r"^\w*ask_\d+:(.*?)\bret", text, re.DOTALL | re.MULTILINE)[1]
    assert saved in body and "vzeroupper" not in body


@pytest.mark.smoke
@pytest.mark.parametrize(("size", "dtype"), list(itertools.product([3, 7], ["i8", "f8", "i2"])))
def test_casts_of_odd_lengths(size, dtype):
    agree(casts, np.arange(size, dtype=dtype), backends=["cpu"])


def check_float16(kernel):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520, 1e30, 1e-40]))
    singles = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    for x, dtype in ((halves, np.float32), (singles, np.float16)):
        found = kernel(lambda x, dtype=dtype: x.astype(dtype))(x)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(found, x.astype(dtype))
        np.testing.assert_array_equal(np.signbit(found), np.signbit(x))


@pytest.mark.smoke
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_float16_converts():
    check_float16(mb.kernel)


@pytest.mark.skipif(not host().is_x86, reason="runs x86 code")
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_float16_converts_without_f16c(monkeypatch):
    monkeypatch.setattr(cpu, "host", lambda: TARGETS["sse2"])
    assert "__truncsfhf2" in mb.kernel(lambda x: x * x).lower(np.ones(3, np.float16), stage="asm")
    check_float16(mb.kernel)


@pytest.mark.skipif(not (host().is_x86 and shutil.which("nm")), reason="needs x86 binutils")
def test_an_export_without_f16c_needs_no_conversions_from_outside(tmp_path):
    compiled = mb.kernel(lambda x: x * x).compile(np.ones(3, np.float16))
    code = compiled.export(tmp_path, name="square", cpu="x86-64")[1]
    assert "hf" not in subprocess.check_output(["nm", "--extern-only", "-j", code], text=True)


def test_an_export_for_macos(tmp_path, monkeypatch):
    compiled = mb.kernel(lambda a: np.linalg.eigvalsh(a)).compile(np.eye(30))
    monkeypatch.setattr(export, "host", lambda: TARGETS["apple"])
    header, code = compiled.export(tmp_path, name="spectrum")
    assert "-framework Accelerate -Wl,-U,_openblas_" in header.read_text()
    data = code.read_bytes()
    assert data.startswith(bytes.fromhex("cffaedfe"))  # Mach-O
    assert bytes.fromhex("babcb130") in data and b"sched_getaffinity" not in data
