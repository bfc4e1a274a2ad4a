"""The disk cache. Whatever goes wrong with it is a miss."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
_TRIM_ONE_IN = 16  # writes, since trimming has to list the folder

Entry = tuple[dict[str, Any], bytes]  # facts that JSON can hold, and an object file


def folder() -> Path:
    if chosen := os.environ.get("MODELBUILDER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "modelbuilder")


@functools.cache
def compiler_version() -> str:
    """Names all that generates code: MLIR, LLVM, and this package's own source."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = map(importlib.metadata.version, ("iree-base-compiler", "llvmlite"))
    return " ".join([*versions, digest.hexdigest()])


def key_of(*ingredients: object) -> str:
    """A key for things whose `repr` says all about them."""
    return hashlib.sha256(repr((compiler_version(), *ingredients)).encode()).hexdigest()


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read(key: str) -> Entry | None:
    path = folder() / f"{key}.entry"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _digest(key, body := data[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that trimming takes the least recently used
    facts, _, code = body.partition(b"\n")
    return json.loads(facts), code


def write(key: str, entry: Entry) -> None:
    body, place = json.dumps(entry[0]).encode() + b"\n" + entry[1], folder()
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True, mode=0o700)
        handle, draft = tempfile.mkstemp(".entry", dir=place)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(key, body) + body)
            os.replace(draft, place / f"{key}.entry")
        finally:
            Path(draft).unlink(missing_ok=True)
        if int(key, 16) % _TRIM_ONE_IN == 0 or len(body) > MAX_BYTES // 1024:
            trim()


def trim() -> None:
    """Removes the least recently used entries beyond `MAX_BYTES`."""
    found, total = [], 0
    for path in folder().glob("*.entry"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def fetch(key: str, build: Callable[[], Entry]) -> Entry:
    """The entry for `key`, which is built and stored if it is not there."""
    if (entry := read(key)) is None:
        facts, code = build()
        entry = json.loads(json.dumps(facts)), code  # as a later hit will see it
        write(key, entry)
    return entry
