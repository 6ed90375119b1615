"""What an installation promises. Each check needs an interpreter that has loaded nothing yet."""

import json
import subprocess
import sys

import pytest

LOADED = """
import json, pathlib, sys, torch

before = set(sys.modules)
import fast_transformers.builders, fast_transformers.classic, fast_transformers.utils
modules = sorted(set(sys.modules) - before)

x = torch.randn(1, 256, 4, 32)
with fast_transformers.use_backend("native"):
    fast_transformers.functional.softmax_attention(x, x, x)
maps = pathlib.Path("/proc/self/maps").read_text() if sys.platform == "linux" else ""
files = sorted({line.split("/", 1)[1] for line in maps.splitlines() if "/" in line})
print(json.dumps({"modules": modules, "files": files}))
"""

WITHOUT_KERNELS = """
import json, sys, warnings, torch
from fast_transformers import builders, use_backend
from fast_transformers.backends import native
from fast_transformers.functional import linear_attention

native.__path__ = [sys.argv[1]]
model = builders.TransformerEncoderBuilder.from_kwargs(
    attention_type="linear", n_layers=1, n_heads=2, query_dimensions=8, value_dimensions=8
).get().eval()
x = torch.randn(1, 5, 16)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model(x).sum().backward()
    with torch.no_grad():
        output = model(x)
with use_backend("portable"):
    torch.testing.assert_close(output, model(x))
refusal = None
try:
    with use_backend("native"):
        linear_attention(x[None], x[None], x[None])
except RuntimeError as error:
    refusal = str(error)
print(json.dumps({"warnings": [str(w.message) for w in caught], "refusal": refusal}))
"""


def report(program, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))


@pytest.fixture(scope="module")
def loaded():
    return report(LOADED)


def test_importing_loads_no_other_library(loaded):
    packages = {module.partition(".")[0] for module in loaded["modules"]}
    assert packages - sys.stdlib_module_names - {"torch"} == {"fast_transformers"}
    assert "torch._dynamo" not in loaded["modules"]  # It takes a second, and imports triton.


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds use OpenMP")
def test_the_kernels_bring_no_second_openmp_runtime(loaded):
    names = [file.rpartition("/")[2] for file in loaded["files"]]
    assert "kernels_baseline.so" in names
    runtimes = [name for name in names if name.startswith(("libgomp", "libomp", "libiomp"))]
    assert len(runtimes) == 1, runtimes


@pytest.mark.parametrize(
    ("library", "cause", "cure"),
    [
        (None, "without a working C++17 compiler", "install GCC or Clang"),
        ("not machine code", "kernels_baseline.so", "reinstall the package"),
    ],
    ids=["missing", "damaged"],
)
def test_without_kernels_the_portable_back_end_runs_and_warns_once(tmp_path, library, cause, cure):
    if library:
        (tmp_path / "kernels_baseline.so").write_text(library)
    seen = report(WITHOUT_KERNELS, tmp_path)
    (warning,) = seen["warnings"]
    assert "portable back end" in warning
    for message in (warning, seen["refusal"]):
        assert cause in message
        assert cure in message
