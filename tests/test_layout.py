"""The rules of the tree that import-linter cannot state."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "fast_transformers"
FILES = sorted(PACKAGE.rglob("*.py"))


def imported_files(path):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [module, *(f"{module}.{name}" for name in names)]
        files = (PACKAGE.parent.joinpath(*name.split(".")).with_suffix(".py") for name in names)
        yield from filter(Path.exists, files)


def test_an_underscored_file_is_imported_only_from_its_own_folder():
    reached = [
        f"{path.relative_to(PACKAGE)} imports {other.relative_to(PACKAGE)}"
        for path in FILES
        for other in imported_files(path)
        if other.name.startswith("_") and other.parent != path.parent
    ]
    assert reached == []


def test_the_only_private_file_at_the_top_is_the_table_of_old_names():
    assert [path.name for path in PACKAGE.glob("_[a-z]*.py")] == ["_old_names.py"]


def test_no_isinstance_takes_a_union_which_torch_2_9_cannot_trace():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in FILES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "isinstance"
        and isinstance(node.args[1], ast.BinOp)
    ]
    assert found == []


def test_nothing_reads_the_call_stack():
    frames = re.compile(
        r"currentframe|_getframe|inspect\.stack|extract_stack|\b(f_back|f_locals|gi_frame)"
    )
    assert [path.name for path in FILES if frames.search(path.read_text(encoding="utf-8"))] == []


PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import .*\b_[A-Za-z]"
    r"|\._(version|is_zerotensor|sequence_nr|cdata|forward_hooks|forward_pre_hooks)\b"
)


@pytest.mark.parametrize("line", ["torch._C.x()", "from torch.utils import a, _b", "x._version"])
def test_the_pattern_finds_private_uses(line):
    assert PRIVATE.search(line)


def test_one_folder_uses_torchs_private_api():
    users = {path.parent for path in FILES if PRIVATE.search(path.read_text(encoding="utf-8"))}
    assert users == {PACKAGE / "_support" / "torch_internals"}
