import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_dry_run_times_every_work(device):
    benchmark = runpy.run_path(str(BENCHMARK))
    with redirect_stdout(io.StringIO()) as printed:
        benchmark["main"](["--dry-run", "--no-peers"])
    for work in benchmark["WORKS"]:
        for contender in "triton", "portable", "causal SDPA":
            assert f"{work.name} (1, 4, 1, 16), {contender}: " in printed.getvalue()
