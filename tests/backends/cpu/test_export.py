import ctypes
import platform
import shutil
import subprocess

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#define READ(x) if (fread(x, sizeof x, 1, stdin) != 1) return 100
#define WRITE(x) fwrite(x, sizeof x, 1, stdout)
"""


def run(folder, body, *inputs, libraries=(), dtype=np.float32):
    """Builds `body` as a C `main` with every export in `folder`, and returns what it writes."""
    includes = "".join(f'#include "{path.name}"\n' for path in folder.glob("*.h"))
    (folder / "main.c").write_text(f"{includes}{PRELUDE}int main(void) {{ {body} }}\n")
    objects = [path.name for path in folder.glob("*.o")]
    command = ["cc", "-Wall", "-Werror", "main.c", *objects, *libraries, "-lm", "-lpthread"]
    subprocess.run(command, cwd=folder, check=True)
    data = b"".join(x.tobytes() for x in inputs)
    environment = {"MODELBUILDER_NUM_THREADS": "2"}
    output = subprocess.check_output([folder / "a.out"], input=data, env=environment, timeout=120)
    return np.frombuffer(output, dtype)


LAYERS = [(random(64, 200) / 8, random(200)), (random(200, 10) / 14, random(10))]


def network(images):
    for weights, bias in LAYERS:
        images = np.tanh(images @ weights + bias)
    return images


@pytest.mark.smoke
def test_a_c_program_runs_a_network(tmp_path):
    x = random(300, 64)
    paths = mb.kernel(network).compile(x).export(tmp_path / "new")
    assert [path.name for path in paths] == ["network.h", "network.o"]
    assert "int network(const float *images, float *result);" in paths[0].read_text()
    body = "static float x[300][64], y[3000]; READ(x); int s = network(*x, y); WRITE(y); return s;"
    np.testing.assert_allclose(run(tmp_path / "new", body, x), network(x).ravel(), atol=1e-5)


@pytest.mark.skipif(platform.system() != "Linux", reason="counts threads in /proc")
def test_two_kernels_share_a_program_and_its_threads_and_survive_a_fork(tmp_path):
    x = random(300, 64)
    mb.kernel(network).compile(mb.spec(("batch", 64), np.float32)).export(tmp_path)
    mb.kernel(lambda x: np.exp(x @ x.T / 64).sum(axis=1)).compile(x).export(tmp_path, name="pool")
    body = """
        static float x[300][64], y[3000], z[300], threads[1]; READ(x);
        int fork(void), wait(int *), status;
        if (network(*x, y, 300) || pool(*x, z)) return 1;
        char line[256];
        for (FILE *f = fopen("/proc/self/status", "r"); fgets(line, 256, f);)
            sscanf(line, "Threads: %f", threads);
        if (!fork()) return network(*x, y, 300);
        wait(&status); WRITE(threads); WRITE(y); WRITE(z); return status != 0;
    """
    wanted = np.concatenate([[2], network(x).ravel(), np.exp(x @ x.T / 64).sum(axis=1)])
    np.testing.assert_allclose(run(tmp_path, body, x), wanted, 1e-5, 1e-5)


def test_scalars_written_arguments_dynamic_results_and_failures(tmp_path):
    @mb.kernel
    def update(state, double, at, copies):
        state["x"][at] *= double
        return np.concatenate([state["x"] for _ in range(copies)]), state["x"].sum()

    header, _ = update.compile({"x": mb.spec("n", np.float64)}, 2.0, 1, 2).export(tmp_path)
    assert (
        "int update(double *state_x, double double_, int64_t at, double *result0, "
        "double *result1, int64_t n);"
    ) in header.read_text()
    body = """
        double x[3] = {1, 2, 3}, out[12]; int64_t shape[1];
        update_shapes(3, shape); out[11] = shape[0];
        out[8] = update(x, 5, 3, out, out + 6, 3) > 0;
        out[9] = update(x, 5, 0, out, out + 6, -3);
        out[10] = update(x, 5, 0, out, x + 2, 3);
        out[7] = update(x, 5, -1, out, out + 6, 3);
        WRITE(x); WRITE(out);
    """
    found = run(tmp_path, body, dtype=np.float64).tolist()
    assert found == [*[1, 2, 15] * 3, 18, 0, 1, -1, -1, 6]


def test_a_shared_library(tmp_path):
    x, y = random(300, 64), np.zeros((300, 10), np.float32)
    code = mb.kernel(network).compile(x).export(tmp_path)[1]
    subprocess.run(["cc", "-shared", code, "-o", tmp_path / "lib.so", "-lm"], check=True)
    assert ctypes.CDLL(str(tmp_path / "lib.so")).network(x.ctypes, y.ctypes) == 0
    np.testing.assert_allclose(y, network(x), atol=1e-5)


def test_lapack_comes_from_the_system(tmp_path):
    probe = ["cc", "-shared", "-xc", "/dev/null", "-llapack", "-lblas", "-o", tmp_path / "probe"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the system's LAPACK (Debian: liblapack-dev)")

    def spectrum(a):
        return np.linalg.eigvalsh(np.linalg.solve(a, a @ a)) + np.linalg.cholesky(a)[0, 0]

    a = random(50, 50, dtype=float)
    a = a @ a.T + np.eye(50)
    header, _ = mb.kernel(spectrum).compile(a).export(tmp_path)
    assert "-llapack" in header.read_text()
    body = """
        static double a[2500], w[50]; READ(a); int status = spectrum(a, w); WRITE(w);
        a[0] = -1; return status || spectrum(a, w) <= 0;
    """
    found = run(tmp_path, body, a, libraries=["-llapack", "-lblas"], dtype=float)
    np.testing.assert_allclose(found, spectrum(a), 1e-9)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_a_named_cpu(tmp_path):
    x = random(7, 64)
    compiled = mb.kernel(network).compile(x)
    for cpu, widest in {"skylake-avx512": "%zmm", "x86-64-v3": "%ymm", "x86-64": "%xmm"}.items():
        code = compiled.export(tmp_path, cpu=cpu)[1]
        listing = subprocess.check_output(["objdump", "-d", code], text=True)
        assert max(name for name in ("%xmm", "%ymm", "%zmm") if name in listing) == widest
    body = "float x[7 * 64], y[70]; READ(x); int s = network(x, y); WRITE(y); return s;"
    np.testing.assert_allclose(run(tmp_path, body, x), network(x).ravel(), atol=1e-5)


def test_refusals(tmp_path):
    compiled = mb.kernel(lambda x: -x).compile(random(3))
    for name in None, "2x", "a-b", "../up", "größe", "int", "main", "", "tanh", "free":
        with pytest.raises(ValueError, match=r"not a C identifier|C library's") as caught:
            compiled.export(tmp_path, name=name)
        assert isinstance(caught.value, mb.ModelBuilderError)
    with pytest.raises(ValueError, match="cannot compile for the CPU 'abacus'"):
        compiled.export(tmp_path, name="f", cpu="abacus")
    with pytest.raises(mb.UnsupportedError, match="needs Python"):
        mb.kernel(lambda x: mb.print(x)).compile(random(3)).export(tmp_path, name="f")
    with pytest.raises(mb.BackendError, match="cannot be exported"):
        mb.kernel(network, backend="interpreter").compile(random(1, 64)).export(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_number_that_decides_the_control_flow_is_compiled_in(tmp_path):
    def power(x, n, scale, flip):
        y = x
        for _ in range(n):
            y = y * x
        return -y * scale if flip > 0 else y * scale

    compiled = mb.kernel(power).compile(np.ones(4), 3, 2.0, 1)
    header, _ = compiled.export(tmp_path)
    assert "int power(const double *x, double scale, double *result);" in header.read_text()
