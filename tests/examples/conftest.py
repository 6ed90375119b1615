from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(request, monkeypatch):
    """examples/NAME.py, for the tests in test_NAME.py."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return import_module(request.path.stem.removeprefix("test_"))


def cells(text):
    lines = (line.strip() for line in text.splitlines())
    rows = (line.replace("`", "").split("|")[1:-1] for line in lines if line.startswith("| "))
    return [[cell.strip() for cell in row] for row in rows]


@pytest.fixture
def printed_table(capsys):
    """Reads the rows just printed, once their titles have proved to be those in the manual."""

    def read():
        header, *rows = cells(capsys.readouterr().out)
        manual = cells((ROOT / "docs" / "examples.md").read_text(encoding="utf-8"))
        documented = manual[manual.index(header) + 1 :][: len(rows)]
        assert [row[0] for row in rows] == [row[0] for row in documented]
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    return read
