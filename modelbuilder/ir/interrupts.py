"""Makes Ctrl-C, or any signal whose handler raises, wait until the next op is created.

An exception between any two of our own instructions could leave MLIR's insertion points unbalanced,
and the process would crash later.
"""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_DELICATE = ("modelbuilder", "contextlib")


class _Interrupted(BaseException):
    """Carries a handler's exception past the code that tries again after an error."""


class _Waiting(threading.local):
    error: BaseException | None = None
    is_held = False


_waiting = _Waiting()


def deliver() -> None:
    """Raises what has been waiting, if anything has."""
    if (error := _waiting.error) is not None:
        _waiting.error = None
        raise _Interrupted(error)


def _handle(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        is_second, _waiting.error = _waiting.error is not None, error
        module = str(frame and frame.f_globals.get("__name__"))
        if is_second or module.partition(".")[0] not in _DELICATE:
            deliver()


@contextmanager
def held() -> Iterator[None]:
    if _waiting.is_held or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG)}
    ours = {n: functools.partial(_handle, old) for n, old in handlers.items() if callable(old)}
    try:
        _waiting.is_held = True
        for number, handler in ours.items():
            signal.signal(number, handler)
        yield
    except _Interrupted as interrupted:
        _waiting.error = interrupted.args[0]
    finally:
        _waiting.is_held = False
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, handlers[number])
        error, _waiting.error = _waiting.error, None
        if error is not None:
            raise error from None
