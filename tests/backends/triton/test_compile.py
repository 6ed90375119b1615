"""Compiles kernels for real GPUs. `scripts/triton-resources` with no arguments covers them all."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed"),
]
SCRIPT = Path(__file__).parents[3] / "scripts" / "triton-resources"


@pytest.mark.parametrize(
    "arguments",
    [
        "--sm 80 --widths 128 --layouts ragged --calls scored-softmax --first",
        "--sm 80 --widths 128 --layouts ragged --calls channel-delta --first",
        "--sm 90 --widths 128 --layouts plain --calls gated-delta --first",
        "--sm 90 --widths 64 --layouts plain --calls softmax causal-linear --first",
    ],
)
@pytest.mark.sampled(2)
def test_no_kernel_spills(arguments, tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | dict(os.environ)
    command = [sys.executable, SCRIPT, *arguments.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "gradients" in run.stdout
