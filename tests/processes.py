"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT, **variables):
    """Returns its output, errors included. Triton compiles there, and does not interpret."""
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(paths)} | {
        n: str(x) for n, x in variables.items()
    }
    command = [sys.executable, "-W", "ignore", *map(str, arguments)]
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def pause_before_exit():
    """PyTorch aborts if one of its threads, gloo's or autograd's, frees a tensor during shutdown.

    They do so just after handing over a result. `all_reduce` alone shows it, with no op of ours.
    """
    time.sleep(1)
