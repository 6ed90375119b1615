import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
WORKS = ["causal-linear", "retention", "gated-linear", "delta", "channel-delta", "softmax", "local"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("work", WORKS)
def test_dry_run_times_every_side(device, work):
    benchmark = runpy.run_path(str(BENCHMARK))
    assert list(benchmark["OURS"]) == WORKS
    with redirect_stdout(io.StringIO()) as printed:
        assert benchmark["main"](["--dry-run", "--no-peers", "--works", work]) == 0
    for side in "triton", "default", "causal SDPA":
        for mode in "forward", "training":
            assert f"{work} (1, 4, 1, 16) {mode}, {side}: " in printed.getvalue()
