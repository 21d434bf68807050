"""Whole fits on a simulated second device. It changes torch, so they get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

HERE = Path(__file__).parent


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device in Python",
)
def test_everything_gives_the_cpus_values():
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(HERE / "on_other.py")]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
