"""Text that is made from traced values is right, or is refused."""

import logging
import warnings

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, refuses

X = np.array([1.0, 2.5])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: len(f"{x.sum():.2f}"),
        lambda x: len(f"total {x.sum()}" + "!"),
        lambda x: len("%s %s" % (x, 1)),  # noqa: UP031
        lambda x: len("{} {!r}".format(x[0], x)),  # noqa: UP032
        lambda x: len(str([x[0]])),
        lambda x: len(" ".join(map(str, x))),
        lambda x: str(x[0]) == "1.0",
        lambda x: repr(x[0].item()) != "1.0",
        lambda x: "." in f"a{x[0]}",
        lambda x: str(x[0]) in "1.0 2.5",
        lambda x: {"1.0": 1}.get(f"{x[0]}", 0),
        lambda x: len({f"{v:.0f}" for v in x}),
        lambda x: f"a{x[0]}".startswith("a1"),
        lambda x: f"a{x[0]}"[1] == "1",
        lambda x: sum(c == "1" for c in f"{x}"),
        lambda x: f"{x[0]!s:.1}" == "1",
        lambda x: f"{x[0]}",
    ],
)
def test_reading_it_is_refused(function):
    with pytest.raises(mb.TraceError, match="text that is made from a traced value"):
        mb.kernel(function).mlir(X)


def test_it_is_right_where_the_value_can_be_known():
    weights = {"w0": 2.0, "w2": 3.0}

    def scaled(x, n):
        for i in range(200):
            x = x * weights.get(f"w{i}", 1.0)
        return x, len(f"{n:03d}"), repr(n), str(np.arange(n))

    agree(scaled, X, 4)


def test_a_message_may_be_made_before_it_is_raised():
    def checked(x):
        if x.sum() > 3:
            message = f"{x.sum():.2f} is too much for {x}"
            raise ValueError(message + "!")
        return x

    with pytest.raises(ValueError, match=r"^3.50 is too much for <Tensor f64\[2\]>!$"):
        mb.kernel(checked)(X)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_running_program_prints_the_values(backend, capsys):
    def report(x):
        for i in mb.range(2):
            line = f"{{{i:02d}}} {x[i]:>6.2f} {x}"
            x += 1
            print(line, [i], x[i])

    report(X.copy())
    wanted = capsys.readouterr().out
    mb.kernel(report, backend=backend)(X.copy())
    assert capsys.readouterr().out == wanted


def test_it_can_be_shown_while_tracing(capsys, caplog):
    def noisy(x):
        print(f"sum {x.sum():.2f}", x)
        logging.getLogger("kernel").warning(f"first {x[0]}")
        warnings.warn(f"last {x[1]}", stacklevel=1)

    with pytest.warns(match="last <Scalar f64>"):
        mb.kernel(noisy).mlir(X)
    assert capsys.readouterr().out == "sum <Scalar f64> <Tensor f64[2]>\n"
    assert "first <Scalar f64" in caplog.text


def test_a_bad_format_raises_as_in_python():
    refuses(ValueError, "Unknown format code", lambda x: print(f"{x[0]:d}"), X)


@pytest.mark.parametrize(
    "template",
    ["%d and %s", "%5d%% %-7.2f|", "%+04i %e", "%#x % .3g", "%.1f %d", "%-3d|%08.3f"],
)
def test_percent_formats_what_the_program_computes(template):
    def fails(x):
        for i in range(len(x)):
            if x[i] > 1:
                message = template % (i, x[i])
                raise ValueError(message)

    def fails_at_once(x):
        at = x.argmax()
        raise ValueError("%d: %.2f, %s" % (at, x[at], template))  # noqa: UP031

    x = np.r_[np.zeros(100_000), 2.625]
    for function in (fails, fails_at_once):
        with pytest.raises(ValueError) as wanted:
            function(x)
        with pytest.raises(ValueError) as caught:
            mb.kernel(function)(x)
        assert str(caught.value) == str(wanted.value)


def test_percent_on_an_argument_gives_a_key():
    assert mb.kernel(lambda n: {"w1": 10, "w2": 20}["w%d" % n])(2) == 20  # noqa: UP031
