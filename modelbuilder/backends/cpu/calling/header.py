"""The C declaration of an exported function, and the header file that explains it."""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....errors import DomainError
from ....ir.signature import Parameter, Signature

REFUSED = -1  # the status for arguments that the function cannot take

# Those of C and C++, and the names that their headers make macros of.
_RESERVED = frozenset(
    """I NULL alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl complex concept const const_cast
    consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum
    errno explicit export extern false float for friend goto if inline int linux long main mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw true try typedef typeid typename typeof
    typeof_unqual union unix unsigned using virtual void volatile wchar_t while xor
    xor_eq""".split()
)
_TYPES = {
    "bool": "bool",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}


def _is_free(name: str) -> bool:
    return name not in _RESERVED and not re.fullmatch(r"_[A-Z_].*|u?int\d+_t", name)


def require_name(name: Any) -> None:
    """Refuses a name that a C program could not give to a function of its own."""
    fix = "Choose another, with export(folder, name=...)."
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    if not is_word or not _is_free(name):
        raise DomainError(f"{name!r} is not a C identifier that a function can have", fix=fix)
    if hasattr(ctypes.CDLL(ctypes.util.find_library("m")), name):  # libm brings libc along
        raise DomainError(f"a function called {name!r} would replace the C library's", fix=fix)


class Slot(NamedTuple):
    """A parameter of the C function that stands for one of the IR's, or for a result."""

    name: str
    parameter: Parameter
    number: int
    is_result: bool

    @property
    def is_written(self) -> bool:
        return self.is_result or self.parameter.written

    @property
    def by_value(self) -> bool:
        dtype = self.parameter.dtype
        is_plain = dtype.kind in "biu" or dtype.char in "fd"
        return self.parameter.kind == "scalar" and is_plain and not self.is_result

    def declared(self) -> str:
        dtype = self.parameter.dtype.name
        type_ = _TYPES.get(dtype, f"{dtype}_t")
        if self.by_value:
            return f"{type_} {self.name}"
        return f"{'' if self.is_written else 'const '}{type_} *{self.name}"


class Interface:
    """The arguments, then the results, then the dynamic sizes. `fixed` arguments are left out."""

    def __init__(self, name: str, signature: Signature, fixed: Mapping[int, Any]) -> None:
        self.name, self.signature, self.fixed = name, signature, fixed
        self._taken = {"shapes"}
        results = [(i, result) for i, result in enumerate(signature.results) if result.tied is None]
        self.slots = [
            Slot(self._named(parameter.name), parameter, number, False)
            for number, parameter in enumerate(signature.parameters)
            if number not in fixed
        ]
        self.slots += [
            Slot(self._named(f"result{place}" if results[1:] else "result"), result, number, True)
            for place, (number, result) in enumerate(results)
        ]
        self.sizes = {
            size: self._named(re.sub(r"^\?argument (\d+)\.", self._axis_of, size))
            for size in signature.size_names
        }
        self.has_dynamic_results = any(
            isinstance(size, str) for _, result in results for size in result.shape
        )

    def _axis_of(self, match: re.Match[str]) -> str:
        return f"{self.signature.parameters[int(match[1])].name} size"

    def _named(self, wanted: str) -> str:
        name = "_".join(re.findall("[A-Za-z0-9]+", wanted))
        name = name if name[:1].isalpha() else f"x{name}"
        while name in self._taken or not _is_free(name):
            name += "_"
        self._taken.add(name)
        return name

    def _described(self, slot: Slot) -> str:
        shape = [x if isinstance(x, int) else self.sizes.get(x, "?") for x in slot.parameter.shape]
        role = "out" if slot.is_result else "in, out" if slot.is_written else "in"
        sizes = "".join(f"[{size}]" for size in shape)
        return f"  {slot.name} ({role}): {slot.parameter.dtype.name}{sizes}"

    def header(self, cpu: str, libraries: str, sites: Sequence[dict[str, Any]]) -> str:
        name, sizes = self.name, [f"int64_t {size}" for size in self.sizes.values()]
        parameters = self.signature.parameters
        notes = [
            f"Compiled by modelbuilder for the CPU {cpu}.",
            f"Link with: cc main.c {name}.o {libraries}",
            "",
            "Arrays are contiguous and row-major, and the caller allocates the results.",
            *map(self._described, self.slots),
            *(f"  {parameters[i].name} is fixed at {x!r}" for i, x in self.fixed.items()),
            "",
            "Returns 0 on success. Otherwise what it wrote is unspecified, and the status means:",
            f"  {REFUSED}: a size is negative, or an array that is written overlaps another",
            *(f"  {status}: {_failure(site)}" for status, site in enumerate(sites, 1)),
        ]
        listed = ", ".join([*(slot.declared() for slot in self.slots), *sizes]) or "void"
        declarations = f"{_comment(notes)}\nint {name}({listed});\n"
        if self.has_dynamic_results:
            note = _comment(["Writes every size of every result, one after another."])
            declarations += f"\n{note}\nvoid {name}_shapes({', '.join(sizes)}, int64_t *shapes);\n"
        return (
            f"#ifndef MODELBUILDER_{name}_H\n#define MODELBUILDER_{name}_H\n\n"
            "#include <stdbool.h>\n#include <stdint.h>\n\n"
            f'#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{declarations}\n'
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
        )


def _failure(site: dict[str, Any]) -> str:
    place = f" ({os.path.basename(site['where'][0])}:{site['where'][1]})" if site["where"] else ""
    return re.sub(r"\{\d*\}", "N", site["message"]) + place


def _comment(lines: Sequence[str]) -> str:
    safe = (re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", line) for line in lines)
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in safe) + " */"
