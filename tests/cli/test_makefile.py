import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("report", "target"),
    [
        ("580.65.06, 9.0\n580.65.06, 9.0", ".[cuda13]"),
        ("580.65.06, 7.0", ".[cuda12]"),
        ("550.54.15, 9.0", ".[cuda12]"),
        ("470.82.01, 8.0", "."),
        ("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", "."),
    ],
)
def test_the_driver_picks_the_cuda_wheels(tmp_path, report, target):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{report}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "-C", Path(__file__).parents[2], "install"]
    assert f'--editable "{target}"' in subprocess.check_output(command, env=environment, text=True)
