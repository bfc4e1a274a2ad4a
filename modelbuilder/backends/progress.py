"""Tells someone at a terminal what a slow compilation is doing."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 3.0  # seconds


@contextmanager
def announced(activity: str, advice: str = "") -> Iterator[None]:
    """Says what the block is doing if it takes long, and then when it has ended."""
    stream, start = sys.stderr, time.monotonic()
    if not (hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()):
        yield
        return
    has_spoken = threading.Event()

    def speak() -> None:
        has_spoken.set()
        print(f"modelbuilder: still {activity}. {advice}".rstrip(), file=stream, flush=True)

    timer = threading.Timer(PATIENCE, speak)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if has_spoken.is_set():
        print(f"modelbuilder: {activity} took {time.monotonic() - start:.1f} s", file=stream)
