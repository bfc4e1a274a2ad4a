"""Finds what Python does in a traced region that the trace cannot see.

The body of `mb.range` or `mb.if_` runs once, whatever the data. So a name that it rebinds, or a
`continue` that leaves it, would silently mean something else than in plain Python.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from .errors import TraceError, Where
from .values import Value

_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_CLEANUP = {"POP_TOP", "POP_EXCEPT", "NOP", "SWAP", "EXTENDED_ARG", "NOT_TAKEN"}
_SCOPES = ("FAST", "DEREF", "CLOSURE", "NAME", "GLOBAL")
_LARGEST_WATCHED = 100_000  # items in a container


class _Code:
    """The control flow of one function's bytecode."""

    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self.handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.numbers = {step.offset: number for number, step in enumerate(self.steps)}
        self.names = {name for step in self.steps for _, name in _accesses(step)}

    def at(self, offset: int) -> int:
        while offset not in self.numbers:  # it may point into an inline cache
            offset -= 2
        return self.numbers[offset]

    def successors(self, number: int) -> list[int]:
        step = self.steps[number]
        target = [self.numbers[step.argval]] if step.opcode in dis.hasjrel else []
        return target if step.opname in _JUMPS | _ENDS else [number + 1, *target]

    def is_live(self, name: str, number: int) -> bool:
        """Whether `name` can be read, from this step on, before it is assigned."""
        if name not in self.names:
            return False
        pending, seen = [number], {number}
        while pending:
            at = pending.pop()
            first = next((verb for verb, used in _accesses(self.steps[at]) if used == name), None)
            if first == "LOAD":
                return True
            if first is None:
                fresh = set(self.successors(at)) - seen
                seen |= fresh
                pending += fresh
        return False

    def is_captured_before(self, name: str, number: int) -> bool:
        """Whether a closure that can read `name` at any time was made before this step."""
        return any(s.argval == name and s.opname == "LOAD_CLOSURE" for s in self.steps[:number])

    def landing(self, number: int) -> tuple[object, ...]:
        """The first step from here that does something, in a form that its copies share."""
        while (step := self.steps[number]).opname in _CLEANUP | _JUMPS:
            (number,) = self.successors(number)
        argument = None if step.opcode in dis.hasjrel else step.argval
        return step.opname, argument, step.positions and step.positions.lineno


def _accesses(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """The (verb, name) pairs of a step, such as ("LOAD", "x"). Some steps have two."""
    words = step.opname.split("_")
    if "CLEAR" not in words and any(scope in words for scope in _SCOPES):
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        yield from zip(verbs, names, strict=False)


_code_of = functools.lru_cache(maxsize=256)(_Code)


def _names(frame: FrameType) -> dict[str, Any]:
    shared = frame.f_globals
    names = {name: shared[name] for name in _code_of(frame.f_code).names if name in shared}
    return names | dict(frame.f_locals)


def _contents(value: Any) -> list[Any]:
    """What a mutable object holds, one level deep."""
    if isinstance(value, np.ndarray):
        return [value.tobytes()] if value.size <= _LARGEST_WATCHED else []
    if type(value).__module__.startswith("modelbuilder") or isinstance(value, type | ModuleType):
        return []
    if not isinstance(value, list | set | dict):
        value = getattr(value, "__dict__", {})
    if len(value) > _LARGEST_WATCHED:
        return []
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


def _same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and type(old) in (int, float, complex, str, bytes)
    return old is new or (is_plain and old == new)


def _has_ended(value: Any) -> bool:
    return isinstance(value, Value) and not value._region.open


class Watch:
    """The state of the user's frame at the start of a region."""

    def __init__(self, frame: FrameType, kind: str) -> None:
        self.frame, self.kind = frame, kind
        self.where = Where(frame.f_code.co_filename, frame.f_lineno or 0)
        self.start = frame.f_lasti
        self.before = {name: (value, _contents(value)) for name, value in _names(frame).items()}
        # When a generator opens the region, the body is in whoever iterates it.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        self.outer = Watch(frame.f_back, kind) if is_generator and frame.f_back else None

    def require_no_carry(self) -> None:
        """Refuses a change that later code, or the next iteration, would see."""
        code = _code_of(self.frame.f_code)
        here, start = code.at(self.frame.f_lasti), code.at(self.start)
        for name, new in _names(self.frame).items():
            if name not in self.before:
                continue
            old, held = self.before[name]
            if old is new:
                holds = _contents(new)
                changed = len(held) != len(holds) or not all(map(_same, held, holds))
            else:  # reading a value whose region has ended raises by itself
                changed = not _same(old, new) and not (_has_ended(old) and _has_ended(new))
            is_shared = name in self.frame.f_code.co_freevars or code.is_captured_before(
                name, start
            )
            if changed and (code.is_live(name, here) or (is_shared and not _has_ended(old))):
                raise TraceError(
                    f"'{name}' is changed inside {self.kind}, whose body Python runs only once",
                    fix=f"Make it a variable, {name} = mb.var(...), and assign to {name}.value.",
                    where=self.where,
                )
        if self.outer:
            self.outer.require_no_carry()

    def require_normal_exit(self) -> None:
        """Refuses a `with` block that is being left by break, continue or return."""
        code = _code_of(self.frame.f_code)
        # An exception that __exit__ swallowed would go where the block's own end goes.
        entered = code.steps[code.at(self.start) + 1].offset
        handler = next((h for h in code.handlers if h.start <= entered < h.end), None)
        if handler is None or not code.steps[code.at(self.start)].opname == "BEFORE_WITH":
            return
        number = code.at(handler.target)
        while code.steps[number].opcode not in dis.hasjrel:
            number += 1
        if code.landing(code.successors(number)[-1]) != code.landing(
            code.at(self.frame.f_lasti) + 1
        ):
            raise early_exit(self.kind, self.where)


def early_exit(kind: str, where: Where) -> TraceError:
    return TraceError(
        f"Python's break, continue and return cannot leave {kind}",
        fix="Put the rest under mb.if_ or mb.else_, or loop with mb.while_ and an mb.var flag.",
        where=where,
    )


def is_being_called(frame: FrameType) -> bool:
    """Whether the attribute that `frame` is looking up is about to be called."""
    code = _code_of(frame.f_code)
    number = code.at(frame.f_lasti)
    here = code.steps[number].positions
    calls = (step.positions for step in code.steps[number:] if step.opname.startswith("CALL"))
    return any(at and here and at[::2] == here[::2] and at.col_offset is not None for at in calls)


def require_for_statement(frame: FrameType, kind: str) -> None:
    """Refuses enumerate, zip, list and the like, which would see only one iteration."""
    code = _code_of(frame.f_code)
    if code.steps[code.at(frame.f_lasti)].opname != "GET_ITER":
        raise TraceError(f"{kind} works only directly in a for statement")
