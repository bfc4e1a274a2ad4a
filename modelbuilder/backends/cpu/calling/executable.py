"""Compiled code, loaded into this process."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ....errors import BackendError, ModelBuilderError, Where, error_class
from ....ir import mlir, routines
from ....ir.mlir import ir
from ....ir.signature import Signature, defined_functions
from ... import cache
from ... import symbols as c_symbols
from ...llvm import codegen, constants
from ...shortcut import Expected, Recipe, Ref, Shortcut, pack
from ..loops.calls import PRINT, import_name
from . import call_tables, handover, launcher, libraries

_BRIEF = 2_000  # operations on elements


def failure(sites: Sequence[dict[str, Any]], record: Sequence[int]) -> ModelBuilderError:
    """The error that an entry point's error record stands for."""
    site = sites[record[0] - 1]
    where = Where(*site["where"]) if site["where"] else None
    return error_class(site["error"])(site["message"].format(*record[1:]), where=where)


def _print(sites: Sequence[dict[str, Any]], number: int, words: Any) -> None:
    site, values, at = sites[number], [], 0
    for dtype in map(np.dtype, site["dtypes"]):
        address, rank = words[at : at + 2]
        shape, at = words[at + 2 : at + 2 + rank], at + 2 + rank
        data = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
        values.append(np.frombuffer(memoryview(data), dtype).reshape(shape))
    sys.stdout.write(routines.printed_line(site["format"], site["dtypes"], values))


def _refuse(*arguments: Any) -> NoReturn:
    raise BackendError("the compiled code was given arguments that had not been checked")


def _known(value: mlir.Value) -> Any:
    op = mlir.producer(value)
    return mlir.attribute(op, "value") if op and op.name == "arith.constant" else None


def _is_brief(function: mlir.Operation) -> bool:
    """Whether a call is over too soon for another thread to gain by the GIL, and never waits."""

    def work(op: mlir.Operation) -> float:
        if op.name == "scf.while" or (
            op.name == "func.call" and routines.rule_name(op) != "mb.check"
        ):
            return math.inf
        sizes = (getattr(x.type, "shape", ()) for x in (*op.operands, *op.results))
        repeats = max((math.inf if mlir.DYNAMIC in x else math.prod(x) for x in sizes), default=1)
        if op.name in ("tensor.extract", "memref.load", "memref.store"):
            repeats = 1
        elif op.name in ("scf.for", "scf.parallel"):
            start, stop = (_known(x) for x in op.operands[:2])
            is_counted = len(op.operands) == 3 and start is not None and stop is not None
            repeats = stop - start if is_counted else math.inf
        total = 1.0
        for inner in (
            x for region in op.regions for b in region.blocks for x in mlir.operations(b)
        ):
            if (total := total + work(inner)) > _BRIEF:
                return math.inf
        return max(repeats, 1) * total

    return work(function) <= _BRIEF


class Code:
    """A loaded object file and all that it needs. `facts` are what `cpu.build` recorded."""

    def __init__(self, module: mlir.Module, entry: cache.Entry, symbols: Mapping[str, Any]) -> None:
        self.facts, code = entry
        self.constants = constants.build(module, self.facts["hidden"])
        callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
        self._callbacks = [callback(functools.partial(_print, self.facts["sites"])), dict(symbols)]
        available = {PRINT: ctypes.cast(self._callbacks[0], ctypes.c_void_p).value or 0}  # type: ignore[arg-type]
        available |= libraries.resolve(self.facts["declared"])
        for name in ("core", *self.facts["libraries"]):
            available |= libraries.load(name)
        for number, name in enumerate(self.facts["imports"]):
            declaration = ir.SymbolTable(module.operation)[name].operation
            available[import_name(number)] = c_symbols.address_of(declaration, symbols)
        imports = {name: available[name] for name in self.facts["declared"] if name in available}
        self._library = (
            codegen.link(code, imports, self.facts["defined"]) if self.facts["defined"] else {}
        )

    def address(self, name: str, suffix: str = "") -> int:
        """Where the entry point for the function `name` is; see `entry` for its arguments."""
        return int(self._library[self.facts["entries"][name] + suffix])

    def fail(self, record: bytes) -> NoReturn:
        raise failure(self.facts["sites"], np.frombuffer(record, np.int64).tolist())


class Executable:
    def __init__(self, module: mlir.Module, code: Code) -> None:
        self.code = code
        self.signatures = {name: Signature.of(op) for name, op in defined_functions(module).items()}
        self._brief = {name for name, op in defined_functions(module).items() if _is_brief(op)}
        self._launchers: dict[str, Callable[..., Any]] = {}

    def shortcut(
        self, name: str, request: Shortcut, is_checked: bool = False
    ) -> Callable[..., Any]:
        code, launch = self.code, libraries.load("launcher")[launcher.SYMBOL]
        functions = code.address(name), code.address(name, "_shapes")
        signature, request = handover.through_records(self.signatures[name], request)
        plan = call_tables.make(
            functions,
            signature,
            code.constants,
            request,
            code.fail,
            is_checked,
            name in self._brief,
        )
        return call_tables.bind(launch, plan)

    def run(self, name: str, arguments: Sequence[np.ndarray[Any, Any]]) -> Sequence[Any]:
        if name not in self._launchers:
            recipe, every = Recipe(), range(len(arguments))
            count = len(self.signatures[name].results)
            recipe.answer = recipe.step(pack, *(Ref("result", number) for number in range(count)))
            request = Shortcut([Expected()] * len(every), every, (), every, (), recipe, _refuse)
            self._launchers[name] = self.shortcut(name, request, is_checked=True)
        return self._launchers[name](*arguments)
