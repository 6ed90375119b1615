"""`python -m backends.native.sanitized FOLDER ARGUMENTS...` runs pytest on FOLDER's kernels."""

import re
import sys
from pathlib import Path

import pytest

from fast_transformers.backends import native


def main(folder, *arguments):
    folder = Path(folder).resolve()
    native.__path__.insert(0, str(folder))
    status = pytest.main(list(arguments))
    mapped = re.findall(r"/.*/kernels_\w+\.so", Path("/proc/self/maps").read_text())
    loaded = set(map(Path, mapped))
    wanted = {folder / f"kernels_{name}.so" for name in native._library.supported_builds()}
    if loaded != wanted or not all(b"__asan_init" in path.read_bytes() for path in loaded):
        return f"The tests loaded {sorted(set(mapped))}, not the sanitized kernels in {folder}."
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
