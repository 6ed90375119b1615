"""What an installation promises. Each check needs an interpreter that has loaded nothing yet."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fast_transformers.backends import native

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


BUILD = "from scikit_build_core.build import build_wheel; build_wheel('dist')"
FINE, BROKEN = "int fine;", "int first = not_declared;\nint second = also_missing;"


def build(folder, source, **environment):
    """Builds the project with a stand-in for its kernels. Gives their folder from the wheel."""
    pytest.importorskip("scikit_build_core")
    root = Path(__file__).parent.parent
    for name in "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE":
        shutil.copy(root / name, folder)
    shutil.copytree(root / "cmake", folder / "cmake")
    files = {
        "src/fast_transformers/__init__.py": "",
        "csrc/core/cpu.cpp": "",
        "csrc/a/b.cpp": source,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    defaults = {"PATH": path, "FAST_TRANSFORMERS_REQUIRE_KERNELS": "0"}
    environment = os.environ | defaults | environment
    subprocess.run([sys.executable, "-c", BUILD], cwd=folder, env=environment, check=True)
    (wheel,) = (folder / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(folder / "installed")
    return folder / "installed/fast_transformers/backends/native"


def test_a_build_that_works_installs_the_kernels(tmp_path):
    names = {path.name for path in build(tmp_path, FINE).iterdir()}
    assert "kernels_baseline.so" in names
    assert "failed_build.log" not in names


@pytest.mark.parametrize(
    ("source", "environment", "cause"),
    [
        (BROKEN, {}, r"failed to compile: \S*b\.cpp.*error: .*not_declared"),
        (FINE, {"CXXFLAGS": "-fno-such-flag"}, "failed to compile: .*error: .*-fno-such-flag"),
        (FINE, {"CXX": "no-such-compiler"}, r"without a working C\+\+17 compiler"),
    ],
    ids=["broken source", "broken compiler", "no compiler"],
)
def test_a_failed_build_installs_and_gives_the_first_error(
    tmp_path, monkeypatch, source, environment, cause
):
    monkeypatch.setattr(native, "__path__", [str(build(tmp_path, source, **environment))])
    with pytest.raises(native._library.Unavailable, match=cause) as caught:
        native._library.supported_builds()
    assert "also_missing" not in str(caught.value)


def test_a_failed_build_stops_if_kernels_are_required(tmp_path, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        build(tmp_path, BROKEN, FAST_TRANSFORMERS_REQUIRE_KERNELS="1")
    assert "not_declared" in capfd.readouterr().out
