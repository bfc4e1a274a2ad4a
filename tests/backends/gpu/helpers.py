"""The ways to run generated GPU kernels. The fixture `backends` is in conftest.py."""

import pytest

import modelbuilder as mb
from modelbuilder.backends.gpu import program
from modelbuilder.backends.gpu.native.layout import Layout
from modelbuilder.ir import mlir
from modelbuilder.ir.mlir import ir

on_each = pytest.mark.parametrize("backends", ["vulkan", "simulated", "hardware"], indirect=True)


def options_of(backends):
    (name,) = backends
    return {"backend": name, **backends[name]}


def layouts(function, *args):
    """The kernels for all of a function."""
    module = ir.Module.parse(mb.kernel(function).mlir(*args), mlir.new_context())
    for found in program.Prepared(module, lambda found: found).values():
        yield from map(Layout, found.kernels.values())
