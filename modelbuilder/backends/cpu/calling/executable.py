"""Compiled code, loaded into this process."""

import ctypes
import functools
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
from .. import durations
from ..loops.calls import PRINT, import_name
from . import call_tables, handover, launcher, libraries, signals

_BRIEF = 10_000  # cycles; a shorter call is over too soon for another thread to gain by the GIL


def failure(sites: Sequence[dict[str, Any]], record: Sequence[int]) -> ModelBuilderError:
    """The error that an entry point's error record stands for."""
    signals.raise_pending()
    site = sites[record[0] - 1]
    where = Where(*site["where"]) if site["where"] else None
    return error_class(site["error"])(site["message"].format(*record[1:]), where=where)


def _print(sites: Sequence[dict[str, Any]], number: int, record: int) -> None:
    words = ctypes.cast(record, ctypes.POINTER(ctypes.c_int64))
    site, values, at = sites[number], [], 0
    for dtype in map(np.dtype, site["dtypes"]):
        address, rank = words[at : at + 2]
        shape, at = words[at + 2 : at + 2 + rank], at + 2 + rank
        data = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
        values.append(np.frombuffer(memoryview(data), dtype).reshape(shape))
    sys.stdout.write(routines.printed_line(site["format"], site["dtypes"], values))


def _refuse(*arguments: Any) -> NoReturn:
    raise BackendError("the compiled code was given arguments that had not been checked")


class Code:
    """A loaded object file and all that it needs. `facts` are what `cpu.build` recorded."""

    def __init__(self, module: mlir.Module, entry: cache.Entry, symbols: Mapping[str, Any]) -> None:
        self.facts, code = entry
        self.constants = constants.build(module, self.facts["hidden"])
        self._callbacks = [functools.partial(_print, self.facts["sites"]), dict(symbols)]
        available = {PRINT: id(self._callbacks[0]), **signals.load()}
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
        functions = defined_functions(module).items()
        self._brief = {name for name, op in functions if durations.is_within(op, _BRIEF)}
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
