"""Fourier transforms, against NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import fft, fftpack

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses


@settings(max_examples=25)
@given(
    st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]),
    st.sampled_from([(7,), (16,), (0, 5), (9, 6), (3, 5, 4)]),
    st.sampled_from([np.int16, np.float32, float, np.complex64, complex]),
    st.sampled_from([None, 1, 4, 13]),
    st.integers(-2, 1),
    st.sampled_from([None, "ortho", "forward"]),
)
def test_one_axis(name, shape, dtype, n, axis, norm):
    assume(shape[axis % len(shape)] or name not in ("irfft", "hfft"))  # NumPy reads past the end
    mb.testing.check(
        lambda x: getattr(np.fft, name)(x, n, axis, norm),
        random(*shape, dtype=dtype),
        backends=BACKENDS,
    )


def several(x):
    half = np.fft.rfftn(x)
    return (
        np.fft.fft2(x), np.fft.ifftn(x, (3, -1), (2, 0), "ortho"), half, np.fft.irfft2(half),
        np.fft.irfftn(half, x.shape, (0, 1, 2)), np.fft.fftshift(x), np.fft.ifftshift(x, 1),
    )  # fmt: skip


def test_several_axes():
    agree(several, random(4, 5, 7, dtype=float), backends=[*BACKENDS, "xla"])


def test_threads_and_dynamic_sizes():
    kernel = mb.kernel(several).compile(mb.spec((None, None, None), float))
    for shape in [(1, 1, 3), (30, 41, 50)]:
        x = random(*shape, dtype=float)
        for got, wanted in zip(kernel(x), several(x), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-9)


def test_nan_spreads():
    agree(lambda x: np.isnan(np.fft.fft(x)), np.array([[1, np.nan, 2], [1, 2, 3]]))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (ValueError, "0 points", lambda x: np.fft.fft(x[x > 99])),
        (ValueError, "norm", lambda x: np.fft.fft(x, norm="unit")),
        (TypeError, "real transform", lambda x: np.fft.rfft(x + 1j)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, random(4))


def test_scipys_spellings():
    def spectra(x, spacing):
        return (
            fft.fft(x, 4, 0, "ortho", workers=2), fft.irfft(x), fft.rfftn(x, axes=0), fft.ifft2(x),
            fft.fftshift(x), fftpack.ifft(x), fftpack.fft2(x), fft.rfftfreq((x < 9).sum(), spacing),
            np.fft.fftfreq(x[x < 9].size, spacing), np.fft.fftfreq(4, spacing),
        )  # fmt: skip

    agree(spectra, random(3, 5), 0.1)
