import random
import unicodedata

import pytest
import torch

WORDS = ["the", "café", "was", "shut", "so", "we", "walked", "home", "in", "rain"]
DRAW = random.Random(0)
TEXT = "".join(" ".join(DRAW.choices(WORDS, k=10)) + "\n" for _ in range(80))


def test_labels_mark_the_ends_of_words(example, monkeypatch):
    monkeypatch.setattr(example, "FEWEST", 1)
    characters, spaces = example.encode("ab  c\n\n\tba\n ab c\n")
    assert characters.tolist() == [0, 1, 2, 1, 0]
    assert spaces.tolist() == [False, True, True, False, True]


def test_f1(example):
    found, spaces = torch.tensor([[1, 1, 0, 0, 0], [1, 0, 1, 1, 0]]).bool()
    assert example.f1(found, spaces) == pytest.approx(2 / 5)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["bom", "windows", "no-break", "decomposed"],
)
def test_files_give_the_same_data_however_saved(example, tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    torch.testing.assert_close(
        example.encode(example.read(tmp_path / "text")), example.encode(TEXT)
    )


def test_every_model_learns_a_small_vocabulary(example, monkeypatch, tmp_path, printed_table):
    monkeypatch.setattr(example, "BATCH", 2)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    example.main([str(tmp_path / "text"), "--steps", "25"])
    for row in printed_table().values():
        assert float(row["F1"].rstrip("%")) > 90


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "0 characters"), (DRAW.randbytes(4000), "not text")],
    ids=["missing", "empty", "binary"],
)
def test_bad_files_name_the_cause(example, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        example.main([str(tmp_path / "text")])
