"""Runs our rocm calls on AMD's own handlers, and prints the error that each one ends in.

The handlers are registered for the CPU, with the stub library that is named on the command line.
They decode a call's operands, results and attributes, and then fail for want of a GPU stream.
"""

import ctypes
import importlib
import sys

import jax
import numpy as np

import modelbuilder as mb
from modelbuilder.backends.xla.gpu import Vendor
from tests.backends.xla.test_gpu import pairs


def report(function, *arguments):
    try:
        mb.kernel(function, backend="rocm")(*arguments)
    except mb.BackendError as error:
        print(repr(error.args[0]))


def main(library):
    ctypes.CDLL(library)
    jax.devices()
    for name, handler in (
        importlib.import_module("jax_rocm7_plugin._sparse").registrations().items()
    ):
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    Vendor._device = lambda self: jax.devices()[0]
    cases = [(ours, *arguments) for ours, arguments, _, _ in pairs(np.float32, np.int32)]
    for case in cases:
        report(*case)
    call, product = Vendor._call, cases[2]

    def with_extra_operand(self, op, format, xs, *rest, **kw):
        return call(self, op, format, [*xs, xs[0]], *rest, **kw)

    Vendor._call = with_extra_operand
    report(*product)
    Vendor._call = lambda *arguments, transpose: call(*arguments, flipped=transpose)
    report(*product)


if __name__ == "__main__":
    main(sys.argv[1])
