"""The Python blocks of the README and the manual run, and the table of types is true."""

import copy
import re
from pathlib import Path

import pytest
import torch

from fast_transformers import attention_registry
from fast_transformers.attention_registry import AttentionRegistry, RecurrentAttentionRegistry
from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.events import EventDispatcher
from fast_transformers.masking import TriangularCausalMask

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?P<marker> *<!-- not run -->\s*\n)?(?P<indent> *)```py(?:thon)?\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
# Pages that compile or download stay out of the default run.
MARKS = {
    r"torch\.(compile|onnx)": pytest.mark.slow,
    r"(?m)^[^#\n]*from_pretrained\(": pytest.mark.pretrained,
}
# Other test modules register types of their own.
BUILT_IN = [
    name
    for name in AttentionRegistry.keys
    if AttentionRegistry[name][0].__module__.startswith("fast_transformers.")
]


def program(page):
    """The blocks to run as one script, each on its own lines so that tracebacks fit the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if not block["marker"]:
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
            script += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return script


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty folder, and global registries and listeners that are put back afterwards."""
    monkeypatch.chdir(tmp_path)
    for registry in vars(attention_registry).values():
        if isinstance(registry, type(AttentionRegistry)):
            for name, table in vars(registry).items():
                monkeypatch.setattr(registry, name, copy.copy(table))
    yield
    EventDispatcher.get().clear()


def runnable_pages():
    for page in PAGES:
        if script := program(page):
            marks = [mark for pattern, mark in MARKS.items() if re.search(pattern, script)]
            yield pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_python_blocks_run(page, sandbox):
    exec(compile(program(page), page, "exec"), {"__name__": "__main__"})


def test_only_marked_blocks_are_left_out(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na = 1\n```\n<!-- not run -->\n```python\nb = 2\n```\n"
        "```sh\nc\n```\n- item\n  ```python\n  d = 4\n  ```\n"
    )
    lines = {number: line for number, line in enumerate(program(page).split("\n"), 1) if line}
    assert lines == {2: "a = 1", 13: "d = 4"}


def table_of_types():
    """For each type, its cells by the title of their column."""
    text = (ROOT / "docs" / "attention.md").read_text(encoding="utf-8")
    lines = re.search(r"(?m)^\| Type \|.*\n(\|.*\n)+", text)[0].replace("`", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_table_lists_every_registered_type():
    table = table_of_types()
    assert set(table) == set(BUILT_IN)
    recurrent = {name for name, row in table.items() if row["Recurrent"] != "no"}
    assert recurrent == set(BUILT_IN) & set(RecurrentAttentionRegistry.keys)


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "conditional-full"])
@torch.no_grad()
def test_the_table_is_right_about_masks_and_causality(name):
    length = 24
    options = {"local_context": 4, "clusters": 3, "topk": 4, "chunk_size": 4}
    options |= {"block_size": 2, "n_blocks": 4}
    builder = TransformerEncoderBuilder.from_kwargs(
        attention_type=name, n_layers=1, model_dimensions=8, feed_forward_dimensions=8, **options
    )
    model = builder.get().eval()
    x = torch.randn(1, length, 8)
    other_future = torch.cat([x[:, :12], torch.randn(1, 12, 8)], 1)

    def past(x, mask):
        torch.manual_seed(0)  # The same random hashes.
        return model(x, mask)[:, :12]

    def accepts(mask):
        try:
            model(x, mask)
        except ValueError:
            return False
        return True

    def is_causal(mask):
        return torch.allclose(past(x, mask), past(other_future, mask), atol=1e-5)

    triangle = TriangularCausalMask(length)
    masks = {
        "any": torch.rand(length, length) < 0.5,
        "equal rows": (torch.arange(length) % 2 == 0).expand(length, length),
        "all True": torch.ones(length, length, dtype=torch.bool),
        "triangular": triangle,
    }
    accepted = [kind for kind, mask in masks.items() if accepts(mask)]
    described = {
        "any": list(masks),
        "equal rows": ["equal rows", "all True"],
    }
    row = table_of_types()[name]
    assert accepted == described.get(row["attn_mask"], row["attn_mask"].split(", or "))

    if not accepts(triangle):
        assert row["Causal"] == "no"
    elif not is_causal(triangle):
        assert row["Causal"] == "leaks"
    else:
        assert row["Causal"] == ("always" if is_causal(None) else "by mask")
