"""Rewrites the float literals that IREE's LLVM prints into a form that llvmlite's can parse.

Delete this module when llvmlite has caught up.
"""

import re
from typing import Any

import numpy as np

_DTYPES = {"half": np.float16, "float": np.float32, "double": np.float64}
_TOKEN = re.compile(
    r'"[^"]*"|\b(half|float|double)\b'
    r"|(?<=[ (\[<])(f0x[0-9A-F]+|[-+](?:inf|[qs]?nan(?:\(0x[0-9A-Fa-f]+\))?)"
    r"|-?\d+\.\d+(?:[eE][-+]?\d+)?)"
)
_MAY_HAVE_ONE = re.compile(r"^.*\b(?:half|float|double)\b.*(?:f0x|inf|nan|\d\.\d).*$", re.MULTILINE)


def _rewrite_line(line: re.Match[str]) -> str:
    dtype: type = np.float64  # a literal has the last float type that its line named

    def rewrite(token: re.Match[str]) -> str:
        nonlocal dtype
        dtype = _DTYPES.get(token[1], dtype)
        if not (text := token[2]):
            return token[0]
        if text.startswith("f0x"):
            value: Any = np.array(int(text[3:], 16), f"u{np.dtype(dtype).itemsize}").view(dtype)
        else:
            value = np.array(float(text[0] + "nan" if "nan" in text else text), dtype)
        if dtype is np.float16:
            return f"0xH{int(value.view(np.uint16)):04X}"
        return f"0x{int(value.astype(np.float64).view(np.uint64)):016X}"

    return _TOKEN.sub(rewrite, line[0])


def downgrade(text: str) -> str:
    return _MAY_HAVE_ONE.sub(_rewrite_line, text)
