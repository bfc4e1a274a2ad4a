"""A function as kernels, the steps between them, and the arrays that they start from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import UnsupportedError
from ...ir import mlir
from ...ir.mlir import ir
from ...ir.signature import Signature
from . import padding
from .chips import Chip, TooLargeError
from .kernels.host import Host
from .kernels.kernel import HbmArray, Kernel
from .rewrites import casts
from .splitting import OpenedError, Splitter, is_memref
from .steps import Fill, Step, walk


@dataclass(frozen=True)
class Program:
    signature: Signature
    host: Host
    arguments: Sequence[mlir.Value]
    inputs: Sequence[HbmArray]  # those of the arguments that are used, and what the host supplies
    fills: Sequence[Fill]
    steps: Sequence[Step]
    outputs: Sequence[HbmArray]  # the results, then the final contents of the memrefs written

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in walk(self.steps) if isinstance(step, Kernel)]


def _program(function: mlir.Operation, chip: Chip, streams: bool) -> Program:
    signature, host, block = Signature.of(function), Host(function), mlir.body(function)
    arguments = list(block.arguments)
    pairs = zip(arguments, signature.parameters, strict=True)
    written = [x for x, parameter in pairs if parameter.written and is_memref(x)]
    results = [*mlir.operations(block)[-1].operands, *written]
    steps = Splitter(block, host, chip, streams).split(results)
    outputs, inputs, fills = list(map(HbmArray.of, results)), [], []
    wanted = (*(x for step in walk(steps) for x in step.inputs), *outputs)
    for array in dict.fromkeys(x._replace(space="vmem") for x in wanted):
        if not isinstance(array.key, ir.Value):
            continue
        if (constant := host.constant(array.key)) is not None and host.is_inline(array.key):
            fills.append(Fill(array, np.resize(constant.flat[:1], ())))
        elif array.key in arguments or host.has(array.key):
            inputs.append(array)
    program = Program(signature, host, arguments, inputs, fills, steps, outputs)
    for number, kernel in enumerate(program.kernels, 1):
        kernel.identify(signature.name, number)
    return program


def _streaming(function: mlir.Operation, chip: Chip) -> Program:
    while True:
        with contextlib.suppress(OpenedError):
            return _program(function, chip, streams=True)


def split(function: mlir.Operation, chip: Chip) -> Program:
    """Keeps the arrays of loops whole in VMEM where they fit with ease, and else streams them."""
    padding.make_static(function)
    casts.arrange(function)
    try:
        whole = _program(function, chip, streams=False)
    except TooLargeError:
        return _streaming(function, chip)
    if any(kernel.vmem > chip.comfortable for kernel in whole.kernels):
        with contextlib.suppress(UnsupportedError):
            return _streaming(function, chip)
    return whole
