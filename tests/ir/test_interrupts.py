"""Ctrl-C while a kernel is traced or compiled."""

import itertools
import signal
import sys

import numpy as np
import pytest

import modelbuilder as mb


def first_peak(x):
    for i in range(1, len(x) - 1):
        if x[i] < 0:
            continue
        if x[i - 1] < x[i] > x[i + 1]:
            return i
    return -1


def lowered(at_call, action):
    """Lowers `first_peak`, and does `action` in the given one of the package's calls."""
    calls = itertools.count()

    def watch(frame, event, argument):
        is_ours = event == "call" and frame.f_globals["__name__"].startswith("modelbuilder.")
        if is_ours and next(calls) == at_call:
            action(frame)

    sys.setprofile(watch)
    try:
        mb.kernel(first_peak).lower(np.zeros(30))
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_at_any_moment_raises_its_own_error_and_leaves_the_library_usable(error):
    def handler(number, frame):
        raise error

    def send(frame):
        signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, frame)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        total = min(lowered(-1, None) for _ in range(2))
        for at_call in range(0, total, total // 25):
            with pytest.raises(error):
                lowered(at_call, send)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert mb.kernel(first_peak)(np.arange(30.0) % 7) == 6
