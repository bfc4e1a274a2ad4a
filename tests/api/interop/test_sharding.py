"""JAX fixes its devices when it starts, so each of these runs in processes of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("jax")

ROOT = Path(__file__).parents[3]
MESH = """
import jax, jax.numpy as jnp, numpy as np, modelbuilder as mb
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 4)
x, w = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(8, 5), (5, 6)])

def results(layer, mesh):
    specs = P("rows"), P(None, "columns")
    args = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip((x, w), specs)]

    def sharded(f, **options):
        out = P("rows", "columns")
        return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=out, **options)

    with jax.set_mesh(mesh):
        return [
            sharded(layer)(*args),
            jax.jit(sharded(layer, check_vma=False))(*args),
            jax.jit(sharded(jax.vmap(layer, (0, None))))(*args),
            *jax.jit(jax.grad(lambda *args: sharded(layer)(*args).sum(), (0, 1)))(*args),
            jax.jit(layer)(*args),
            jax.jit(jax.vmap(layer, (0, None)))(*args),
        ]

for kind in AxisType.Explicit, AxisType.Auto:
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))
    ours = results(mb.kernel(lambda x, w: np.tanh(x @ w)), mesh)
    for a, b in zip(ours, results(lambda x, w: jnp.tanh(x @ w), mesh), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
print("equal")
"""


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, text=True, env=environment, timeout=600)


@pytest.mark.smoke
def test_kernels_on_a_mesh():
    assert python("-c", MESH) == "equal\n"


@pytest.mark.slow
def test_two_processes_learn_as_one_does():
    pytest.importorskip("sklearn")
    script = ROOT / "examples" / "train_digits.py"
    outputs = [python(script, "--epochs", "4", "--processes", count) for count in "12"]
    one, two = (np.array(re.findall(r"loss (\S+)", text), float) for text in outputs)
    assert len(one) == 4 and one[-1] < one[0] / 3
    np.testing.assert_allclose(two, one, rtol=1e-4)
