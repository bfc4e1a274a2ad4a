"""Runs scripts in new processes, for what depends on how a process starts or ends."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_ROOT = Path(__file__).parents[3]
_IMPORTS = "import os, time\nimport numpy as np\nimport modelbuilder as mb\n"


def start(script, **environment):
    command = [sys.executable, "-c", _IMPORTS + textwrap.dedent(script)]
    inherited = {k: v for k, v in os.environ.items() if k != "MODELBUILDER_NUM_THREADS"}
    environment = inherited | {"OPENBLAS_NUM_THREADS": "1"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=_ROOT, env=environment, text=True, **pipes)


def finish(process):
    """The words that the process printed. It must succeed, and not hang."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.split()


def printed_by(script, **environment):
    return finish(start(script, **environment))
