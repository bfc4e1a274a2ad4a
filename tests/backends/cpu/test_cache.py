import dataclasses
import os
import threading

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends import cache, cpu
from modelbuilder.backends.llvm import codegen
from tests.backends.cpu.processes import finish, printed_by, start

X = np.arange(5, dtype=np.float32)


def scaled(factor=2.0, x=X, **options):
    """Calls a new kernel, which has only the disk to remember by, and checks its result."""
    np.testing.assert_array_equal(mb.kernel(lambda x: x * factor, **options)(x), x * factor)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    scaled()  # loads the runtime, so that only kernels reach the new folder
    monkeypatch.setenv("MODELBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(folder, monkeypatch):
    """Grows by one whenever machine code is generated."""
    made, to_object = [], codegen.to_object
    monkeypatch.setattr(codegen, "to_object", lambda unit: made.append(1) or to_object(unit))
    return made


@pytest.mark.smoke
def test_the_same_kernel_is_compiled_once(folder, builds):
    scaled()
    scaled()
    assert len(builds) == len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"factor": 3.0},
        {"x": X[:4]},
        {"x": X.astype(np.float64)},
        {"schedule": mb.Schedule(unroll=1)},
        {"options": mb.CompilationOptions(llc_opt_level=1)},
    ],
    ids=str,
)
def test_another_program_or_option_is_a_miss(builds, change):
    scaled()
    scaled(**change)
    assert len(builds) == 2


@pytest.mark.parametrize("size", [5, 100_000])
def test_one_changed_element_of_a_captured_array_is_seen(folder, size):
    factor = np.ones(size, np.float32)
    for value in (1, 2):
        factor[size // 2] = value
        scaled(factor, np.ones_like(factor))


@pytest.mark.parametrize("field", ["cpu", "features"])
def test_another_processor_is_a_miss(builds, monkeypatch, field):
    scaled()
    other = {"cpu": "generic", "features": cpu.host().features.partition(",")[2]}
    target = dataclasses.replace(cpu.host(), **{field: other[field]})
    monkeypatch.setattr(cpu, "host", lambda: target)
    scaled()
    assert len(builds) == 2


@pytest.mark.parametrize("package", ["llvmlite", "iree-base-compiler"])
def test_another_compiler_is_a_miss(builds, monkeypatch, package):
    monkeypatch.setattr(cache, "compiler_version", cache.compiler_version.__wrapped__)
    for version in ("1", "2"):
        monkeypatch.setattr("importlib.metadata.version", lambda n, v=version: v * (n == package))
        scaled()
    assert len(builds) == 2


def test_the_line_that_calls_a_kernel_does_not_matter(builds):
    def double(x):
        return 2 * x

    mb.kernel(double)(X)
    mb.kernel(double)(X)
    assert len(builds) == 1


def test_a_hit_raises_the_same_error(builds):
    def raised():
        with pytest.raises(mb.BoundsError) as caught:
            mb.kernel(lambda x, i: x[i])(X, np.int64(9))
        return str(caught.value)

    assert raised() == raised()
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data + b"\0",
    ],
    ids=["empty", "cut short", "one bit", "extended"],
)
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, builds, damage):
    scaled()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    scaled()
    scaled()
    assert len(builds) == 2


def test_an_entry_under_the_wrong_name_is_a_miss(folder):
    scaled(2.0)
    scaled(3.0)
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    scaled(2.0)
    scaled(3.0)


def test_an_unwritable_folder_is_harmless(folder, builds):
    folder.write_text("not a folder")  # permissions would not stop root
    scaled()
    scaled()
    assert len(builds) == 2
    assert folder.read_text() == "not a folder"


def test_a_reader_never_sees_half_a_write(folder):
    key, entries = cache.key_of("contested"), [({"n": n}, bytes([n]) * 200_000) for n in (1, 2)]
    cache.write(key, entries[0])
    writers = [
        threading.Thread(target=lambda e=entry: [cache.write(key, e) for _ in range(100)])
        for entry in entries
    ]
    for writer in writers:
        writer.start()
    seen = [cache.read(key) in entries]
    while any(writer.is_alive() for writer in writers):
        seen.append(cache.read(key) in entries)
    assert all(seen)
    assert len(list(folder.iterdir())) == 1


def test_the_size_is_bounded_and_the_least_recently_used_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("not the cache's to delete")
    favourite, *keys = map(cache.key_of, range(40))
    cache.write(favourite, ({}, bytes(1000)))
    for key in keys:
        for path in folder.iterdir():  # ages them all, whatever the clock's resolution
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.read(favourite)
        cache.write(key, ({}, bytes(1000)))
        assert sum(path.stat().st_size for path in folder.glob("*.entry")) <= cache.MAX_BYTES
    assert cache.read(keys[-1])
    assert not cache.read(keys[0])
    assert (folder / "notes.txt").exists()


@pytest.mark.slow
def test_processes_share_a_cache_that_starts_empty(tmp_path):
    def files():
        return {path.name: path.stat().st_ino for path in tmp_path.iterdir()}

    script = "print(mb.kernel(lambda x: x @ x + 1)(np.ones((40, 40), np.float32)).min())"
    racing = [start(script, MODELBUILDER_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert list(map(finish, racing)) == [["41.0"]] * 3
    assert (written := files())
    assert printed_by(script, MODELBUILDER_CACHE_DIR=str(tmp_path)) == ["41.0"]
    assert files() == written  # a miss would have put a new file in place


@pytest.mark.slow
def test_a_failed_write_leaves_nothing_behind(tmp_path):
    script = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # to a write, this is like a full disk
    print(mb.kernel(lambda x: x + 1)(np.ones(1))[0])
    """
    environment = {"MODELBUILDER_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert printed_by(script, **environment) == ["2.0"]
    assert not list(tmp_path.iterdir())
