"""A pytest plugin that runs every worker on the kernels in build/sanitize."""

import re
from pathlib import Path

import pytest

from fast_transformers.backends import native

FOLDER = Path("build/sanitize").resolve()
native.__path__.insert(0, str(FOLDER))


@pytest.fixture(scope="session", autouse=True)
def only_sanitized_kernels_ran():
    yield
    mapped = re.findall(r"/.*/kernels_\w+\.so", Path("/proc/self/maps").read_text())
    loaded = set(map(Path, mapped))
    assert loaded == {FOLDER / f"kernels_{name}.so" for name in native._library.supported_builds()}
    assert all(b"__asan_init" in path.read_bytes() for path in loaded)
