import os
import subprocess
import sys
from pathlib import Path

import pytest
from distributed.ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "sequence_parallel.py"
# A thread of Gloo's that outlives the example aborts its exit, but only now and then.
CHECKED = f"""
import pathlib, runpy
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
threads = [x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), threads
"""


def losses(processes):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ["--no-python", sys.executable, "-c", CHECKED, "--length=41", "--steps=3"]
    command = [*launcher, *rendezvous, *script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 0, result.stderr
    return [float(line.split()[-1]) for line in result.stdout.splitlines() if "loss" in line]


@pytest.mark.slow
def test_losses_do_not_depend_on_the_number_of_processes():
    alone = losses(1)
    assert len(alone) == 3
    assert losses(2) == pytest.approx(alone, abs=2e-4)
