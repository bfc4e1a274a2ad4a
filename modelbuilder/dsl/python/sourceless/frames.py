"""Finds what Python does in a traced region that the trace cannot see.

The body of `mb.range` or `mb.if_` runs once, whatever the data. So a name that it rebinds, or a
`continue` that leaves it, would silently mean something else than in plain Python.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ....errors import TraceError, Where, is_library_file
from ...core.values import Value
from . import snapshots

_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_CLEANUP = {"POP_TOP", "POP_EXCEPT", "NOP", "SWAP", "EXTENDED_ARG", "NOT_TAKEN"}
_COLLECTS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_SCOPES = ("FAST", "DEREF", "CLOSURE", "NAME", "GLOBAL")
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


class _Code:
    """The control flow of one function's bytecode."""

    def __init__(self, code: CodeType) -> None:
        self.cells = code.co_cellvars
        self.steps = list(dis.get_instructions(code))
        self.handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.numbers = {step.offset: number for number, step in enumerate(self.steps)}
        self.names = {name for step in self.steps for _, name in _accesses(step)}
        calls = (step.positions for step in self.steps if step.opname.startswith("CALL"))
        self.call_starts = {at[::2] for at in calls if at and at.col_offset is not None}

    def at(self, offset: int) -> int:
        while offset not in self.numbers:  # it may point into an inline cache
            offset -= 2
        return self.numbers[offset]

    def successors(self, number: int) -> list[int]:
        step = self.steps[number]
        target = [self.numbers[step.argval]] if step.opcode in dis.hasjrel else []
        return target if step.opname in _JUMPS | _ENDS else [number + 1, *target]

    def enters_with(self, number: int) -> bool:
        """Whether this step calls `__enter__` for a `with` statement."""
        before, step = self.steps[number - 1 : number + 1]
        return step.opname == "BEFORE_WITH" or before.opname == "LOAD_SPECIAL"

    def loop_body(self, number: int) -> list[str]:
        """The names of the steps of the `for` loop that this step starts or advances, if any."""
        while self.steps[number].opname in ("GET_ITER", "EXTENDED_ARG"):
            number += 1
        if self.steps[number].opname != "FOR_ITER":
            return []
        return [step.opname for step in self.steps[number : self.successors(number)[-1]]]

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
        captured = False
        for step in self.steps[:number]:
            # Reading a cell's contents is LOAD_DEREF. Any other load is of the cell itself.
            if (
                name in self.cells
                and ("LOAD", name) in _accesses(step)
                and "DEREF" not in step.opname
            ):
                captured = True
            elif isinstance(step.argval, CodeType):
                if captured and step.argval.co_name not in _COMPREHENSIONS:
                    return True
                captured = False
        return False

    def landing(self, number: int) -> tuple[object, ...]:
        """The first step from here that does something, in a form that its copies share."""
        while (step := self.steps[number]).opname in _CLEANUP | _JUMPS:
            (number,) = self.successors(number)
        line = step.positions and step.positions.lineno
        if access := next(_accesses(step), None):  # which has several spellings
            return access, line
        return step.opname, None if step.opcode in dis.hasjrel else step.argval, line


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
    # A notebook's cell has all the globals as locals, and they lead to the shell's own state.
    return names if frame.f_locals is shared else names | dict(frame.f_locals)


def _has_ended(value: Any) -> bool:
    return isinstance(value, Value) and not value._region.open


def _outside_contextlib(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__") == "contextlib":
        frame = frame.f_back
    return frame


class Watch:
    """The state of the user's frame at the start of a region."""

    def __init__(self, frame: FrameType, kind: str) -> None:
        self.frame, self.kind = frame, kind
        self.where = Where(frame.f_code.co_filename, frame.f_lineno or 0)
        self.start = frame.f_lasti
        self.before = {name: snapshots.state_of(value) for name, value in _names(frame).items()}
        # When a generator opens the region, the body is in whoever iterates it.
        caller = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
        caller = caller and _outside_contextlib(caller)
        is_watched = caller and not is_library_file(caller.f_code.co_filename)
        self.outer: Watch | None = Watch(caller, kind) if caller and is_watched else None

    def require_no_carry(self) -> None:
        """Refuses a change that later code, or the next iteration, would see."""
        now = _names(self.frame)
        for name, state in self.before.items():
            old = state[0]
            if snapshots.has_changed(state):
                fix = "Keep what changes in an mb.var or in an array, and index that."
            elif not snapshots.same(old, now.get(name, old)) and self._is_seen(
                name, old, now[name]
            ):
                fix = f"Make it a variable, {name} = mb.var(...), and assign to {name}.value."
            else:
                continue
            message = f"'{name}' is changed inside {self.kind}, whose body Python runs only once"
            raise TraceError(message, fix=fix, where=self.where)
        if self.outer:
            self.outer.require_no_carry()

    def _is_seen(self, name: str, old: Any, new: Any) -> bool:
        """Whether anything can observe that `name` was rebound."""
        if _has_ended(old) and _has_ended(new):  # reading either raises by itself
            return False
        own, code = self.frame.f_code, _code_of(self.frame.f_code)
        is_local = name in (*own.co_varnames, *own.co_cellvars)
        if not is_local and self.frame.f_locals is self.frame.f_globals:
            is_local = True  # in a script, every temporary is a global
        is_shared = not is_local or code.is_captured_before(name, code.at(self.start))
        is_live = code.is_live(name, code.at(self.frame.f_lasti))
        return is_live or (is_shared and not _has_ended(old))

    def require_normal_exit(self) -> None:
        """Refuses a `with` block that is being left by break, continue or return."""
        code = _code_of(self.frame.f_code)
        start = code.at(self.start)
        if self.outer:
            self.outer.require_normal_exit()
        if not code.enters_with(start):
            return
        # An exception that __exit__ swallowed would go where the block's own end goes.
        entered = code.steps[start + 1].offset
        number = code.at(next(h.target for h in code.handlers if h.start <= entered < h.end))
        while code.steps[number].opcode not in dis.hasjrel:
            number += 1
        ordinary = code.landing(code.successors(number)[-1])
        if ordinary != code.landing(code.at(self.frame.f_lasti) + 1):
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
    here = code.steps[code.at(frame.f_lasti)].positions
    return here is not None and here[::2] in code.call_starts


def require_with_statement(frame: FrameType, kind: str) -> None:
    """Refuses ExitStack and the like, which hide the body from a `Watch`."""
    code = _code_of(frame.f_code)
    if not code.enters_with(code.at(frame.f_lasti)):
        raise TraceError(f"{kind} works only directly in a with statement")


def require_for_statement(frame: FrameType, kind: str) -> None:
    """Refuses enumerate, sum, comprehensions and the like, which would see only one iteration."""
    code = _code_of(frame.f_code)
    body = code.loop_body(code.at(frame.f_lasti))
    if not body or body[-2] in _COLLECTS or frame.f_code.co_name in _COMPREHENSIONS:
        raise TraceError(f"{kind} works only directly in a for statement")
    if "YIELD_VALUE" in body and frame.f_back:
        require_for_statement(frame.f_back, kind)
