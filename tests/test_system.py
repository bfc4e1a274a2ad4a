import io
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder import system
from modelbuilder.backends import cpu, progress
from tests.backends.cpu.processes import printed_by


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "5000 100000"}, [4, 1]),
        ("0::/elsewhere", {"cpu.max": "300000 100000"}, [3]),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
        ("5:cpuset:/\n4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, [2]),
        ("", {}, []),
    ],
)
def test_container_quotas(tmp_path, groups, files, expected):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(system.quotas(tmp_path)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(system, "quotas", lambda root: [1, 9])
    assert system.available_cores() == 1


def test_windows_is_pointed_to_wsl():
    command = [sys.executable, "-c", "import sys; sys.platform = 'win32'; import modelbuilder"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: modelbuilder runs on Linux")
    assert "WSL" in done.stderr


def test_a_child_compiles_though_another_thread_was_compiling_at_the_fork():
    script = """
    import itertools, signal, threading
    shared, stop = mb.kernel(lambda x: np.tanh(x) + x.sum()), threading.Event()

    def keep_compiling():
        for size in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
            shared(np.ones((size, 2)[: size % 2 + 1], "ifd"[size % 3]))
            mb.kernel(lambda x: np.exp(x) * size)(np.ones(size))

    threading.Thread(target=keep_compiling).start()
    for turn in range(8):
        time.sleep(0.013 * turn)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os._exit(int(shared(np.zeros((turn + 1, 1, 1))).any()))
        print(status := os.waitpid(child, 0)[1])
        if status:
            break
    stop.set()
    """
    assert printed_by(script) == ["0"] * 8


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_heard = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_heard.set()


def test_a_slow_compilation_says_so_on_a_terminal(monkeypatch):
    def double(x):
        return 2 * x

    terminal, build = Terminal(), cpu.build
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "PATIENCE", 1000)
    mb.kernel(double)(np.ones(3))
    assert not terminal.getvalue()

    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(cpu, "build", lambda *args: terminal.has_heard.wait(100) and build(*args))

    @mb.kernel
    def slow(x):
        terminal.has_heard.wait(100)
        terminal.has_heard.clear()
        return x + 1

    slow(np.ones(3))
    text = terminal.getvalue()
    assert "still tracing 'slow'" in text
    assert "still compiling 'slow' for the cpu back end" in text and " took " in text
