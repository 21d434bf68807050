"""Whole fits on a simulated second device. It changes torch, so they get a process of their own."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_everything_gives_the_cpus_values():
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(HERE / "on_other.py")]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
