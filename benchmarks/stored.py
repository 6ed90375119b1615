"""What takes long to make and never changes: converted models, inputs and float32's results."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent.parent / "build/engines"


def stored(name: str, write: Callable[[str], object]) -> str:
    """The path of a file or folder, which `write(path)` makes if it is missing."""
    path = FOLDER / name.replace("/", "--")
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:  # No half-written file stays.
            write(str(draft := Path(folder, path.name)))
            draft.rename(path)
    return str(path)


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """compute(), which gives tensors in lists and dicts, and runs only the first time."""
    return torch.load(stored(f"{name}.pt", lambda path: torch.save(compute(), path)))
